//! The prefix rule: a free run against a pin, as far as both have had the same context.

use proofmark_oracles::{Band, Rerun, TOP, Truth};
use proofmark_protocol::Completion;

use super::oracle::{band, pinned, same_prompts};
use super::{Cause, Checked, Finding, Judge, fail, guard, guards};
use crate::evidence::Observations;
use crate::plan::Assertion;
use crate::plan::TrialId;

pub fn check(
    judge: &Judge,
    least: usize,
    trials: &[TrialId],
    observations: &Observations,
) -> Checked<String> {
    let pinned = pinned(judge, &trials[0])?;
    let truth = &pinned.pin.truth;
    let band = band(judge, pinned)?;
    let mut findings = Vec::new();
    for name in trials {
        let answer = judge.job(name, observations)?;
        guards::completed(judge.plan, name, observations)?;
        // An engine that does not say was asked for BF16.
        let own = observations.hello(name).and_then(|hello| hello.settings.get("kv-dtype"));
        let own = own.map_or("bf16", String::as_str);
        let banded = pinned.pin.manifest.kv_dtype();
        guard(banded == "bf16" || own == banded, || {
            format!("the band is for a {banded} cache, and `{name}` has {own}")
        })?;
        same_prompts(name, answer, truth)?;
        let mut shared = Truth::default();
        let mut run = Rerun::default();
        for (request, completion) in answer.completions.iter().enumerate() {
            let count = near_tie(truth, request, &band, completion)
                .or_else(|why| fail(Assertion::OutOfBand, format!("`{name}`: {why}")))?;
            let (ids, logprobs) = truth.top(request, 0..count);
            shared.top_ids.extend(ids);
            shared.top_logprobs.0.extend(logprobs);
            run.logprobs.0.extend(completion.probes.0.iter().take(count * TOP));
            run.choices.extend(&completion.output_ids[..count]);
        }
        let incomplete =
            || Finding::Broken(Cause::Guard, format!("`{name}` lacks some log-probabilities"));
        let deviation = shared.deviation(&run).ok_or_else(incomplete)?;
        let count = run.choices.len();
        if !band.admits(&deviation) {
            return fail(
                Assertion::OutOfBand,
                format!("`{name}`: {deviation}; the band is {band}"),
            );
        }
        guard(count >= least, || {
            format!("`{name}` left the oracle's tokens after {count} positions, of {least} needed")
        })?;
        findings.push(format!("`{name}`: {count} positions, {deviation}"));
    }
    Ok(format!("{}; band {band}", findings.join("; ")))
}

/// How many positions had the oracle's context, if the choice at the last was at worst a near-tie.
pub fn near_tie(
    truth: &Truth,
    request: usize,
    band: &Band,
    completion: &Completion,
) -> Result<usize, String> {
    let ours = &completion.output_ids;
    let theirs = &truth.sequences[request].output_ids;
    let Some(at) = ours.iter().zip(theirs).position(|(a, b)| a != b) else {
        return Ok(ours.len().min(theirs.len()));
    };
    let gap = truth.gap(request, at, ours[at]);
    let why = format!(
        "request {} leaves the oracle's tokens at position {at}, by {gap:.3} nat, which is no near-tie",
        completion.index
    );
    if band.admits_gap(gap) { Ok(at + 1) } else { Err(why) }
}
