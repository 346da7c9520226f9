//! A red-before record: raw evidence that a check failed on the commit before its fix.

use proofmark_protocol::Digest;
use serde::{Deserialize, Serialize};

use super::Observations;

#[derive(Clone, Serialize, Deserialize)]
pub struct RedRecord {
    pub format: u32,
    pub spec: String,
    pub claim: String,
    pub before: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub runtime: Option<String>,
    /// Of the check and everything that it reads.
    pub inputs: Digest,
    #[serde(rename = "series")]
    pub observations: Observations,
}
