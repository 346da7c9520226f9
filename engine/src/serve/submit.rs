//! Takes a request in: a place in the queue, and a sequence for the engine, for each of its
//! choices.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};

use axum::http::StatusCode;
use proofmark_protocol::{Digest, Hello, Request};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::answer::Format;
use super::body::{Body, Input, Parsed, Prompt};
use super::chat::Chat;
use super::choice::Choice;
use super::error::{ApiError, ApiResult};
use super::stops::Stops;
use super::text::Detokenizer;
use super::worker::{Gauge, Submission};
use crate::request::{InputProcessor, OutputOptions};

/// OpenAI's defaults. A chat may fill the context.
const COMPLETION_TOKENS: usize = 16;
const TEMPERATURE: f32 = 1.0;
/// An answer that is not streamed is built whole in memory, so it may hold only this many.
const MOST_LOGPROBS: usize = 1 << 20;

pub struct Server {
    pub name: String,
    pub key: Option<Digest>,
    pub hello: Hello,
    pub processor: Arc<InputProcessor>,
    pub chat: Chat,
    /// The slots and the queue together, which is how many `permits` there are.
    pub capacity: usize,
    pub permits: Arc<Semaphore>,
    pub gauge: Arc<Gauge>,
    pub submissions: mpsc::Sender<Submission>,
    /// How many sequences there have been.
    pub serial: AtomicUsize,
    pub started: u64,
}

impl Server {
    pub fn serves(&self, name: &str) -> ApiResult<()> {
        let why = || format!("there is no model `{name}`: this server serves `{}`", self.name);
        if name == self.name { Ok(()) } else { Err(ApiError(StatusCode::NOT_FOUND, why())) }
    }

    /// Either every choice is queued, or none is.
    pub fn submit(
        &self,
        Parsed { input, listed, stops, mut body }: Parsed,
    ) -> ApiResult<(Format, Vec<Choice>)> {
        body.model.iter().try_for_each(|name| self.serves(name))?;
        if !stops.is_empty() && self.processor.tokenizer.is_none() {
            return Err("the model has no tokenizer, so use `stop_token_ids`".to_owned().into());
        }
        let repeats = body.n.map_or(1, usize::from);
        let (is_chat, count) = match &input {
            Input::Prompts(prompts) => (false, prompts.len().saturating_mul(repeats)),
            Input::Chat(..) => (true, repeats),
        };
        let mut permits = self.reserve(count)?;
        let prompts = self.prompts(input)?;
        let serial = self.serial.fetch_add(count, Ordering::Relaxed);
        let format = Format::new(
            &self.name,
            &self.hello.build,
            self.processor.clone(),
            &body,
            is_chat,
            listed.is_some(),
            prompts.iter().map(Vec::len).sum(),
        );
        if format.is_chat && !body.ignore_eos {
            body.stop_token_ids.extend(self.chat.end_of_turn);
        }
        let output_options = OutputOptions {
            ignore_eos: body.ignore_eos,
            likeliest: listed.unwrap_or(0),
            ..OutputOptions::default()
        };
        let stops = Stops::new(stops);
        let mut submissions = Vec::new();
        let mut choices = Vec::new();
        for index in 0..count {
            let prompt = &prompts[index / repeats];
            let request = self.request(&body, is_chat, prompt, index % repeats);
            let (client, events) = tokio::sync::mpsc::unbounded_channel();
            submissions
                .push((self.processor.accept(serial + index, request, output_options)?, client));
            choices.push(Choice {
                index,
                prompt: Some(prompt.clone()),
                role_first: is_chat,
                events,
                text: Detokenizer::after(
                    self.processor.clone(),
                    if is_chat { &[] } else { prompt },
                ),
                stops: stops.clone(),
                stop_ids: body.stop_token_ids.clone(),
                characters: 0,
                _permit: permits.split(1),
            });
        }
        let tokens: usize =
            submissions.iter().map(|(sequence, _)| sequence.payload.max_tokens).sum();
        if !body.stream && listed.is_some_and(|listed| tokens * (1 + listed) > MOST_LOGPROBS) {
            let advice = "stream it, or lower `max_tokens`";
            return Err(format!(
                "the answer could hold over {MOST_LOGPROBS} log-probabilities: {advice}"
            )
            .into());
        }
        let sent =
            submissions.into_iter().all(|submission| self.submissions.send(submission).is_ok());
        if sent { Ok((format, choices)) } else { Err(ApiError::engine_stopped()) }
    }

    fn reserve(&self, count: usize) -> ApiResult<OwnedSemaphorePermit> {
        let most = self.capacity;
        if count > most {
            return Err(format!("it asks for {count} choices, and this server holds {most}").into());
        }
        let full =
            |_| ApiError(StatusCode::TOO_MANY_REQUESTS, "the queue is full: try again".into());
        self.permits.clone().try_acquire_many_owned(count as u32).map_err(full)
    }

    fn prompts(&self, input: Input) -> Result<Vec<Vec<u32>>, String> {
        let encode = |prompt| match prompt {
            Prompt::Ids(ids) => Ok(ids),
            Prompt::Text(_) if self.processor.tokenizer.is_none() => {
                Err("the model has no tokenizer, so give token ids as the `prompt`".into())
            }
            Prompt::Text(prompt) => self.processor.encode(&prompt, true),
        };
        match input {
            Input::Prompts(prompts) => {
                // The first that is too long spares the others their tokenizing.
                let fitting =
                    |ids: Vec<u32>| self.processor.check_length(ids.len(), 1).map(|()| ids);
                prompts.into_iter().map(|prompt| encode(prompt).and_then(fitting)).collect()
            }
            Input::Chat(messages, variables) => {
                let text = self.chat.render(messages, variables)?;
                Ok(vec![self.processor.encode(&text, false)?])
            }
        }
    }

    fn request(&self, body: &Body, is_chat: bool, prompt: &[u32], repeat: usize) -> Request {
        let room = self.processor.context.saturating_sub(prompt.len()).max(1);
        let usual = if is_chat { room } else { COMPLETION_TOKENS.min(room) };
        Request {
            prompt_ids: Some(prompt.into()),
            max_tokens: Some(body.max_tokens.unwrap_or(usual)),
            temperature: Some(body.temperature.unwrap_or(TEMPERATURE)),
            // Clients of vLLM send -1 for all.
            top_k: body.top_k.and_then(|count| u32::try_from(count).ok()),
            top_p: body.top_p,
            seed: body.seed.map(|seed| seed as u64).map(|seed| seed.wrapping_add(repeat as u64)),
            ..Request::default()
        }
    }
}
