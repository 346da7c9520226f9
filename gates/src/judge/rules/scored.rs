//! The scored rule: a server reads the oracle's output as part of a prompt, and scores each token.
//!
//! It sees past the first divergence, as the prefix rule cannot, but only through prefill.

use super::oracle::{band_fits_cache, pinned, same_prompts};
use super::sight::Sight;
use super::{Checked, Judge, fail, guard, guards};
use crate::evidence::{Observations, Pinned};
use crate::plan::{Assertion, TrialId};

/// Returns the tokens to score for each request. As text, only some are tokenized as themselves.
pub fn scored_tokens<'p>(judge: &Judge<'p>, name: &TrialId) -> Checked<Vec<&'p [u32]>> {
    let Pinned { pin, names, .. } = pinned(judge, name)?;
    let speaks_text = judge.plan.engine(guards::trial(judge.plan, name)?).speaks_text();
    let names = names.as_ref().filter(|_| speaks_text);
    let tokens = pin.truth.sequences.iter().enumerate().map(|(request, sequence)| {
        let count = names.and_then(|names| names.round_trips.get(request));
        count.and_then(|count| sequence.output_ids.get(..*count)).unwrap_or(&sequence.output_ids)
    });
    Ok(tokens.collect())
}

pub fn check(judge: &Judge, trials: &[TrialId], observations: &Observations) -> Checked<String> {
    let mut findings = Vec::new();
    for name in trials {
        let sight = Sight::of(judge, name, observations)?;
        let answer = judge.job(name, observations)?;
        band_fits_cache(judge, name, observations, false)?;
        same_prompts(name, answer, sight.truth)?;
        let tokens = scored_tokens(judge, name)?;
        for (completion, tokens) in answer.completions.iter().zip(&tokens) {
            guard(
                completion.output_ids == *tokens && completion.top_ids.len() == tokens.len(),
                || {
                    format!(
                        "`{name}` did not score the oracle's tokens of request {}",
                        completion.index
                    )
                },
            )?;
        }
        let scores = answer.completions.iter().map(|it| (&it.top_ids[..], &it.probes.0[..]));
        let deviation = sight.deviation(name, scores)?;
        let count = tokens.concat().len();
        let found = format!("`{name}`: {count} positions, {deviation}; {}", sight.describe());
        if !sight.band.admits(&deviation) {
            return fail(Assertion::OutOfBand, found);
        }
        findings.push(found);
    }
    Ok(findings.join("; "))
}
