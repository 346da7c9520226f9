//! Acceptance, from the preflight to the verdict.

use std::process::Stdio;

use proofmark_tests::project::Project;
use proofmark_tests::run;
use serde_json::json;

use crate::campaign::*;

#[test]
fn a_sound_series_is_accepted_with_every_figure_and_is_not_run_twice() {
    let project = project();
    project.write("target/other", "stepless 1");
    let ran = project.proofmark(ACCEPT).exits(0).says("subject at c4: request 5 of 5");
    let arms = ran.stderr.lines().filter_map(|line| line.strip_prefix("round ")?.split_once(": "));
    assert_eq!(String::from_iter(arms.map(|(_, arm)| &arm[..1])), "soossoossoos");
    ran.says("ACCEPTED").says("client-side overlap").says("no figure: 0 samples");

    let verdict = verified(&project, 0);
    assert_eq!(verdict["comparisons"][1]["ratios"].as_array().unwrap().len(), 6);
    let [ours, theirs] = [2, 3].map(|at| &verdict["figures"][at]);
    let witnesses = [ours, theirs].map(|figures| &figures["occupancy"]["witness"]);
    assert_eq!(witnesses, ["engine_steps", "client_overlap"]);
    assert!(
        ours["occupancy"]["tail"].as_f64() > Some(0.0) && ours["peak_rss_bytes"].as_u64() > Some(0)
    );
    assert!(ours["latency"]["between_tokens_ms"].is_array());

    project.proofmark(ACCEPT).exits(0);
    assert_eq!(starts(&project).len(), GATE_STARTS + 6);
}

#[test]
fn each_obligation_is_judged_at_each_level() {
    let project = project();
    amend(&project, "at_least = 0.0001", "at_least = [0.0001, 10000]");
    amend(&project, "pairs = 6", "pairs = 6\nmost_rss_bytes = 1000");
    project.proofmark(ACCEPT).exits(1).says("must be at least 10000").says("must be at most 1000");
    let chain = verified(&project, 1)["chain"].as_array().unwrap().clone();
    let last = chain[chain.len() - 4..].iter().map(|link| json!([link["stage"], link["status"]]));
    let expected = json!([["c1", "PASS"], ["c1", "FAIL"], ["c4", "FAIL"], ["c4", "FAIL"]]);
    assert_eq!(json!(Vec::from_iter(last)), expected);
}

#[test]
fn memory_that_the_load_took_and_gave_back_counts_towards_the_peak() {
    let project = project();
    amend(&project, "pairs = 6", "pairs = 6\nmost_rss_bytes = 300_000_000");
    stage(&project, "hungry", 6);
    project.proofmark(ACCEPT).exits(1).says("c1: peak host RSS is 4");
}

#[test]
fn cohorts_are_timed_each_at_its_own_concurrency() {
    let project = project();
    let text = project.read("specs/fixtures/workloads/scenarios/short.toml");
    project.write("cohorts.toml", format!("cohorts = [1, 4]\n{text}"));
    amend(&project, "oracles.", "workloads.cohorts = \"cohorts.toml\"\noracles.");
    amend(&project, "[accept]\nworkload = \"short\"", "[accept]\nworkload = \"cohorts\"");
    project.proofmark(ACCEPT).exits(0).says("at c1: request 1 of 1").says("at c4: request 4 of 4");
}

#[test]
fn one_series_times_several_workloads_and_each_must_have_been_gated() {
    let project = project();
    let short = project.read("specs/fixtures/workloads/scenarios/short.toml");
    let vocab = short.lines().find(|line| line.starts_with("vocab")).unwrap();
    let first_token = |seed| {
        let request = format!("{{ seeded_length = 31, prompt_seed = {seed} }}");
        format!("format = 1\nmax_tokens = 1\nrepeat = 3\n{vocab}\nrequests = [{request}]")
    };
    project.write("first.toml", first_token(0));
    amend(&project, "oracles.", "workloads.first = \"first.toml\"\noracles.");
    let levels = r#"[accept]
levels = [{ workload = "short", concurrency = 4 }, { workload = "first", concurrency = 1 }]"#;
    amend(&project, "[accept]\nworkload = \"short\"\nconcurrencies = [1, 4]", levels);
    project.proofmark(ACCEPT).exits(2).says("is not checked on every timed prompt");

    project.write("first.toml", first_token(1));
    project.commit();
    project.proofmark(ACCEPT).exits(0).says("subject on first at c1: request 3 of 3");
    let comparisons = verified(&project, 0)["comparisons"].as_array().unwrap().clone();
    let levels = Vec::from_iter(comparisons.iter().map(|comparison| &comparison["level"]));
    assert_eq!(levels, ["short at c4", "first at c1"]);
}

#[test]
fn a_denominator_that_always_runs_eager_is_not_timed() {
    let project = project();
    project.write("target/other", "eager 1");
    project.proofmark(ACCEPT).exits(1).says("has graphs off");
    project.write("target/other", "eager-stepless 1");
    project.proofmark("accept campaign.md").exits(1).says("`other` runs eager");
}

#[test]
fn a_model_that_changed_under_its_name_is_not_accepted() {
    let project = project();
    project.edit("specs/fixtures/models/qwen3-micro/config.json", "{", "{ ");
    project.commit();
    project.proofmark(ACCEPT).exits(1).says("model: config.json has SHA-256");
    assert!(starts(&project).is_empty());
}

#[test]
fn an_oracle_that_fails_its_own_band_qualifies_nothing() {
    let project = project();
    let folder = "oracles/pins/qwen3-micro.short";
    let path = project.path(&format!("{folder}/outputs.safetensors"));
    let honest = std::fs::read(&path).unwrap();
    let [held_out, control] = ["held-out.logprobs", "control-slot.logprobs"].map(|name| {
        safetensors::SafeTensors::deserialize(&honest)
            .unwrap()
            .tensor(name)
            .unwrap()
            .data()
            .to_vec()
    });
    let mut edited = honest.clone();
    let at = honest.windows(held_out.len()).position(|bytes| bytes == held_out).unwrap();
    edited[at..][..control.len()].copy_from_slice(&control);
    std::fs::write(path, &edited).unwrap();
    let [old, new] =
        [honest, edited].map(|bytes| proofmark_protocol::Digest::of(bytes).to_string());
    project.edit(&format!("{folder}/pin.json"), &old, &new);
    project.commit();
    project.proofmark(ACCEPT).exits(1).says("the oracle's own `held-out` run fails it");
}

#[test]
fn two_arms_of_the_projects_engine_need_a_switch_that_takes_effect() {
    let tables = r#"
[runs]
subject = { workload = "short", concurrency = 4, settings = { graph = "on" } }
other = { workload = "short", concurrency = 4, settings = { graph = "off" } }
[[claim]]
id = "band"
says = "It agrees with the oracle."
check = { rule = "distributional", oracle = "transformers", runs = ["subject"] }
kills = ["cpu-kv-slot-lost"]
[[claim]]
id = "arms"
says = "Both arms give the same tokens."
check = { rule = "exact", compare = "tokens", runs = ["other", "subject"] }
kills = ["frozen-token"]
"#;
    let project = with_spec(&format!(
        "{tables}{ACCEPTANCE}switches = [\"graph\"]\ncounter = \"graph_replays\""
    ));
    project.proofmark(ACCEPT).exits(0);
    amend(&project, "graph_replays", "prefill_passes");
    project.proofmark(ACCEPT).exits(2).says("the spec has changed since target/run was begun");
    project.proofmark("accept campaign.md").exits(1).says("the switch had no effect");

    // Only a timed job streams, so this leaves the gate alone.
    amend(&project, "prefill_passes", "graph_replays");
    let edit =
        r#"/"tokens"/h; /"output_ids"/{G; s/("output_ids":\[)[0-9]+(.*)\n.+/\10\2/; s/\n//}"#;
    project.wrap_engine(&format!(r#""$REAL" "$@" | sed -u -E '{edit}'"#));
    project.proofmark("accept campaign.md").exits(1).says("left its gated tokens in request 0");
}

#[test]
fn the_lease_names_its_holder_and_neither_it_nor_an_engine_outlives_a_killed_run() {
    let (holder, waiter) = (project(), project());
    stage(&holder, "slow", 3);
    let mut first = holder.verifier(ACCEPT).stderr(Stdio::null()).spawn().unwrap();
    eventually(|| starts(&holder).len() == GATE_STARTS + 3);
    let mut second = waiter.verifier("accept campaign.md --wait 0");
    // Another folder for temporary files, as in another Slurm job.
    let ran = run(second.env("TMPDIR", waiter.path("target")), "").exits(3);
    ran.says(&format!("is leased by process {} ", first.id())).says(ACCEPT);
    assert!(starts(&waiter).is_empty());

    first.kill().and_then(|()| first.wait()).unwrap();
    let engine = format!("/proc/{}/stat", starts(&holder)[GATE_STARTS + 2]);
    eventually(|| std::fs::read_to_string(&engine).map_or(true, |state| state.contains(") Z ")));
    let cut = verified(&holder, 3);
    assert_eq!(cut["reason"], "legs: 2 of 6 rounds, with 0 legs void and 1 interrupted");
    holder.write("target/subject", "");
    holder.proofmark(ACCEPT).exits(0).says("6 of 6 rounds, with 0 legs void and 1 interrupted");
    assert_eq!(starts(&holder).len(), GATE_STARTS + 7);
}

#[test]
fn the_amd_campaigns_list_all_that_they_lack() {
    let project = Project::workspace();
    let lacks = |spec: &str| {
        let mut accept = project.verifier(&format!("accept {spec} --json"));
        // Whatever this machine has, the run sees no GPU, model or vLLM.
        accept.env("ROCR_VISIBLE_DEVICES", "").env("HF_HUB_CACHE", project.path("target/hub"));
        let git = std::env::split_paths(&std::env::var_os("PATH").unwrap())
            .find(|p| p.join("git").exists());
        let verdict = run(accept.env("PATH", git.unwrap()), "").exits(3).json_lines().remove(0);
        let open =
            verdict["chain"].as_array().unwrap().iter().filter(|link| link["status"] != "PASS");
        Vec::from_iter(
            open.map(|link| format!("{}: {}", link["stage"], link["next"]).replace('"', "")),
        )
    };
    let review = |spec| {
        format!(
            "review: have a reviewer run `cargo xtask mutate specs/acceptance/{spec}.md --backend hip --review NAME`"
        )
    };
    let device = "device: run on a machine, or in a job, that has one";
    assert_eq!(lacks("gfx1100-graphs"), [device, &review("gfx1100-graphs")]);
    let strix = [
        device,
        "model: run `hf download Qwen/Qwen3-4B --revision 1cfa9a7208912126459214e8b04321603b3df60c`",
        "oracle: run `cargo xtask oracle capture specs/acceptance/strix-campaign.md`",
        "oracle: then run `cargo xtask oracle ratify specs/acceptance/strix-campaign.md`",
        "comparator: run `.ci/vllm-rocm && export PATH=$PWD/target/vllm/bin:$PATH`",
        &review("strix-campaign"),
    ];
    assert_eq!(lacks("strix-campaign"), strix);

    let llama_cpp = "specs/acceptance/strix-llama-cpp.md";
    project.proofmark(&format!("accept {llama_cpp}")).exits(2).says("`proofmark rehash`");
    project.write("target/llama-rocm/model/qwen3-4b.gguf", "weights");
    let model =
        "target/hub/models--Qwen--Qwen3-4B/snapshots/1cfa9a7208912126459214e8b04321603b3df60c";
    project.write(&format!("{model}/config.json"), "{}");
    let mut rehash = project.verifier(&format!("rehash {llama_cpp}"));
    run(rehash.env("HF_HUB_CACHE", project.path("target/hub")), "").exits(0);
    for (spec, comparator) in [
        ("strix-six-request", strix[4]),
        ("strix-sglang", "comparator: install sglang at 0.5.15"),
        ("strix-vllm-cpp", "comparator: install vllm-cpp"),
        (llama_cpp, "comparator: run `.ci/llama-rocm`"),
    ] {
        let lacking = lacks(spec);
        assert!(lacking.iter().any(|it| it == comparator), "{lacking:?}");
    }
}

#[test]
fn a_series_does_not_resume_once_the_engine_reports_another_runtime() {
    let subject = relayed("subject").replace("\"protocol\"", "\"proofmark\"");
    let project = with_spec(&(subject + &relayed("other") + ACCEPTANCE));
    stage(&project, "slow", 2);
    let mut first = project.verifier(ACCEPT).stderr(Stdio::null()).spawn().unwrap();
    eventually(|| starts(&project).len() == GATE_STARTS + 2);
    first.kill().and_then(|()| first.wait()).unwrap();
    project.write("target/subject", "upgraded 1");
    project
        .proofmark(ACCEPT)
        .exits(2)
        .says("reports as `runtime` has changed since target/run was begun");
    project.write("target/subject", "");
    project.proofmark(ACCEPT).exits(0).says("6 of 6 rounds");
}
