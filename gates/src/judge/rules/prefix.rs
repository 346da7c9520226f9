//! The prefix rule: a free run against a pin, as far as both have had the same context.

use super::oracle::{band_fits_cache, same_prompts};
use super::sight::Sight;
use super::{Checked, Judge, fail, guard, guards};
use crate::evidence::{NAMELESS_TOKEN, Observations};
use crate::plan::{Assertion, TrialId};

pub fn check(
    judge: &Judge,
    least: usize,
    trials: &[TrialId],
    observations: &Observations,
) -> Checked<String> {
    let mut findings = Vec::new();
    let mut band = String::new();
    for name in trials {
        let sight = Sight::of(judge, name, observations)?;
        let answer = judge.job(name, observations)?;
        guards::completed(judge.plan, name, observations)?;
        band_fits_cache(judge, name, observations, false)?;
        same_prompts(name, answer, sight.truth)?;
        let mut shared = Vec::new();
        for (request, completion) in answer.completions.iter().enumerate() {
            let count = (sight.near_tie(request, completion, &sight.view.hidden))
                .or_else(|why| fail(Assertion::OutOfBand, format!("`{name}`: {why}")))?;
            let choices = &completion.output_ids[..count];
            // A server may list nothing where it takes a token that it cannot name.
            let choices = choices.strip_suffix(&[NAMELESS_TOKEN]).unwrap_or(choices);
            shared.push((choices, &completion.probes.0[..]));
        }
        let count: usize = shared.iter().map(|(choices, _)| choices.len()).sum();
        let unseen = match shared.iter().filter(|(choices, _)| choices.is_empty()).count() {
            0 => String::new(),
            unseen => format!(" of {} of its {} requests", shared.len() - unseen, shared.len()),
        };
        let deviation = sight.deviation(name, shared.into_iter())?;
        if !sight.band.admits(&deviation) {
            let why = format!("`{name}`: {deviation}; the band is {}", sight.band);
            return fail(Assertion::OutOfBand, why);
        }
        guard(count >= least, || {
            format!("`{name}` left the oracle's tokens after {count} positions, of {least} needed")
        })?;
        findings.push(format!("`{name}`: {count} positions{unseen}, {deviation}"));
        band = sight.describe();
    }
    Ok(format!("{}; {band}", findings.join("; ")))
}
