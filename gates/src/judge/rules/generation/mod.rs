//! The generation rule: a server answers each request as transformers' `generate` does.
//!
//! The pin has the tokens up to the first near-tie, so they are compared with no tolerance.

#[cfg(test)]
mod tests;

use proofmark_oracles::{Generation, PinnedToken};
use serde_json::json;

use super::text::parting;
use super::{Cause, Checked, Finding, Judge, PRECISE_NATS, fail, guard, guards, text_pin};
use crate::evidence::{Answer, CaseAnswer, ListedToken, Observations};
use crate::plan::{Assertion, Case, CasePlan, Fields, TrialId, Workload};

const OWN_FIELDS: &str = "its fields";
const ECHOED_IDS: &str = "its tokens echoed";

/// What a trial's cases are made from, and judged by.
pub struct Generations<'p> {
    pub workload: &'p Workload,
    pinned: &'p [Generation],
}

pub fn check(judge: &Judge, trials: &[TrialId], observations: &Observations) -> Checked<String> {
    let mut findings = Vec::new();
    for name in trials {
        let generations = Generations::of(judge, guards::cases(judge.plan, name)?)?;
        let Answer::Cases(answered) = judge.answer(name, observations)? else {
            return Err(Finding::Broken(Cause::Guard, format!("`{name}` ran no cases")));
        };
        findings.push(format!("`{}`: {}", name.name, generations.judge(name, answered)?));
    }
    Ok(findings.join("; "))
}

impl<'p> Generations<'p> {
    /// Is pending unless the pin was captured for this model and workload.
    pub fn of(judge: &Judge<'p>, cases: &CasePlan) -> Checked<Self> {
        text_pin::generations(judge, cases).map(|(workload, pinned)| Self { workload, pinned })
    }

    /// Each request is asked whole and as a stream. The tokens of a text are also turned back into one.
    pub fn cases(&self) -> Vec<Case> {
        let mut cases = Vec::new();
        for (request, (fields, pinned)) in self.workload.fields.iter().zip(self.pinned).enumerate()
        {
            let case = |purpose: &str, fields: Fields| Case {
                request,
                purpose: purpose.into(),
                fields: Some(fields),
                ..Case::default()
            };
            let whole = case(OWN_FIELDS, fields.clone());
            cases.extend([whole.clone(), Case { stream: true, ..whole }]);
            if pinned.prompt_text.is_some() {
                let echo = [
                    ("prompt", json!(pinned.prompt_ids)),
                    ("echo", json!(true)),
                    ("max_tokens", json!(0)),
                ];
                let echo = Fields::from_iter(echo.map(|(name, value)| (name.into(), value)));
                cases.push(case(ECHOED_IDS, echo));
            }
        }
        cases
    }

    fn judge(&self, name: &TrialId, answered: &[(Case, CaseAnswer)]) -> Checked<String> {
        let is_whole = self.workload.fields.len() == self.pinned.len()
            && answered.iter().map(|(case, _)| case).eq(&self.cases());
        guard(is_whole, || format!("`{name}` lacks the answer to a request"))?;
        for (case, found) in answered {
            let place = || {
                let manner = if case.stream { ", streamed" } else { "" };
                format!("`{name}`, request {} with {}{manner}", case.request, json!(case.fields))
            };
            guard(found.error.is_none(), || {
                format!("{}: {}", place(), found.error.as_deref().unwrap_or_default())
            })?;
            if let Some((assertion, what)) = self.fault(case, found) {
                return fail(assertion, format!("{}: {what}", place()));
            }
        }
        let tokens: usize = self.pinned.iter().map(|it| it.output_ids.len()).sum();
        let ended = self.pinned.iter().filter(|it| it.finish_reason.is_some()).count();
        if tokens == 0 {
            return Err(Finding::Pending(format!(
                "the oracle is sure of no token of `{name}`: give its workload greedy or cooler requests"
            )));
        }
        Ok(format!("{tokens} tokens of {} requests, {ended} to their end", self.pinned.len()))
    }

    fn fault(&self, case: &Case, found: &CaseAnswer) -> Option<(Assertion, String)> {
        let pinned = &self.pinned[case.request];
        if let Some(at) = parting(&pinned.prompt_ids, &found.prompt_ids) {
            let [had, wanted] = [&found.prompt_ids, &pinned.prompt_ids].map(|it| json!(it.get(at)));
            let what = format!("the prompt's token {at} is {had}, and the oracle's {wanted}");
            return Some((Assertion::WrongText, what));
        }
        if case.purpose == ECHOED_IDS {
            let [had, wanted] = [json!(found.text), json!(pinned.prompt_text)];
            let what = format!("the text is {had}, and the oracle's {wanted}");
            return (had != wanted).then_some((Assertion::WrongText, what));
        }
        let mut pairs = found.output_ids.iter().zip(&pinned.output_ids).enumerate();
        if let Some((at, (had, wanted))) = pairs.find(|(_, (had, wanted))| had != wanted) {
            let what = format!("token {at} is {had}, and the oracle's {wanted}");
            return Some((Assertion::WrongChoice, what));
        }
        let count = found.output_ids.len();
        let pinned_count = pinned.output_ids.len();
        let (ends_rightly, wanted) = match pinned.finish_reason {
            Some(reason) => ((count, found.finish_reason) == (pinned_count, reason), json!(reason)),
            None => (count > pinned_count, json!("nothing")),
        };
        if !ends_rightly {
            let had = json!(found.finish_reason);
            let what = format!(
                "{had} ended it after {count} tokens, and {wanted} ends the oracle's after {pinned_count}"
            );
            return Some((Assertion::WrongEnding, what));
        }
        let fields = &self.workload.fields[case.request];
        let echo = self.workload.requests[case.request].prompt.as_ref();
        let echo = echo.filter(|_| fields.get("echo") == Some(&json!(true)));
        if echo.is_some_and(|prompt| !found.text.starts_with(prompt)) {
            let what = format!("the text {} does not start with the prompt", json!(found.text));
            return Some((Assertion::WrongText, what));
        }
        let unpinned = if fields.contains_key("logprobs") { count - pinned_count } else { 0 };
        let wanted = pinned.listing.len() + unpinned;
        if found.listing.len() != wanted {
            let what = format!("it lists {} tokens, and must list {wanted}", found.listing.len());
            return Some((Assertion::WrongText, what));
        }
        found.listing.iter().zip(&pinned.listing).enumerate().find_map(|(at, (listed, pinned))| {
            let (assertion, what) = listing_fault(listed, pinned)?;
            Some((assertion, format!("entry {at} of its listing has {what}")))
        })
    }
}

fn listing_fault(listed: &ListedToken, pinned: &PinnedToken) -> Option<(Assertion, String)> {
    let had = [listed.logprob, listed.likeliest.first().copied().unwrap_or(f32::NAN)];
    let wanted = [pinned.logprob, pinned.likeliest];
    if !had.iter().zip(wanted).all(|(had, wanted)| f64::from(had - wanted).abs() <= PRECISE_NATS) {
        let what = format!("{had:?} for itself and the likeliest, and the oracle's {wanted:?}");
        return Some((Assertion::Imprecise, what));
    }
    let wanted = pinned.offset.filter(|wanted| listed.offset != Some(*wanted))?;
    Some((
        Assertion::WrongText,
        format!("the offset {}, and the oracle's {wanted}", json!(listed.offset)),
    ))
}
