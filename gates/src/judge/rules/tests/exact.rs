use proofmark_protocol::{FinishReason, StepState};

use super::fails;
use crate::evidence::Evidence;
use crate::judge::fixtures::Wanted::{Guard, Holds, Pending};
use crate::judge::fixtures::{check, claimed, id};
use crate::plan::Assertion::{LogitsDiffer, StateDiffers, TokensDiffer};
use crate::plan::{Adapter, Compare, Rule};

fn exact(compare: Compare) -> Evidence {
    claimed(Rule::Exact(compare), &["a", "b", "c"])
}

fn with_states() -> Evidence {
    let mut evidence = exact(Compare::State);
    for name in ["a", "b", "c"] {
        for step in &mut evidence.answer_mut(name).summary.steps {
            step.state =
                Some(StepState { cache: "k".into(), metadata: "m".into(), dirty_padding: 0 });
        }
    }
    evidence
}

fn state<'e>(evidence: &'e mut Evidence, name: &str) -> &'e mut StepState {
    evidence.answer_mut(name).summary.steps[2].state.as_mut().unwrap()
}

fn end_early(evidence: &mut Evidence, name: &str, error: Option<&str>) {
    let completion = evidence.completion_mut(name, 1);
    completion.output_ids.truncate(2);
    completion.finish_reason = FinishReason::Error;
    completion.error = error.map(Into::into);
}

#[test]
fn every_run_must_give_the_tokens_of_the_first() {
    check(
        || exact(Compare::Tokens),
        &[
            (|_| {}, Holds("same tokens at 8 positions in 3 runs")),
            (
                |e| e.completion_mut("c", 1).output_ids[3] = 5,
                fails(TokensDiffer, "`a` and `c`, request 1: tokens 1300 and 5 at position 3"),
            ),
            (
                |e| end_early(e, "b", Some("NaN")),
                fails(TokensDiffer, "token 1200 at position 2, against: NaN"),
            ),
            (
                |e| end_early(e, "a", Some("NaN")),
                fails(TokensDiffer, "token 1200 at position 2, against: NaN"),
            ),
            (|e| end_early(e, "b", None), Guard("request 1 ended after 2 tokens")),
            (|e| e.completion_mut("b", 0).digests.clear(), Holds("same tokens")),
            (|e| e.completion_mut("b", 0).logprobs[1] = -9.0, Holds("same tokens")),
            (|e| e.plan.claims[0].trials.truncate(1), Guard("nothing to compare with")),
            (|e| e.plan.claims[0].trials.truncate(2), Holds("in 2 runs")),
            (|e| e.plan.claims[0].trials.clear(), Guard("has no trial")),
            (|e| drop(e.shipped.trials.remove(&id("c"))), Pending("the trial `c` was not run")),
        ],
    );
}

#[test]
fn runs_of_one_text_must_have_tokenized_it_alike() {
    let edit = |evidence: &mut Evidence| {
        evidence.workload_mut().requests[1].prompt_ids = None;
        evidence.completion_mut("b", 1).prompt_ids.push(1);
    };
    check(|| exact(Compare::Tokens), &[(edit, Guard("`b` changed prompt 1"))]);
}

#[test]
fn log_probabilities_and_logits_are_compared_bit_for_bit_and_must_be_there() {
    check(
        || exact(Compare::Logprobs),
        &[
            (|e| e.completion_mut("b", 0).digests.clear(), Holds("same log-probability bits")),
            (
                |e| e.completion_mut("b", 0).logprobs[2] = (-1f32).next_down(),
                fails(LogitsDiffer, "at position 2"),
            ),
            (
                |e| {
                    ["a", "b", "c"].iter().for_each(|name| e.install(name, "x", Adapter::Protocol));
                    e.completion_mut("c", 0).logprobs.clear()
                },
                Guard("`c` lacks log-probabilities"),
            ),
        ],
    );
    check(
        || exact(Compare::Logits),
        &[
            (|_| {}, Holds("same logit bits")),
            (
                |e| e.completion_mut("c", 1).digests[1] = "x".into(),
                fails(LogitsDiffer, "request 1: the logits differ at position 1"),
            ),
            (|e| e.completion_mut("c", 1).digests.truncate(3), Guard("`c` lacks logit digests")),
        ],
    );
}

#[test]
fn state_is_compared_after_every_step() {
    check(
        with_states,
        &[
            (|_| {}, Holds("same logit, cache and input bits")),
            (
                |e| state(e, "b").cache.clear(),
                fails(StateDiffers, "step 2 (2 live rows of 2): the cache differs"),
            ),
            (
                |e| state(e, "b").metadata.clear(),
                fails(StateDiffers, "the inputs on the device differ"),
            ),
            (|e| state(e, "a").dirty_padding = 1, fails(StateDiffers, "a padding row is live")),
            (|e| state(e, "c").dirty_padding = 1, fails(StateDiffers, "a padding row is live")),
            (|e| e.answer_mut("c").summary.steps[0].state = None, Guard("`c` lacks the state")),
            (|e| e.completion_mut("c", 0).digests.clear(), Guard("lacks logit digests")),
            (
                |e| {
                    state(e, "b").cache.clear();
                    e.plan.claims[0].rule = Rule::Exact(Compare::Logits)
                },
                Holds("same logit bits"),
            ),
        ],
    );
}

#[test]
fn a_comparator_is_an_oracle_only_if_it_repeats_itself() {
    let healthy = || {
        let mut evidence = exact(Compare::Tokens);
        evidence.install("a", "x", Adapter::Protocol);
        evidence.install("b", "x", Adapter::Protocol);
        evidence
    };
    check(
        healthy,
        &[
            (|_| {}, Holds("in 3 runs")),
            (
                |e| e.completion_mut("b", 0).output_ids[0] = 5,
                Guard("the oracle `a` does not repeat itself"),
            ),
            (|e| e.completion_mut("c", 0).output_ids[0] = 5, fails(TokensDiffer, "`a` and `c`")),
        ],
    );
}
