//! What a plan times: benches, and an acceptance.

use super::TrialId;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Bench {
    pub id: String,
    /// An arm is named by the trial that qualified it, and starts as that did.
    pub baseline: TrialId,
    pub candidate: TrialId,
    /// The settings in which they differ.
    pub switches: Vec<String>,
    /// Zero in one arm and not in the other, if the switches took effect.
    pub counter: String,
    pub pairs: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Acceptance {
    pub workload: String,
    pub concurrencies: Vec<usize>,
    pub pairs: usize,
    /// An arm is named by the trial that qualified it, and starts as that did.
    pub candidate: TrialId,
    pub against: Vec<Obligation>,
    /// Free on the device before the series starts.
    pub needs_device_bytes: Option<u64>,
    /// Bounds on the candidate's peaks.
    pub most_device_bytes: Option<u64>,
    pub most_rss_bytes: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Obligation {
    pub arm: TrialId,
    /// The candidate's rate over this arm's, at each concurrency.
    pub at_least: Vec<f64>,
    pub metrics: Vec<Metric>,
    /// As in a [`Bench`], for two arms of one binary.
    pub switches: Vec<String>,
    pub counter: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Metric {
    Aggregate,
    OutputWindow,
    RequestDecode,
}

impl Acceptance {
    /// Whether some obligation's rate would rise if the candidate were late to report its first tokens.
    pub fn counts_from_a_first_token(&self) -> bool {
        self.against.iter().flat_map(|it| &it.metrics).any(|metric| *metric != Metric::Aggregate)
    }

    /// The candidate first.
    pub fn arms(&self) -> Vec<&TrialId> {
        [&self.candidate].into_iter().chain(self.against.iter().map(|o| &o.arm)).collect()
    }
}
