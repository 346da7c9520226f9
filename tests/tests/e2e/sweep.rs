//! `proofmark sweep`, as far as it needs no Python. `tests/tests/swept.rs` has the rest.

use std::collections::BTreeSet;

use proofmark_protocol::list_files;
use proofmark_tests::project::Project;
use proofmark_tests::{engine, root, run};
use serde_json::Value;

/// The files in which the engine reads a config. `variants.rs` holds only what it refuses.
const CONFIG_READERS: [&str; 3] = [
    "engine/src/checkpoint/config.rs",
    "engine/src/checkpoint/mixture.rs",
    "engine/src/checkpoint/rotary.rs",
];
/// Fields that need no draw, each with the reason.
const UNDRAWN_FIELDS: [(&str, &str); 2] = [
    ("proofmark_seed", "only the covering set has seeded models"),
    ("proofmark_quantization", "it is for seeded models, and GGUF files have the same types"),
];
/// Fields of a request or a generation config that need no draw, each with the reason.
const UNDRAWN_SERVED_FIELDS: [(&str, &str); 9] = [
    ("stop_strings", "checkpoint-meaning.md has it, with a real tokenizer"),
    ("ignore_eos", "the end-tokens rule sends it"),
    ("n", "the text rule sends it"),
    ("stream", "each request is sent with it and without"),
    ("stream_options", "each stream has it"),
    ("return_token_ids", "each request has it"),
    ("return_tokens_as_token_ids", "each request has it"),
    ("cache_salt", "it changes no answer"),
    ("model", "it changes no answer"),
];
/// Flags that need no draw, each with the reason.
const UNDRAWN_FLAGS: [(&str, &str); 8] = [
    ("model", "each case has its own"),
    ("revision", "it only finds a model"),
    ("tokenizer", "it only finds a tokenizer"),
    ("backend", "the sweep's own flag chooses it"),
    ("device", "the sweep's own flag chooses it"),
    ("graph-allow", "it only decides what `--graph auto` means"),
    ("json", "it changes nothing"),
    ("help", "it runs nothing"),
];

fn cases() -> Vec<Value> {
    let listed = Project::workspace().proofmark("sweep --list --cases 1500 --json").exits(0);
    serde_json::from_str(&listed.stdout).unwrap()
}

/// Returns the keys of every object within the values.
fn keys<'a>(values: impl Iterator<Item = &'a Value>) -> BTreeSet<String> {
    let objects = values.filter_map(Value::as_object);
    objects.flat_map(|it| keys(it.values()).into_iter().chain(it.keys().cloned())).collect()
}

fn shipped_source(path: &str) -> String {
    let text = std::fs::read_to_string(root().join(path)).unwrap();
    text.split("#[cfg(test)]\nmod tests {").next().unwrap().into()
}

/// Returns the fields of the structs that are read from JSON, and the names that are looked up.
fn fields_read(source: &str) -> BTreeSet<String> {
    let structs = source.split("Deserialize)]").skip(1).map(|it| it.split("\n}").next().unwrap());
    let fields = structs.flat_map(str::lines).filter_map(|line| line.trim().split_once(": "));
    let lookups =
        ["[\"", "get(\"", "number(\"", "field(\"", "read(\""].map(|it| source.split(it).skip(1));
    let lookups = lookups.into_iter().flatten().map(|rest| rest.split('"').next().unwrap());
    fields.map(|(name, _)| name).chain(lookups).map(String::from).collect()
}

#[test]
fn every_config_field_that_the_engine_reads_is_drawn() {
    let read =
        BTreeSet::from_iter(CONFIG_READERS.iter().flat_map(|it| fields_read(&shipped_source(it))));
    assert!(["beta_fast", "rope_theta", "text_config"].iter().all(|name| read.contains(*name)));
    let drawn = keys(cases().iter().map(|case| &case["model"]["config"]));
    let undrawn = BTreeSet::from_iter(read.difference(&drawn).map(String::as_str));
    assert_eq!(undrawn, UNDRAWN_FIELDS.map(|(name, _)| name).into());

    let others = list_files(root(), &["engine/src/checkpoint", "engine/src/model"]).unwrap();
    let reads_config = |path: &&String| shipped_source(path).contains("json: &Value");
    let readers = Vec::from_iter(others.iter().filter(reads_config).map(String::as_str));
    assert_eq!(
        readers,
        [CONFIG_READERS[0], CONFIG_READERS[1], "engine/src/checkpoint/variants.rs"]
    );
}

#[test]
fn every_field_of_a_request_and_of_a_generation_config_is_drawn() {
    let cases = cases();
    let configs = cases.iter().map(|case| &case["model"]["text_files"]["generation_config"]);
    let workloads = cases.iter().filter_map(|it| it["workloads"]["served"]["requests"].as_array());
    let bodies = workloads.flatten().map(|request| &request["fields"]);
    let mut undrawn = BTreeSet::new();
    for (path, name, drawn) in [
        ("engine/src/checkpoint/generation.rs", "GenerationConfig", keys(configs)),
        ("engine/src/serve/body.rs", "Body", keys(bodies)),
    ] {
        let source = shipped_source(path);
        let fields = source.split_once(&format!("pub struct {name} {{")).unwrap().1;
        let lines = fields.lines().take_while(|line| *line != "}");
        let read = lines.filter_map(|line| line.trim().strip_prefix("pub ")?.split(':').next());
        undrawn.extend(read.filter(|field| !drawn.contains(*field)).map(String::from));
    }
    assert_eq!(undrawn, UNDRAWN_SERVED_FIELDS.map(|(name, _)| name.to_owned()).into());
}

#[test]
fn every_tensor_type_that_the_engine_reads_is_drawn() {
    let cases = cases();
    for (path, storage, opening) in [
        ("engine/src/checkpoint/gguf/mod.rs", "gguf", "Some(\""),
        ("engine/src/checkpoint/shards.rs", "safetensors", "Dtype::"),
    ] {
        let source = shipped_source(path);
        let arms = source.lines().filter(|line| {
            line.contains("=>") && line.contains("Stored::") && !line.contains("Quantized")
        });
        let name = |line: &str| {
            let rest = line.split_once(opening).unwrap().1;
            rest.split(['"', ' ']).next().unwrap().to_lowercase()
        };
        let mut read = BTreeSet::from_iter(arms.map(name));
        if storage == "gguf" {
            let table = shipped_source("engine/src/checkpoint/quant/types.rs");
            read.extend(table.split('"').skip(1).step_by(2).map(str::to_lowercase));
        }
        let mut drawn = BTreeSet::new();
        for model in cases.iter().map(|case| &case["model"]).filter(|it| it["storage"] == storage) {
            let exceptions = model["quantisation"]["exceptions"].as_array().into_iter().flatten();
            let types = exceptions.chain([&model["dtype"]]).map(|it| it.as_str().unwrap());
            drawn.extend(types.map(|it| it.rsplit('=').next().unwrap().to_owned()));
        }
        assert_eq!(drawn, read, "{storage}");
    }
}

#[test]
fn every_setting_of_the_engine_is_drawn() {
    let help = run(engine().args(["protocol", "-h"]), "").exits(0).stdout;
    let options = help.lines().map(|line| line.trim_start().trim_start_matches("-h, "));
    let flags = options.filter_map(|line| line.strip_prefix("--")?.split(' ').next());
    let cases = cases();
    let runs = cases.iter().flat_map(|case| case["runs"].as_object().unwrap().values());
    let drawn = keys(cases.iter().chain(runs).map(|it| &it["settings"]));
    let undrawn = BTreeSet::from_iter(flags.filter(|flag| !drawn.contains(*flag)));
    assert_eq!(undrawn, UNDRAWN_FLAGS.map(|(name, _)| name).into());
}

#[test]
fn shards_share_out_the_cases_of_one_seed() {
    let project = Project::workspace();
    let list = |flags: &str| {
        let listed = project.proofmark(&format!("sweep --list --cases 5 {flags}")).exits(0);
        Vec::from_iter(listed.stdout.lines().map(String::from))
    };
    let all = list("--seed 7");
    assert_eq!(list("--seed 7 --shard 1/2"), [0, 2, 4].map(|at| all[at].clone()));
    assert_eq!(list("--seed 7 --shard 2/2"), [1, 3].map(|at| all[at].clone()));
    assert_ne!(list("--seed 8"), all);
}

#[test]
fn a_sweep_that_cannot_run_never_passes() {
    let project = Project::workspace();
    for (flags, code, words) in [
        ("--python /bin/false", 3, "not a Python with torch"),
        ("--cases 0", 2, "--cases"),
        ("--cases 1 --shard 2/2", 2, "none of the 1 cases"),
        ("--without family=qwen", 2, "family=qwen3"),
        ("--without head=tied,head=own", 2, "every choice of `head`"),
        ("--llama-cpp nowhere", 3, "converter"),
        ("--engine nobody", 2, "no spec has a comparator `nobody`"),
        ("--mutant nothing", 2, "there is no mutant `nothing`"),
        ("--keep specs/models/qwen35.md specs/kept.md", 2, "not a spec that a sweep has made"),
    ] {
        project.proofmark(&format!("sweep {flags}")).exits(code).says(words);
    }
}

#[test]
fn a_suite_may_name_a_folder_but_an_empty_one_is_an_error() {
    let project = Project::workspace();
    project.write("specs/empty/notes.txt", "");
    project.edit("proofmark.toml", "[suites]\n", "[suites]\nempty = [\"specs/empty\"]\n");
    project.proofmark("gate --suite empty").exits(2).says("specs/empty");
    project.edit("proofmark.toml", "empty = [\"specs/empty\"]\n", "");
    project.proofmark("gate covering-01").exits(0).says("specs/covering/covering-01.md");
}
