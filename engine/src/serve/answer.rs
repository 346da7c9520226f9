//! The JSON of an answer, whole or as server-sent events.

use std::convert::Infallible;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use axum::http::header::CONTENT_TYPE;
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, stream};
use proofmark_protocol::{Digest, FinishReason};
use serde::Serialize;
use serde_json::{Value, json};

use super::body::Body;
use super::choice::{self, Choice, Part};
use super::error::{ApiError, ApiResult};
use super::logprobs::{LogprobFormat, Logprobs};
use crate::request::InputProcessor;

/// How one request is answered.
pub struct Format {
    pub is_chat: bool,
    /// The fields that every chunk repeats.
    head: Value,
    stream: bool,
    streams_usage: bool,
    logprobs: bool,
    token_ids: bool,
    ids_as_tokens: bool,
    /// No token has been generated yet.
    pub usage: Usage,
    processor: Arc<InputProcessor>,
}

/// A prompt counts once, however many choices it has.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub prompt: usize,
    pub cached: usize,
    pub generated: usize,
    /// How many choices each prompt has.
    repeats: usize,
}

impl Usage {
    pub fn add(&mut self, part: &Part) {
        self.generated += part.tokens.len();
        if part.index.is_multiple_of(self.repeats) {
            self.cached += part.cached_tokens;
        }
    }
}

#[derive(Serialize)]
struct Object<'a> {
    #[serde(flatten)]
    head: &'a Value,
    choices: Vec<ChoiceObject>,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<&'a [u32]>,
}

/// A choice. Its log-probabilities would take ten times their size as a [`Value`].
#[derive(Serialize)]
struct ChoiceObject {
    #[serde(flatten)]
    fields: Value,
    logprobs: Option<Logprobs>,
}

pub fn now() -> u64 {
    UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}

pub fn new_id(prefix: &str) -> String {
    format!("{prefix}{:016x}", RandomState::new().hash_one(0))
}

pub async fn respond(format: Format, choices: Vec<Choice>) -> ApiResult<Response> {
    if format.stream {
        return Ok(Sse::new(events(format, choices)).keep_alive(KeepAlive::new()).into_response());
    }
    let mut wholes = Vec::from_iter(choices.iter().map(|_| Part::default()));
    let mut parts = choice::parts(choices);
    while let Some(part) = parts.next().await.transpose()? {
        wholes[part.index].append(part);
    }
    let mut usage = format.usage;
    wholes.iter().for_each(|whole| usage.add(whole));
    // A long answer takes time to write, which the thread that streams tokens does not have.
    let json = tokio::task::spawn_blocking(move || format.json(&wholes, Some(usage))).await;
    Ok(([(CONTENT_TYPE, "application/json")], json.map_err(ApiError::internal)?).into_response())
}

fn events(format: Format, choices: Vec<Choice>) -> impl Stream<Item = Result<Event, Infallible>> {
    let chunks =
        stream::unfold(Some((format.usage, format, choice::parts(choices))), |state| async {
            let (mut usage, format, mut parts) = state?;
            match parts.next().await {
                Some(Ok(part)) => {
                    usage.add(&part);
                    Some((format.json(&[part], None), Some((usage, format, parts))))
                }
                Some(Err(error)) => Some((error.json().to_string(), None)),
                None => format.streams_usage.then(|| (format.json(&[], Some(usage)), None)),
            }
        });
    let texts = chunks.chain(stream::iter(["[DONE]".into()]));
    texts.map(|text| Ok(Event::default().data(text)))
}

impl Format {
    pub fn new(
        model: &str,
        build: &Digest,
        processor: Arc<InputProcessor>,
        body: &Body,
        is_chat: bool,
        logprobs: bool,
        prompt_tokens: usize,
    ) -> Self {
        let (prefix, object) = match (is_chat, body.stream) {
            (false, _) => ("cmpl-", "text_completion"),
            (true, false) => ("chatcmpl-", "chat.completion"),
            (true, true) => ("chatcmpl-", "chat.completion.chunk"),
        };
        let head = json!({
            "id": new_id(prefix),
            "object": object, "created": now(), "model": model,
            "system_fingerprint": build.short(),
        });
        Self {
            is_chat,
            head,
            stream: body.stream,
            streams_usage: body.stream_options.include_usage == Some(true),
            logprobs,
            token_ids: body.return_token_ids || processor.tokenizer.is_none(),
            ids_as_tokens: body.return_tokens_as_token_ids,
            usage: Usage {
                prompt: prompt_tokens,
                cached: 0,
                generated: 0,
                repeats: body.n.map_or(1, usize::from),
            },
            processor,
        }
    }

    fn json(&self, parts: &[Part], usage: Option<Usage>) -> String {
        let usage = usage.map(|Usage { prompt, cached, generated, .. }| {
            json!({
                "prompt_tokens": prompt, "completion_tokens": generated,
                "total_tokens": prompt + generated, "prompt_tokens_details": { "cached_tokens": cached },
            })
        });
        let prompt = parts.first().and_then(|part| part.prompt.as_deref());
        let object = Object {
            head: &self.head,
            choices: parts.iter().map(|part| self.choice(part)).collect(),
            usage,
            prompt_token_ids: prompt.filter(|_| self.is_chat && self.token_ids),
        };
        serde_json::to_string(&object).expect("it has string keys")
    }

    fn message(&self, part: &Part) -> Value {
        let has_content = !part.text.is_empty() || part.calls.is_empty();
        let mut message = json!({ "content": has_content.then_some(&part.text) });
        if part.prompt.is_some() {
            message["role"] = "assistant".into();
        }
        if !part.reasoning.is_empty() {
            message["reasoning_content"] = json!(part.reasoning);
        }
        let calls = part.calls.iter().enumerate().map(|(index, call)| {
            let function = json!({ "name": call.name, "arguments": call.arguments });
            let mut call = json!({ "id": call.id, "type": "function", "function": function });
            if self.stream {
                call["index"] = index.into();
            }
            call
        });
        if !part.calls.is_empty() {
            message["tool_calls"] = calls.collect();
        }
        message
    }

    fn choice(&self, part: &Part) -> ChoiceObject {
        let mut fields = json!({ "index": part.index, "finish_reason": part.finish });
        if !part.calls.is_empty() && part.finish == Some(FinishReason::Stop) {
            fields["finish_reason"] = "tool_calls".into();
        }
        if self.is_chat {
            fields[if self.stream { "delta" } else { "message" }] = self.message(part);
        } else {
            fields["text"] = json!(part.text);
        }
        if self.token_ids {
            fields["token_ids"] = part.tokens.iter().map(|token| token.id).collect();
            if let Some(prompt) = part.prompt.as_ref().filter(|_| !self.is_chat) {
                fields["prompt_token_ids"] = json!(prompt);
            }
        }
        let format = LogprobFormat {
            tokenizer: self.processor.tokenizer.as_ref(),
            ids_as_tokens: self.ids_as_tokens,
        };
        let write = if self.is_chat { LogprobFormat::chat } else { LogprobFormat::completion };
        ChoiceObject { fields, logprobs: self.logprobs.then(|| write(&format, part)) }
    }
}
