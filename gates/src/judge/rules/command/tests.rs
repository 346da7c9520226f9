//! The command rule on made-up runs of a check that prints `good` or `bad`.

use serde_json::{Value, json};

use super::*;
use crate::evidence::Evidence;
use crate::judge::verdict::tests::evidence;

const ANSWER: &str = "/shipped/trials/main/outcome/Ok/command";
const LACKING: &str = "it lacks the capability `x`: sorry";

fn run(exit_code: i32, output: &str) -> Value {
    json!({"exit_code": exit_code, "output": output})
}

/// A run, beside dead engines of status 0, 1 and 2 that got `dead`.
fn beside(mut answer: Value, dead: [Value; 3]) -> Value {
    let [zero, one, two] = dead.map(|run| json!({"Ok": run}));
    answer["dead_engines"] = json!({"0": zero, "1": one, "2": two});
    answer
}

fn careful() -> [Value; 3] {
    [(); 3].map(|()| run(9, "it died"))
}

fn naive() -> [Value; 3] {
    [run(9, "it died"), run(9, "it died"), run(1, "bad")]
}

fn finding(evidence: Evidence) -> Finding {
    evidence.judge().check(&evidence.plan.claims[0], &evidence.shipped)
}

fn judged(mut answer: Value, strict: bool) -> Finding {
    if let Some(dead) = answer.get_mut("dead_engines").filter(|_| !strict) {
        dead.as_object_mut().unwrap().remove("0");
    }
    finding(evidence([
        ("/plan/safeguards", json!(["dead-engine"])),
        ("/plan/strict_commands", json!(strict)),
        (ANSWER, answer),
    ]))
}

#[track_caller]
fn assert_broken(finding: Finding, cause: Cause, words: &str) {
    let is_so =
        matches!(&finding, Finding::Broken(found, why) if *found == cause && why.contains(words));
    assert!(is_so, "{finding:?}");
}

#[track_caller]
fn assert_pending(finding: Finding, words: &str) {
    assert!(matches!(&finding, Finding::Pending(why) if why.contains(words)), "{finding:?}");
}

const ASSERTION: Cause = Cause::Assertion(Assertion::CommandFailed);

#[test]
fn the_exit_code_and_the_output_must_agree() {
    let old = |answer| finding(evidence([(ANSWER, answer)]));
    assert_eq!(old(run(0, "first\n all good \nlast")), Finding::Holds("all good".into()));
    assert_broken(old(run(0, "good\nbad")), Cause::Guard, "exited 0 after printing: bad");
    assert_broken(old(run(0, "")), Cause::Guard, "without printing `good`");
    assert_broken(old(run(3, "too bad")), ASSERTION, "too bad");
    assert_broken(old(run(1, "good\npanic\n")), Cause::Crash, "assertion: panic");
    assert_broken(old(json!({"exit_code": null, "output": "bad"})), Cause::Crash, "bad");
    assert_eq!(old(run(3, LACKING)), Finding::Pending(LACKING.into()));
    let ops = ("/plan/trials/main/work", json!("ops"));
    assert_broken(finding(evidence([ops])), Cause::Guard, "ran no command");
}

#[test]
fn a_finding_needs_a_run_on_every_dead_engine() {
    for answer in [run(0, "good"), run(1, "bad"), run(3, LACKING)] {
        assert_pending(judged(answer, false), "did not run on a dead engine");
    }
    let with_second = |second: Value, strict| {
        let mut answer = run(0, "good");
        answer["dead_engines"] = json!({"1": {"Ok": run(9, "")}, "2": {"Err": second}});
        judged(answer, strict)
    };
    assert_eq!(with_second(json!("timed_out"), false), Finding::Holds("good".into()));
    assert_pending(with_second(json!("timed_out"), true), "did not run on a dead engine");
    assert_pending(with_second(json!({"crashed": ""}), false), "did not run on a dead engine");
    assert_broken(judged(run(9, "panic"), false), Cause::Crash, "panic");
    assert_pending(judged(run(3, "no GPU"), false), "no GPU");
}

#[test]
fn a_check_that_passes_without_an_engine_fails() {
    let passing = |dead, strict| judged(beside(run(0, "good"), dead), strict);
    let always = [(); 3].map(|()| run(0, "good"));
    assert_broken(passing(always, false), Cause::Guard, "also passes");
    let once = || [run(9, ""), run(9, ""), run(0, "good")];
    assert_eq!(passing(once(), false), Finding::Holds("good".into()));
    assert_broken(passing(once(), true), Cause::Guard, "also passes");
}

#[test]
fn only_a_strict_project_refuses_a_naive_check() {
    let passing = |dead, strict| judged(beside(run(0, "good"), dead), strict);
    assert_eq!(passing(naive(), false), Finding::Holds("good".into()));
    assert_eq!(passing(careful(), true), Finding::Holds("good".into()));
    assert_broken(passing(naive(), true), Cause::Guard, "an engine that exits 2 at once");
}

#[test]
fn a_naive_checks_failure_counts_only_if_the_engine_was_seen_to_run() {
    assert_broken(judged(beside(run(1, "bad"), careful()), false), ASSERTION, "bad");
    assert_pending(judged(beside(run(1, "bad"), naive()), false), "nothing shows");
    let watched = |again: Value, starts: usize, exit_statuses: &[u8]| {
        let mut answer = beside(run(1, "bad"), naive());
        answer["watched"] =
            json!({"run": {"Ok": again}, "starts": starts, "exit_statuses": exit_statuses});
        judged(answer, false)
    };
    assert_broken(watched(run(1, "bad"), 2, &[0, 0]), ASSERTION, "bad");
    assert_broken(watched(run(1, "bad"), 2, &[0, 139]), Cause::Crash, "status 139");
    assert_pending(watched(run(1, "bad"), 0, &[]), "did not start");
    assert_pending(watched(run(1, "bad"), 2, &[0]), "exit was not seen");
    assert_pending(watched(run(0, "good"), 1, &[0]), "did not fail again");
}

#[test]
fn only_a_failure_that_a_dead_engine_would_give_is_watched() {
    let evidence = evidence([]);
    let script = evidence.plan.trials.values().next().unwrap().script().unwrap();
    let answers = [
        beside(run(1, "bad"), naive()),
        beside(run(1, "bad"), careful()),
        beside(run(0, "good"), naive()),
    ];
    let needs = |answer| needs_watching(script, &serde_json::from_value(answer).unwrap());
    assert_eq!(answers.map(needs), [true, false, false]);
}

#[test]
fn a_lack_counts_unless_a_dead_engine_gets_one_too() {
    let lacking = |dead| judged(beside(run(3, LACKING), dead), false);
    assert_broken(lacking(careful()), Cause::Lacks("x".into()), LACKING);
    assert_broken(lacking([run(9, ""), run(9, ""), run(3, LACKING)]), Cause::Crash, "too");
}

#[test]
fn a_command_vouches_for_no_device() {
    let placed = |pointer, value| {
        finding(evidence([("/plan/safeguards", json!(["command-device"])), (pointer, value)]))
    };
    assert_eq!(placed("/plan/backend", json!("cpu")), Finding::Holds("good".into()));
    assert!(placed("/plan/backend", json!("hip")).detail().contains("saw no device"));
    assert!(placed("/plan/runtime", json!("fake")).detail().contains("on the runtime `fake`"));
    let released = evidence([("/plan/backend", json!("hip"))]);
    assert_eq!(finding(released), Finding::Holds("good".into()));
}
