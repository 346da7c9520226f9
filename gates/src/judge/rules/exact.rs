//! The exact rule: every run gives the same tokens, bits or state as the first.

use proofmark_protocol::{Completion, Step};

use super::{Checked, Judge, fail, guard, guards};
use crate::evidence::Observations;
use crate::plan::TrialId;
use crate::plan::{Assertion, Compare};

pub fn check(
    judge: &Judge,
    compare: Compare,
    trials: &[TrialId],
    observations: &Observations,
) -> Checked<String> {
    guard(trials.len() > 1, || "there is nothing to compare with".into())?;
    let first = judge.job(&trials[0], observations)?;
    let engine = |name: &TrialId| guards::trial(judge.plan, name).map(|trial| &trial.engine).ok();
    let has_oracle = trials.iter().any(|name| engine(name) != engine(&trials[0]));
    for name in &trials[1..] {
        for (a, b) in first.completions.iter().zip(&judge.job(name, observations)?.completions) {
            guard(a.prompt_ids == b.prompt_ids, || format!("`{name}` changed prompt {}", a.index))?;
            if let Some((assertion, what)) = divergence(compare, a, b) {
                guard(!has_oracle || engine(name) != engine(&trials[0]), || {
                    format!("the oracle `{}` does not repeat itself: {what}", trials[0])
                })?;
                return fail(
                    assertion,
                    format!("`{}` and `{name}`, request {}: {what}", trials[0], a.index),
                );
            }
        }
        let steps = first.summary.steps.iter().zip(&judge.job(name, observations)?.summary.steps);
        for (index, (a, b)) in steps.enumerate().filter(|_| compare == Compare::State) {
            if let Some(what) = state_divergence(a, b) {
                let shape = format!("{} live rows of {}", b.live, b.padded);
                return fail(
                    Assertion::StateDiffers,
                    format!("`{}` and `{name}`, step {index} ({shape}): {what}", trials[0]),
                );
            }
        }
    }
    // After the comparison, since a run that goes wrong often also ends early.
    for name in trials {
        guards::completed(judge.plan, name, observations)?;
        let digested = |c: &Completion| c.digests.len() == c.output_ids.len();
        let answer = judge.job(name, observations)?;
        let all_digested = answer.completions.iter().all(digested);
        let steps = &answer.summary.steps;
        let all_states = steps.len() == first.summary.steps.len()
            && steps.iter().all(|step| step.state.is_some());
        guard(compare != Compare::State || all_states, || {
            format!("`{name}` lacks the state of some steps")
        })?;
        let scored = answer.completions.iter().all(|c| c.logprobs.len() == c.output_ids.len());
        guard(compare != Compare::Logprobs || scored, || {
            format!("`{name}` lacks log-probabilities")
        })?;
        guard(compare < Compare::Logits || all_digested, || {
            format!("`{name}` lacks logit digests")
        })?;
    }
    let positions: usize = first.completions.iter().map(|c| c.output_ids.len()).sum();
    let what = match compare {
        Compare::Tokens => "tokens",
        Compare::Logprobs => "log-probability bits",
        Compare::Logits => "logit bits",
        Compare::State => "logit, cache and input bits",
    };
    Ok(format!("same {what} at {positions} positions in {} runs", trials.len()))
}

fn first_difference<T: PartialEq>(a: &[T], b: &[T]) -> Option<usize> {
    a.iter().zip(b).position(|(a, b)| a != b)
}

fn divergence(compare: Compare, a: &Completion, b: &Completion) -> Option<(Assertion, String)> {
    if let Some(at) = first_difference(&a.output_ids, &b.output_ids) {
        let what = format!("tokens {} and {} at position {at}", a.output_ids[at], b.output_ids[at]);
        return Some((Assertion::TokensDiffer, what));
    }
    let (shorter, longer) = if a.output_ids.len() < b.output_ids.len() { (a, b) } else { (b, a) };
    let end = shorter.output_ids.len();
    if let (Some(why), Some(token)) = (&shorter.error, longer.output_ids.get(end)) {
        return Some((
            Assertion::TokensDiffer,
            format!("token {token} at position {end}, against: {why}"),
        ));
    }
    let at =
        first_difference(&a.digests, &b.digests).or(first_difference(&a.logprobs, &b.logprobs));
    let at = at.filter(|_| compare >= Compare::Logprobs)?;
    Some((Assertion::LogitsDiffer, format!("the logits differ at position {at}")))
}

fn state_divergence(a: &Step, b: &Step) -> Option<&'static str> {
    let a = a.state.as_ref()?;
    let b = b.state.as_ref()?;
    let differences = [
        (a.metadata != b.metadata, "the inputs on the device differ"),
        (a.cache != b.cache, "the cache differs"),
        (a.dirty_padding + b.dirty_padding > 0, "a padding row is live"),
    ];
    differences.into_iter().find_map(|(differs, what)| differs.then_some(what))
}
