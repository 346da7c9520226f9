//! Turns a request into a sequence, or says what is wrong with it.

use proofmark_protocol::{Completion, FinishReason, Problem, Request};
use tokenizers::Tokenizer;

use crate::Result;
use crate::logits_processor::LogitsProcessor;
use crate::sampler::Sampling;
use crate::scheduler::Sequence;

pub const DEFAULT_MAX_TOKENS: usize = 128;
/// No text averages nearly this many, so a longer prompt is refused without being tokenized.
const MOST_BYTES_PER_TOKEN: usize = 64;

pub type Accepted = Sequence<RequestState>;
/// The error says what is wrong with the request.
type Checked<T> = std::result::Result<T, String>;

/// What applies to each of a request's tokens.
#[derive(Clone, Copy, Default)]
pub struct OutputOptions {
    pub ignore_eos: bool,
    pub digests: bool,
    /// Whether to send every row of logits.
    pub logits: bool,
    /// How many of the likeliest tokens to list.
    pub likeliest: usize,
    /// Whether the prompt's tokens after its first are reported too, ahead of the output's.
    pub scores_prompt: bool,
}

/// What the engine keeps beside a sequence's tokens.
pub struct RequestState {
    pub max_tokens: usize,
    pub probe_ids: Vec<Vec<u32>>,
    pub output_options: OutputOptions,
    pub completion: Completion,
    pub logits_processor: Option<LogitsProcessor>,
    /// The logits processor sets this if its token is the last, or if it has failed.
    pub finish: Option<FinishReason>,
}

impl RequestState {
    pub fn wants_logits(&self) -> bool {
        let OutputOptions { digests, logits, likeliest, .. } = self.output_options;
        let is_processed = self.logits_processor.is_some();
        digests || logits || likeliest > 0 || !self.probe_ids.is_empty() || is_processed
    }
}

pub struct InputProcessor {
    pub tokenizer: Option<Tokenizer>,
    pub vocab: usize,
    pub model_context: usize,
    pub context: usize,
}

impl InputProcessor {
    pub fn accept(
        &self,
        index: usize,
        request: Request,
        output_options: OutputOptions,
    ) -> Checked<Accepted> {
        let sampling = Sampling::of(&request)?;
        let prompt = match (request.prompt, request.prompt_ids) {
            (None, Some(ids)) => ids,
            (Some(text), None) => self.encode(&text, true)?,
            _ => return Err("give exactly one of `prompt` and `prompt_ids`".into()),
        };
        if prompt.is_empty() {
            return Err("the prompt is empty".into());
        }
        let forced_count = request.forced_ids.as_ref().map(Vec::len);
        let max_tokens = request.max_tokens.or(forced_count).unwrap_or(DEFAULT_MAX_TOKENS);
        let max_tokens = max_tokens.min(forced_count.unwrap_or(usize::MAX));
        if max_tokens == 0 {
            return Err("it asks for no tokens: `max_tokens` is 0 or `forced_ids` is empty".into());
        }
        let forced = request.forced_ids.unwrap_or_default();
        self.check_ids(prompt.iter().chain(&forced).chain(request.probe_ids.iter().flatten()))?;
        self.check_length(prompt.len(), max_tokens)?;
        let completion =
            Completion { index, logprobs: Vec::with_capacity(max_tokens), ..Completion::default() };
        let state = RequestState {
            max_tokens,
            probe_ids: request.probe_ids,
            output_options,
            completion,
            logits_processor: None,
            finish: None,
        };
        let mut sequence = Sequence::new(prompt, max_tokens, forced, state);
        sequence.sampling = sampling;
        sequence.prefix.is_never_reused = output_options.scores_prompt;
        Ok(sequence)
    }

    /// `framed` adds the tokenizer's own tokens around the text, such as its start token.
    pub fn encode(&self, text: &str, framed: bool) -> Checked<Vec<u32>> {
        let missing = "the model has no tokenizer.json, so give `prompt_ids`";
        let tokenizer = self.tokenizer.as_ref().ok_or(missing)?;
        if text.len() / MOST_BYTES_PER_TOKEN > self.context {
            let bytes = text.len();
            let context = self.context;
            return Err(format!(
                "a prompt of {bytes} bytes exceeds the context of {context} tokens"
            ));
        }
        let encoded = tokenizer.encode_fast(text, framed);
        Ok(encoded.map_err(|error| format!("cannot tokenize it: {error}"))?.get_ids().to_vec())
    }

    pub fn check_ids<'a>(&self, ids: impl IntoIterator<Item = &'a u32>) -> Checked<()> {
        match ids.into_iter().find(|id| **id as usize >= self.vocab) {
            Some(id) => {
                Err(format!("the token id {id} is outside the vocabulary of {}", self.vocab))
            }
            None => Ok(()),
        }
    }

    pub fn check_length(&self, prompt: usize, output: usize) -> Checked<()> {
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
