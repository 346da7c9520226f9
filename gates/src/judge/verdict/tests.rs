//! Verdicts and receipts on made-up evidence: two command checks, `main` and `other`.

use proofmark_protocol::Digest;
use serde_json::{Value, json};

use super::*;
use crate::judge::receipt::Statement;
use crate::judge::red::inputs;

pub fn seen(exit_code: i32, output: &str) -> Value {
    json!({"identity": null, "fired": true, "outcome": {"Ok": {"command": {"exit_code": exit_code, "output": output}}}})
}

fn series(trials: Value) -> Value {
    json!({"backend": "cpu", "build": Digest::of("build"), "trials": trials})
}

fn passing() -> Value {
    let trial = json!({"settings": {}, "work": {"command": {"run": ["x"], "passes": "good", "fails": "bad"}}});
    let claim = |id| {
        let kills = json!([
            {"mutant": id, "symptom": "assertion", "runnable": true},
            {"mutant": "gpu", "symptom": "assertion", "runnable": false},
        ]);
        json!({"id": id, "says": "", "rule": "command", "trials": [id], "kills": kills})
    };
    let good = series(json!({"main": seen(0, "good"), "other": seen(0, "good")}));
    json!({
        "format": 1, "command": "proofmark", "oracles": {}, "red": {},
        "engine_binary": Digest::of("binary"), "catalogue": Digest::of("catalogue"),
        "plan": {
            "spec": "s.md", "digest": Digest::of("spec"), "backend": "cpu", "architectures": [], "timeout_s": 1,
            "model": {"source": "", "files": {"config.json": Digest::of("model")}}, "workloads": {}, "oracles": {},
            "benches": [], "trials": {"main": trial, "other": trial}, "claims": [claim("main"), claim("other")],
        },
        "shipped": good, "control": good,
        "mutants": {
            "main": {"Ok": series(json!({"main": seen(1, "bad"), "other": seen(0, "good")}))},
            "other": {"Ok": series(json!({"other": seen(1, "bad")}))},
        },
    })
}

const MUTANT: &str = "/mutants/main/Ok/trials/main";
const SYMPTOM: &str = "/plan/claims/0/kills/0/symptom";

/// The passing evidence, with values set at these JSON pointers.
pub fn evidence<const N: usize>(edits: [(&str, Value); N]) -> Evidence {
    let mut value = passing();
    for (pointer, new) in edits {
        let (parent, key) = pointer.rsplit_once('/').unwrap();
        value.pointer_mut(parent).unwrap()[key] = new;
    }
    serde_json::from_value(value).unwrap()
}

#[track_caller]
fn judged<const N: usize>(edits: [(&str, Value); N], status: Status, words: &str) -> Verdict {
    let verdict = evidence(edits).verdicts().remove(0);
    assert!(verdict.status == status && verdict.detail.contains(words), "{verdict:#?}");
    verdict
}

#[test]
fn a_claim_passes_only_on_its_own_check() {
    let verdict = judged([], Status::Pass, "good");
    assert_eq!(verdict.mutants["main"].status(), Status::Pass);
    assert_eq!(
        verdict.mutants.values().map(|fate| fate.outcome).collect::<Vec<_>>(),
        [Outcome::NotRun, Outcome::Killed]
    );
    assert!(
        judged([("/shipped/trials/main", seen(1, "bad"))], Status::Fail, "bad").mutants.is_empty()
    );
    judged([("/shipped/trials/main", seen(3, "no GPU"))], Status::Pending, "no GPU");
    judged([("/shipped/trials", json!({}))], Status::Pending, "was not run");
}

#[test]
fn every_other_fate_of_a_mutant_denies_the_pass() {
    let timed_out = json!({"identity": null, "fired": true, "outcome": {"Err": "timed_out"}});
    let outcome = |verdict: Verdict| verdict.mutants["main"].outcome;
    for (observation, words, caught) in [
        (seen(0, "good"), "survived", false),
        (seen(9, "panic"), "crashed", true),
        (seen(0, "0 tests"), "killed by another check", true),
        (timed_out.clone(), "timed out", true),
    ] {
        assert_eq!(outcome(judged([(MUTANT, observation)], Status::Fail, words)).caught(), caught);
    }
    let only_other = [(MUTANT, seen(0, "good")), ("/mutants/main/Ok/trials/other", seen(1, "bad"))];
    judged(only_other, Status::Fail, "only `other` caught it");
    judged([(&format!("{MUTANT}/fired"), json!(false))], Status::Fail, "never fired");
    judged([("/mutants/main", json!({"Err": "no anchor"}))], Status::Fail, "invalid: no anchor");
    judged([(MUTANT, seen(3, "no GPU"))], Status::Pending, "not run: no GPU");
    judged([("/mutants", json!({}))], Status::Pending, "not run");
    judged([("/plan/claims/0/kills/0/runnable", json!(false))], Status::Fail, "no mutant shows");

    judged([(SYMPTOM, json!("hang")), (MUTANT, timed_out)], Status::Pass, "good");
    judged(
        [(SYMPTOM, json!({"crash": "panic"})), (MUTANT, seen(9, "panic"))],
        Status::Pass,
        "good",
    );
    judged(
        [(SYMPTOM, json!({"crash": "panic"})), (MUTANT, seen(9, "no disk"))],
        Status::Fail,
        "crashed",
    );
}

#[test]
fn a_kill_needs_a_control_that_matches() {
    judged([("/control", Value::Null)], Status::Pending, "no control run");
    judged([("/control/trials/main", seen(1, "bad"))], Status::Fail, "woven build differs");
    judged([("/control", Value::Null), (MUTANT, seen(0, "good"))], Status::Fail, "survived");
}

#[test]
fn a_red_record_must_be_current_and_red() {
    let red = || {
        (
            "/plan/claims/0/red",
            json!({"kind": "regression", "reason": "command-failed", "before": "a"}),
        )
    };
    let current = evidence([]);
    let record = |before: &str, observation| {
        let inputs = inputs(&current.judge(), &current.plan.claims[0]);
        let series = series(json!({"main": observation}));
        (
            "/red/main",
            json!({"format": 1, "spec": "", "claim": "", "before": before, "inputs": inputs, "series": series}),
        )
    };
    judged([red()], Status::Pending, "no red-before record");
    assert_eq!(
        judged([red(), record("a", seen(1, "bad"))], Status::Pass, "good").red.unwrap(),
        "bad"
    );
    judged([red(), record("b", seen(1, "bad"))], Status::Pending, "has changed");
    judged([red(), record("a", seen(0, "good"))], Status::Fail, "already passed");
    judged([red(), record("a", seen(1, "set-up"))], Status::Fail, "not by the declared");
}

#[test]
fn todays_dead_engines_speak_for_a_released_red_record() {
    let current = evidence([]);
    let record = json!({
        "format": 1, "spec": "", "claim": "", "before": "a", "series": series(json!({"main": seen(1, "bad")})),
        "inputs": inputs(&current.judge(), &current.plan.claims[0]),
    });
    let dead = |output| {
        let run = json!({"Ok": {"exit_code": 1, "output": output}});
        json!({"1": run, "2": run})
    };
    let red = json!({"kind": "regression", "reason": "command-failed", "before": "a"});
    for (output, status, words) in
        [("it died", Status::Pass, "good"), ("bad", Status::Pending, "red s.md --claim main")]
    {
        let edits = [
            ("/plan/safeguards", json!(["dead-engine"])),
            ("/plan/claims/0/red", red.clone()),
            ("/red/main", record.clone()),
            ("/shipped/trials/main/outcome/Ok/command/dead_engines", dead(output)),
            ("/mutants/main/Ok/trials/main/outcome/Ok/command/dead_engines", dead("it died")),
        ];
        judged(edits, status, words);
    }
}

#[test]
fn a_review_must_be_of_this_build_and_of_every_mutant() {
    let status = |build: &str, killed: Value| {
        let review = json!({
            "format": 1, "reviewer": "r", "build": Digest::of(build), "catalogue": Digest::of("catalogue"),
            "backend": "cpu", "places": [], "killed": killed,
        });
        evidence([("/plan/review", json!(true)), ("/reviews", json!([review]))]).verdicts()[2]
            .status
    };
    assert_eq!(status("build", json!({"main": true, "other": true})), Status::Pass);
    assert_eq!(status("older", json!({"main": true, "other": true})), Status::Pending);
    assert_eq!(status("build", json!({"main": true})), Status::Pending);
    assert_eq!(
        status("build", json!({"main": true, "other": true, "patch:mine": false})),
        Status::Pending
    );
}

#[test]
fn statuses_have_the_contracts_words_and_codes() {
    let all = [Status::Pass, Status::Fail, Status::Pending];
    assert_eq!(
        all.map(|status| format!("{status} {}", status.exit_code())),
        ["PASS 0", "FAIL 1", "PENDING 3"]
    );
    assert_eq!(
        [&all[..1], &all, &[]].map(|some| Status::worst(some.to_vec())),
        [Status::Pass, Status::Fail, Status::Fail]
    );
}

pub fn issue(evidence: &Evidence) -> Result<Statement, String> {
    Statement::issue(
        evidence,
        evidence.verdicts(),
        Digest::of(serde_json::to_string(evidence).unwrap() + "\n"),
    )
}

#[test]
fn a_receipt_needs_passes_a_commit_and_distinct_prompts() {
    assert!(issue(&evidence([(MUTANT, seen(0, "good"))])).unwrap_err().contains("not every claim"));
    assert_eq!(issue(&evidence([("/uncommitted", json!("dirty"))])).unwrap_err(), "dirty");
    let at_concurrency = |concurrency: usize| {
        let completion = |length| json!({"index": 0, "prompt_ids": vec![1; length], "output_ids": [], "text": "", "finish_reason": "length", "logprobs": []});
        let job = json!({"completions": ([1, 2, 2].map(completion)), "summary": {"counters": {}, "steps": []}});
        issue(&evidence([
            (
                "/plan/trials/run",
                json!({"settings": {}, "work": {"job": {"workload": "w", "concurrency": concurrency}}}),
            ),
            (
                "/shipped/trials/run",
                json!({"identity": null, "fired": false, "outcome": {"Ok": {"job": job}}}),
            ),
        ]))
    };
    assert_eq!(
        [1, 2, 3].map(|concurrency| at_concurrency(concurrency).is_ok()),
        [true, true, false]
    );
}

#[test]
fn a_crash_shows_that_a_check_can_fail_only_if_not_crashing_is_the_claim() {
    let crashing = |must_not_crash: bool| {
        [
            ("/plan/safeguards", json!(["own-assertion"])),
            ("/plan/claims/0/must_not_crash", json!(must_not_crash)),
            (SYMPTOM, json!({"crash": "panic"})),
            (MUTANT, seen(9, "panic")),
        ]
    };
    judged(crashing(false), Status::Pending, "it has no mutants, or they only crash or hang");
    judged(crashing(true), Status::Pass, "good");
}
