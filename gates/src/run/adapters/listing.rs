//! Reads the log-probabilities in an answer of OpenAI's completions route. No IO.

use serde_json::Value;

use super::dialect::items;

/// One position, as a server lists it.
#[derive(Clone, Debug, PartialEq)]
pub struct Listed {
    pub name: String,
    /// The likeliest tokens there, by name.
    pub top: Vec<(String, f32)>,
}

/// What a whole answer, or the events of a stream so far, have given.
#[derive(Default)]
pub struct Listing {
    pub positions: Vec<Listed>,
    pub text: String,
    pub finish_reason: Option<String>,
    pub prompt_tokens: Option<u64>,
    pub output_tokens: Option<u64>,
}

impl Listing {
    pub fn of(answer: &Value) -> Self {
        let mut listing = Self::default();
        listing.add(answer);
        listing
    }

    /// The route's own form has parallel lists. llama.cpp gives the `content` of the chat route.
    pub fn add(&mut self, event: &Value) {
        let choice = &event["choices"][0];
        let logprobs = &choice["logprobs"];
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let scored = |name: String, logprob: &Value| Some((name, logprob.as_f64()? as f32));
        for (at, name) in items(&logprobs["tokens"]).enumerate() {
            let top = logprobs["top_logprobs"][at].as_object().into_iter().flatten();
            let top = top.filter_map(|(name, logprob)| scored(name.clone(), logprob));
            self.positions.push(Listed { name: text(name), top: top.collect() });
        }
        for position in items(&logprobs["content"]) {
            let top = items(&position["top_logprobs"]);
            let top = top.filter_map(|one| scored(whole_name(one), &one["logprob"]));
            self.positions.push(Listed { name: whole_name(position), top: top.collect() });
        }
        self.text += &text(&choice["text"]);
        self.finish_reason =
            choice["finish_reason"].as_str().map(Into::into).or(self.finish_reason.take());
        self.prompt_tokens = event["usage"]["prompt_tokens"].as_u64().or(self.prompt_tokens);
        self.output_tokens = event["usage"]["completion_tokens"].as_u64().or(self.output_tokens);
    }
}

/// llama.cpp cuts a name before a part of a character, which would make it another token's.
fn whole_name(entry: &Value) -> String {
    match serde_json::from_value::<Vec<u8>>(entry["bytes"].clone()) {
        Ok(bytes) => String::from_utf8_lossy(&bytes).into(),
        Err(_) => entry["token"].as_str().unwrap_or_default().into(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn both_forms_of_a_listing_read_alike() {
        let lists = json!({"tokens": [" a"], "top_logprobs": [{" a": -1.0, " \u{fffd}": -2.0}]});
        let top = json!([{"token": " a", "logprob": -1.0}, {"token": " ", "bytes": [32, 230], "logprob": -2.0}]);
        let content = json!({"content": [{"token": " a", "top_logprobs": top}]});
        let top = vec![(" a".into(), -1.0), (" \u{fffd}".into(), -2.0)];
        for logprobs in [lists, content] {
            let listing = Listing::of(&json!({"choices": [{"logprobs": logprobs}]}));
            assert_eq!(listing.positions, [Listed { name: " a".into(), top: top.clone() }]);
        }
    }
}
