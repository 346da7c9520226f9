//! What an engine says about itself before it does any work.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::Digest;
use crate::op::Hybrid;

/// Flag names without their dashes, and their values.
pub type Settings = BTreeMap<String, String>;

/// The setting `plan` has a seed after this, in place of a file's name.
pub const RANDOM_PLAN: &str = "random:";

pub mod capability {
    pub const TEACHER_FORCING: &str = "teacher-forcing";
    pub const PROMPT_SCORING: &str = "prompt-scoring";
    pub const LOGIT_DIGESTS: &str = "logit-digests";
    pub const LOGITS: &str = "logits";
    pub const TAPS: &str = "taps";
    pub const OPS: &str = "ops";
    pub const TILINGS: &str = "tilings";
    pub const DECODE_GRAPH: &str = "decode-graph";
    pub const STEP_STATE: &str = "step-state";
    pub const EVENTS: &str = "events";
    pub const TOKEN_STREAM: &str = "token-stream";
    pub const SAMPLING: &str = "sampling";
    pub const FP8_KV: &str = "fp8-kv";
    pub const QWEN35: &str = "qwen3.5";
    pub const QWEN2: &str = "qwen2";
    pub const MISTRAL: &str = "mistral";
    pub const EXPERTS: &str = "experts";
    /// It reads the ten types that `docs/engine.md` lists beyond those of an `op`.
    pub const GGUF_TYPES: &str = "gguf-types";
    pub const GGUF: &str = "gguf";
    pub const SERVE: &str = "serve";
    /// It has the setting `prefix-cache`, and starts each job with that cache empty.
    pub const PREFIX_CACHE: &str = "prefix-cache";
    /// Its server takes a chat's thinking apart, unless `separate_reasoning` is false.
    pub const REASONING: &str = "reasoning";
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hello {
    pub protocol: u32,
    pub engine: String,
    /// The digest of the source files that this binary was built from, if the engine knows it.
    #[serde(default = "unknown_build")]
    pub build: Digest,
    pub capabilities: BTreeSet<String>,
    /// The settings in force, with every `auto` resolved.
    pub settings: Settings,
    pub device: Device,
    pub model: ModelInfo,
}

fn unknown_build() -> Digest {
    Digest::of("an unknown build")
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Device {
    pub site: Site,
    pub name: String,
    pub architecture: String,
}

/// Where a result was produced.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Site {
    Cpu,
    /// A stand-in for a GPU. One that runs real machine code has a name that starts with `interpreted`.
    Simulated,
    Physical,
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = match self.site {
            Site::Cpu => "cpu",
            Site::Simulated if self.name.starts_with("interpreted") => "interpreted",
            Site::Simulated => "simulated",
            Site::Physical => &self.name,
        };
        write!(f, "{place} ({})", self.architecture)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ModelInfo {
    pub folder: PathBuf,
    /// Every file that the engine read from the folder. The verifier hashes them itself.
    pub files: BTreeSet<String>,
    /// The hub commit, for a model that came from the hub.
    pub revision: Option<String>,
    #[serde(default)]
    pub shape: Shape,
}

/// Zeros from an engine that lacks the `ops` capability and does not say.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Shape {
    pub layers: usize,
    pub hidden: usize,
    pub mlp: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub vocab: usize,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hybrid: Option<Hybrid>,
    /// Whether any matrix is.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub quantized: bool,
}
