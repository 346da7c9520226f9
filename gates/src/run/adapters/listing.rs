//! Reads the log-probabilities in an answer of OpenAI's completions route. No IO.

use serde_json::{Value, json};

use super::dialect::items;
use crate::judge::rules::PRECISE_NATS;

/// One position, as a server lists it.
#[derive(Clone, Debug, PartialEq)]
pub struct Listed {
    pub name: String,
    pub logprob: Option<f32>,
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
    pub cached_tokens: Option<u64>,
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
        let number = |value: &Value| value.as_f64().map(|it| it as f32);
        let scored = |name: String, logprob: &Value| Some((name, number(logprob)?));
        for (at, name) in items(&logprobs["tokens"]).enumerate() {
            let top = logprobs["top_logprobs"][at].as_object().into_iter().flatten();
            let top = top.filter_map(|(name, logprob)| scored(name.clone(), logprob));
            let logprob = number(&logprobs["token_logprobs"][at]);
            self.positions.push(Listed { name: text(name), logprob, top: top.collect() });
        }
        for position in items(&logprobs["content"]) {
            let top = items(&position["top_logprobs"]);
            let top = top.filter_map(|one| scored(whole_name(one), &one["logprob"]));
            let logprob = number(&position["logprob"]);
            self.positions.push(Listed { name: whole_name(position), logprob, top: top.collect() });
        }
        self.text += &text(&choice["text"]);
        self.finish_reason =
            choice["finish_reason"].as_str().map(Into::into).or(self.finish_reason.take());
        self.prompt_tokens = event["usage"]["prompt_tokens"].as_u64().or(self.prompt_tokens);
        self.output_tokens = event["usage"]["completion_tokens"].as_u64().or(self.output_tokens);
        let cached = event["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64();
        self.cached_tokens = cached.or(self.cached_tokens);
    }

    /// Returns whether an end token ended the answer, and not its length.
    pub fn has_stopped(&self) -> Result<bool, String> {
        match self.finish_reason.as_deref().ok_or("the reply was cut off")? {
            "length" => Ok(false),
            "stop" | "eos" | "eos_token" => Ok(true),
            reason => Err(format!("it ended with the finish reason `{reason}`")),
        }
    }

    /// The rules judge the tokens and their `top_logprobs`, and users read the text and each token's
    /// own log-probability. So they must agree, as far as `text_of` knows the tokens' names.
    pub fn agrees_with_itself<'t>(
        &self,
        text_of: impl Fn(&str) -> Option<&'t str>,
    ) -> Result<(), String> {
        let mut known = String::new();
        for (at, Listed { name, logprob, top }) in self.positions.iter().enumerate() {
            let Some(text) = text_of(name) else { break };
            known += text;
            let listed = top.iter().find(|(other, _)| other == name).map(|it| it.1);
            let differ = |(own, listed): &(f32, f32)| f64::from(own - listed).abs() > PRECISE_NATS;
            if let Some((own, listed)) = logprob.zip(listed).filter(differ) {
                return Err(format!(
                    "token {at} has the log-probability {own}, and {listed} in `top_logprobs`"
                ));
            }
        }
        // Tokenizers differ in the spaces that they put around a token.
        let solid = |text: &str| {
            text.replace(|it: char| it.is_whitespace() || it == char::REPLACEMENT_CHARACTER, "")
        };
        match solid(&self.text).starts_with(&solid(&known)) {
            true => Ok(()),
            false => Err(format!(
                "its `text` is {}, and its tokens start with {}",
                json!(self.text),
                json!(known)
            )),
        }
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
    use super::*;

    #[test]
    fn both_forms_of_a_listing_read_alike() {
        let lists = json!({"tokens": [" a"], "top_logprobs": [{" a": -1.0, " \u{fffd}": -2.0}]});
        let top = json!([{"token": " a", "logprob": -1.0}, {"token": " ", "bytes": [32, 230], "logprob": -2.0}]);
        let content = json!({"content": [{"token": " a", "top_logprobs": top}]});
        let top = vec![(" a".into(), -1.0), (" \u{fffd}".into(), -2.0)];
        for logprobs in [lists, content] {
            let listing = Listing::of(&json!({"choices": [{"logprobs": logprobs}]}));
            assert_eq!(
                listing.positions,
                [Listed { name: " a".into(), logprob: None, top: top.clone() }]
            );
        }
    }

    #[test]
    fn the_text_and_each_tokens_own_score_must_be_those_of_the_listing() {
        let judged = |text: &str, own: f32| {
            let logprobs = json!({
                "tokens": ["_a", "_b", "?", "_a"], "token_logprobs": [-1.0, own, 0.0, 0.0],
                "top_logprobs": [{"_a": -1.0}, {"_b": -2.0}, {}, {"_a": -1.0}],
            });
            let known = [("_a", " a"), ("_b", " b")];
            Listing::of(&json!({"choices": [{"text": text, "logprobs": logprobs}]}))
                .agrees_with_itself(|name| known.iter().find(|it| it.0 == name).map(|it| it.1))
        };
        assert_eq!(judged("a b東 a", -2.0), Ok(()));
        assert!(judged("a b", 0.0).unwrap_err().contains("token 1 has the log-probability 0"));
        for text in ["", " a", " a a b"] {
            assert!(judged(text, -2.0).unwrap_err().contains("its `text` is"));
        }
    }

    #[test]
    fn an_aborted_or_unfinished_answer_has_not_stopped_at_an_end_token() {
        let stopped = |reason| Listing::of(&json!({"choices": [{"finish_reason": reason}]}));
        let found = [Some("length"), Some("stop"), Some("abort"), None].map(stopped);
        assert_eq!(found.map(|it| it.has_stopped().ok()), [Some(false), Some(true), None, None]);
    }
}
