//! Turns a request into a sequence, or says what is wrong with it.

use proofmark_protocol::{Completion, Problem, Request};
use tokenizers::Tokenizer;

use crate::Result;
use crate::sampler::Sampling;
use crate::scheduler::Sequence;

pub const DEFAULT_MAX_TOKENS: usize = 128;

/// What the engine keeps beside a sequence's tokens.
pub struct Progress {
    pub max_tokens: usize,
    pub probe_ids: Vec<Vec<u32>>,
    pub completion: Completion,
}

pub struct Intake {
    pub tokenizer: Option<Tokenizer>,
    pub vocab: usize,
    pub model_context: usize,
    pub context: usize,
}

impl Intake {
    pub fn accept(&self, index: usize, request: Request) -> Result<Sequence<Progress>> {
        let bad = |why: String| Problem::bad_input(format!("request {index}: {why}"));
        let sampling = Sampling::of(&request).map_err(bad)?;
        let prompt = self.prompt_ids(request.prompt, request.prompt_ids).map_err(bad)?;
        let forced_count = request.forced_ids.as_ref().map(Vec::len);
        let max_tokens = request.max_tokens.or(forced_count).unwrap_or(DEFAULT_MAX_TOKENS);
        let max_tokens = max_tokens.min(forced_count.unwrap_or(usize::MAX));
        if max_tokens == 0 {
            return Err(bad(
                "it asks for no tokens: `max_tokens` is 0 or `forced_ids` is empty".into()
            ));
        }
        let forced = request.forced_ids.unwrap_or_default();
        let mut ids = prompt.iter().chain(&forced).chain(request.probe_ids.iter().flatten());
        if let Some(id) = ids.find(|id| **id as usize >= self.vocab) {
            return Err(bad(format!(
                "the token id {id} is outside the vocabulary of {}",
                self.vocab
            )));
        }
        self.check_length(prompt.len(), max_tokens).map_err(bad)?;
        let completion =
            Completion { index, logprobs: Vec::with_capacity(max_tokens), ..Completion::default() };
        let progress = Progress { max_tokens, probe_ids: request.probe_ids, completion };
        let mut sequence = Sequence::new(prompt, max_tokens, forced, progress);
        sequence.sampling = sampling;
        Ok(sequence)
    }

    fn prompt_ids(
        &self,
        text: Option<String>,
        ids: Option<Vec<u32>>,
    ) -> std::result::Result<Vec<u32>, String> {
        let ids = match (text, ids, &self.tokenizer) {
            (None, Some(ids), _) => ids,
            (Some(text), None, Some(tokenizer)) => {
                let encoded = tokenizer.encode(text, true);
                encoded.map_err(|error| format!("cannot tokenize it: {error}"))?.get_ids().to_vec()
            }
            (Some(_), None, None) => {
                return Err("the model has no tokenizer.json, so give `prompt_ids`".into());
            }
            _ => return Err("give exactly one of `prompt` and `prompt_ids`".into()),
        };
        if ids.is_empty() { Err("the prompt is empty".into()) } else { Ok(ids) }
    }

    fn check_length(&self, prompt: usize, output: usize) -> std::result::Result<(), String> {
        let total = prompt.saturating_add(output);
        let wanted = format!("{prompt} prompt tokens and {output} output tokens");
        if total > self.model_context {
            Err(format!("{wanted} exceed the model's context of {}", self.model_context))
        } else if total > self.context {
            Err(format!(
                "{wanted} exceed the KV cache's context of {}: raise --kv-tokens",
                self.context
            ))
        } else {
            Ok(())
        }
    }

    pub fn text(&self, ids: &[u32]) -> Result<String> {
        let Some(tokenizer) = &self.tokenizer else { return Ok(String::new()) };
        tokenizer
            .decode(ids, true)
            .map_err(|error| Problem::failed(format!("cannot decode: {error}")))
    }
}
