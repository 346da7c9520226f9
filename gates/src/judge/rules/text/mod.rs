//! The text, end-tokens and stop-strings rules.
//!
//! Each request first runs to its full length. A text pin then says what any variation of it must
//! give: the same tokens as far as they go, where and why they end, and their text.

mod endings;
mod listings;
mod stops;
#[cfg(test)]
mod tests;

use proofmark_oracles::TextTruth;
use proofmark_protocol::FinishReason;

use super::{Cause, Checked, Finding, Judge, fail, guard, guards, text_pin};
use crate::evidence::{Answer, CaseAnswer, Observations};
use crate::plan::{Assertion, Case, CasePlan, Rule, Trial, TrialId, Workload};

const UNSTOPPED: &str = "end tokens ignored";
/// How many characters of a text a message shows.
const EXCERPT: usize = 12;

type Answered = (Case, CaseAnswer);

/// What a trial's cases are made from, and judged by.
pub struct Texts<'p> {
    pub workload: &'p Workload,
    rule: Rule,
    truth: &'p TextTruth,
    served: bool,
}

/// What a case must give.
struct Expected<'t> {
    ids: &'t [u32],
    finish_reason: FinishReason,
    text: String,
}

pub fn check(judge: &Judge, trials: &[TrialId], observations: &Observations) -> Checked<String> {
    let mut findings = Vec::new();
    for name in trials {
        let texts =
            Texts::of(judge, guards::trial(judge.plan, name)?, guards::cases(judge.plan, name)?)?;
        let Answer::Cases(answered) = judge.answer(name, observations)? else {
            return Err(Finding::Broken(Cause::Guard, format!("`{name}` ran no cases")));
        };
        findings.push(format!("`{}`: {}", name.name, texts.judge(name, answered)?));
    }
    Ok(findings.join("; "))
}

impl<'p> Texts<'p> {
    /// Is pending unless the pin was captured for this model and workload.
    pub fn of(judge: &Judge<'p>, trial: &Trial, cases: &CasePlan) -> Checked<Self> {
        let (workload, truth) = text_pin::texts(judge, cases)?;
        Ok(Self { workload, rule: cases.rule, truth, served: trial.served })
    }

    fn is_chat(&self, case: &Case) -> bool {
        self.workload.chats.contains_key(&case.request)
    }

    /// The protocol has no chats, so only a served run has those.
    pub fn unstopped(&self) -> Vec<Case> {
        let cases = self.workload.requests.iter().enumerate().map(|(index, request)| Case {
            request: index,
            purpose: UNSTOPPED.into(),
            max_tokens: request.max_tokens.unwrap_or(1),
            ignore_eos: true,
            ..Case::default()
        });
        cases.filter(|case| self.served || !self.is_chat(case)).collect()
    }

    /// A server is asked for each one both whole and as a stream.
    pub fn variations(&self, unstopped: &[Answered]) -> Vec<Case> {
        let cases = match self.rule {
            Rule::EndTokens => unstopped.iter().flat_map(|it| self.ending_cases(it)).collect(),
            Rule::StopStrings => self.stop_cases(unstopped),
            _ => unstopped.iter().flat_map(|it| self.listing_cases(it)).collect(),
        };
        let repeated = unstopped.iter().map(|(case, _)| case).filter(|_| self.rule == Rule::Text);
        let streamed = repeated.chain(&cases).map(|case| Case { stream: true, ..case.clone() });
        let streamed = Vec::from_iter(streamed.filter(|_| self.served));
        [cases, streamed].concat()
    }

    /// A served completion's text continues its prompt. Any other text stands alone.
    fn context(&self, case: &Case) -> &'p [u32] {
        if self.served && !self.is_chat(case) { &self.truth.prompts[case.request] } else { &[] }
    }

    fn is_end(&self, case: &Case, token: u32) -> bool {
        self.truth.end_tokens.contains(&token)
            || self.is_chat(case) && self.truth.chat_end_token == Some(token)
    }

    fn expected<'t>(&self, case: &Case, unstopped: &'t [u32]) -> Expected<'t> {
        let all = &unstopped[..case.max_tokens.min(unstopped.len())];
        let text = |ids| self.truth.text(self.context(case), ids);
        let may_end = !case.ignore_eos && case.forced_ids.is_none();
        for (position, token) in all.iter().enumerate() {
            let ids = &all[..=position];
            let is_asked = case.stop_token_ids.contains(token);
            let ends = is_asked || may_end && self.is_end(case, *token);
            if ends || !case.stop.is_empty() {
                let mut text = text(if is_asked { &all[..position] } else { ids });
                let stop = case.stop.iter().filter_map(|stop| text.find(stop)).min();
                text.truncate(stop.unwrap_or(text.len()));
                if ends || stop.is_some() {
                    return Expected { ids, finish_reason: FinishReason::Stop, text };
                }
            }
        }
        Expected { ids: all, finish_reason: FinishReason::Length, text: text(all) }
    }

    fn judge(&self, name: &TrialId, answered: &[Answered]) -> Checked<String> {
        let first = self.unstopped();
        let (unstopped, variations) = answered.split_at(first.len().min(answered.len()));
        guard(!first.is_empty() && unstopped.iter().map(|(case, _)| case).eq(&first), || {
            format!("`{name}` lacks the answer to a request, or has no request but chats")
        })?;
        for (case, completion) in answered {
            let full = unstopped.iter().find(|(first, _)| first.request == case.request);
            let stray = || Finding::Broken(Cause::Guard, format!("`{name}` has a stray case"));
            self.compare(name, case, completion, &full.ok_or_else(stray)?.1.output_ids)?;
        }
        let (unmet, shown) = match self.rule {
            Rule::EndTokens => {
                (self.unmet_end(variations), format!("{} endings", variations.len()))
            }
            Rule::StopStrings => {
                (self.unmet_stop(variations), format!("{} stops", variations.len()))
            }
            _ => {
                let is_empty = unstopped.iter().all(|(_, completion)| completion.text.is_empty());
                let chats = first.iter().filter(|case| self.is_chat(case)).count();
                let shown = format!("{} prompts and {chats} chats", first.len() - chats);
                (is_empty.then(|| "any text".into()), shown)
            }
        };
        match unmet {
            Some(what) => Err(Finding::Pending(format!(
                "no answer of `{name}` shows {what}: give its workload more requests, or longer or hotter ones"
            ))),
            None => Ok(shown),
        }
    }

    fn compare(
        &self,
        name: &TrialId,
        case: &Case,
        found: &CaseAnswer,
        full: &[u32],
    ) -> Checked<()> {
        let place = || format!("`{name}`, {}", self.describe(case));
        guard(found.error.is_none(), || {
            format!("{}: {}", place(), found.error.as_deref().unwrap_or_default())
        })?;
        let assertion =
            if self.rule == Rule::Text { Assertion::WrongText } else { Assertion::WrongEnding };
        let wrong = |what: String| fail(assertion, format!("{}: {what}", place()));

        let prompt = &self.truth.prompts[case.request];
        if let Some(at) = parting(prompt, &found.prompt_ids) {
            let [wanted, had] = [prompt, &found.prompt_ids].map(|ids| self.excerpt(ids, at));
            let what =
                format!("from its token {at} the prompt is {had}, and the oracle's {wanted}");
            guard(self.rule == Rule::Text, || format!("{}: {what}", place()))?;
            return wrong(what);
        }
        let expected = self.expected(case, full);
        let count = match expected.finish_reason {
            FinishReason::Stop => expected.ids.len(),
            _ => case.max_tokens,
        };
        let ending = (found.output_ids.len(), found.finish_reason);
        if let Some(at) = found.output_ids.iter().zip(full).position(|(a, b)| a != b) {
            let token = found.output_ids[at];
            return wrong(format!("token {at} is {token}, and {} with {UNSTOPPED}", full[at]));
        } else if ending != (count, expected.finish_reason) {
            let [had, wanted] = [ending, (count, expected.finish_reason)].map(|(count, reason)| {
                format!("by {} after {count} tokens", format!("{reason:?}").to_lowercase())
            });
            return wrong(format!("it ended {had}, and must end {wanted}"));
        }
        if let Some(fault) = self.listing_fault(case, found) {
            return wrong(fault);
        }
        // The text rule alone answers for the text of a request that nothing stops.
        if self.rule != Rule::Text && case.purpose == UNSTOPPED {
            return Ok(());
        }
        let [wanted, had] = [&expected.text, &found.text].map(|it| Vec::from_iter(it.chars()));
        parting(&wanted, &had).map_or(Ok(()), |at| {
            let [wanted, had] =
                [wanted, had].map(|it| String::from_iter(it.iter().skip(at).take(EXCERPT)));
            wrong(format!("from character {at} the text is {had:?}, and must be {wanted:?}"))
        })
    }

    fn describe(&self, case: &Case) -> String {
        let kind = if self.is_chat(case) { "chat" } else { "request" };
        let mut words = format!("{kind} {} with {}", case.request, case.purpose);
        if !case.stop.is_empty() {
            words += &format!(" {:?}", case.stop);
        }
        words + if case.stream { ", streamed" } else { "" }
    }

    fn excerpt(&self, ids: &[u32], start: usize) -> String {
        let ids = &ids[start..ids.len().min(start + EXCERPT / 2)];
        format!("{ids:?} {:?}", self.truth.text(&[], ids))
    }
}

/// Returns the first place at which two lists differ, or at which only one goes on.
pub(super) fn parting<T: PartialEq>(a: &[T], b: &[T]) -> Option<usize> {
    (0..a.len().max(b.len())).find(|at| a.get(*at) != b.get(*at))
}
