//! What a plan times: benches, and an acceptance.

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Plan, TrialId};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Bench {
    pub id: String,
    /// An arm is named by the trial that qualified it, and starts as that did.
    pub baseline: TrialId,
    pub candidate: TrialId,
    /// The settings, flags and variables in which they differ.
    pub switches: Vec<String>,
    #[serde(rename = "counter")]
    pub witness: Witness,
    pub pairs: usize,
}

/// What is zero in one arm and not in the other, if their switches took effect. A timed job's
/// summary has it among the counters, spelt as `Display` does.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub enum Witness {
    /// The engine reports it over the protocol.
    Counter(String),
    /// A server's `/metrics` has it.
    Metric(String),
    /// The verifier counts the lines of the engine's log that hold this text.
    Log(String),
}

const METRIC: &str = "metric: ";
const LOG: &str = "log: ";

impl fmt::Display for Witness {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Counter(name) => f.write_str(name),
            Self::Metric(name) => write!(f, "{METRIC}{name}"),
            Self::Log(text) => write!(f, "{LOG}{text}"),
        }
    }
}

impl From<Witness> for String {
    fn from(witness: Witness) -> Self {
        witness.to_string()
    }
}

impl From<String> for Witness {
    fn from(text: String) -> Self {
        let metric = text.strip_prefix(METRIC).map(|name| Self::Metric(name.into()));
        let log = text.strip_prefix(LOG).map(|line| Self::Log(line.into()));
        metric.or(log).unwrap_or(Self::Counter(text))
    }
}

impl Plan {
    /// Returns the witnesses that the timed runs of an arm must count.
    pub fn witnesses(&self, arm: &TrialId) -> Vec<&Witness> {
        let benches = self.benches.iter().filter(|it| [&it.baseline, &it.candidate].contains(&arm));
        let obligations = self.accept.iter().flat_map(|accept| {
            accept.against.iter().filter(|it| [&accept.candidate, &it.arm].contains(&arm))
        });
        let of_benches = benches.map(|bench| &bench.witness);
        of_benches.chain(obligations.flat_map(|obligation| &obligation.witness)).collect()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Acceptance {
    /// Of the first level, and of the others too unless `workloads` lists them.
    pub workload: String,
    /// One for each level.
    pub concurrencies: Vec<usize>,
    /// One for each level, if they are not all the same.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub workloads: Vec<String>,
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

/// One workload at one concurrency, which each leg times.
pub struct PlannedLevel<'p> {
    /// It is `c4`, or `long at c4` in a series of several workloads.
    pub name: String,
    pub workload: &'p str,
    pub concurrency: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Obligation {
    pub arm: TrialId,
    /// The candidate's rate over this arm's, at each level.
    pub at_least: Vec<f64>,
    pub metrics: Vec<Metric>,
    /// As in a [`Bench`], for two arms of one binary.
    pub switches: Vec<String>,
    #[serde(rename = "counter")]
    pub witness: Option<Witness>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Metric {
    Aggregate,
    OutputWindow,
    RequestDecode,
}

impl PlannedLevel<'_> {
    /// Returns the words for an arm at this level.
    pub fn of(&self, arm: &TrialId) -> String {
        let joint = if self.name.contains(' ') { "on" } else { "at" };
        format!("{} {joint} {}", arm.name, self.name)
    }
}

impl Acceptance {
    /// Returns them in the order in which a leg runs them.
    pub fn levels(&self) -> Vec<PlannedLevel<'_>> {
        let level = |(index, &concurrency): (usize, &usize)| match self.workloads.get(index) {
            Some(workload) => PlannedLevel {
                name: format!("{workload} at c{concurrency}"),
                workload,
                concurrency,
            },
            None => {
                let name = format!("c{concurrency}");
                PlannedLevel { name, workload: &self.workload, concurrency }
            }
        };
        self.concurrencies.iter().enumerate().map(level).collect()
    }

    /// Returns the name of each workload that is timed, once.
    pub fn timed_workloads(&self) -> BTreeSet<&str> {
        self.workloads.iter().chain([&self.workload]).map(String::as_str).collect()
    }

    /// Whether some obligation's rate would rise if the candidate were late to report its first tokens.
    pub fn counts_from_a_first_token(&self) -> bool {
        self.against.iter().flat_map(|it| &it.metrics).any(|metric| *metric != Metric::Aggregate)
    }

    /// The candidate first.
    pub fn arms(&self) -> Vec<&TrialId> {
        [&self.candidate].into_iter().chain(self.against.iter().map(|o| &o.arm)).collect()
    }
}
