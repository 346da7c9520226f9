//! A text pin: what the oracle says about a model's tokenizer, chat template and end tokens.

use std::collections::{BTreeMap, BTreeSet};

use proofmark_protocol::Digest;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TextPin {
    pub format: u32,
    pub command: String,
    pub revision: Option<String>,
    /// The model's files that bear on text.
    pub files: BTreeMap<String, Digest>,
    pub workload: Digest,
    #[serde(flatten)]
    pub truth: TextTruth,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TextTruth {
    pub tool: String,
    /// Those of `config.json` and of `generation_config.json`.
    pub end_tokens: BTreeSet<u32>,
    /// The tokenizer's own end token.
    pub chat_end_token: Option<u32>,
    /// For each request. A chat's is what its template makes.
    pub prompts: Vec<Vec<u32>>,
    /// The bytes that each token adds to a text. The capture checks that the oracle decodes so.
    pub pieces: Vec<Vec<u8>>,
    /// Whether a space at the very start of a text is left out.
    pub drops_first_space: bool,
}

impl TextTruth {
    /// An id that the tokenizer lacks has no text, and nor has a special token.
    pub fn piece(&self, id: u32) -> &[u8] {
        self.pieces.get(id as usize).map_or(&[], Vec::as_slice)
    }

    /// Returns the bytes that `ids` add after `context`, each with the position of its token.
    pub fn bytes(&self, context: &[u32], ids: &[u32]) -> Vec<(u8, usize)> {
        let of_token = |(at, id): (usize, &u32)| self.piece(*id).iter().map(move |it| (*it, at));
        let mut bytes = ids.iter().enumerate().flat_map(of_token).peekable();
        if self.drops_first_space && context.iter().all(|id| self.piece(*id).is_empty()) {
            bytes.next_if(|(byte, _)| *byte == b' ');
        }
        bytes.collect()
    }

    pub fn text(&self, context: &[u32], ids: &[u32]) -> String {
        let bytes = Vec::from_iter(self.bytes(context, ids).into_iter().map(|(byte, _)| byte));
        String::from_utf8_lossy(&bytes).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_space_that_no_text_precedes_is_dropped() {
        let pieces = [&b""[..], b" a", b"\xc3", b"\xa9"].map(Vec::from).into();
        let truth = TextTruth { pieces, drops_first_space: true, ..TextTruth::default() };
        assert_eq!(truth.text(&[0], &[0, 1, 2, 99, 3, 1, 2]), "aé a\u{fffd}");
        assert_eq!(truth.text(&[1, 0], &[1]), " a");
        assert_eq!(TextTruth { drops_first_space: false, ..truth }.text(&[], &[1]), " a");
    }
}
