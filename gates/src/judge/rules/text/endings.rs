//! The cases of the end-tokens rule.

use super::{Answered, Texts};
use crate::plan::Case;

const ENDING: &str = "end tokens in force";

impl Texts<'_> {
    pub(super) fn ending_cases(&self, (unstopped, completion): &Answered) -> Vec<Case> {
        let ids = &completion.output_ids;
        let case = |purpose: &str, max_tokens| Case {
            purpose: purpose.into(),
            max_tokens,
            ignore_eos: false,
            ..unstopped.clone()
        };
        let mut cases = vec![case(ENDING, unstopped.max_tokens)];
        let end = ids.iter().position(|token| self.is_end(unstopped, *token));
        if let Some(end) = end {
            cases.push(case("an end token in its last place", end + 1));
            cases.extend((end > 0).then(|| case("a limit just before its end token", end)));
            if !self.served {
                let forced = &ids[..ids.len().min(end + 2)];
                let forced_ids = Some(forced.into());
                cases.push(Case { forced_ids, ..case("a forced end token", forced.len()) });
            }
        }
        let before = &ids[..end.unwrap_or(ids.len())];
        if let Some(last) = before.last().filter(|_| self.served) {
            // The one that comes first is listed last, and `ignore_eos` has no say over either.
            cases.push(Case {
                stop_token_ids: vec![*last, before[before.len() / 2]],
                ignore_eos: unstopped.request % 2 == 0,
                ..case("`stop_token_ids`", unstopped.max_tokens)
            });
        }
        cases
    }

    /// Returns an ending that no case has shown.
    pub(super) fn unmet_end(&self, variations: &[Answered]) -> Option<String> {
        let in_force = || variations.iter().filter(|(case, _)| case.purpose == ENDING);
        let ended = || in_force().filter(|(case, it)| it.output_ids.len() < case.max_tokens);
        let ends_at = |token: &u32, (_, it): &Answered| it.output_ids.last() == Some(token);
        let ends = &self.truth.end_tokens;
        if let Some(token) = ends.iter().find(|token| !ended().any(|it| ends_at(token, it))) {
            return Some(format!("an end at the token {token}"));
        }
        let has_chats = in_force().any(|(case, _)| self.is_chat(case));
        let chat_end = self.truth.chat_end_token.filter(|_| has_chats);
        match chat_end {
            Some(token) if !ended().any(|it| self.is_chat(&it.0) && ends_at(&token, it)) => {
                Some(format!("a chat's end at the token {token}"))
            }
            _ => ended().next().is_none().then(|| "an end token".into()),
        }
    }
}
