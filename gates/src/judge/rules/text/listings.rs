//! The cases in which the text rule asks for more than one plain answer: a listing of each token, or
//! several choices at once.

use serde_json::json;

use super::{Answered, Texts};
use crate::evidence::{CaseAnswer, ListedToken};
use crate::judge::rules::oracle::PRECISE_NATS;
use crate::plan::{Case, is_sampled};

impl Texts<'_> {
    pub(super) fn listing_cases(&self, (unstopped, answer): &Answered) -> Vec<Case> {
        let case = |purpose: &str| Case { purpose: purpose.into(), ..unstopped.clone() };
        if !self.served {
            // So a batch has rows whose logits are wanted, before and after rows whose are not.
            return vec![match unstopped.request % 3 {
                0 => case("no probes, beside requests that have them"),
                _ => Case { probe_ids: answer.output_ids.clone(), ..case("its own tokens probed") },
            }];
        }
        let is_alike = |other: &usize| {
            let [own, theirs] = [unstopped.request, *other].map(|at| &self.workload.requests[at]);
            // A list has either texts or token ids, and a chat cannot be in one.
            own.prompt.is_some() == theirs.prompt.is_some()
                && !self.workload.chats.contains_key(other)
        };
        let after = (0..unstopped.request).rfind(is_alike).filter(|_| !self.is_chat(unstopped));
        vec![
            Case { lists_tokens: true, ..case("log-probabilities") },
            Case { after, more_choices: 1, ..case("several choices") },
        ]
    }

    /// Returns what is wrong with the probes or the listing of an answer whose tokens are right.
    pub(super) fn listing_fault(&self, case: &Case, answer: &CaseAnswer) -> Option<String> {
        let count = answer.output_ids.len();
        if !case.probe_ids.is_empty() {
            let agrees = |at: &usize| {
                let pair = answer.probes.0.get(*at).zip(answer.logprobs.get(*at));
                pair.is_some_and(|(probe, own)| f64::from(probe - own).abs() <= PRECISE_NATS)
            };
            let at = (0..count).find(|at| !agrees(at))?;
            return Some(format!("the probe of token {at} is not that token's log-probability"));
        } else if !case.lists_tokens {
            return None;
        } else if answer.listing.len() != count {
            return Some(format!("it lists {} of its {count} tokens", answer.listing.len()));
        }
        answer.listing.iter().enumerate().find_map(|(at, listed)| {
            let fault = self.token_fault(case, &answer.output_ids[..=at], listed)?;
            Some(format!("token {at} is listed {fault}"))
        })
    }

    /// `listed` is of the last of `ids`.
    fn token_fault(&self, case: &Case, ids: &[u32], listed: &ListedToken) -> Option<String> {
        let ListedToken { name, bytes, offset, logprob, likeliest } = listed;
        let (token, before) = ids.split_last()?;
        // The pin has no name for a special token, or for part of a character.
        let piece = Some(self.truth.piece(*token)).filter(|piece| !piece.is_empty());
        if let Some(text) = piece.and_then(|it| str::from_utf8(it).ok()).filter(|it| it != name) {
            return Some(format!("as {}, and is {}", json!(name), json!(text)));
        }
        if self.is_chat(case) {
            if let Some(piece) = piece.filter(|piece| Some(*piece) != bytes.as_deref()) {
                return Some(format!("with the bytes {}, and has {}", json!(bytes), json!(piece)));
            }
        } else {
            let text = self.truth.text(self.context(case), before);
            let characters = text.chars().count();
            // After part of a character, either side of that character would do.
            if !text.ends_with(char::REPLACEMENT_CHARACTER) && *offset != Some(characters) {
                return Some(format!(
                    "at the offset {}, after {characters} characters",
                    json!(offset)
                ));
            }
        }
        let (first, last) = (likeliest.first(), likeliest.last());
        let is_greedy = !is_sampled(&self.workload.requests[case.request]);
        let is_in_place = match is_greedy {
            true => first == Some(logprob),
            false => last > Some(logprob) || likeliest.contains(logprob),
        };
        // A completion adds the token itself, and lists two tokens of one name once.
        let wanted = Case::LIKELIEST.min(self.truth.pieces.len());
        let is_whole = !self.is_chat(case) || (wanted..=Case::LIKELIEST).contains(&likeliest.len());
        (!(is_in_place && is_whole && likeliest.is_sorted_by(|a, b| a >= b))).then(|| {
            format!(
                "with the log-probability {logprob}, and the likeliest with {}",
                json!(likeliest)
            )
        })
    }
}
