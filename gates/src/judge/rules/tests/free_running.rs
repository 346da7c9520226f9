use super::fails;
use crate::evidence::{Evidence, ReferenceDraw, Status};
use crate::judge::fixtures::Wanted::{Guard, Holds, Pending};
use crate::judge::fixtures::{OUTPUT_TOKENS, check, claimed, id, token};
use crate::plan::Assertion::WrongChoice;
use crate::plan::{Adapter, Corruption, Rule};

const FORCED: &str = "a (forced by o)";
const RETRACED: &str = "a (forced on its own tokens)";
const BESIDE: &str = "a (free beside o)";

fn greedy() -> Evidence {
    claimed(Rule::FreeRunning, &[FORCED, RETRACED, "a"])
}

/// Request 1 samples, and draws the oracle's tokens.
fn sampled() -> Evidence {
    let mut evidence = greedy();
    evidence.workload_mut().requests[1].temperature = Some(1.0);
    let draw = |at| ReferenceDraw { tokens: vec![9, token(1, at, 0)], logprob: Some(-1.0) };
    evidence.answer_mut(RETRACED).draws.insert(1, (0..OUTPUT_TOKENS).map(draw).collect());
    evidence
}

fn draw(evidence: &mut Evidence) -> &mut ReferenceDraw {
    &mut evidence.answer_mut(RETRACED).draws.get_mut(&1).unwrap()[2]
}

/// The free run emits token 5 at a position of request 1, and is then forced on it.
fn emit(evidence: &mut Evidence, position: usize) {
    evidence.completion_mut("a", 1).output_ids[position] = 5;
    evidence.completion_mut(RETRACED, 1).output_ids[position] = 5;
}

/// The same, where both forced runs also make it their top choice.
fn prefer(evidence: &mut Evidence, position: usize) {
    emit(evidence, position);
    evidence.completion_mut(RETRACED, 1).top_ids[position] = 5;
    evidence.completion_mut(FORCED, 1).top_ids[position] = 5;
}

#[test]
fn a_greedy_token_is_the_top_choice_before_and_after_the_run_leaves_the_oracle() {
    check(
        greedy,
        &[
            (|_| {}, Holds("8 greedy tokens are the engine's top choices")),
            (|e| prefer(e, 1), Holds("8 greedy")),
            (
                |e| emit(e, 2),
                fails(
                    WrongChoice,
                    "`a`, request 1, position 2: it chose 5, and its top choice is 1200 in `a (forced by o)`",
                ),
            ),
            (
                |e| {
                    prefer(e, 1);
                    emit(e, 3)
                },
                fails(
                    WrongChoice,
                    "position 3: it chose 5, and its top choice is 1300 when it is forced",
                ),
            ),
            (
                |e| {
                    prefer(e, 1);
                    e.completion_mut(FORCED, 1).top_ids[2] = 6
                },
                Holds(""),
            ),
            (
                |e| e.completion_mut("a", 0).logprobs[3] = -2.0,
                fails(WrongChoice, "reported the log-probability -2, and 300 has -1"),
            ),
            (
                |e| e.completion_mut(RETRACED, 0).output_ids[1] = 5,
                fails(WrongChoice, "was forced on another token"),
            ),
        ],
    );
}

#[test]
fn an_engine_that_calls_any_forced_token_its_top_choice_is_caught_beside_the_oracle() {
    let edit = |evidence: &mut Evidence| {
        emit(evidence, 1);
        evidence.completion_mut(RETRACED, 1).top_ids[1] = 5;
    };
    check(greedy, &[(edit, fails(WrongChoice, "in `a (forced by o)`"))]);
}

#[test]
fn a_run_is_compared_only_with_its_own_forced_trials() {
    let edit = |evidence: &mut Evidence| {
        evidence.add_trial("b (forced by o)", 2);
        evidence.completion_mut("b (forced by o)", 0).top_ids[0] = 5;
        evidence.plan.claims[0].trials.insert(0, id("b (forced by o)"));
    };
    check(greedy, &[(edit, Holds("8 greedy"))]);
}

#[test]
fn a_sampled_token_is_the_reference_samplers_and_carries_its_rows_log_probability() {
    check(
        sampled,
        &[
            (
                |_| {},
                Holds(
                    "4 greedy tokens are the engine's top choices; 4 sampled tokens are the reference sampler's",
                ),
            ),
            (
                |e| {
                    emit(e, 2);
                    draw(e).tokens = vec![5]
                },
                Holds("4 sampled"),
            ),
            (
                |e| emit(e, 2),
                fails(WrongChoice, "position 2: it drew 5, and the reference sampler draws 9"),
            ),
            (|e| draw(e).tokens.clear(), fails(WrongChoice, "draws nothing")),
            (|e| draw(e).logprob = Some(-1.0009), Holds("")),
            (
                |e| draw(e).logprob = Some(-1.0011),
                fails(WrongChoice, "-1 is not that of 1200 in its logits"),
            ),
            (|e| draw(e).logprob = None, fails(WrongChoice, "in its logits")),
            (
                |e| e.completion_mut("a", 1).logprobs[0] = -0.5,
                fails(WrongChoice, "reported the log-probability -0.5"),
            ),
            (
                |e| e.answer_mut(RETRACED).draws.clear(),
                Guard("does not score every token of request 1"),
            ),
        ],
    );
}

#[test]
fn every_token_must_have_been_retraced() {
    let retokenize = |evidence: &mut Evidence, trial| {
        evidence.workload_mut().requests[0].prompt_ids = None;
        evidence.completion_mut(trial, 0).prompt_ids.clear();
        evidence.finding()
    };
    Guard("differ in prompt 0").assert(&retokenize(&mut greedy(), FORCED));
    Guard("does not score every token of request 0").assert(&retokenize(&mut greedy(), RETRACED));
    check(
        greedy,
        &[
            (
                |e| e.completion_mut(RETRACED, 0).top_ids.truncate(3),
                Guard("does not score every token of request 0"),
            ),
            (
                |e| e.completion_mut(RETRACED, 1).probes.0.clear(),
                Guard("does not score every token of request 1"),
            ),
            (|e| e.answer_mut(RETRACED).overlap = Some(1), Guard("overlapped")),
            (|e| e.answer_mut("a").overlap = Some(1), Guard("overlapped")),
            (|e| drop(e.shipped.trials.remove(&id(RETRACED))), Pending("own tokens)` was not run")),
            (
                |e| {
                    e.shipped.trials.remove(&id(RETRACED));
                    e.hello_mut("a").capabilities.clear()
                },
                Pending("was not run"),
            ),
            (|e| e.oracles.clear(), Pending("is not captured")),
            (|e| e.plan.claims[0].trials.truncate(2), Guard("no run chose a token")),
        ],
    );
}

#[test]
fn only_an_engine_that_cannot_be_forced_is_left_to_the_prefix_rule() {
    let beside = || claimed(Rule::FreeRunning, &[RETRACED, BESIDE]);
    let server = || {
        let mut evidence = claimed(Rule::FreeRunning, &[BESIDE]);
        evidence.install(BESIDE, "x", Adapter::Vllm);
        evidence.hello_mut(BESIDE).capabilities.clear();
        evidence
    };
    let near_tie =
        |evidence: &mut Evidence| evidence.completion_mut(BESIDE, 0).output_ids[1] = token(0, 1, 1);
    check(
        beside,
        &[(|_| {}, Holds("8 greedy")), (near_tie, fails(WrongChoice, "when it is forced"))],
    );
    check(
        server,
        &[
            (near_tie, Holds("6 tokens of an engine that cannot be forced")),
            (|e| e.completion_mut(BESIDE, 0).output_ids[1] = 5, fails(WrongChoice, "no near-tie")),
        ],
    );
}

#[test]
fn a_trial_beside_a_pin_that_is_not_captured_is_not_asked_for() {
    let edit = |evidence: &mut Evidence| {
        evidence.oracles.clear();
        evidence.shipped.trials.clear();
    };
    check(|| claimed(Rule::FreeRunning, &[BESIDE]), &[(edit, Pending("is not captured"))]);
}

#[test]
fn an_added_claim_catches_its_corruption_though_a_neighbouring_token_is_a_near_tie() {
    let mut evidence = claimed(Rule::FreeRunning, &[BESIDE]);
    evidence.hello_mut(BESIDE).capabilities.clear();
    let pinned = evidence.pinned_mut();
    pinned.pin.truth.top_ids[1] = token(0, 0, 0) ^ 1;
    evidence.plan.claims[0].added = true;
    evidence.plan.claims[0].corruptions = vec![Corruption::SwappedToken];
    assert_eq!(evidence.verdicts()[0].status, Status::Pass);
}
