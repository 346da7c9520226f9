//! What the verifier asks of every engine, whatever its spec says: tokens, timed work and kills.

use proofmark_tests::project::Project;
use proofmark_tests::{RELEASE, command, run};
use serde_json::Value;

use crate::toy::{self, MUTANTS};

const SPEC: &str = "proofmark/engine.md";
const GATE: &str = "gate engine --json";

/// The starter's spec of the installed engine, whose replies pass through a `sed` script.
fn filtered(script: &str) -> Project {
    let project = Project::empty();
    project.proofmark("init").exits(0);
    let engine = RELEASE.join("proofmark-engine");
    project.write("filter.sh", format!("'{}' \"$@\" | sed -u -E '{script}'\n", engine.display()));
    project.edit(SPEC, "graphs = true", "graphs = true\ncommand = [\"sh\", \"filter.sh\"]");
    project.commit();
    project
}

fn append(project: &Project, tables: &str) {
    project.write(SPEC, format!("{}\n```toml\n{tables}\n```\n", project.read(SPEC)));
    project.commit();
}

/// Returns each claim that does not pass, with its status and detail.
#[track_caller]
fn unmet(project: &Project, exit_code: i32) -> String {
    let report = project.proofmark(GATE).exits(exit_code).json_lines().remove(0);
    assert!(report["specs"][0]["receipt"].is_null());
    let verdicts = report["specs"][0]["verdicts"].as_array().unwrap().iter();
    let words = |verdict: &Value| {
        ["claim", "status", "detail"].map(|key| verdict[key].as_str().unwrap().to_owned()).join(" ")
    };
    Vec::from_iter(verdicts.filter(|verdict| verdict["status"] != "PASS").map(words)).join("\n")
}

/// Adds a bench of graphs on a workload that no oracle has seen.
fn bench_on(project: &Project, workload: &str) {
    project.write("timed.toml", format!("format = 1\nvocab = 1000\n{workload}"));
    project.edit(SPEC, "[workloads]", "[workloads]\ntimed = \"timed.toml\"");
    let run = |graph| {
        format!(
            "[runs.{graph}]\nengine = \"installed\"\nworkload = \"timed\"\nconcurrency = 1\nsettings.graph = \"{graph}\"\n"
        )
    };
    let tables = r#"
[[claim]]
id = "arms"
says = "Both arms give the same tokens."
check = { rule = "exact", compare = "tokens", runs = ["off", "on"] }
corruptions = ["swapped-token"]
[[bench]]
id = "graphs"
baseline = "off"
candidate = "on"
switches = ["graph"]
counter = "graph_replays"
pairs = 6"#;
    append(project, &(run("off") + &run("on") + tables));
}

const SAMPLED: &str = "max_tokens = 9\nsampling = { temperature = 2.0, top_k = 40 }\nrequests = [{ seeded_length = 9 }]";
/// Only a forced completion has `top_ids`. In any other, the sixth token becomes 0.
const SIXTH_FREE_TOKEN: &str = r#"/"top_ids"/!s/("output_ids":\[([0-9]+,){5})[0-9]+/\10/"#;

#[test]
fn an_engine_that_is_right_only_when_forced_earns_no_receipt() {
    let found = unmet(&filtered(SIXTH_FREE_TOKEN), 1);
    assert!(
        found.starts_with("(free-running) FAIL") && found.contains("position 5: it chose 0"),
        "{found}"
    );
}

#[test]
fn a_spec_that_does_not_mention_free_tokens_still_kills_their_mutant() {
    let project = Project::workspace();
    let ran = project.proofmark("mutate llama-seeded --mutant free-token-flipped").exits(0);
    ran.says("llama-seeded/(free-running): ");
}

#[test]
fn sampled_work_is_timed_only_if_its_tokens_are_the_reference_samplers() {
    let healthy = filtered("");
    bench_on(&healthy, SAMPLED);
    healthy.proofmark(GATE).exits(0).says("9 sampled tokens are the reference sampler's");
    healthy.proofmark("bench engine").exits(0).says("GATED");

    // Both arms then draw alike, and from the wrong distribution.
    let too_cold = filtered("");
    let relay = too_cold.read("filter.sh");
    too_cold.write(
        "filter.sh",
        format!("sed -u 's/\"temperature\":2.0/\"temperature\":1.0/' | {relay}"),
    );
    bench_on(&too_cold, SAMPLED);
    assert!(unmet(&too_cold, 1).contains("and the reference sampler draws"));

    let closed = filtered(r#"s/"logits",//"#);
    bench_on(&closed, SAMPLED);
    assert!(unmet(&closed, 3).contains("without the capability `logits`"));
}

#[test]
fn a_context_is_timed_only_if_the_oracle_has_seen_one_as_long() {
    let project = filtered("");
    bench_on(&project, "max_tokens = 8\nrequests = [{ seeded_length = 400 }]");
    let found = unmet(&project, 3);
    assert!(found.starts_with("(timed-work) PENDING"), "{found}");
    assert!(
        found.contains("prompts of 400 tokens and contexts of 408, and its oracle saw 300 and 332")
    );
    project.proofmark("bench engine").exits(3).says("the bench is locked");
}

#[test]
fn a_crash_shows_that_a_check_can_fail_only_if_not_crashing_is_the_claim() {
    let project = toy::starter();
    project.edit(MUTANTS, "anchor = \"-gt\"", "anchor = 'largest=$1'");
    project.edit(MUTANTS, "\"-lt\"", "'echo no start >&2; exit 9'");
    project.edit(
        toy::SPEC,
        "kills = [\"comparison-reversed\"]",
        "crashes.comparison-reversed = \"the engine died\"",
    );
    project.proofmark("gate").exits(3).says("it has no mutants, or they only crash or hang");
    project.edit(toy::SPEC, "crashes.", "must_not_crash = true\ncrashes.");
    project.proofmark("gate").exits(0);
}

#[test]
fn verify_names_the_checks_that_evidence_predates() {
    let mut verify = command(RELEASE.join("proofmark"));
    verify
        .args(["verify", "tests/released/0.1.0/evidence/race"])
        .current_dir(proofmark_tests::root());
    run(&mut verify, "")
        .exits(0)
        .says("does not show that")
        .says("the tokens that an engine chooses");

    let project = filtered("");
    project.proofmark(GATE).exits(0);
    let verified = project.proofmark("verify target/proofmark/evidence/engine.cpu --json").exits(0);
    assert_eq!(verified.json_lines()[0]["predates"], serde_json::json!([]));
}

#[test]
fn a_gate_that_saw_a_wrong_token_leaves_a_luckier_one_no_receipt() {
    let project = filtered("");
    let relay = project.read("filter.sh");
    let racy = format!(
        "[ -e target/race ] && edit='{SIXTH_FREE_TOKEN}'\n{}",
        relay.replace("-E ''", "-E \"$edit\"")
    );
    project.write("filter.sh", racy);
    project.commit();
    project.write("target/race", "");
    project.proofmark("gate engine").exits(1);
    std::fs::remove_file(project.path("target/race")).unwrap();
    project.proofmark("gate engine").says("no receipt: the attempt of ").says("it chose 0");
}
