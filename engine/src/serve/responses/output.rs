//! A chat's answer as the items of a response, whole or as server-sent events.

use std::convert::Infallible;

use axum::Json;
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use proofmark_protocol::FinishReason;
use proofmark_protocol::op::BLOCK_TOKENS;
use serde_json::{Value, json};

use crate::serve::answer::{Usage, new_id, now};
use crate::serve::choice::{self, Choice, Part};
use crate::serve::error::{ApiError, ApiResult};
use crate::serve::fields::Fields;
use crate::serve::tools::Call;

/// Returns a response that has no output yet. It repeats some of the request's fields.
pub fn head(request: &Fields, model: &str) -> Value {
    let mut head = json!({
        "instructions": null, "max_output_tokens": null, "parallel_tool_calls": true,
        "temperature": null, "top_p": null, "text": { "format": { "type": "text" } },
        "tool_choice": "auto", "tools": [],
    });
    for (name, value) in head.as_object_mut().into_iter().flatten() {
        request.get(name).into_iter().for_each(|given| *value = given.clone());
    }
    let own = json!({
        "id": new_id("resp_"), "object": "response", "created_at": now(), "model": model,
        "status": "in_progress", "error": null, "incomplete_details": null, "output": [],
        "store": false, "previous_response_id": null, "usage": null,
    });
    merged(own, head)
}

fn merged(mut object: Value, more: Value) -> Value {
    if let (Value::Object(object), Value::Object(more)) = (&mut object, more) {
        object.extend(more);
    }
    object
}

pub async fn respond(
    head: Value,
    stream: bool,
    usage: Usage,
    has_prefix_cache: bool,
    choices: Vec<Choice>,
) -> ApiResult<Response> {
    let mut output =
        Output { response: head, usage, has_prefix_cache, stream, ..Output::default() };
    let mut parts = choice::parts(choices);
    if !stream {
        while let Some(part) = parts.next().await.transpose()? {
            output.add(part);
        }
        return Ok(Json(output.response).into_response());
    }
    output.announce_response("created");
    output.announce_response("in_progress");
    let events = parts.flat_map(move |part| {
        match part {
            Ok(part) => output.add(part),
            Err(error) => output.fail(&error),
        }
        stream::iter(std::mem::take(&mut output.events).into_iter().map(Ok::<_, Infallible>))
    });
    Ok(Sse::new(events).keep_alive(KeepAlive::new()).into_response())
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Reasoning,
    Message,
}

impl Kind {
    /// This is the type of its text, and the stem of that text's events.
    fn text_type(self) -> &'static str {
        if self == Self::Reasoning { "reasoning_text" } else { "output_text" }
    }

    fn part(self, text: &str) -> Value {
        let part = json!({ "type": self.text_type(), "text": text });
        if self == Self::Reasoning {
            part
        } else {
            merged(part, json!({ "annotations": [], "logprobs": [] }))
        }
    }

    fn new_item(self) -> Value {
        let item = match self {
            Self::Reasoning => json!({ "id": new_id("rs_"), "type": "reasoning", "summary": [] }),
            Self::Message => {
                json!({ "id": new_id("msg_"), "type": "message", "role": "assistant" })
            }
        };
        merged(item, json!({ "content": [], "status": "in_progress" }))
    }
}

#[derive(Default)]
struct Output {
    response: Value,
    /// These items are done.
    items: Vec<Value>,
    /// The item that is being written, with its text so far.
    open: Option<(Kind, Value, String)>,
    usage: Usage,
    has_prefix_cache: bool,
    reasoning_tokens: usize,
    stream: bool,
    /// These have not been sent yet.
    events: Vec<Event>,
    announced: usize,
}

impl Output {
    fn announce(&mut self, name: &str, fields: Value) {
        if self.stream {
            let name = format!("response.{name}");
            let event = merged(json!({ "type": name, "sequence_number": self.announced }), fields);
            self.events.push(Event::default().event(name).data(event.to_string()));
            self.announced += 1;
        }
    }

    fn announce_response(&mut self, name: &str) {
        self.announce(name, json!({ "response": self.response }));
    }

    /// Announces something of the item that follows those that are done.
    fn announce_of(&mut self, item: &Value, name: &str, fields: Value) {
        let place = json!({ "item_id": item["id"], "output_index": self.items.len() });
        self.announce(name, merged(place, fields));
    }

    fn begin(&mut self, item: &Value) {
        self.close("completed");
        self.announce(
            "output_item.added",
            json!({ "output_index": self.items.len(), "item": item }),
        );
    }

    fn end(&mut self, item: Value) {
        self.announce(
            "output_item.done",
            json!({ "output_index": self.items.len(), "item": item }),
        );
        self.items.push(item);
    }

    fn write(&mut self, kind: Kind, delta: &str) {
        let (_, item, text) = self.open.take_if(|open| open.0 == kind).unwrap_or_else(|| {
            let item = kind.new_item();
            self.begin(&item);
            self.announce_of(
                &item,
                "content_part.added",
                json!({ "content_index": 0, "part": kind.part("") }),
            );
            (kind, item, String::new())
        });
        let fields = json!({ "content_index": 0, "delta": delta, "logprobs": [] });
        self.announce_of(&item, &format!("{}.delta", kind.text_type()), fields);
        self.open = Some((kind, item, text + delta));
    }

    fn close(&mut self, status: &str) {
        let Some((kind, item, text)) = self.open.take() else { return };
        let part = kind.part(&text);
        let fields = json!({ "content_index": 0, "text": text, "logprobs": [] });
        self.announce_of(&item, &format!("{}.done", kind.text_type()), fields);
        self.announce_of(&item, "content_part.done", json!({ "content_index": 0, "part": part }));
        self.end(merged(item, json!({ "content": [part], "status": status })));
    }

    fn call(&mut self, Call { id, name, arguments }: Call) {
        let item = json!({
            "id": new_id("fc_"), "type": "function_call", "call_id": id, "name": name,
            "arguments": "", "status": "in_progress",
        });
        self.begin(&item);
        self.announce_of(&item, "function_call_arguments.delta", json!({ "delta": arguments }));
        self.announce_of(
            &item,
            "function_call_arguments.done",
            json!({ "name": name, "arguments": arguments }),
        );
        self.end(merged(item, json!({ "arguments": arguments, "status": "completed" })));
    }

    fn add(&mut self, part: Part) {
        self.usage.add(&part);
        self.reasoning_tokens = self.reasoning_tokens.max(part.reasoning_tokens);
        for (kind, text) in [(Kind::Reasoning, &part.reasoning), (Kind::Message, &part.text)] {
            if !text.is_empty() {
                self.write(kind, text);
            }
        }
        part.calls.into_iter().for_each(|call| self.call(call));
        let Some(finish) = part.finish else { return };
        let is_cut = finish == FinishReason::Length;
        let details = is_cut.then(|| json!({ "reason": "max_output_tokens" }));
        self.response["incomplete_details"] = json!(details);
        self.finish(if is_cut { "incomplete" } else { "completed" });
    }

    fn fail(&mut self, error: &ApiError) {
        self.close("incomplete");
        self.response["error"] = json!({ "code": "server_error", "message": error.1 });
        self.finish("failed");
    }

    fn finish(&mut self, status: &str) {
        self.close(status);
        let Usage { prompt, cached, generated, .. } = self.usage;
        let in_whole_blocks = prompt - prompt % BLOCK_TOKENS;
        let written = if self.has_prefix_cache { in_whole_blocks - cached } else { 0 };
        self.response["usage"] = json!({
            "input_tokens": prompt,
            "input_tokens_details": { "cached_tokens": cached, "cache_write_tokens": written },
            "output_tokens": generated, "output_tokens_details": { "reasoning_tokens": self.reasoning_tokens },
            "total_tokens": prompt + generated,
        });
        self.response["output"] = std::mem::take(&mut self.items).into();
        self.response["status"] = status.into();
        self.announce_response(status);
    }
}
