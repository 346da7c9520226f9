//! How each server is started and asked, and how it answers. No IO.
//!
//! OpenAI's completions carry no token ids. vLLM adds them to that route, while SGLang and
//! llama.cpp document them on a route of their own.

use std::path::PathBuf;

use proofmark_oracles::TOP;
use serde_json::{Value, json};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Profile {
    Vllm,
    Sglang,
    LlamaCpp,
}

/// What the server is asked to have.
#[derive(clap::Args)]
pub struct Wanted {
    #[arg(long)]
    pub backend: String,
    #[arg(long)]
    pub model: PathBuf,
    #[arg(long)]
    pub slots: Option<u64>,
    #[arg(long)]
    pub kv_tokens: Option<u64>,
    #[arg(long)]
    pub threads: Option<u64>,
}

/// What it says that it has.
pub struct Facts {
    pub version: String,
    pub model: PathBuf,
    pub graphs: bool,
    pub slots: Option<u64>,
    pub kv_tokens: Option<u64>,
}

pub struct Ask<'a> {
    pub prompt: &'a [u32],
    pub max_tokens: usize,
    pub ignore_eos: bool,
    pub probed: bool,
    /// Which of the client's concurrent connections this is.
    pub lane: usize,
    /// Whether the lane's last request was this prompt, less its last token.
    pub continued: bool,
    /// A token that llama.cpp must choose. What it lists is the model's own distribution still.
    pub steered: Option<u32>,
}

/// What one reply has given so far.
#[derive(Default)]
pub struct Heard {
    pub ids: Vec<u32>,
    pub text: String,
    /// For each position, the likeliest tokens and their log-probabilities.
    pub tops: Vec<Vec<(u32, f32)>>,
    /// As the server echoes them, or at least counts them.
    pub prompt_ids: Option<Vec<u32>>,
    pub prompt_tokens: Option<u64>,
    /// Its own count of the output.
    pub output_tokens: Option<u64>,
    /// Once the reply is whole: whether a stop token ended it.
    pub stopped: Option<bool>,
}

pub fn ids(list: &Value) -> Option<Vec<u32>> {
    serde_json::from_value(list.clone()).ok()
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn entry(id: Option<u64>, logprob: &Value) -> Option<(u32, f32)> {
    Some((id? as u32, logprob.as_f64()? as f32))
}

impl Profile {
    pub fn name(self) -> &'static str {
        ["vllm", "sglang", "llama.cpp"][self as usize]
    }

    /// BF16 weights and cache, and no prefix cache. `model` is a folder, or a GGUF file.
    pub fn flags(self, model: &str, wanted: &Wanted) -> Vec<String> {
        let layers = if wanted.backend == "cpu" { "0 --device none" } else { "999" };
        let (before, fixed, sizes) = match self {
            Self::Vllm => (
                None,
                "--dtype bfloat16 --no-enable-prefix-caching --generation-config vllm".into(),
                [Some("--max-num-seqs"), Some("--max-model-len"), None],
            ),
            Self::Sglang => (
                Some("--model-path"),
                "--dtype bfloat16 --disable-radix-cache".into(),
                [Some("--max-running-requests"), Some("--max-total-tokens"), None],
            ),
            Self::LlamaCpp => (
                Some("--model"),
                format!("--cache-ram 0 --n-gpu-layers {layers}"),
                [Some("--parallel"), Some("--ctx-size"), Some("--threads")],
            ),
        };
        let sizes = sizes.into_iter().zip([wanted.slots, wanted.kv_tokens, wanted.threads]);
        let sizes = sizes.filter_map(|(flag, size)| Some([flag?.into(), size?.to_string()]));
        let words = before.into_iter().chain([model]).chain(fixed.split(' ')).map(String::from);
        words.chain(sizes.flatten()).collect()
    }

    /// vLLM shows its resolved configuration only in this mode.
    pub fn environment(self) -> Option<(&'static str, &'static str)> {
        (self == Self::Vllm).then_some(("VLLM_SERVER_DEV_MODE", "1"))
    }

    /// The routes whose answers [`Self::facts`] reads.
    pub fn fact_routes(self) -> &'static [&'static str] {
        match self {
            Self::Vllm => &["/version", "/server_info?config_format=json"],
            Self::Sglang => &["/server_info"],
            Self::LlamaCpp => &["/props"],
        }
    }

    pub fn facts(self, answers: &[Value], is_set: impl Fn(&str) -> bool) -> Option<Facts> {
        let text = |value: &Value| value.as_str().map(String::from);
        let product = |a: &Value, b: &Value| Some(a.as_u64()? * b.as_u64()?);
        let info = answers.last()?;
        Some(match self {
            Self::Vllm => {
                let (config, none) = (&info["vllm_config"], [json!(0), json!("NONE"), Value::Null]);
                let (model, cache) = (&config["model_config"], &config["cache_config"]);
                Facts {
                    version: text(&answers[0]["version"])?,
                    model: text(&model["model"])?.into(),
                    graphs: !model["enforce_eager"].as_bool()?
                        && !none.contains(&config["compilation_config"]["cudagraph_mode"]),
                    slots: config["scheduler_config"]["max_num_seqs"].as_u64(),
                    kv_tokens: product(&cache["num_gpu_blocks"], &cache["block_size"]),
                }
            }
            Self::Sglang => Facts {
                version: text(&info["version"])?,
                model: text(&info["model_path"])?.into(),
                graphs: !info["disable_cuda_graph"].as_bool()?
                    && info["disable_decode_cuda_graph"] != true
                    && info["cuda_graph_config"]["decode"]["backend"] != "disabled",
                slots: info["max_running_requests"].as_u64(),
                kv_tokens: info["max_total_num_tokens"].as_u64(),
            },
            Self::LlamaCpp => Facts {
                version: text(&info["build_info"])?,
                model: text(&info["model_path"])?.into(),
                graphs: !is_set("GGML_CUDA_DISABLE_GRAPHS") && !is_set("LLAMA_GRAPH_REUSE_DISABLE"),
                slots: info["total_slots"].as_u64(),
                kv_tokens: product(
                    &info["total_slots"],
                    &info["default_generation_settings"]["n_ctx"],
                ),
            },
        })
    }

    /// The body for `/tokenize`.
    pub fn tokenize(self, text: &str) -> Value {
        match self {
            Self::Vllm | Self::Sglang => json!({"prompt": text, "add_special_tokens": true}),
            Self::LlamaCpp => json!({"content": text, "add_special": true}),
        }
    }

    /// llama.cpp's `ignore_eos` masks the stop tokens, which changes the output. So it is left to
    /// stop, and is then asked to go on from its slot's cache.
    pub fn stops_regardless(self) -> bool {
        self == Self::LlamaCpp
    }

    /// llama.cpp's stream leaves out every token that ends within a character. So it is asked for
    /// the first token, which shows when that came, and then for all the others.
    pub fn streams(self) -> bool {
        self != Self::LlamaCpp
    }

    /// The route and the body of a greedy request.
    pub fn request(self, ask: &Ask) -> (&'static str, Value) {
        let Ask { prompt, max_tokens, ignore_eos, probed, lane, continued, steered } = *ask;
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
                }),
            ),
        }
    }

    pub fn hear(self, event: &Value, heard: &mut Heard) {
        let new = |list: &Value| ids(list).unwrap_or_default();
        match self {
            Self::Vllm => {
                let choice = &event["choices"][0];
                heard.ids.extend(new(&choice["token_ids"]));
                heard.text += choice["text"].as_str().unwrap_or_default();
                heard.prompt_ids = heard.prompt_ids.take().or(ids(&choice["prompt_token_ids"]));
                heard.tops.extend(items(&choice["logprobs"]["top_logprobs"]).map(|top| {
                    let id = |key: &str| key.strip_prefix("token_id:")?.parse().ok();
                    let pairs = top.as_object().into_iter().flatten();
                    pairs.filter_map(|(key, logprob)| entry(id(key), logprob)).collect()
                }));
                let reason = choice["finish_reason"].as_str();
                heard.stopped = heard.stopped.or(reason.map(|reason| reason != "length"));
            }
            Self::Sglang => {
                // Events hold either all of the output so far or only what is new.
                let (meta, ids) = (&event["meta_info"], new(&event["output_ids"]));
                heard.output_tokens = meta["completion_tokens"].as_u64();
                if heard.output_tokens == Some(ids.len() as u64) {
                    (heard.ids, heard.text, heard.tops) = Default::default();
                }
                heard.ids.extend(ids);
                heard.text += event["text"].as_str().unwrap_or_default();
                heard.prompt_tokens = meta["prompt_tokens"].as_u64();
                heard.tops.extend(items(&meta["output_top_logprobs"]).map(|top| {
                    items(top).filter_map(|one| entry(one[1].as_u64(), &one[0])).collect()
                }));
                heard.stopped = meta["finish_reason"]["type"].as_str().map(|kind| kind != "length");
            }
            Self::LlamaCpp => {
                heard.ids.extend(new(&event["tokens"]));
                heard.text += event["content"].as_str().unwrap_or_default();
                heard.prompt_tokens = event["tokens_evaluated"].as_u64();
                heard.output_tokens = event["tokens_predicted"].as_u64();
                // A token that ends within a character has no entry here either.
                let mut listed = items(&event["completion_probabilities"]).peekable();
                heard.tops.extend(heard.ids.iter().map(|id| {
                    let position = listed.next_if(|position| position["id"] == *id);
                    let top = position.into_iter().flat_map(|it| items(&it["top_logprobs"]));
                    top.filter_map(|one| entry(one["id"].as_u64(), &one["logprob"])).collect()
                }));
                heard.stopped = event["stop_type"].as_str().map(|kind| kind == "eos");
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_that_llama_cpp_does_not_list_shifts_no_other() {
        let listed = |id: u32| json!({"id": id, "top_logprobs": [{"id": id, "logprob": -1.0}]});
        let reply =
            json!({"tokens": [5, 6, 7], "completion_probabilities": [listed(5), listed(7)]});
        let mut heard = Heard::default();
        Profile::LlamaCpp.hear(&reply, &mut heard);
        assert_eq!(heard.tops, [vec![(5, -1.0)], vec![], vec![(7, -1.0)]]);
    }
}
