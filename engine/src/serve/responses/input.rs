//! A request for a response, as the fields of the same chat.

use serde_json::{Value, json};

use crate::serve::error::Checked;
use crate::serve::fields::{Fields, take};

const STORED: [&str; 3] = ["previous_response_id", "conversation", "prompt"];
/// These would ask a chat for what a response has no place for.
const OF_CHATS: [&str; 4] = ["messages", "n", "logprobs", "response_format"];

pub fn as_chat(mut fields: Fields) -> Checked<Fields> {
    if let Some(name) = STORED.iter().find(|name| fields.contains_key(**name)) {
        return Err(format!(
            "this server stores nothing: leave `{name}` out, and send all as `input`"
        ));
    } else if let Some(name) = OF_CHATS.iter().find(|name| fields.contains_key(**name)) {
        return Err(format!("unknown field `{name}`"));
    }
    let included: Vec<String> = take(&mut fields, "include")?.unwrap_or_default();
    if included.iter().any(|it| it.ends_with("logprobs")) {
        return Err("`include`: only /v1/chat/completions gives log-probabilities".into());
    }
    let instructions = take::<String>(&mut fields, "instructions")?;
    let mut messages =
        Vec::from_iter(instructions.map(|it| json!({ "role": "system", "content": it })));
    match fields.shift_remove("input").ok_or("`input` is missing")? {
        Value::Array(items) => items.iter().enumerate().try_for_each(|(index, item)| {
            add(item, &mut messages).map_err(|why| format!("`input[{index}]`: {why}"))
        })?,
        text @ Value::String(_) => messages.push(json!({ "role": "user", "content": text })),
        _ => return Err("`input` must be a text, or a list of items".into()),
    }
    join_instructions(&mut messages);
    let mut text: Fields = take(&mut fields, "text")?.unwrap_or_default();
    let format = text.shift_remove("format").map(|format| match format["type"] == "json_schema" {
        true => json!({ "type": "json_schema", "json_schema": format }),
        false => format,
    });
    let tools = take::<Vec<Value>>(&mut fields, "tools")?;
    let mut reasoning: Fields = take(&mut fields, "reasoning")?.unwrap_or_default();
    let renamed = [
        ("messages", Some(messages.into())),
        ("max_tokens", fields.shift_remove("max_output_tokens")),
        ("response_format", format),
        ("verbosity", text.shift_remove("verbosity")),
        ("reasoning_effort", reasoning.shift_remove("effort")),
        ("tools", tools.map(|tools| tools.into_iter().map(nested).collect())),
        ("tool_choice", fields.shift_remove("tool_choice").map(nested)),
    ];
    // No summary of the thinking is made.
    reasoning.retain(|name, _| !name.ends_with("summary"));
    for (field, left) in [("text", text), ("reasoning", reasoning)] {
        if let Some((name, _)) = left.iter().find(|(_, value)| !value.is_null()) {
            return Err(format!("unknown field `{field}.{name}`"));
        }
    }
    let given = |(name, value): (&str, Option<Value>)| {
        Some((name.into(), value.filter(|it| !it.is_null())?))
    };
    fields.extend(renamed.into_iter().filter_map(given));
    Ok(fields)
}

/// Returns the error of a chat, with the names that a request for a response has.
pub fn in_own_words(why: &str) -> String {
    let names = [("`max_tokens", "`max_output_tokens"), ("`response_format", "`text.format")];
    names.iter().fold(why.into(), |why, (of_chat, own)| why.replace(of_chat, own))
}

/// Many templates take only one system message, at the start.
fn join_instructions(messages: &mut Vec<Value>) {
    let instructs =
        |message: &&Value| message["role"] == "system" || message["role"] == "developer";
    let texts = messages.iter().take_while(instructs).filter_map(|it| it["content"].as_str());
    let texts = Vec::from_iter(texts);
    let count = texts.len();
    if count > 1 {
        let joined = json!({ "role": "system", "content": texts.join("\n\n") });
        messages.splice(..count, [joined]);
    }
}

/// A chat has a function's fields one level down.
fn nested(mut tool: Value) -> Value {
    let Some(function) = tool.as_object_mut() else { return tool };
    let kind = function.shift_remove("type");
    function.retain(|_, value| !value.is_null());
    json!({ "type": kind, "function": function })
}

fn text(content: &Value) -> Checked<String> {
    let is_text = |part: &&Value| part["type"].as_str().is_some_and(|kind| kind.ends_with("text"));
    let texts = match content {
        Value::Array(parts) => {
            parts.iter().map(|part| Some(part).filter(is_text)?["text"].as_str()).collect()
        }
        _ => content.as_str().map(|text| vec![text]),
    };
    texts.map(|texts| texts.join("\n")).ok_or("only text is implemented as its content".into())
}

/// The thinking, the text and the calls of one turn are items of their own, and one message of a chat.
fn add(item: &Value, messages: &mut Vec<Value>) -> Checked<()> {
    let mut turn = |later: &[&str]| {
        let is_open =
            |last: &Value| last["role"] == "assistant" && later.iter().all(|it| last[it].is_null());
        messages.pop_if(|last| is_open(last)).unwrap_or(json!({ "role": "assistant" }))
    };
    let (mut message, name, value) = match item["type"].as_str().unwrap_or("message") {
        "message" if item["role"] == "assistant" => {
            (turn(&["content", "tool_calls"]), "content", text(&item["content"])?.into())
        }
        "message" => (json!({ "role": item["role"] }), "content", text(&item["content"])?.into()),
        "reasoning" if item["content"].is_null() => return Ok(()),
        "reasoning" => {
            let message = turn(&["reasoning_content", "content", "tool_calls"]);
            (message, "reasoning_content", text(&item["content"])?.into())
        }
        "function_call" => {
            let message = turn(&[]);
            let function = json!({ "name": item["name"], "arguments": item["arguments"] });
            let call = json!({ "id": item["call_id"], "type": "function", "function": function });
            let calls = message["tool_calls"]
                .as_array()
                .into_iter()
                .flatten()
                .cloned()
                .chain([call])
                .collect();
            (message, "tool_calls", calls)
        }
        "function_call_output" => {
            let message = json!({ "role": "tool", "tool_call_id": item["call_id"] });
            (message, "content", text(&item["output"])?.into())
        }
        other => return Err(format!("an item of the type `{other}` is not implemented")),
    };
    message[name] = value;
    messages.push(message);
    Ok(())
}
