//! A request's JSON. A field that would change the answer is either implemented or refused.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

const MOST_LISTED: usize = 20;
const MOST_STOPS: usize = 64;
const MOST_STOP_BYTES: usize = 1024;
/// Names and texts in one body. Each costs far more memory than its bytes.
const MOST_STRINGS: usize = 1 << 18;
/// These fields change no answer.
const IGNORED: &str = "user metadata store service_tier safety_identifier prompt_cache_key \
    parallel_tool_calls";

type Fields = Map<String, Value>;
type Checked<T> = Result<T, String>;

pub enum Input {
    Prompts(Vec<Prompt>),
    /// The messages, and further variables for the template.
    Chat(Vec<Fields>, Fields),
}

pub enum Prompt {
    Text(String),
    Ids(Vec<u32>),
}

pub struct Parsed {
    pub input: Input,
    /// If log-probabilities are wanted, this many of the likeliest tokens are listed beside each.
    pub listed: Option<usize>,
    pub stops: Vec<String>,
    pub body: Body,
}

/// What both routes share.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Body {
    pub model: Option<String>,
    #[serde(alias = "max_completion_tokens")]
    pub max_tokens: Option<usize>,
    pub temperature: Option<f32>,
    pub top_k: Option<i32>,
    pub top_p: Option<f32>,
    pub seed: Option<i128>,
    pub n: Option<std::num::NonZeroUsize>,
    pub stop_token_ids: Vec<u32>,
    pub ignore_eos: bool,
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

/// Returns the body's fields, without those that are null, which clients send for a default.
fn fields(bytes: &[u8]) -> Checked<Fields> {
    let quotes = bytes.windows(2).filter(|pair| pair[0] != b'\\' && pair[1] == b'"');
    if quotes.count() > 2 * MOST_STRINGS {
        return Err(format!("the body is over the limit of {MOST_STRINGS} strings"));
    }
    let mut fields: Fields = serde_json::from_slice(bytes)
        .map_err(|why| format!("the body is not a JSON object: {why}"))?;
    fields.retain(|name, value| !value.is_null() && IGNORED.split(' ').all(|it| it != name));
    Ok(fields)
}

fn take<T: DeserializeOwned>(fields: &mut Fields, name: &str) -> Checked<Option<T>> {
    fields.remove(name).map(T::deserialize).transpose().map_err(|why| format!("`{name}`: {why}"))
}

/// An error names its field.
fn rest<T: DeserializeOwned>(fields: Fields) -> Checked<T> {
    serde_path_to_error::deserialize(Value::Object(fields)).map_err(|why| {
        // The list of those that were expected would lack the ones that have been taken.
        match why.inner().to_string().split_once(", expected one of") {
            Some((unknown, _)) => unknown.into(),
            None => format!("`{}`: {}", why.path(), why.inner()),
        }
    })
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tokenize {
    pub model: Option<String>,
    pub prompt: String,
    pub add_special_tokens: Option<bool>,
}

pub fn tokenize(bytes: &[u8]) -> Checked<Tokenize> {
    rest(fields(bytes)?)
}

pub fn parse(bytes: &[u8], is_chat: bool) -> Checked<Parsed> {
    let mut fields = fields(bytes)?;
    remove_neutral(&mut fields)?;
    let (input, listed) = if is_chat { chat(&mut fields)? } else { completion(&mut fields)? };
    if listed > Some(MOST_LISTED) {
        return Err(format!("at most {MOST_LISTED} log-probabilities can be listed for a token"));
    }
    let stops = stops(&mut fields)?;
    if fields.contains_key("max_completion_tokens") {
        fields.remove("max_tokens");
    }
    let body: Body = rest(fields)?;
    if body.max_tokens == Some(0) {
        return Err("it asks for no tokens: `max_tokens` is 0".into());
    }
    if body.stop_token_ids.len() > MOST_STOPS {
        return Err(format!("give at most {MOST_STOPS} `stop_token_ids`"));
    }
    Ok(Parsed { input, listed, stops, body })
}

/// What is not implemented may still be sent with the value that switches it off.
fn remove_neutral(fields: &mut Fields) -> Checked<()> {
    // There are no tools to choose from.
    fields.retain(|name, value| !(name == "tool_choice" && value == "auto"));
    let neutral = json!({
        "presence_penalty": 0, "frequency_penalty": 0, "repetition_penalty": 1, "min_p": 0,
        "min_tokens": 0, "logit_bias": {}, "best_of": 1, "echo": false, "suffix": "", "tools": [],
        "tool_choice": "none", "response_format": { "type": "text" }, "skip_special_tokens": true,
        "modalities": ["text"], "include_stop_str_in_output": false, "add_generation_prompt": true,
    });
    for (name, off) in neutral.as_object().into_iter().flatten() {
        let is_off =
            |given: &Value| given == off || given.is_number() && given.as_f64() == off.as_f64();
        if fields.remove(name).is_some_and(|given| !is_off(&given)) {
            return Err(format!("`{name}` is not implemented: leave it out, or give {off}"));
        }
    }
    Ok(())
}

fn completion(fields: &mut Fields) -> Checked<(Input, Option<usize>)> {
    let prompt = |value: Value| match value {
        Value::String(text) => Ok(Prompt::Text(text)),
        ids => Vec::deserialize(ids).map(Prompt::Ids).map_err(|why| format!("`prompt`: {why}")),
    };
    let prompts = match fields.remove("prompt").ok_or("`prompt` is missing")? {
        Value::Array(all) if all.first().is_some_and(|first| !first.is_number()) => all,
        one => vec![one],
    };
    let prompts = prompts.into_iter().map(prompt).collect::<Checked<_>>()?;
    Ok((Input::Prompts(prompts), take(fields, "logprobs")?))
}

fn chat(fields: &mut Fields) -> Checked<(Input, Option<usize>)> {
    let mut messages: Vec<Fields> = take(fields, "messages")?.unwrap_or_default();
    if messages.is_empty() {
        return Err("`messages` is missing or empty".into());
    }
    for (index, message) in messages.iter_mut().enumerate() {
        flatten(message).map_err(|why| format!("`messages[{index}]`: {why}"))?;
    }
    let variables = take(fields, "chat_template_kwargs")?.unwrap_or_default();
    let listed = match (take(fields, "logprobs")?, take(fields, "top_logprobs")?) {
        (Some(true), count) => Some(count.unwrap_or(0)),
        (_, None | Some(0)) => None,
        _ => return Err("`top_logprobs` needs `logprobs` to be true".into()),
    };
    Ok((Input::Chat(messages, variables), listed))
}

/// Templates expect a message's content to be one text.
fn flatten(message: &mut Fields) -> Result<(), &'static str> {
    message.retain(|_, value| !value.is_null());
    if message.remove("tool_calls").is_some_and(|calls| calls != json!([])) {
        return Err("`tool_calls` is not implemented");
    }
    let role = message.get_mut("role").filter(|role| role.is_string()).ok_or("it has no `role`")?;
    if role == "developer" {
        *role = "system".into();
    }
    let content = message.entry("content").or_insert("".into());
    if let Some(parts) = content.as_array() {
        let texts =
            parts.iter().map(|part| part["text"].as_str().filter(|_| part["type"] == "text"));
        *content = texts.collect::<Option<Vec<_>>>().map(|texts| texts.join("\n")).into();
    }
    if content.is_string() { Ok(()) } else { Err("only text is implemented as `content`") }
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
