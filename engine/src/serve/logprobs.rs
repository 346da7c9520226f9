//! Log-probabilities, in the form of each route.

use std::collections::BTreeMap;

use serde::Serialize;
use tokenizers::Tokenizer;

use super::choice::Part;
use super::text;
use crate::engine::Token;

#[derive(Serialize)]
#[serde(untagged)]
pub enum Logprobs {
    Chat {
        content: Vec<Entry>,
    },
    Completion {
        tokens: Vec<String>,
        token_logprobs: Vec<f32>,
        top_logprobs: Vec<Option<BTreeMap<String, f32>>>,
        text_offset: Vec<usize>,
    },
}

#[derive(Serialize)]
pub struct Entry {
    token: String,
    logprob: f32,
    bytes: Option<Vec<u8>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Vec<Entry>>,
}

pub struct LogprobFormat<'a> {
    pub tokenizer: Option<&'a Tokenizer>,
    pub ids_as_tokens: bool,
}

impl LogprobFormat<'_> {
    fn entry(&self, (id, logprob): (u32, f32)) -> Entry {
        let bytes = self.tokenizer.and_then(|tokenizer| text::bytes(tokenizer, id));
        let token = match bytes.as_deref().filter(|_| !self.ids_as_tokens) {
            None => format!("token_id:{id}"),
            Some(bytes) => str::from_utf8(bytes)
                .map_or_else(|_| format!("bytes:{}", bytes.escape_ascii()), Into::into),
        };
        Entry { token, logprob, bytes, top_logprobs: None }
    }

    pub fn chat(&self, part: &Part) -> Logprobs {
        let entry = |token: &Token| Entry {
            top_logprobs: Some(token.likeliest.iter().map(|other| self.entry(*other)).collect()),
            ..self.entry((token.id, token.logprob))
        };
        Logprobs::Chat { content: part.tokens.iter().map(entry).collect() }
    }

    pub fn completion(&self, part: &Part) -> Logprobs {
        // Of two tokens with one name, the later in this order is kept.
        let listed = |token: &Token| {
            let all = token.likeliest.iter().copied().rev().chain([(token.id, token.logprob)]);
            let named = all.map(|it| self.entry(it)).map(|it| (it.token, it.logprob));
            (token.position > 0).then(|| named.collect())
        };
        let tokens = part.echoed.iter().chain(&part.tokens);
        Logprobs::Completion {
            tokens: tokens.clone().map(|it| self.entry((it.id, it.logprob)).token).collect(),
            top_logprobs: tokens.clone().map(listed).collect(),
            token_logprobs: tokens.map(|token| token.logprob).collect::<Vec<_>>(),
            text_offset: part.offsets.clone(),
        }
    }
}
