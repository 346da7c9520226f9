//! What a request for a completion or a chat asks for.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};

use super::conversation::Conversation;
use super::error::Checked;
use super::fields::{self, Fields, rest, take};

const MOST_LISTED: usize = 20;
const MOST_STOPS: usize = 64;
const MOST_STOP_BYTES: usize = 1024;

pub enum Input {
    Prompts(Vec<Prompt>),
    Chat(Conversation),
}

pub enum Prompt {
    Text(String),
    Ids(Vec<u32>),
}

pub struct Parsed {
    pub input: Input,
    /// If log-probabilities are wanted, this many of the likeliest tokens are listed beside each.
    pub listed: Option<usize>,
    pub echo: bool,
    pub stops: Vec<String>,
    /// The JSON schema that the answer must fit.
    pub schema: Option<Fields>,
    pub body: Body,
}

/// What both routes share.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Body {
    pub model: Option<String>,
    #[serde(alias = "max_completion_tokens")]
    pub max_tokens: Option<usize>,
    pub min_tokens: Option<usize>,
    pub temperature: Option<f32>,
    pub top_k: Option<i32>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    pub repetition_penalty: Option<f32>,
    pub logit_bias: BTreeMap<u32, f32>,
    pub seed: Option<i128>,
    pub n: Option<std::num::NonZeroUsize>,
    pub stop_token_ids: Vec<u32>,
    pub ignore_eos: bool,
    pub cache_salt: String,
    pub stream: bool,
    pub stream_options: StreamOptions,
    pub return_token_ids: bool,
    pub return_tokens_as_token_ids: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct StreamOptions {
    pub include_usage: Option<bool>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum ResponseFormat {
    Text,
    JsonObject { schema: Option<Fields> },
    JsonSchema { json_schema: NamedSchema },
}

#[derive(Deserialize)]
struct NamedSchema {
    schema: Fields,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tokenize {
    pub model: Option<String>,
    pub prompt: String,
    pub add_special_tokens: Option<bool>,
}

pub fn tokenize(bytes: &[u8]) -> Checked<Tokenize> {
    rest(fields::read(bytes)?)
}

pub fn parse(mut fields: Fields, is_chat: bool) -> Checked<Parsed> {
    let (input, listed) = if is_chat { chat(&mut fields)? } else { completion(&mut fields)? };
    let echo = !is_chat && take(&mut fields, "echo")? == Some(true);
    fields::remove_neutral(&mut fields)?;
    if listed > Some(MOST_LISTED) {
        return Err(format!("at most {MOST_LISTED} log-probabilities can be listed for a token"));
    }
    let stops = stops(&mut fields)?;
    let schema = match take(&mut fields, "response_format")? {
        None | Some(ResponseFormat::Text) => None,
        Some(ResponseFormat::JsonObject { schema }) => schema.or(Some(any_object())),
        Some(ResponseFormat::JsonSchema { json_schema }) => Some(json_schema.schema),
    };
    if fields.contains_key("max_completion_tokens") {
        fields.shift_remove("max_tokens");
    }
    let body: Body = rest(fields)?;
    if body.max_tokens == Some(0) && !echo {
        return Err("it asks for no tokens: `max_tokens` is 0".into());
    }
    if body.stop_token_ids.len() > MOST_STOPS {
        return Err(format!("give at most {MOST_STOPS} `stop_token_ids`"));
    }
    Ok(Parsed { input, listed, echo, stops, schema, body })
}

pub fn any_object() -> Fields {
    Fields::from_iter([("type".into(), json!("object"))])
}

fn completion(fields: &mut Fields) -> Checked<(Input, Option<usize>)> {
    let prompt = |value: Value| match value {
        Value::String(text) => Ok(Prompt::Text(text)),
        ids => Vec::deserialize(ids).map(Prompt::Ids).map_err(|why| format!("`prompt`: {why}")),
    };
    let prompts = match fields.shift_remove("prompt").ok_or("`prompt` is missing")? {
        Value::Array(all) if all.first().is_some_and(|first| !first.is_number()) => all,
        one => vec![one],
    };
    let prompts = prompts.into_iter().map(prompt).collect::<Checked<_>>()?;
    Ok((Input::Prompts(prompts), take(fields, "logprobs")?))
}

fn chat(fields: &mut Fields) -> Checked<(Input, Option<usize>)> {
    let conversation = Conversation::take(fields)?;
    let listed = match (take(fields, "logprobs")?, take(fields, "top_logprobs")?) {
        (Some(true), count) => Some(count.unwrap_or(0)),
        (_, None | Some(0)) => None,
        _ => return Err("`top_logprobs` needs `logprobs` to be true".into()),
    };
    Ok((Input::Chat(conversation), listed))
}

fn stops(fields: &mut Fields) -> Checked<Vec<String>> {
    let mut stops: Vec<String> = match fields.get("stop").and_then(Value::as_str) {
        Some(_) => Vec::from_iter(take(fields, "stop")?),
        None => take(fields, "stop")?.unwrap_or_default(),
    };
    stops.retain(|stop| !stop.is_empty());
    let fits = |stop: &String| stop.len() <= MOST_STOP_BYTES;
    if stops.len() > MOST_STOPS || !stops.iter().all(fits) {
        return Err(format!(
            "give at most {MOST_STOPS} stop strings, of up to {MOST_STOP_BYTES} bytes"
        ));
    }
    Ok(stops)
}
