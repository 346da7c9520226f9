//! A batch of requests, and what comes back.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::Floats;

pub mod counter {
    pub const GRAPH_CAPTURES: &str = "graph_captures";
    pub const GRAPH_REPLAYS: &str = "graph_replays";
    pub const EAGER_STEPS: &str = "eager_steps";
    pub const PREFILL_PASSES: &str = "prefill_passes";
    pub const PREEMPTIONS: &str = "preemptions";
    pub const SCRATCH_GROWTHS: &str = "scratch_growths";
    pub const CACHE_MOVES: &str = "cache_moves";
    pub const RELAUNCHES: &str = "relaunches";
    /// Device allocations during decode steps.
    pub const STEP_ALLOCATIONS: &str = "step_allocations";
    /// Passes in which the launch plan chose a tiling.
    pub const PLANNED_PASSES: &str = "planned_passes";
    /// Passes whose kernels could start before the one ahead of them ended.
    pub const OVERLAPPED_PASSES: &str = "overlapped_passes";
    /// Copies of logits to the host, in order to sample there.
    pub const LOGIT_READBACKS: &str = "logit_readbacks";
    /// Prompt tokens that the prefix cache gave.
    pub const CACHED_TOKENS: &str = "cached_tokens";
    /// Blocks that the prefix cache gave up, to make room.
    pub const EVICTIONS: &str = "evictions";
    /// What the KV cache takes at the job's end.
    pub const CACHE_BYTES: &str = "cache_bytes";
}

/// A closed loop: whenever fewer than `concurrency` requests are live, the next one starts.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Job {
    pub requests: Vec<Request>,
    pub concurrency: usize,
    pub ignore_eos: bool,
    /// Report a digest of the logits behind each output token.
    pub digests: bool,
    /// Poison the cache first, and report the device's state after each decode step.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub state: bool,
    /// Announce every token as it is made.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub stream: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub events: Vec<Event>,
}

/// Happens once `step` decode steps have run and the events before it have happened, or else at
/// the end of the job.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Event {
    pub step: usize,
    pub action: Action,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Action {
    /// Ends the request with this index, wherever it is.
    Cancel(usize),
    /// Moves the cache to new storage with this many more blocks.
    GrowCache(u16),
    /// Destroys every graph, so that each is captured again.
    DropGraphs,
    /// Submits the last pass again and does not wait, so that what follows finds work in flight.
    /// It changes nothing that a later pass reads.
    Relaunch,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Request {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt_ids: Option<Vec<u32>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_tokens: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub temperature: Option<f32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub top_k: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub top_p: Option<f32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seed: Option<u64>,
    /// Decode step by step as usual, but emit these tokens.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub forced_ids: Option<Vec<u32>>,
    /// For each output position, the tokens whose log-probabilities to report.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub probe_ids: Vec<Vec<u32>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Completion {
    pub index: usize,
    pub prompt_ids: Vec<u32>,
    pub output_ids: Vec<u32>,
    /// Empty for a model without a tokenizer.
    pub text: String,
    pub finish_reason: FinishReason,
    pub logprobs: Vec<f32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// With `probe_ids`: the engine's own top choice at each position.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub top_ids: Vec<u32>,
    /// With `probe_ids`: their log-probabilities, position after position.
    #[serde(default, skip_serializing_if = "Floats::is_empty")]
    pub probes: Floats,
    /// With `digests`: equal exactly where the logits have the same bits.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub digests: Vec<String>,
    /// With `digests`: the live and the padded rows of the pass behind each token.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub batches: Vec<[usize; 2]>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FinishReason {
    #[default]
    Length,
    Stop,
    Cancelled,
    Error,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    #[default]
    Prefill,
    Decode,
}

/// One decode step as it ran.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Step {
    pub live: usize,
    pub padded: usize,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub state: Option<StepState>,
}

/// Read back from the device once the step's work has completed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StepState {
    /// A digest of every byte of the cache and of the recurrent states, used or not.
    pub cache: String,
    /// A digest of the live rows' inputs and block tables.
    pub metadata: String,
    /// Padding rows that hold anything but padding.
    pub dirty_padding: usize,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    /// Counts for this job alone.
    pub counters: BTreeMap<String, u64>,
    pub steps: Vec<Step>,
}

impl Summary {
    pub fn count(&self, counter: &str) -> u64 {
        self.counters.get(counter).copied().unwrap_or(0)
    }
}
