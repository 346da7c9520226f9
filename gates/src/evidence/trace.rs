//! What a profiler's trace showed.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

/// On the profiler's clock, which is `CLOCK_BOOTTIME`.
pub type WindowNs = RangeInclusive<u64>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Analysis {
    pub rows: usize,
    /// They vary with the profiler's version, so they stand for it.
    pub columns: BTreeSet<String>,
    pub warnings: Vec<String>,
    /// Or how the trace is incomplete.
    pub attribution: Result<Attribution, Vec<String>>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Attribution {
    pub stages: BTreeMap<Stage, StageTime>,
    pub patterns: Vec<Pattern>,
    /// For each step in order, the index of its pattern.
    pub steps: Vec<u32>,
    /// The trace had no HIP calls. So it has no steps, and all of its time is in `Stage::Unknown`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub kernels_only: bool,
}

impl Attribution {
    /// Returns the unit of [`StageTime::us`].
    pub fn unit(&self) -> &'static str {
        if self.kernels_only { "us in all" } else { "us a step" }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    /// The step has a kernel that is named for prefill.
    Prefill,
    /// Otherwise it has a graph launch, or a kernel that is named for decode.
    Decode,
    Unknown,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct StageTime {
    pub steps: u64,
    pub family_ns: BTreeMap<String, u64>,
    pub kernel_ns: BTreeMap<String, u64>,
}

impl StageTime {
    /// Returns a time as microseconds a step, or in all if there are no steps.
    pub fn us(&self, ns: u64) -> f64 {
        ns as f64 / 1e3 / self.steps.max(1) as f64
    }
}

/// What the host did in a step: how often it made each such call.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Pattern {
    pub stage: Stage,
    pub allocations: BTreeMap<String, u64>,
    pub synchronisations: BTreeMap<String, u64>,
}
