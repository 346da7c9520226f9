use proofmark_oracles::{Ratified, TOP};
use proofmark_protocol::Digest;

use super::fails;
use crate::evidence::Evidence;
use crate::judge::fixtures::Wanted::{Guard, Holds, Pending};
use crate::judge::fixtures::{check, claimed, token};
use crate::plan::Assertion::{Imprecise, OutOfBand};
use crate::plan::Rule;

const FIRST: &str = "a (forced by o)";
const SECOND: &str = "b (forced by o)";

fn precise() -> Evidence {
    claimed(Rule::Precise, &[FIRST, SECOND])
}

fn distributional() -> Evidence {
    claimed(Rule::Distributional, &[FIRST, SECOND])
}

/// Moves the log-probability of one unlikely token, at position 2 of request 1.
fn shift(evidence: &mut Evidence, trial: &str, nats: f32) {
    evidence.completion_mut(trial, 1).probes.0[2 * TOP + 5] += nats;
}

/// Makes the engine choose the oracle's second token, which lies `nats` below its first.
fn choose_second(evidence: &mut Evidence, nats: f32) {
    evidence.pinned_mut().pin.truth.top_logprobs.0[1] = -1.0 - nats;
    for trial in [FIRST, SECOND] {
        evidence.completion_mut(trial, 0).probes.0[1] = -1.0 - nats;
    }
    evidence.completion_mut(SECOND, 0).top_ids[0] = token(0, 0, 1);
}

#[test]
fn the_precise_rule_allows_a_thousandth_of_a_nat() {
    check(
        precise,
        &[
            (|_| {}, Holds("max 0.000000 nat; bound 0.001")),
            (|e| shift(e, FIRST, 0.0009), Holds("max 0.000900")),
            (
                |e| {
                    shift(e, FIRST, 0.0004);
                    shift(e, SECOND, -0.0009)
                },
                Holds("max 0.000900"),
            ),
            (
                |e| shift(e, SECOND, 0.0011),
                fails(
                    Imprecise,
                    "`b (forced by o)`: off by 0.00110 nat, gap 0.00000; worst at request 1, position 2",
                ),
            ),
            (|e| shift(e, SECOND, f32::NAN), fails(Imprecise, "off by inf")),
            (|e| choose_second(e, 0.0019), Holds("")),
            (|e| choose_second(e, 0.0021), fails(Imprecise, "gap 0.00210")),
            (|e| e.pinned_mut().ratified = None, Holds("")),
            (|e| e.resolve(SECOND, "kv-dtype", "f32"), Holds("")),
        ],
    );
}

#[test]
fn the_distributional_rule_allows_the_band_of_the_runs_own_cache_type() {
    check(
        distributional,
        &[
            (|e| shift(e, SECOND, 0.375), Holds("max 0.375, gap 0.000; band mean 0.375")),
            (
                |e| shift(e, SECOND, 0.38),
                fails(
                    OutOfBand,
                    "max 0.380, gap 0.000; the band is mean 0.375, p99 0.375, max 0.375; worst at request 1, position 2",
                ),
            ),
            (|e| e.completion_mut(SECOND, 0).top_ids[1] = token(0, 1, 1), Holds("")),
            (
                |e| e.completion_mut(SECOND, 0).top_ids[1] = token(0, 1, 2),
                fails(OutOfBand, "gap 0.500"),
            ),
            (|e| e.resolve(SECOND, "kv-dtype", "fp8"), Guard("the band is for a bf16 cache")),
            (
                |e| drop(e.hello_mut(SECOND).settings.remove("kv-dtype")),
                Guard("the band is for a bf16 cache"),
            ),
            (|e| e.pinned_mut().ratified = None, Pending("run `proofmark oracle ratify s.md`")),
            (widen_the_band, Guard("not the one that its pin gives")),
        ],
    );
}

fn widen_the_band(evidence: &mut Evidence) {
    let mut pin = evidence.pinned_mut().pin.clone();
    pin.reruns.get_mut("bf16-eager").unwrap().logprobs.0[0] -= 0.25;
    evidence.pinned_mut().ratified = Some(Ratified::new(&pin).unwrap());
}

#[test]
fn the_reported_log_probability_is_that_of_the_emitted_token() {
    let edit = |evidence: &mut Evidence| evidence.completion_mut(SECOND, 1).logprobs[3] = -1.25;
    check(
        precise,
        &[(edit, fails(Imprecise, "request 1: the log-probability at 3 is not its token's"))],
    );
    check(distributional, &[(edit, fails(OutOfBand, "is not its token's"))]);
}

#[test]
fn a_run_must_be_whole_forced_and_of_the_pins_own_model_and_workload() {
    check(
        distributional,
        &[
            (
                |e| e.completion_mut(SECOND, 1).output_ids[1] = 5,
                Guard("did not emit the forced tokens of request 1"),
            ),
            (
                |e| e.completion_mut(SECOND, 1).probes.0.truncate(79),
                Guard("lacks some pinned log-probabilities"),
            ),
            (
                |e| e.completion_mut(SECOND, 1).top_ids.clear(),
                Guard("lacks some pinned log-probabilities"),
            ),
            (|e| e.answer_mut(SECOND).overlap = Some(1), Guard("overlapped")),
            (
                |e| e.pinned_mut().pin.truth.sequences[1].prompt_ids.push(1),
                Guard("tokenized prompt 1 otherwise"),
            ),
            (
                |e| e.oracles.clear(),
                Pending("the pin `o` is not captured: run `proofmark oracle capture s.md`"),
            ),
            (|e| e.workload_mut().digest = Digest::of("other"), Pending("is of another workload")),
            (
                |e| e.workload_mut().requests[0].max_tokens = Some(5),
                Pending("is of another workload"),
            ),
            (|e| e.pinned_mut().pin.manifest.model_files.clear(), Pending("is of another model")),
            (
                |e| e.pinned_mut().pin.manifest.revision = Some("abc".into()),
                Pending("is of another model"),
            ),
        ],
    );
}
