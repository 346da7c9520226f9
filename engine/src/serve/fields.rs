//! The fields of a request's JSON. One that would change the answer is either implemented or refused.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::error::Checked;

/// Names and texts in one body. Each costs far more memory than its bytes.
const MOST_STRINGS: usize = 1 << 18;
/// These fields change no answer. Those of `mirostat` count only if that is on, and then it is refused.
const IGNORED: &str = "user metadata store service_tier safety_identifier prompt_cache_key \
    prompt_cache_retention prompt_cache_options client_metadata \
    prediction cache_prompt keep_alive id_slot timings_per_token \
    return_progress request_id priority mirostat_tau mirostat_eta";

pub type Fields = Map<String, Value>;

/// Returns the body's fields, without those that are null, which clients send for a default.
pub fn read(bytes: &[u8]) -> Checked<Fields> {
    let quotes = bytes.windows(2).filter(|pair| pair[0] != b'\\' && pair[1] == b'"');
    if quotes.count() > 2 * MOST_STRINGS {
        return Err(format!("the body is over the limit of {MOST_STRINGS} strings"));
    }
    let mut fields: Fields = serde_json::from_slice(bytes)
        .map_err(|why| format!("the body is not a JSON object: {why}"))?;
    fields.retain(|name, value| !value.is_null() && IGNORED.split(' ').all(|it| it != name));
    Ok(fields)
}

/// An error names the place within the field.
pub fn take<T: DeserializeOwned>(fields: &mut Fields, name: &str) -> Checked<Option<T>> {
    let read = fields.shift_remove(name).map(serde_path_to_error::deserialize).transpose();
    read.map_err(|why| match why.path().to_string() {
        whole if whole == "." => format!("`{name}`: {}", why.inner()),
        item if item.starts_with('[') => format!("`{name}{item}`: {}", why.inner()),
        field => format!("`{name}.{field}`: {}", why.inner()),
    })
}

/// An error names its field.
pub fn rest<T: DeserializeOwned>(fields: Fields) -> Checked<T> {
    serde_path_to_error::deserialize(Value::Object(fields)).map_err(|why| {
        // The list of those that were expected would lack the ones that have been taken.
        match why.inner().to_string().split_once(", expected one of") {
            Some((unknown, _)) => unknown.into(),
            None => format!("`{}`: {}", why.path(), why.inner()),
        }
    })
}

/// What a route has not taken may still be sent with the value that switches it off.
pub fn remove_neutral(fields: &mut Fields) -> Checked<()> {
    // There are no tools to choose from.
    fields.retain(|name, value| !(name == "tool_choice" && value == "auto"));
    fields.shift_remove("parallel_tool_calls");
    let neutral = json!({
        "best_of": 1, "echo": false, "suffix": "", "tools": [], "tool_choice": "none",
        "skip_special_tokens": true, "modalities": ["text"], "include_stop_str_in_output": false,
        "add_generation_prompt": true, "continue_final_message": false, "verbosity": "medium",
        "repeat_penalty": 1, "length_penalty": 1, "use_beam_search": false, "typical_p": 1,
        "tfs_z": 1, "top_a": 0, "mirostat": 0, "dry_multiplier": 0, "xtc_probability": 0,
        "dynatemp_range": 0, "reasoning_format": "auto", "truncation": "disabled",
        "background": false,
    });
    for (name, off) in neutral.as_object().into_iter().flatten() {
        let is_off =
            |given: &Value| given == off || given.is_number() && given.as_f64() == off.as_f64();
        if fields.shift_remove(name).is_some_and(|given| !is_off(&given)) {
            return Err(format!("`{name}` is not implemented: leave it out, or give {off}"));
        }
    }
    Ok(())
}
