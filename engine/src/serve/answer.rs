//! The JSON of an answer, whole or as server-sent events.

use std::convert::Infallible;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use axum::http::header::CONTENT_TYPE;
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, stream};
use proofmark_protocol::Digest;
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
    prompt_tokens: usize,
    processor: Arc<InputProcessor>,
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

pub async fn respond(format: Format, choices: Vec<Choice>) -> ApiResult<Response> {
    if format.stream {
        return Ok(Sse::new(events(format, choices)).keep_alive(KeepAlive::new()).into_response());
    }
    let mut wholes = Vec::from_iter(choices.iter().map(|_| Part::default()));
    let mut parts = choice::parts(choices);
    while let Some(part) = parts.next().await.transpose()? {
        wholes[part.index].append(part);
    }
    let generated = wholes.iter().map(|whole| whole.tokens.len()).sum();
    // A long answer takes time to write, which the thread that streams tokens does not have.
    let json = tokio::task::spawn_blocking(move || format.json(&wholes, Some(generated))).await;
    Ok(([(CONTENT_TYPE, "application/json")], json.map_err(ApiError::internal)?).into_response())
}

fn events(format: Format, choices: Vec<Choice>) -> impl Stream<Item = Result<Event, Infallible>> {
    let chunks = stream::unfold(Some((format, choice::parts(choices), 0)), |state| async {
        let (format, mut parts, generated) = state?;
        match parts.next().await {
            Some(Ok(part)) => {
                let generated = generated + part.tokens.len();
                Some((format.json(&[part], None), Some((format, parts, generated))))
            }
            Some(Err(error)) => Some((error.json().to_string(), None)),
            None => format.streams_usage.then(|| (format.json(&[], Some(generated)), None)),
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
            (false, _) => ("cmpl", "text_completion"),
            (true, false) => ("chatcmpl", "chat.completion"),
            (true, true) => ("chatcmpl", "chat.completion.chunk"),
        };
        let head = json!({
            "id": format!("{prefix}-{:016x}", RandomState::new().hash_one(0)),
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
            prompt_tokens,
            processor,
        }
    }

    /// The JSON includes the usage if the number of `generated` tokens is given.
    fn json(&self, parts: &[Part], generated: Option<usize>) -> String {
        let usage = generated.map(|generated| {
            let prompt = self.prompt_tokens;
            let total = self.prompt_tokens + generated;
            json!({ "prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": total })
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

    fn choice(&self, part: &Part) -> ChoiceObject {
        let mut fields = json!({ "index": part.index, "finish_reason": part.finish });
        if self.is_chat {
            let message = &mut fields[if self.stream { "delta" } else { "message" }];
            message["content"] = json!(part.text);
            if part.prompt.is_some() {
                message["role"] = "assistant".into();
            }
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
