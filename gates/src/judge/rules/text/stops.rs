//! The cases of the stop-strings rule. Each string is cut from an unstopped answer, at a place that
//! has one of the shapes that a matcher can get wrong.

use super::{Answered, Texts};
use crate::plan::Case;

/// In characters.
const LONGEST_STOP: usize = 5;
/// Of each purpose, for completions and again for chats.
const EXAMPLES: usize = 2;
/// A character for private use, which ends a stop string that must not match.
const NEVER: char = '\u{e000}';
/// How far a case runs past its string, so that a missed stop shows.
const SPARE_TOKENS: usize = 4;

const SPLIT: &str = "a stop string that ends in a character of several tokens";
const WIDE: &str = "a stop string that starts with a character of several bytes";
const HELD_AT_END: &str = "the start of a stop string before its end token";

/// Makes a case of a span that has the right shape.
type Maker = fn(&Span) -> Option<Case>;

fn purposes() -> [(&'static str, Maker); 14] {
    [
        ("a stop string that ends within its only token", |span| {
            (span.tokens() == 1 && span.ends_within_token()).then(|| span.stop())
        }),
        ("a stop string from within one token to within another", |span| {
            let is_inner = span.starts_within_token() && span.ends_within_token();
            (span.tokens() > 1 && is_inner).then(|| span.stop())
        }),
        ("a stop string of three tokens or more", |span| (span.tokens() > 2).then(|| span.stop())),
        (SPLIT, |span| (span.last().first_token < span.last().last_token).then(|| span.stop())),
        (WIDE, |span| (span.crosses() && !span.first().value.is_ascii()).then(|| span.stop())),
        ("a stop string at the very start", |span| span.before.is_empty().then(|| span.stop())),
        ("a stop string after a false start", |span| {
            (span.crosses() && span.before.last()?.value == span.first().value).then(|| span.stop())
        }),
        ("a stop string that starts again within itself", |span| {
            let restarts = |pair: &[Character]| {
                pair[0].value == span.first().value && pair[0].last_token < pair[1].last_token
            };
            span.characters[1..].windows(2).any(restarts).then(|| span.stop())
        }),
        ("a stop string in its last place", |span| {
            Some(Case { max_tokens: span.last().last_token + 1, ..span.stop() })
        }),
        ("a limit within a stop string", |span| {
            span.crosses().then(|| Case { max_tokens: span.last().last_token, ..span.stop() })
        }),
        ("a stop string that only begins", |span| {
            span.crosses().then(|| span.case(vec![format!("{}{NEVER}", span.text())]))
        }),
        ("stop strings that end together, of which the last starts first", |span| {
            let tail = spelt(&span.characters[1..]);
            let is_new = !tail.is_empty() && span.is_first(&tail, 1);
            is_new.then(|| span.case(vec![NEVER.into(), tail, span.text()]))
        }),
        ("a stop string that starts in its prompt", |span| {
            let last = span.prompt.chars().last().filter(|_| span.before.is_empty())?;
            let stop = format!("{last}{}", span.text());
            (last != char::REPLACEMENT_CHARACTER).then(|| span.case(vec![stop]))
        }),
        (HELD_AT_END, |span| {
            let end = span.end_token.filter(|end| span.last().last_token + 1 == *end)?;
            let case = span.case(vec![format!("{}{NEVER}", span.text())]);
            (end < case.max_tokens).then_some(Case { ignore_eos: false, ..case })
        }),
    ]
}

/// A character of an answer, and the positions of the tokens that hold its first and last byte.
#[derive(Clone, Copy)]
struct Character {
    value: char,
    first_token: usize,
    last_token: usize,
}

/// Some characters of an answer, at the place where they first occur.
struct Span<'a> {
    unstopped: &'a Case,
    prompt: &'a str,
    /// The position of the answer's first end token.
    end_token: Option<usize>,
    text: &'a str,
    before: &'a [Character],
    characters: &'a [Character],
    next: Option<&'a Character>,
}

fn spelt(characters: &[Character]) -> String {
    characters.iter().map(|character| character.value).collect()
}

impl Span<'_> {
    fn first(&self) -> Character {
        self.characters[0]
    }

    fn last(&self) -> Character {
        self.characters[self.characters.len() - 1]
    }

    fn text(&self) -> String {
        spelt(self.characters)
    }

    fn tokens(&self) -> usize {
        self.last().last_token - self.first().first_token + 1
    }

    /// Whether its first character is whole before its last one is.
    fn crosses(&self) -> bool {
        self.first().last_token < self.last().last_token
    }

    fn starts_within_token(&self) -> bool {
        self.before.last().is_some_and(|it| it.last_token == self.first().first_token)
    }

    fn ends_within_token(&self) -> bool {
        self.next.is_some_and(|it| it.last_token == self.last().last_token)
    }

    /// Whether `part` first occurs this many characters into the span.
    fn is_first(&self, part: &str, skipped: usize) -> bool {
        let earlier = self.before.iter().chain(&self.characters[..skipped]);
        self.text.find(part) == Some(earlier.map(|character| character.value.len_utf8()).sum())
    }

    fn case(&self, stop: Vec<String>) -> Case {
        let max_tokens = self.unstopped.max_tokens.min(self.last().last_token + 1 + SPARE_TOKENS);
        Case { stop, max_tokens, ..self.unstopped.clone() }
    }

    fn stop(&self) -> Case {
        self.case(vec![self.text()])
    }
}

fn characters(bytes: &[(u8, usize)]) -> Vec<Character> {
    let values = Vec::from_iter(bytes.iter().map(|(byte, _)| *byte));
    let mut characters = Vec::new();
    let mut at = 0;
    for chunk in values.utf8_chunks() {
        let valid = chunk.valid().chars().map(|value| (value, value.len_utf8()));
        let invalid = (char::REPLACEMENT_CHARACTER, chunk.invalid().len());
        for (value, length) in valid.chain([invalid]).filter(|(_, length)| *length > 0) {
            let first_token = bytes[at].1;
            at += length;
            characters.push(Character { value, first_token, last_token: bytes[at - 1].1 });
        }
    }
    characters
}

impl Texts<'_> {
    pub(super) fn stop_cases(&self, unstopped: &[Answered]) -> Vec<Case> {
        let mut cases: Vec<Case> = Vec::new();
        for answered in unstopped {
            let is_chat = self.is_chat(&answered.0);
            let is_wanted = |purpose: &str| {
                let alike = |case: &&Case| case.purpose == purpose && self.is_chat(case) == is_chat;
                cases.iter().filter(alike).count() < EXAMPLES
            };
            let wanted = Vec::from_iter(purposes().into_iter().filter(|(name, _)| is_wanted(name)));
            cases.extend(self.examples(answered, wanted));
        }
        cases
    }

    /// Returns a case for each purpose that some span of the answer suits.
    fn examples(
        &self,
        (unstopped, answer): &Answered,
        mut wanted: Vec<(&str, Maker)>,
    ) -> Vec<Case> {
        let ids = &answer.output_ids;
        let all = characters(&self.truth.bytes(self.context(unstopped), ids));
        let text = spelt(&all);
        let prompt = self.truth.text(&[], &self.truth.prompts[unstopped.request]);
        let end_token = ids.iter().position(|token| self.is_end(unstopped, *token));
        let mut cases = Vec::new();
        // From the end back, so that most cases have text before their string.
        for start in (0..all.len()).rev() {
            let is_sound = |it: &&Character| it.value != char::REPLACEMENT_CHARACTER;
            for length in 1..=all[start..].iter().take(LONGEST_STOP).take_while(is_sound).count() {
                let span = Span {
                    unstopped,
                    prompt: &prompt,
                    end_token,
                    text: &text,
                    before: &all[..start],
                    characters: &all[start..start + length],
                    next: all.get(start + length),
                };
                if !wanted.is_empty() && span.is_first(&span.text(), 0) {
                    wanted.retain(|(purpose, make)| {
                        let case = make(&span).map(|it| Case { purpose: (*purpose).into(), ..it });
                        case.map(|case| cases.push(case)).is_none()
                    });
                }
            }
        }
        cases
    }

    /// Returns a purpose that the model's tokens allow, and that no case has served.
    pub(super) fn unmet_stop(&self, variations: &[Answered]) -> Option<String> {
        let mut pieces = self.truth.pieces.iter();
        let has_wide = !pieces.clone().all(|piece| piece.is_ascii());
        let has_parts = pieces.any(|piece| str::from_utf8(piece).is_err());
        let is_possible = |purpose: &&str| match *purpose {
            SPLIT => has_parts,
            WIDE => has_wide,
            HELD_AT_END => !self.truth.end_tokens.is_empty(),
            _ => true,
        };
        let mut possible = purposes().into_iter().map(|(purpose, _)| purpose).filter(is_possible);
        let unmet = possible.find(|it| variations.iter().all(|(case, _)| case.purpose != *it))?;
        Some(format!("a place for {unmet}"))
    }
}
