use proofmark_protocol::{Action, Event, FinishReason, Problem};

use crate::evidence::{Answer, Evidence, Stop};
use crate::judge::fixtures::Wanted::{Broken, Guard, Holds, Pending};
use crate::judge::fixtures::{check, claimed, id};
use crate::judge::rules::Cause;
use crate::plan::{Adapter, Compare, Rule, Work};

fn healthy() -> Evidence {
    claimed(Rule::Exact(Compare::Tokens), &["a", "b"])
}

fn stop(evidence: &mut Evidence, stop: Stop) {
    evidence.observation_mut("b").outcome = Err(stop);
}

fn count(evidence: &mut Evidence, replays: u64, eager_steps: u64) {
    let counters = [("graph_replays".into(), replays), ("eager_steps".into(), eager_steps)];
    evidence.answer_mut("b").summary.counters = counters.into();
}

#[test]
fn each_way_of_giving_no_answer_has_its_own_cause() {
    check(
        healthy,
        &[
            (
                |e| stop(e, Stop::TimedOut),
                Broken(Cause::Timeout, "`b`: the engine did not answer in time"),
            ),
            (|e| stop(e, Stop::Crashed("SIGSEGV".into())), Broken(Cause::Crash, "`b`: SIGSEGV")),
            (
                |e| stop(e, Stop::Reported(Problem::failed("no memory"))),
                Broken(Cause::Crash, "no memory"),
            ),
            (|e| stop(e, Stop::Reported(Problem::bad_input("no flag"))), Guard("no flag")),
            (|e| stop(e, Stop::Reported(Problem::absent("no GPU"))), Pending("no GPU")),
            (
                |e| stop(e, Stop::Reported(Problem::lacks("ops", ""))),
                Broken(Cause::Lacks("ops".into()), "lacks"),
            ),
            (|e| e.observation_mut("b").identity = None, Guard("`b` has no handshake")),
            (
                |e| e.observation_mut("b").outcome = Ok(Answer::Ops(Vec::new())),
                Guard("`b` ran no job"),
            ),
            (|e| drop(e.plan.trials.remove(&id("b"))), Guard("the plan has no trial `b`")),
            (|e| e.trial_mut("b").work = Work::Ops, Guard("`b` has no workload")),
            (|e| e.plan.workloads.clear(), Guard("has no workload")),
        ],
    );
}

#[test]
fn each_request_is_answered_once_for_its_own_prompt_with_all_of_its_tokens() {
    check(
        healthy,
        &[
            (
                |e| drop(e.answer_mut("b").completions.pop()),
                Guard("has 2 requests, and the answers are to [0]"),
            ),
            (|e| e.completion_mut("b", 1).index = 0, Guard("the answers are to [0, 0]")),
            (
                |e| e.completion_mut("b", 1).prompt_ids[0] = 8,
                Guard("changed the prompt of request 1"),
            ),
            (
                |e| e.completion_mut("b", 1).output_ids.truncate(3),
                Guard("request 1 ended after 3 tokens"),
            ),
            (
                |e| e.completion_mut("b", 1).finish_reason = FinishReason::Stop,
                Guard("request 1 ended after 4"),
            ),
            (|e| e.completion_mut("b", 0).logprobs.clear(), Guard("request 0 ended after")),
            (
                |e| {
                    e.completion_mut("b", 0).logprobs.clear();
                    e.install("b", "x", Adapter::Proofmark)
                },
                Guard("request 0"),
            ),
            (
                |e| {
                    e.completion_mut("b", 0).logprobs.clear();
                    e.install("b", "x", Adapter::Protocol)
                },
                Holds(""),
            ),
        ],
    );
}

#[test]
fn a_request_that_a_scenario_cancels_must_end_early_and_say_so() {
    let cancelled = || {
        let mut evidence = healthy();
        evidence.workload_mut().events.push(Event { step: 2, action: Action::Cancel(1) });
        for name in ["a", "b"] {
            evidence.completion_mut(name, 1).output_ids.truncate(3);
            evidence.completion_mut(name, 1).finish_reason = FinishReason::Cancelled;
            evidence.answer_mut(name).summary.steps[2].live = 1;
        }
        evidence
    };
    check(
        cancelled,
        &[
            (|_| {}, Holds("at 7 positions")),
            (
                |e| e.completion_mut("b", 1).finish_reason = FinishReason::Length,
                Guard("request 1 ended after 3"),
            ),
            (|e| e.completion_mut("b", 1).output_ids.push(5), Guard("request 1 ended after 4")),
            (|e| e.workload_mut().events.clear(), Guard("request 1 ended after 3")),
        ],
    );
}

#[test]
fn both_the_steps_and_the_verifiers_clock_must_show_the_concurrency() {
    check(
        healthy,
        &[
            (
                |e| e.answer_mut("b").summary.steps[0].live = 3,
                Guard("concurrency 2, and its widest step had 3"),
            ),
            (
                |e| e.answer_mut("b").summary.steps[0].live = 1,
                Guard("do not add up to its 6 decoded tokens"),
            ),
            (|e| e.answer_mut("b").overlap = Some(1), Guard("at most 1 overlapped")),
            (|e| e.answer_mut("b").overlap = None, Holds("")),
            (|e| e.answer_mut("b").summary.steps.clear(), Guard("its widest step had 0")),
            (
                |e| {
                    e.answer_mut("b").summary.steps.clear();
                    e.install("b", "x", Adapter::Proofmark)
                },
                Guard("its widest step had 0"),
            ),
            (
                |e| {
                    e.answer_mut("b").summary.steps.clear();
                    e.install("b", "x", Adapter::Protocol)
                },
                Holds(""),
            ),
            (
                |e| {
                    e.answer_mut("b").summary.steps.clear();
                    e.trial_mut("b").served = true
                },
                Holds(""),
            ),
            (
                |e| {
                    e.answer_mut("b").summary.steps.clear();
                    e.trial_mut("b").served = true;
                    e.answer_mut("b").overlap = None
                },
                Guard("overlapped"),
            ),
            (
                |e| {
                    e.answer_mut("b").summary.steps[0].live = 3;
                    e.trial_mut("b").served = true
                },
                Guard("widest step had 3"),
            ),
        ],
    );
}

#[test]
fn with_graphs_every_step_is_a_replay_and_without_them_none_is() {
    check(
        healthy,
        &[
            (|e| count(e, 2, 1), Guard("has graphs on, with 2 replays and 1 eager steps of 3")),
            (|e| count(e, 4, 0), Guard("with 4 replays")),
            (
                |e| {
                    e.add_trial("b", 1);
                    count(e, 5, 1)
                },
                Guard("with 5 replays and 1 eager"),
            ),
            (|e| e.resolve("b", "graph", "off"), Guard("has graphs off, with 3 replays")),
            (
                |e| {
                    e.resolve("b", "graph", "off");
                    count(e, 0, 3)
                },
                Holds(""),
            ),
            (
                |e| {
                    e.resolve("b", "graph", "off");
                    count(e, 0, 2)
                },
                Guard("0 replays and 2 eager"),
            ),
        ],
    );
}

#[test]
fn a_wrong_answer_is_the_engines_failure_even_where_a_guard_finds_it() {
    let is_failure = |edit: fn(&mut Evidence)| {
        let mut evidence = claimed(Rule::Exact(Compare::Tokens), &["a", "a (repeated)", "b"]);
        evidence.install("a", "x", Adapter::Protocol);
        evidence.install("a (repeated)", "x", Adapter::Protocol);
        edit(&mut evidence);
        evidence.judge().engine_failure(&evidence.plan.claims[0], &evidence.shipped).is_some()
    };
    assert!(is_failure(|e| e.completion_mut("b", 0).output_ids[0] = 5));
    assert!(is_failure(|e| e.completion_mut("a (repeated)", 0).output_ids[0] = 5));
    assert!(is_failure(|e| drop(e.answer_mut("b").completions.pop())));
    assert!(is_failure(|e| stop(e, Stop::TimedOut)));
    assert!(!is_failure(|_| {}));
    assert!(!is_failure(|e| e.resolve("b", "backend", "hip")));
    assert!(!is_failure(|e| stop(e, Stop::Reported(Problem::lacks("ops", "")))));
}
