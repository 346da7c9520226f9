//! A review record: who ran which mutants on one build, and with what result.

use std::collections::BTreeMap;

use proofmark_protocol::Digest;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Review {
    pub format: u32,
    /// As the reviewer gave it. Nothing checks who that is.
    pub reviewer: String,
    /// The digest of the engine's build inputs.
    pub build: Digest,
    pub catalogue: Digest,
    pub backend: String,
    pub places: Vec<String>,
    /// Whether each mutant that ran, the reviewer's own patches too, was killed as required.
    pub killed: BTreeMap<String, bool>,
}
