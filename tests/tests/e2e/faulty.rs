//! An engine that passes its gate, and then misbehaves while it is timed.

use crate::campaign::{ACCEPT, amend, project, stage, starts, verified};

#[track_caller]
fn refused(fault: &str, why: &str) -> serde_json::Value {
    let project = project();
    stage(&project, fault, 1);
    project.proofmark(ACCEPT).exits(1).says("NOT_ACCEPTED");
    let verdict = verified(&project, 1);
    assert!(verdict["reason"].as_str().unwrap().contains(why), "{fault}: {}", verdict["reason"]);
    verdict
}

#[test]
fn a_serial_run_is_not_labelled_c4_and_the_level_that_held_keeps_its_figures() {
    let verdict =
        refused("serial", "c4: `subject` asked for concurrency 4, and its widest step had 1");
    let levels =
        verdict["figures"].as_array().unwrap().iter().map(|figures| &figures["concurrency"]);
    assert_eq!(Vec::from_iter(levels), [1, 1]);
}

#[test]
fn the_verifiers_own_clock_shows_a_serial_run_that_hides_or_forges_its_steps() {
    refused("serial-stepless", "at most 1 overlapped");
    refused("serial-lying", "at most 1 overlapped");
}

#[test]
fn outputs_that_are_dropped_duplicated_or_reordered_are_refused() {
    refused("drops", "the answers are to [0, 1, 2, 3");
    refused("duplicates", "has 5 requests, and the answers are to [0, 1, 2, 3, 4, 4]");
    refused("reorders", "request 0 leaves the oracle's tokens at position 0");
    refused("backwards", "ran out of order");
}

#[test]
fn a_short_output_or_a_changed_prompt_is_refused() {
    refused("short", "request 4 ended after");
    refused("prompt", "changed the prompt of request 4");
}

#[test]
fn an_engine_that_is_not_the_qualified_one_is_refused() {
    refused("setting", "asked for slots = 4");
    refused("quiet-setting", "has changed its settings `precision`");
    refused("version", "reports 1.1, and the spec pins 1.0");
    refused("build", "is not the build");
    refused("eager", "has changed its settings `graph`");
}

#[test]
fn an_engine_that_dies_or_leaves_a_child_is_refused() {
    refused("dies", "SIGABRT");
    let reason = refused("leaves-child", "left processes behind: sleep (")["reason"].to_string();
    let pid = reason.split(['(', ')']).nth(1).unwrap();
    let state = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    assert!(state.is_empty() || state.contains(") Z "), "{state}");
}

#[test]
fn an_engine_that_hangs_is_refused() {
    let project = project();
    amend(&project, "timeout_s = 300", "timeout_s = 5");
    stage(&project, "hangs", 1);
    project.proofmark(ACCEPT).exits(1).says("legs: `subject`: the engine did not answer in time");
}

#[test]
fn a_comparator_that_fails_its_gate_is_never_timed() {
    let project = project();
    project.write("target/other", "reorders 1");
    project.proofmark(ACCEPT).exits(1).says("the claim `other` is FAIL").says("no near-tie");
    // Its own claim starts the subject once. The free-running check ends at the comparator.
    assert_eq!(starts(&project).len(), 1);
}
