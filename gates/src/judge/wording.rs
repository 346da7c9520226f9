//! Whether a stored sentence says what today's verifier says of the same evidence.

use crate::evidence::Verifier;

/// The words that carry a fact, beside numbers and names. A sentence keeps them when it is reworded.
const TERMS: &str = "not no never none inf nan least most mean p99 max gap nat bytes times \
    tokens logprobs logits state source corruptions void interrupted inconclusive unknown \
    prefill decode embed project gated residual rope attend delta gather pick";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Wording {
    /// This very build wrote it, or it is a quotation.
    Same,
    /// Another build wrote it, and may have put the same facts in other words.
    Free,
}

impl Wording {
    pub fn between(writer: Option<&Verifier>, reader: &Verifier) -> Self {
        if writer == Some(reader) { Self::Same } else { Self::Free }
    }

    pub fn agree(self, stored: &str, today: &str) -> bool {
        stored == today || self == Self::Free && facts(stored) == facts(today)
    }
}

/// Returns, in order, the names in backquotes, the words with a digit, and the terms.
fn facts(sentence: &str) -> Vec<String> {
    let mut facts = Vec::new();
    for (part, is_name) in sentence.split('`').zip([false, true].into_iter().cycle()) {
        if is_name {
            facts.push(part.into());
            continue;
        }
        let words = part.split(|c: char| c.is_whitespace() || ",;:()[]".contains(c));
        let words = words.map(|word| word.trim_end_matches('.').to_lowercase());
        facts.extend(words.filter(|word| {
            word.contains(char::is_numeric) || TERMS.split(' ').any(|term| term == word)
        }));
    }
    facts
}

#[cfg(test)]
mod tests {
    use proofmark_protocol::Digest;

    use super::*;

    const SAID: &str = "`eager`: mean 0.013, max 1e-3 (gap inf) at [2][7]; 12% of 40 tokens differ";

    #[test]
    fn another_build_may_change_the_words_around_the_facts() {
        let better =
            "In `eager` the Mean is 0.013 and the max 1e-3, gap inf, at 2, 7. 12% in 40 tokens.";
        assert!(Wording::Free.agree(SAID, better));
        assert!(!Wording::Same.agree(SAID, better) && Wording::Same.agree(SAID, SAID));
    }

    #[test]
    fn no_number_name_or_term_may_change() {
        for (from, to) in [
            ("0.013", "0.012"),
            ("0.013", "-0.013"),
            ("1e-3", "1e3"),
            ("12%", "12"),
            ("[2][7]", "[7][2]"),
            ("eager", "graph"),
            ("mean", "p99"),
            ("inf", "small"),
            ("tokens", "logits"),
            ("differ", "do not differ"),
            ("differ", "differ, 3x faster"),
            (SAID, ""),
        ] {
            assert!(!Wording::Free.agree(&SAID.replace(from, to), SAID), "{to}");
        }
    }

    #[test]
    fn only_the_same_build_is_held_to_the_same_words() {
        let build = |name| Verifier { version: "1".into(), build: Digest::of(name) };
        let between = |writer: Option<Verifier>| Wording::between(writer.as_ref(), &build("a"));
        assert_eq!(between(Some(build("a"))), Wording::Same);
        assert_eq!([between(Some(build("b"))), between(None)], [Wording::Free; 2]);
    }
}
