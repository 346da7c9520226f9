//! Work whose requests a rule makes up: variations of a workload's, chosen from earlier answers.

use std::collections::BTreeMap;

use proofmark_oracles::{GenerationPin, TextPin};
use proofmark_protocol::Digest;
use serde::{Deserialize, Serialize};

use super::{Fields, Rule};
use crate::plan::digest_of;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CasePlan {
    pub rule: Rule,
    pub workload: String,
    pub concurrency: usize,
    /// The softmax rule's is an oracle, and the others' a text oracle.
    pub oracle: String,
}

/// One request of the workload, asked in one way.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Case {
    pub request: usize,
    /// What it is meant to show, in words that follow "with".
    pub purpose: String,
    pub max_tokens: usize,
    pub ignore_eos: bool,
    /// Only over the protocol.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub forced_ids: Option<Vec<u32>>,
    /// One token to score at each position. It too is only for the protocol.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub probe_ids: Vec<u32>,
    /// This and what follows are only for a server.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub stream: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub stop: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub stop_token_ids: Vec<u32>,
    /// Whether it asks for `logprobs`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub lists_tokens: bool,
    /// Another request, whose prompt comes before its own in one list.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub after: Option<usize>,
    /// How many choices it asks of each prompt, beyond the first.
    #[serde(default)]
    pub more_choices: usize,
    /// With these, the limit, the endings and the sampling are theirs to give, or else the model's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fields: Option<Fields>,
}

impl Case {
    /// How many of the likeliest tokens a listing is asked to have: the most that OpenAI allows.
    pub const LIKELIEST: usize = 20;
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TextOracle {
    /// The pin's path from the project's root.
    pub pin: String,
    pub workload: String,
    /// The model's files that bear on text, as they are now. An engine may read a chat template
    /// without naming its file in the handshake, so the verifier looks for those itself.
    pub files: BTreeMap<String, Digest>,
    pub captured: Option<TextPin>,
    /// A workload with `fields` has this kind of pin instead, and `files` then has the weights too.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub generated: Option<GenerationPin>,
}

impl TextOracle {
    /// Covers the pin and the files.
    pub fn digest(&self) -> Digest {
        digest_of(match &self.generated {
            Some(pin) => serde_json::json!([self.files, pin]),
            None => serde_json::json!([self.files, self.captured]),
        })
    }
}
