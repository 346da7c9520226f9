//! A completion's prompt, as the start of its answer.

use std::sync::Arc;

use super::text::Detokenizer;
use crate::request::InputProcessor;

#[derive(Clone)]
pub struct Echo {
    pub text: String,
    /// Where each token's text starts, in characters.
    pub offsets: Vec<usize>,
}

impl Echo {
    /// A prompt that was `given` as text comes back as that very text.
    pub fn of(processor: &Arc<InputProcessor>, given: Option<String>, ids: &[u32]) -> Self {
        let encode =
            |text: &str| processor.tokenizer.as_ref()?.encode_char_offsets(text, true).ok();
        let Some((encoded, text)) = given.and_then(|text| Some((encode(&text)?, text))) else {
            return Self::decoded(processor, ids);
        };
        let mut offsets = Vec::new();
        let mut earlier_end = 0;
        for &(start, end) in encoded.get_offsets() {
            // A tokenizer may leave a token's spaces out of its span, and gives its own tokens none.
            offsets.push(if end == 0 { earlier_end } else { start.min(earlier_end) });
            earlier_end = end.max(earlier_end);
        }
        Self { text, offsets }
    }

    fn decoded(processor: &Arc<InputProcessor>, ids: &[u32]) -> Self {
        let mut detokenizer = Detokenizer::after(processor.clone(), &[]);
        let mut echo = Self { text: String::new(), offsets: Vec::new() };
        let mut characters = 0;
        for id in ids {
            echo.offsets.push(characters);
            let new = detokenizer.push(*id);
            characters += new.chars().count();
            echo.text += &new;
        }
        echo.text += &detokenizer.flush();
        echo
    }
}
