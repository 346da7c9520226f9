//! Takes a request in: a place in the queue, and a sequence for the engine, for each of its
//! choices.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use axum::http::StatusCode;
use proofmark_protocol::{Hello, Request};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::answer::Format;
use super::body::{Body, Input, Parsed, Prompt};
use super::chat::Chat;
use super::choice::Choice;
use super::echo::Echo;
use super::error::{ApiError, ApiResult, Checked};
use super::fields::Fields;
use super::metrics::Metrics;
use super::sampling::Defaults;
use super::stops::Stops;
use super::structure::{Structure, Structures};
use super::text::Detokenizer;
use super::worker::Submission;
use crate::logits_processor::{Adjustments, LogitsProcessor};
use crate::request::{Accepted, InputProcessor, OutputOptions};

/// An answer that is not streamed is built whole in memory, so it may hold only this many.
const MOST_LOGPROBS: usize = 1 << 20;

pub struct Server {
    pub name: String,
    pub hello: Hello,
    pub processor: Arc<InputProcessor>,
    pub chat: Chat,
    pub structures: Structures,
    pub defaults: Defaults,
    /// The model's own end tokens.
    pub end_tokens: Vec<u32>,
    /// The slots and the queue together, which is how many `permits` there are.
    pub capacity: usize,
    pub permits: Arc<Semaphore>,
    pub metrics: Arc<Metrics>,
    pub submissions: mpsc::Sender<Submission>,
    /// How many sequences there have been.
    pub serial: AtomicUsize,
    pub started: u64,
    /// A client has this long to send a request's head, and as long again for its body.
    pub request_timeout: Duration,
}

/// A prompt's tokens, and its echo if that is wanted.
type Encoded = (Vec<u32>, Option<Echo>);

impl Server {
    pub fn serves(&self, name: &str) -> ApiResult<()> {
        let why = || format!("there is no model `{name}`: this server serves `{}`", self.name);
        if name == self.name { Ok(()) } else { Err(ApiError(StatusCode::NOT_FOUND, why())) }
    }

    /// Either every choice is queued, or none is.
    pub fn submit(&self, parsed: Parsed) -> ApiResult<(Format, Vec<Choice>)> {
        let Parsed { input, listed, echo, stops, schema, body } = parsed;
        body.model.iter().try_for_each(|name| self.serves(name))?;
        let repeats = body.n.map_or(1, usize::from);
        let (is_chat, count) = match &input {
            Input::Prompts(prompts) => (false, prompts.len().saturating_mul(repeats)),
            Input::Chat(..) => (true, repeats),
        };
        let mut permits = self.reserve(count)?;
        let (prompts, structure) = self.encode(input, echo, schema)?;
        let (stops, stop_ids) = self.endings(stops, &body, is_chat, &structure)?;
        let end_tokens = [&self.end_tokens[..], &stop_ids].concat();
        let held_back = if structure.is_forced { &[][..] } else { &end_tokens };
        let adjustments = Arc::new(self.defaults.adjustments(&body, held_back, &self.processor)?);
        let serial = self.serial.fetch_add(count, Ordering::Relaxed);
        let format = Format::new(
            &self.name,
            &self.hello.build,
            self.processor.clone(),
            &body,
            is_chat,
            listed.is_some(),
            prompts.iter().map(|(ids, _)| ids.len()).sum(),
        );
        let output_options = OutputOptions {
            ignore_eos: body.ignore_eos,
            likeliest: listed.unwrap_or(0),
            scores_prompt: echo && listed.is_some(),
            ..OutputOptions::default()
        };
        let mut submissions = Vec::new();
        let mut choices = Vec::new();
        for index in 0..count {
            let (prompt, echo) = &prompts[index / repeats];
            let request = self.request(&body, is_chat, prompt, index % repeats);
            let mut sequence = self.processor.accept(serial + index, request, output_options)?;
            sequence.prefix.salt = body.cache_salt.clone();
            add_logits_processor(&mut sequence, &adjustments, &structure);
            let (client, events) = tokio::sync::mpsc::unbounded_channel();
            submissions.push((sequence, client));
            choices.push(Choice {
                index,
                prompt: Some(prompt.clone()),
                role_first: is_chat,
                echo: echo.clone(),
                scores_prompt: output_options.scores_prompt,
                is_echo_alone: body.max_tokens == Some(0),
                events,
                text: Detokenizer::after(
                    self.processor.clone(),
                    if is_chat { &[] } else { prompt },
                ),
                stops: stops.clone(),
                stop_ids: stop_ids.clone(),
                marks: structure.marks.clone(),
                parser: structure.parser.clone(),
                generated: 0,
                characters: 0,
                _permit: permits.split(1),
            });
        }
        let reported = |it: &Accepted| it.payload.max_tokens + usize::from(echo) * it.prompt_length;
        let tokens: usize = submissions.iter().map(|(sequence, _)| reported(sequence)).sum();
        if !body.stream && listed.is_some_and(|listed| tokens * (1 + listed) > MOST_LOGPROBS) {
            let advice = "stream it, or lower `max_tokens`";
            return Err(format!(
                "the answer could hold over {MOST_LOGPROBS} log-probabilities: {advice}"
            )
            .into());
        }
        for (sequence, client) in submissions {
            self.send(Submission::Sequence(Box::new(sequence), client))?;
        }
        Ok((format, choices))
    }

    pub fn send(&self, submission: Submission) -> ApiResult<()> {
        self.submissions.send(submission).map_err(|_| ApiError::engine_stopped())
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

    fn encode(
        &self,
        input: Input,
        echo: bool,
        schema: Option<Fields>,
    ) -> Checked<(Vec<Encoded>, Structure)> {
        let encode = |prompt| {
            let (ids, text) = match prompt {
                Prompt::Ids(ids) => (ids, None),
                Prompt::Text(_) if self.processor.tokenizer.is_none() => {
                    return Err(
                        "the model has no tokenizer, so give token ids as the `prompt`".into()
                    );
                }
                Prompt::Text(text) => (self.processor.encode(&text, true)?, Some(text)),
            };
            // The first that is too long spares the others their tokenizing.
            self.processor.check_length(ids.len(), 1)?;
            let echo = echo.then(|| Echo::of(&self.processor, text, &ids));
            Ok((ids, echo))
        };
        match input {
            Input::Prompts(prompts) => {
                let encoded = prompts.into_iter().map(encode).collect::<Checked<_>>()?;
                Ok((encoded, self.structures.of_completion(schema)?))
            }
            Input::Chat(conversation) => {
                let (text, template) = self.chat.render(&conversation)?;
                let ids = self.processor.encode(&text, false)?;
                Ok((
                    vec![(ids, None)],
                    self.structures.of_chat(conversation, template, &text, schema)?,
                ))
            }
        }
    }

    /// Returns the texts and the tokens that end a choice, besides the model's own end tokens.
    fn endings(
        &self,
        mut stops: Vec<String>,
        body: &Body,
        is_chat: bool,
        structure: &Structure,
    ) -> Checked<(Stops, Vec<u32>)> {
        let mut stop_ids = body.stop_token_ids.clone();
        if !stops.is_empty() && self.processor.tokenizer.is_none() {
            return Err("the model has no tokenizer, so use `stop_token_ids`".into());
        }
        if structure.is_forced && (stops.len() + stop_ids.len() > 0 || body.min_tokens > Some(0)) {
            let fields = "`stop`, `stop_token_ids` and `min_tokens`";
            return Err(format!(
                "an answer that has a schema ends where that does: leave out {fields}"
            ));
        } else if stops.is_empty() && !structure.is_forced {
            stops = self.defaults.stops();
        }
        if structure.grammar.is_some() {
            stop_ids.extend(&self.structures.end_tokens);
        } else if is_chat && !body.ignore_eos {
            stop_ids.extend(self.chat.end_of_turn);
        }
        Ok((Stops::new(stops), stop_ids))
    }

    fn request(&self, body: &Body, is_chat: bool, prompt: &[u32], repeat: usize) -> Request {
        let usual = self.defaults.max_tokens(is_chat, prompt.len(), self.processor.context);
        Request {
            prompt_ids: Some(prompt.into()),
            // An echo alone still takes the pass that makes a first token.
            max_tokens: Some(body.max_tokens.unwrap_or(usual).max(1)),
            ..self.defaults.request(body, repeat)
        }
    }
}

/// A sequence that needs none has its tokens drawn on the device.
fn add_logits_processor(
    sequence: &mut Accepted,
    adjustments: &Arc<Adjustments>,
    structure: &Structure,
) {
    if structure.grammar.is_some() || **adjustments != Adjustments::default() {
        sequence.payload.logits_processor = Some(LogitsProcessor {
            adjustments: adjustments.clone(),
            grammar: structure.grammar.clone(),
            sampling: std::mem::take(&mut sequence.sampling),
        });
    }
}
