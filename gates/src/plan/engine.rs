//! The engines that a plan starts.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Model;

/// Another engine.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Comparator {
    pub adapter: Adapter,
    pub revision: Option<String>,
    pub version: Option<String>,
    pub command: Vec<String>,
    pub environment: BTreeMap<String, String>,
    /// Its own form of the spec's model, such as a GGUF file.
    pub model: Option<Model>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Adapter {
    Vllm,
    Sglang,
    #[serde(rename = "llama.cpp")]
    LlamaCpp,
    Pytorch,
    /// The command speaks the protocol itself.
    Protocol,
    /// An installed `proofmark-engine`, which takes every setting and fetches its own model.
    Proofmark,
}
