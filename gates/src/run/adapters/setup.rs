//! How each comparator's server is started, and how it describes itself. No IO.

use std::path::PathBuf;

use clap::Parser;
use proofmark_protocol::Problem;
use serde_json::{Value, json};

use super::Arguments;
use super::ggml_build::DISABLE_GRAPHS;
use crate::judge::rules::GRAPHS_UNCHECKED;

/// The fewest tokens that vLLM puts in a block.
const VLLM_BLOCK_TOKENS: u64 = 16;

#[derive(Clone, Copy, PartialEq)]
pub enum Product {
    Vllm,
    Sglang,
    LlamaCpp,
}

/// What the server is asked to have.
#[derive(Parser)]
#[command(no_binary_name = true)]
pub struct Wanted {
    #[arg(long)]
    pub backend: String,
    #[arg(long, default_value_t = 0)]
    pub device: u16,
    #[arg(long)]
    pub model: PathBuf,
    #[arg(long)]
    pub slots: Option<u64>,
    #[arg(long)]
    pub kv_tokens: Option<u64>,
    #[arg(long)]
    pub threads: Option<u64>,
}

impl Wanted {
    pub fn of(arguments: &Arguments) -> Result<Self, Problem> {
        Self::try_parse_from(&arguments.flags).map_err(|why| Problem::bad_input(why.to_string()))
    }
}

/// What it says that it has.
pub struct Facts {
    pub version: String,
    pub model: PathBuf,
    pub graph: &'static str,
    /// llama.cpp's is switched off by each request.
    pub has_prefix_cache: bool,
    pub slots: Option<u64>,
    pub kv_tokens: Option<u64>,
}

impl Product {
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

    /// Left alone, vLLM takes over nine tenths of the device, which on an APU is the system's memory.
    /// So it gets at most half, and only the cache that was asked for, unless its own `words` say otherwise.
    pub fn memory_bound<'w>(
        self,
        wanted: &Wanted,
        mut words: impl Iterator<Item = &'w String>,
    ) -> Vec<String> {
        let flags = ["--gpu-memory-utilization", "--num-gpu-blocks-override", "--kv-cache-memory"];
        let is_about_memory =
            |word: &String| flags.iter().any(|it| word.replace('_', "-").starts_with(it));
        if self != Self::Vllm || words.any(is_about_memory) {
            return Vec::new();
        }
        // Each request may leave a block part empty, and vLLM keeps one for padding.
        let spare = wanted.slots.unwrap_or(256) + 1;
        let blocks = wanted.kv_tokens.map(|tokens| tokens.div_ceil(VLLM_BLOCK_TOKENS) + spare);
        let cache = blocks.map(|blocks| format!("{}={blocks}", flags[1]));
        [format!("{}=0.5", flags[0])].into_iter().chain(cache).collect()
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
        let mode = |has_graphs| if has_graphs { "on" } else { "off" };
        let info = answers.last()?;
        Some(match self {
            Self::Vllm => {
                let config = &info["vllm_config"];
                let none = [json!(0), json!("NONE"), Value::Null];
                let model = &config["model_config"];
                let cache = &config["cache_config"];
                Facts {
                    version: text(&answers[0]["version"])?,
                    model: text(&model["model"])?.into(),
                    graph: mode(
                        !model["enforce_eager"].as_bool()?
                            && !none.contains(&config["compilation_config"]["cudagraph_mode"]),
                    ),
                    has_prefix_cache: cache["enable_prefix_caching"] == true,
                    slots: config["scheduler_config"]["max_num_seqs"].as_u64(),
                    kv_tokens: product(&cache["num_gpu_blocks"], &cache["block_size"]),
                }
            }
            Self::Sglang => Facts {
                version: text(&info["version"])?,
                model: text(&info["model_path"])?.into(),
                graph: mode(
                    !info["disable_cuda_graph"].as_bool()?
                        && info["disable_decode_cuda_graph"] != true
                        && info["cuda_graph_config"]["decode"]["backend"] != "disabled",
                ),
                has_prefix_cache: info["disable_radix_cache"] == false,
                slots: info["max_running_requests"].as_u64(),
                kv_tokens: info["max_total_num_tokens"].as_u64(),
            },
            Self::LlamaCpp => Facts {
                version: text(&info["build_info"])?,
                model: text(&info["model_path"])?.into(),
                graph: match is_set(DISABLE_GRAPHS) || is_set("LLAMA_GRAPH_REUSE_DISABLE") {
                    true => "off",
                    false => GRAPHS_UNCHECKED,
                },
                has_prefix_cache: false,
                slots: info["total_slots"].as_u64(),
                kv_tokens: product(
                    &info["total_slots"],
                    &info["default_generation_settings"]["n_ctx"],
                ),
            },
        })
    }
}
