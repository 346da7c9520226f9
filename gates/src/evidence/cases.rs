//! What an engine answered to one case of the text, end-tokens or stop-strings rule.

use proofmark_protocol::{Completion, FinishReason, Floats};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct CaseAnswer {
    /// The case's place in its job.
    pub index: usize,
    pub prompt_ids: Vec<u32>,
    pub output_ids: Vec<u32>,
    pub text: String,
    pub finish_reason: FinishReason,
    /// Why the answer failed, or how it is at odds with itself.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// Only the protocol gives these, and the probes.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub logprobs: Vec<f32>,
    #[serde(default, skip_serializing_if = "Floats::is_empty")]
    pub probes: Floats,
    /// Only a server gives this.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub listing: Vec<ListedToken>,
}

/// One token, as the `logprobs` of a server's answer have it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ListedToken {
    pub name: String,
    /// A chat gives these.
    pub bytes: Option<Vec<u8>>,
    /// A completion gives this: where the token's text starts, in characters.
    pub offset: Option<usize>,
    pub logprob: f32,
    /// The log-probabilities of the likeliest tokens at its position, from the top.
    pub likeliest: Vec<f32>,
}

impl From<Completion> for CaseAnswer {
    fn from(completion: Completion) -> Self {
        Self {
            index: completion.index,
            prompt_ids: completion.prompt_ids,
            output_ids: completion.output_ids,
            text: completion.text,
            finish_reason: completion.finish_reason,
            error: completion.error,
            logprobs: completion.logprobs,
            probes: completion.probes,
            listing: Vec::new(),
        }
    }
}
