use proofmark_oracles::{Ratified, TOP};

use super::fails;
use crate::evidence::Evidence;
use crate::judge::fixtures::Wanted::{Guard, Holds, Pending};
use crate::judge::fixtures::{check, claimed, token};
use crate::plan::Assertion::OutOfBand;
use crate::plan::Rule;

const RUN: &str = "a (free beside o)";

fn healthy() -> Evidence {
    claimed(Rule::Prefix { least_positions: 6 }, &[RUN])
}

/// Request 1 takes the token of this rank, and what follows has nothing to do with the pin.
fn leave(evidence: &mut Evidence, position: usize, rank: usize) {
    let completion = evidence.completion_mut(RUN, 1);
    completion.output_ids[position..].fill(token(1, position, rank));
    completion.probes.0[(position + 1) * TOP..].fill(f32::NAN);
}

fn pin_an_fp8_cache(evidence: &mut Evidence) {
    let pinned = evidence.pinned_mut();
    pinned.pin.manifest.kv_dtype = Some("fp8".into());
    pinned.ratified = Ratified::new(&pinned.pin).ok();
}

#[test]
fn a_run_is_compared_until_it_leaves_the_oracle_and_may_leave_only_at_a_near_tie() {
    check(
        healthy,
        &[
            (|_| {}, Holds("8 positions, mean 0.000")),
            (|e| leave(e, 1, 1), Holds("6 positions, mean 0.000, p99 0.000, max 0.000, gap 0.250")),
            (|e| leave(e, 0, 1), Guard("after 5 positions, of 6 needed")),
            (
                |e| leave(e, 2, 2),
                fails(
                    OutOfBand,
                    "request 1 leaves the oracle's tokens at position 2, by 0.500 nat",
                ),
            ),
            (|e| leave(e, 3, TOP), fails(OutOfBand, "by inf nat")),
            (
                |e| {
                    leave(e, 1, 1);
                    e.completion_mut(RUN, 1).probes.0[2 * TOP - 1] += 0.5
                },
                fails(OutOfBand, "max 0.500"),
            ),
            (
                |e| e.completion_mut(RUN, 1).probes.0.truncate(79),
                Guard("lacks some log-probabilities"),
            ),
            (|e| e.answer_mut(RUN).overlap = Some(1), Guard("overlapped")),
            (
                |e| e.pinned_mut().pin.truth.sequences[0].prompt_ids.clear(),
                Guard("tokenized prompt 0"),
            ),
            (|e| e.pinned_mut().ratified = None, Pending("not ratified")),
        ],
    );
}

#[test]
fn the_wider_band_of_an_fp8_cache_is_only_for_such_a_cache() {
    check(
        healthy,
        &[
            (|e| e.resolve(RUN, "kv-dtype", "f32"), Holds("")),
            (
                pin_an_fp8_cache,
                Guard("the band is for a fp8 cache, and `a (free beside o)` has bf16"),
            ),
            (
                |e| {
                    pin_an_fp8_cache(e);
                    e.hello_mut(RUN).settings.remove("kv-dtype");
                },
                Guard("has bf16"),
            ),
            (
                |e| {
                    pin_an_fp8_cache(e);
                    e.resolve(RUN, "kv-dtype", "fp8")
                },
                Holds(""),
            ),
        ],
    );
}
