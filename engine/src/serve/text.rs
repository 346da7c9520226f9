//! Tokens as text: one after another, and each alone.

use std::char::REPLACEMENT_CHARACTER;
use std::sync::Arc;

use tokenizers::Tokenizer;

use crate::request::InputProcessor;

/// A character has at most four bytes, and so at most four tokens.
const CONTEXT_TOKENS: usize = 4;
/// So many tokens without a whole character at their end are no text, and are sent as they are.
const MOST_HELD: usize = 256;

/// A token's text depends on the one before it, and may end within a character. So a short window
/// of tokens is decoded, and only what it gains is sent.
pub struct Detokenizer {
    processor: Arc<InputProcessor>,
    window: Vec<u32>,
    /// The start of the window's text, which has been sent.
    shown: String,
}

impl Detokenizer {
    /// The first token then keeps the space that parts it from this prompt.
    pub fn after(processor: Arc<InputProcessor>, prompt: &[u32]) -> Self {
        let tokenizer = processor.tokenizer.as_ref();
        // After a special token alone, a decoder would take the first token for the text's start.
        let has_text = |id: &u32| tokenizer.is_some_and(|tokenizer| is_text(tokenizer, *id));
        let last = prompt.iter().copied().rev().filter(has_text).take(CONTEXT_TOKENS);
        let mut window = Vec::from_iter(last);
        window.reverse();
        let mut detokenizer = Self { processor, window, shown: String::new() };
        detokenizer.flush();
        detokenizer
    }

    fn decode(&self, ids: &[u32]) -> String {
        self.processor.text(ids).unwrap_or_default()
    }

    pub fn push(&mut self, id: u32) -> String {
        if !self.processor.tokenizer.as_ref().is_some_and(|tokenizer| is_text(tokenizer, id)) {
            return String::new();
        }
        self.window.push(id);
        let text = self.decode(&self.window);
        let whole = text.trim_end_matches(REPLACEMENT_CHARACTER);
        if whole.len() == text.len() || self.window.len() >= MOST_HELD {
            return self.advance(&text);
        }
        let new = whole.strip_prefix(&self.shown).unwrap_or_default();
        self.shown += new;
        new.into()
    }

    /// Returns the text that is left, whether its last character is whole or not.
    pub fn flush(&mut self) -> String {
        self.advance(&self.decode(&self.window))
    }

    /// The rest of the window's `text`. The window shrinks to its shortest end that is sound text.
    fn advance(&mut self, text: &str) -> String {
        let same = text.chars().zip(self.shown.chars()).take_while(|(a, b)| a == b).count();
        let starts = (0..self.window.len()).rev().take(CONTEXT_TOKENS);
        let mut ends = starts.map(|start| (start, self.decode(&self.window[start..])));
        let sound = ends.find(|(_, text)| !text.contains(REPLACEMENT_CHARACTER));
        let (start, shown) = sound.unwrap_or((self.window.len(), String::new()));
        self.window.drain(..start);
        self.shown = shown;
        text.chars().skip(same).collect()
    }
}

pub fn is_text(tokenizer: &Tokenizer, id: u32) -> bool {
    let added = tokenizer.get_added_vocabulary();
    tokenizer.id_to_token(id).is_some_and(|token| !added.is_special_token(&token))
}

/// A token's own bytes, which may be part of a character.
pub fn bytes(tokenizer: &Tokenizer, id: u32) -> Option<Vec<u8>> {
    let name = tokenizer.id_to_token(id)?;
    // A decoder may drop the space at the start of a text, so this takes the second of two.
    let [once, twice] = [&[id][..], &[id, id]].map(|ids| tokenizer.decode(ids, false).ok());
    match twice?.strip_prefix(&once?).filter(|text| !text.contains(REPLACEMENT_CHARACTER)) {
        Some(text) => Some(text.into()),
        None => Some(raw_bytes(&name).unwrap_or(name.into())),
    }
}

/// SentencePiece names a byte `<0xC3>`. Byte-level BPE spells it as itself if that is printable,
/// and the others, in order, from U+0100 on.
fn raw_bytes(name: &str) -> Option<Vec<u8>> {
    if let Some(digits) = name.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>')) {
        return Some(vec![u8::from_str_radix(digits, 16).ok()?]);
    }
    let unprintable = |c: char| (0..=32).chain(127..=160).chain([173]).nth(c as usize - 0x100);
    name.chars().map(|c| u8::try_from(c).ok().or_else(|| unprintable(c))).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::checkpoint::Checkpoint;

    /// One has a SentencePiece vocabulary, and the other a byte-level one.
    fn processors() -> [Arc<InputProcessor>; 2] {
        ["llama", "qwen3"].map(|name| {
            let path =
                format!("{}/../specs/fixtures/models/gguf/{name}.gguf", env!("CARGO_MANIFEST_DIR"));
            let tokenizer = Checkpoint::open(&path, "main").unwrap().tokenizer(None).unwrap();
            Arc::new(InputProcessor { tokenizer, vocab: 0, model_context: 999, context: 999 })
        })
    }

    #[test]
    fn a_continuation_streams_as_its_own_text_and_its_tokens_have_its_bytes() {
        let processors = processors();
        proptest!(crate::seeded(), |(text in "( [a-e]{1,3}|é|語|🦀|\n){1,12}")| {
            for processor in &processors {
                let ids = processor.encode(&format!("x{text}"), false).unwrap();
                let at = (1..ids.len()).find(|at| processor.text(&ids[..*at]).unwrap() == "x").unwrap();
                let mut stream = Detokenizer::after(processor.clone(), &ids[..at]);
                prop_assert_eq!(&String::from_iter(ids[at..].iter().map(|id| stream.push(*id))), &text);
                let spelled = ids[at..].iter().flat_map(|id| bytes(processor.tokenizer.as_ref().unwrap(), *id).unwrap());
                prop_assert_eq!(Vec::from_iter(spelled), text.as_bytes());
            }
        });
    }
}
