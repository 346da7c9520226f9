//! The JSON of an answer, whole or as server-sent events.

use std::convert::Infallible;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use axum::Json;
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, stream};
use serde_json::{Map, Value, json};

use super::body::Body;
use super::choice::{self, Choice, Part};
use super::desk::Desk;
use super::refusal::Answered;
use super::text;
use crate::engine::Token;
use crate::request::Intake;

/// How one request is answered.
pub struct Form {
    pub is_chat: bool,
    /// The fields that every chunk repeats.
    head: Value,
    stream: bool,
    streams_usage: bool,
    logprobs: bool,
    token_ids: bool,
    ids_as_tokens: bool,
    prompt_tokens: usize,
    intake: Arc<Intake>,
}

pub fn now() -> u64 {
    UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}

pub async fn respond(form: Form, choices: Vec<Choice>) -> Answered<Response> {
    if form.stream {
        return Ok(Sse::new(events(form, choices)).keep_alive(KeepAlive::new()).into_response());
    }
    let mut wholes = Vec::from_iter(choices.iter().map(|_| Part::default()));
    let mut parts = choice::parts(choices);
    while let Some(part) = parts.next().await.transpose()? {
        wholes[part.index].append(part);
    }
    let made = wholes.iter().map(|whole| whole.tokens.len()).sum();
    Ok(Json(form.object(&wholes, Some(made))).into_response())
}

fn events(form: Form, choices: Vec<Choice>) -> impl Stream<Item = Result<Event, Infallible>> {
    let chunks = stream::unfold(Some((form, choice::parts(choices), 0)), |state| async {
        let (form, mut parts, made) = state?;
        match parts.next().await {
            Some(Ok(part)) => {
                let made = made + part.tokens.len();
                Some((form.object(&[part], None), Some((form, parts, made))))
            }
            Some(Err(refusal)) => Some((refusal.json(), None)),
            None => form.streams_usage.then(|| (form.object(&[], Some(made)), None)),
        }
    });
    let texts = chunks.map(|chunk| chunk.to_string()).chain(stream::iter(["[DONE]".into()]));
    texts.map(|text| Ok(Event::default().data(text)))
}

impl Form {
    pub fn new(
        desk: &Desk,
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
            "object": object, "created": now(), "model": desk.name,
            "system_fingerprint": desk.hello.build.short(),
        });
        Self {
            is_chat,
            head,
            stream: body.stream,
            streams_usage: body.stream_options.include_usage,
            logprobs,
            token_ids: body.return_token_ids || desk.intake.tokenizer.is_none(),
            ids_as_tokens: body.return_tokens_as_token_ids,
            prompt_tokens,
            intake: desk.intake.clone(),
        }
    }

    /// With usage, if it is told how many tokens were `made`.
    fn object(&self, parts: &[Part], made: Option<usize>) -> Value {
        let mut object = self.head.clone();
        object["choices"] = parts.iter().map(|part| self.choice(part)).collect();
        if let Some(made) = made {
            let (prompt, total) = (self.prompt_tokens, self.prompt_tokens + made);
            object["usage"] = json!({ "prompt_tokens": prompt, "completion_tokens": made, "total_tokens": total });
        }
        let prompt = parts.first().and_then(|part| part.prompt.as_ref());
        if let Some(prompt) = prompt.filter(|_| self.is_chat && self.token_ids) {
            object["prompt_token_ids"] = json!(prompt);
        }
        object
    }

    fn choice(&self, part: &Part) -> Value {
        let logprobs = self.logprobs.then(|| self.logprobs(part));
        let mut choice =
            json!({ "index": part.index, "finish_reason": part.finish, "logprobs": logprobs });
        if self.is_chat {
            let message = &mut choice[if self.stream { "delta" } else { "message" }];
            message["content"] = json!(part.text);
            if part.prompt.is_some() {
                message["role"] = "assistant".into();
            }
        } else {
            choice["text"] = json!(part.text);
        }
        if self.token_ids {
            choice["token_ids"] = part.tokens.iter().map(|token| token.id).collect();
            if let Some(prompt) = part.prompt.as_ref().filter(|_| !self.is_chat) {
                choice["prompt_token_ids"] = json!(prompt);
            }
        }
        choice
    }

    fn logprobs(&self, part: &Part) -> Value {
        let tokens = part.tokens.iter();
        if self.is_chat {
            let entry = |&(id, logprob): &(u32, f32)| {
                let (name, bytes) = self.spell(id);
                json!({ "token": name, "logprob": logprob, "bytes": bytes })
            };
            let content = tokens.map(|token| {
                let mut own = entry(&(token.id, token.logprob));
                own["top_logprobs"] = token.likeliest.iter().map(entry).collect();
                own
            });
            return json!({ "content": Vec::from_iter(content) });
        }
        let names = Vec::from_iter(tokens.clone().map(|token| self.spell(token.id).0));
        let listed = |token: &Token| {
            let all = token.likeliest.iter().copied().rev().chain([(token.id, token.logprob)]);
            Map::from_iter(all.map(|(id, logprob)| (self.spell(id).0, logprob.into())))
        };
        let top = Vec::from_iter(tokens.clone().map(listed));
        let own = tokens.map(|token| token.logprob).collect::<Vec<_>>();
        json!({ "tokens": names, "token_logprobs": own, "top_logprobs": top, "text_offset": part.offsets })
    }

    /// A token's name in log-probabilities, and its bytes.
    fn spell(&self, id: u32) -> (String, Option<Vec<u8>>) {
        let bytes = self.intake.tokenizer.as_ref().and_then(|tokenizer| text::bytes(tokenizer, id));
        let name = match bytes.as_deref().filter(|_| !self.ids_as_tokens) {
            None => format!("token_id:{id}"),
            Some(bytes) => str::from_utf8(bytes)
                .map_or_else(|_| format!("bytes:{}", bytes.escape_ascii()), Into::into),
        };
        (name, bytes)
    }
}
