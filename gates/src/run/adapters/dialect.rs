//! How each server is asked, and how it answers. No IO.
//!
//! OpenAI's completions carry no token ids. vLLM and Proofmark add them to that route, while SGLang
//! and llama.cpp document them on a route of their own.

use std::time::Duration;

use proofmark_oracles::TOP;
use proofmark_protocol::Request;
use serde_json::{Value, json};

/// llama.cpp parses every answer as a chat, and its usual parser answers 500 to bytes that are no UTF-8.
const ACCEPTS_ANYTHING: &str = r#"{"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0}"#;

#[derive(Clone, Copy, PartialEq)]
pub enum Profile {
    Vllm,
    Sglang,
    LlamaCpp,
    Proofmark,
}

#[derive(Default)]
pub struct ServerRequest<'a> {
    pub prompt: &'a [u32],
    pub max_tokens: usize,
    /// llama.cpp then masks the end tokens, where the others let them pass.
    pub ignore_eos: bool,
    pub probed: bool,
    /// A request that draws its tokens. Only Proofmark's server is given one.
    pub sampled: Option<&'a Request>,
    /// Which of the client's concurrent connections this is.
    pub lane: usize,
    /// Whether the lane's last request was this prompt, less its last token.
    pub continued: bool,
    /// A token that llama.cpp must choose. What it lists is the model's own distribution still.
    pub steered: Option<u32>,
}

/// What one reply has given so far.
#[derive(Default)]
pub struct ServerReply {
    pub ids: Vec<u32>,
    pub text: String,
    /// Of those ids, if the server gives them apart.
    pub logprobs: Vec<f32>,
    /// For each position, the likeliest tokens and their log-probabilities.
    pub tops: Vec<Vec<(u32, f32)>>,
    /// As the server echoes them, or at least counts them.
    pub prompt_ids: Option<Vec<u32>>,
    pub prompt_tokens: Option<u64>,
    /// How many of them its prefix cache gave, if it says.
    pub cached_tokens: Option<u64>,
    /// Its own count of the output.
    pub output_tokens: Option<u64>,
    /// Its own time for the tokens after the first, from a server that does not stream.
    pub generating: Option<Duration>,
    /// Once the reply is whole: whether a stop token ended it.
    pub stopped: Option<bool>,
}

impl ServerReply {
    /// Whether a stop token ended the reply, if it is a whole one to this prompt.
    pub fn ending(&self, prompt: &[u32]) -> Result<bool, String> {
        let stopped = self.stopped.ok_or("the reply was cut off")?;
        let counted = self.prompt_tokens == Some(prompt.len() as u64);
        let sent = self.ids.len();
        if !self.prompt_ids.as_ref().map_or(counted, |echo| echo == prompt) {
            return Err("the server changed the prompt".into());
        }
        match self.output_tokens.filter(|made| *made != sent as u64) {
            Some(made) => Err(format!("the server made {made} tokens, and sent the ids of {sent}")),
            None => Ok(stopped),
        }
    }
}

pub fn ids(list: &Value) -> Option<Vec<u32>> {
    serde_json::from_value(list.clone()).ok()
}

pub fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn entry(id: Option<u64>, logprob: &Value) -> Option<(u32, f32)> {
    Some((id? as u32, logprob.as_f64()? as f32))
}

/// For Proofmark's server. Each field is given, or a running server would take the model's default.
pub fn add_sampling(body: &mut Value, request: &Request) {
    body["temperature"] = request.temperature.unwrap_or(0.0).into();
    body["top_k"] = request.top_k.unwrap_or(0).into();
    body["top_p"] = request.top_p.unwrap_or(1.0).into();
    body["seed"] = request.seed.into();
    body["min_p"] = 0.into();
    body["repetition_penalty"] = 1.into();
}

impl Profile {
    /// Returns the route that empties the prefix cache.
    pub fn cache_reset(self) -> Option<&'static str> {
        match self {
            Self::Vllm | Self::Proofmark => Some("/reset_prefix_cache"),
            Self::Sglang => Some("/flush_cache"),
            Self::LlamaCpp => None,
        }
    }

    /// The body for `/tokenize`.
    pub fn tokenize(self, text: &str) -> Value {
        match self {
            Self::Vllm | Self::Sglang | Self::Proofmark => {
                json!({"prompt": text, "add_special_tokens": true})
            }
            Self::LlamaCpp => json!({"content": text, "add_special": true}),
        }
    }

    /// The route and the body of a request.
    pub fn request(self, ask: &ServerRequest) -> (&'static str, Value) {
        let ServerRequest {
            prompt,
            max_tokens,
            ignore_eos,
            probed,
            sampled,
            lane,
            continued,
            steered,
        } = *ask;
        let top = if probed { TOP } else { 0 };
        match self {
            Self::Vllm => (
                "/v1/completions",
                json!({
                    "prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "stream": true,
                    "ignore_eos": ignore_eos, "return_token_ids": true,
                    "logprobs": probed.then_some(top), "return_tokens_as_token_ids": probed,
                }),
            ),
            Self::Proofmark => {
                let (route, mut body) = Self::Vllm.request(ask);
                (body["logprobs"], body["return_tokens_as_token_ids"]) = (top.into(), true.into());
                body["stream_options"] = json!({"include_usage": true});
                add_sampling(&mut body, sampled.unwrap_or(&Request::default()));
                (route, body)
            }
            Self::Sglang => (
                "/generate",
                json!({
                    "input_ids": prompt, "stream": true, "return_logprob": probed, "top_logprobs_num": top,
                    "sampling_params": {"temperature": 0, "max_new_tokens": max_tokens, "ignore_eos": ignore_eos},
                }),
            ),
            Self::LlamaCpp => (
                "/completion",
                json!({
                    "prompt": prompt, "n_predict": max_tokens, "return_tokens": true, "n_probs": top,
                    "temperature": 0, "top_k": 1, "samplers": ["top_k"],
                    "id_slot": lane, "cache_prompt": continued,
                    "logit_bias": Vec::from_iter(steered.map(|id| (id, 1000))),
                    "ignore_eos": ignore_eos, "chat_parser": ACCEPTS_ANYTHING,
                }),
            ),
        }
    }

    pub fn read_event(self, event: &Value, reply: &mut ServerReply) {
        let new = |list: &Value| ids(list).unwrap_or_default();
        match self {
            Self::Vllm => {
                let choice = &event["choices"][0];
                reply.ids.extend(new(&choice["token_ids"]));
                reply.text += choice["text"].as_str().unwrap_or_default();
                reply.prompt_ids = reply.prompt_ids.take().or(ids(&choice["prompt_token_ids"]));
                reply.tops.extend(items(&choice["logprobs"]["top_logprobs"]).map(|top| {
                    let id = |key: &str| key.strip_prefix("token_id:")?.parse().ok();
                    let pairs = top.as_object().into_iter().flatten();
                    pairs.filter_map(|(key, logprob)| entry(id(key), logprob)).collect()
                }));
                let reason = choice["finish_reason"].as_str();
                reply.stopped = reply.stopped.or(reason.map(|reason| reason != "length"));
            }
            Self::Proofmark => {
                Self::Vllm.read_event(event, reply);
                let logprobs = items(&event["choices"][0]["logprobs"]["token_logprobs"]);
                reply.logprobs.extend(logprobs.filter_map(|it| Some(it.as_f64()? as f32)));
                reply.output_tokens = event["usage"]["completion_tokens"].as_u64();
                reply.cached_tokens =
                    event["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64();
            }
            Self::Sglang => {
                // Events hold either all of the output so far or only what is new.
                let meta = &event["meta_info"];
                let ids = new(&event["output_ids"]);
                reply.output_tokens = meta["completion_tokens"].as_u64();
                if reply.output_tokens == Some(ids.len() as u64) {
                    (reply.ids, reply.text, reply.tops) = Default::default();
                }
                reply.ids.extend(ids);
                reply.text += event["text"].as_str().unwrap_or_default();
                reply.prompt_tokens = meta["prompt_tokens"].as_u64();
                reply.cached_tokens = meta["cached_tokens"].as_u64();
                reply.tops.extend(items(&meta["output_top_logprobs"]).map(|top| {
                    items(top).filter_map(|one| entry(one[1].as_u64(), &one[0])).collect()
                }));
                reply.stopped = meta["finish_reason"]["type"].as_str().map(|kind| kind != "length");
            }
            Self::LlamaCpp => {
                reply.ids.extend(new(&event["tokens"]));
                reply.text += event["content"].as_str().unwrap_or_default();
                reply.prompt_tokens = event["tokens_evaluated"].as_u64();
                reply.output_tokens = event["tokens_predicted"].as_u64();
                let generating_ms = event["timings"]["predicted_ms"].as_f64();
                reply.generating =
                    generating_ms.and_then(|ms| Duration::try_from_secs_f64(ms / 1e3).ok());
                let listed = Vec::from_iter(items(&event["completion_probabilities"]));
                reply.tops.extend(aligned(&reply.ids, &listed).into_iter().map(|position| {
                    let top = position.into_iter().flat_map(|it| items(&it["top_logprobs"]));
                    top.filter_map(|one| entry(one["id"].as_u64(), &one["logprob"])).collect()
                }));
                reply.stopped = event["stop_type"].as_str().map(|kind| kind == "eos");
            }
        }
    }
}

/// Returns each token's entry in llama.cpp's listing, which has none for a token that ends within a
/// character. Where a token repeats, an entry may fit several positions, and is then given to none.
fn aligned<'v>(ids: &[u32], listed: &[&'v Value]) -> Vec<Option<&'v Value>> {
    let mut ahead = (0..listed.len()).peekable();
    let mut behind = (0..listed.len()).rev().peekable();
    let earliest = ids.iter().map(|id| ahead.next_if(|at| listed[*at]["id"] == *id));
    let latest = ids.iter().rev().map(|id| behind.next_if(|at| listed[*at]["id"] == *id));
    let latest = Vec::from_iter(latest).into_iter().rev();
    earliest.zip(latest).map(|(a, b)| Some(listed[a.filter(|_| a == b)?])).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_that_llama_cpp_does_not_list_shifts_no_other() {
        let listed = |id: u32| json!({"id": id, "top_logprobs": [{"id": id, "logprob": -1.0}]});
        let event =
            json!({"tokens": [5, 6, 7], "completion_probabilities": [listed(5), listed(7)]});
        let mut reply = ServerReply::default();
        Profile::LlamaCpp.read_event(&event, &mut reply);
        assert_eq!(reply.tops, [vec![(5, -1.0)], vec![], vec![(7, -1.0)]]);

        let event =
            json!({"tokens": [5, 5, 7], "completion_probabilities": [listed(5), listed(7)]});
        let mut reply = ServerReply::default();
        Profile::LlamaCpp.read_event(&event, &mut reply);
        assert_eq!(reply.tops, [vec![], vec![], vec![(7, -1.0)]]);
    }
}
