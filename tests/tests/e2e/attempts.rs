//! A wrong token, a crash or a hang is never forgotten, wherever it fell.

use std::process::Stdio;

use proofmark_tests::project::Project;
use serde_json::{Value, json};

use crate::campaign::*;
use crate::evidence::{FIRST_LEG, forge, profile, reopen};

const WRONG: &str = "leaves the oracle's tokens at position 0";

/// Runs `accept` with a fault in the subject's second leg, kills it once that leg has been silent
/// for so long, and takes the fault away.
fn interrupted(fault: &str, silence_s: f64) -> Project {
    let project = project();
    stage(&project, fault, 2);
    let mut accept = project.verifier(ACCEPT).stderr(Stdio::null()).spawn().unwrap();
    eventually(|| {
        assert!(accept.try_wait().unwrap().is_none(), "it ended by itself");
        let marks = std::fs::read_to_string(project.path("target/run/.progress-4"));
        let last = marks.unwrap_or_default().lines().last().map(serde_json::from_str::<Value>);
        let silence = last.and_then(Result::ok).unwrap_or_default()["silence"].clone();
        silence["phase"] == "warm_up" && silence["seconds"].as_f64() > Some(silence_s)
    });
    accept.kill().and_then(|()| accept.wait()).unwrap();
    project.write("target/subject", "");
    project
}

#[test]
fn a_hang_that_is_interrupted_and_resumed_is_not_accepted() {
    let project = interrupted("hangs", 6.0);
    let why = "`subject` was interrupted after";
    project.proofmark("verify target/run").exits(3).says(why);
    project.proofmark(ACCEPT).exits(3).says(why).says("may have been a hang");
    assert_eq!(starts(&project).len(), GATE_STARTS + 2);
    project.proofmark("accept campaign.md --out target/next").exits(0).says(why);
}

#[test]
fn a_wrong_token_before_an_interruption_fails_that_series_and_the_next() {
    let project = interrupted("wrong-then-hangs", 3.0);
    project.proofmark("accept campaign.md --out target/next").exits(1).says(WRONG);
    project.proofmark(ACCEPT).exits(1).says(WRONG);
}

#[test]
fn a_wrong_token_in_a_warm_up_fails_the_series() {
    let project = project();
    stage(&project, "wrong-when-cold", 1);
    project.proofmark(ACCEPT).exits(1).says(WRONG);
}

#[test]
fn contention_does_not_excuse_a_crash() {
    let project = project();
    stage(&project, "dies", 1);
    project.proofmark(ACCEPT).exits(1);
    reopen(&project);
    forge(&project, FIRST_LEG, |record| record["leg"]["company"]["intruders"] = json!(["x (7)"]));
    assert!(verified(&project, 1)["reason"].as_str().unwrap().contains("SIGABRT"));
}

#[test]
fn a_wrong_token_under_the_profiler_fails_the_series() {
    let project = project();
    stage(&project, "wrong", 7);
    profile(&project).exits(1).says(WRONG);
}

#[test]
fn a_failure_outlives_its_folder_and_shows_beside_every_later_attempt() {
    let project = project();
    stage(&project, "dies", 1);
    project.proofmark(ACCEPT).exits(1);
    project.write("target/subject", "");
    std::fs::remove_dir_all(project.path("target/run")).unwrap();
    project.proofmark(ACCEPT).exits(1).says("Earlier attempts").says("SIGABRT");
    let earlier = &verified(&project, 1)["earlier"][0];
    assert_eq!([&earlier["folder"], &earlier["verdict"]], ["target/run", "NOT_ACCEPTED"]);
    project.proofmark("report target/run").exits(0);
    assert!(project.read("target/run/report.html").contains("Earlier attempts"));
    project.proofmark("accept campaign.md").exits(1).says("SIGABRT");
    assert_eq!(starts(&project).len(), GATE_STARTS + 1);
}
