//! Ways in which a gate on the real engine could be fooled, staged one by one.

use proofmark_tests::project::Project;

use crate::chain::{SPEC, project};

const GATE: &str = "gate llama-seeded";

/// An engine whose replies pass through `sed`.
fn edited_replies(expression: &str) -> Project {
    let project = project();
    project.wrap_engine(&format!(r#""$REAL" "$@" | sed -u -E '{expression}'"#));
    project
}

#[test]
fn a_stale_binary_is_not_gated() {
    let project = project();
    project.edit("engine/src/lib.rs", "inference", "Inference");
    project.commit();
    project.proofmark(GATE).exits(3).says("the engine is stale");
}

#[test]
fn a_missing_gpu_pin_or_band_is_pending_and_never_a_pass() {
    let project = project();
    project.proofmark(&format!("{GATE} --backend cuda --device 999")).exits(3).says("PENDING");
    project.git(&["rm", "--quiet", "oracles/pins/llama-tiny.mixed/band-bf16.json"]);
    project.proofmark(GATE).exits(3).says(&format!("oracle ratify {SPEC}"));
    project.git(&["rm", "--quiet", "-r", "oracles/pins/llama-tiny.mixed"]);
    project.proofmark(GATE).exits(3).says(&format!("oracle capture {SPEC}"));
}

#[test]
fn a_missing_or_changed_model_fails() {
    let project = project();
    project.edit("specs/fixtures/models/llama-tiny/config.json", "10000.0", "10000.00");
    project.proofmark(GATE).exits(1).says("which the spec does not pin");
    project.git(&["rm", "--quiet", "-rf", "specs/fixtures/models/llama-tiny"]);
    project.proofmark(GATE).exits(1).says("neither a folder nor a hub id");
}

#[test]
fn a_band_that_was_widened_by_hand_fails() {
    let project = project();
    project.edit("oracles/pins/llama-tiny.mixed/band-bf16.json", "\"max\": 0.", "\"max\": 9.");
    project.proofmark(GATE).exits(1).says("not the one that its pin gives");
}

#[test]
fn the_verdict_comes_from_the_run_and_not_from_the_pin() {
    // The engine's own choices are wrong, though it emits every forced token.
    edited_replies(r#"s/"top_ids":\[[0-9]+/"top_ids":[1000/"#)
        .proofmark(GATE)
        .exits(1)
        .says("gap inf");
}

#[test]
fn an_engine_that_reports_other_work_than_was_asked_for_fails() {
    for (expression, why) in [
        (r#"s/"live":[0-9]+/"live":1/g"#, "asked for concurrency 8, and its widest step had 1"),
        (r#"s/"graph_replays":[0-9]+/"graph_replays":1/"#, "with 1 replays"),
        (r#"s/"precision":"f32"/"precision":"bf16"/"#, "asked for precision = f32"),
        (r#"s/"revision":null/"revision":"other"/"#, "the spec pins no revision"),
        (r#"/^\{"completion":\{"index":3/d"#, "the answers are to [0, 1, 2, 4"),
        (r#"s/"prompt_ids":\[/"prompt_ids":[0,/"#, "changed the prompt"),
        (r#"s/^\{"done".*/garbage/"#, "broke the protocol"),
    ] {
        edited_replies(expression).proofmark(GATE).exits(1).says(why);
    }
}

#[test]
fn an_engine_that_dies_hangs_or_fails_its_teardown_fails() {
    let project = project();
    project.edit(SPEC, "format = 1", "format = 1\ntimeout_s = 1");
    project.wrap_engine("exec sleep 60");
    project.proofmark(GATE).exits(1).says("did not answer in time");
    project.edit(SPEC, "timeout_s = 1", "");
    project.wrap_engine("echo out of luck >&2; kill -9 $$");
    project.proofmark(GATE).exits(1).says("out of luck");
    project.wrap_engine(r#""$REAL" "$@"; exit 9"#);
    project.proofmark(GATE).exits(1).says("exit status: 9");
}

#[test]
fn kills_do_not_count_if_the_woven_build_differs_from_the_shipped_one() {
    let project = edited_replies(r#"s/"text":""/"text":"x"/"#);
    project.proofmark(GATE).exits(1).says("the woven build differs from the shipped one");
}

#[test]
fn a_switch_without_effect_gives_no_ratio() {
    let project = project();
    project.edit(SPEC, "counter = \"graph_replays\"", "counter = \"prefill_passes\"");
    project.commit();
    project.proofmark(GATE).exits(0);
    project.proofmark("bench llama-seeded").exits(1).says("the switch had no effect");
}

#[test]
fn twins_earn_no_receipt_at_a_concurrency_that_they_fill() {
    let project = project();
    project.write(
        "specs/fixtures/workloads/twins.toml",
        "format = 1\nmax_tokens = 8\nrepeat = 9\nrequests = [{ prompt_ids = [1] }]",
    );
    project.edit(
        SPEC,
        "[workloads]",
        "[workloads]\ntwins = \"specs/fixtures/workloads/twins.toml\"",
    );
    let claim = r#"
```toml
[runs.a]
workload = "twins"
concurrency = 9
[runs.b]
workload = "twins"
concurrency = 1
settings = { graph = "off" }
[[claim]]
id = "twins"
says = "Nine at once."
check = { rule = "exact", compare = "logits", runs = ["a", "b"] }
kills = ["frozen-position"]
```"#;
    project.write(SPEC, project.read(SPEC) + claim);
    project.commit();
    project
        .proofmark(GATE)
        .exits(0)
        .says("no receipt: concurrency 9 needs as many prompts of unequal lengths");
}

#[test]
fn a_simulated_receipt_unlocks_no_bench() {
    let project = edited_replies(r#"s/"site":"cpu"/"site":"simulated"/"#);
    project.proofmark(GATE).exits(0).says("on simulated").says("  receipt: ");
    project.proofmark("bench llama-seeded").exits(3).says("unlocks no speed figure");
}
