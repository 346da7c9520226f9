//! A compiled spec: the trials to run, and the claims that they decide.

use std::collections::BTreeMap;

use proofmark_protocol::{Digest, Settings};
use serde::{Deserialize, Serialize};

use crate::verdict::Corruption;
use crate::workload::Workload;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Plan {
    /// The spec's path from the project's root.
    pub spec: String,
    pub digest: Digest,
    pub backend: String,
    /// A stand-in for the vendor's libraries, by its name in `proofmark.toml`.
    #[serde(default)]
    pub runtime: Option<String>,
    /// Empty if the spec holds on any.
    pub architectures: Vec<String>,
    /// Programs and compilers that its commands use, for `doctor` to look for.
    #[serde(skip)]
    pub needs: Vec<String>,
    pub timeout_s: u64,
    /// Whether a pass needs a review record.
    #[serde(default)]
    pub review: bool,
    pub model: Model,
    pub workloads: BTreeMap<String, Workload>,
    pub oracles: BTreeMap<String, Oracle>,
    pub trials: BTreeMap<String, Trial>,
    /// Only those that apply to the back end.
    pub claims: Vec<Claim>,
    pub benches: Vec<Bench>,
    #[serde(default)]
    pub comparators: BTreeMap<String, Comparator>,
    #[serde(default)]
    pub accept: Option<Acceptance>,
}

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

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Acceptance {
    pub workload: String,
    pub concurrencies: Vec<usize>,
    pub pairs: usize,
    /// An arm is named by the trial that qualified it, and starts as that did.
    pub candidate: String,
    pub against: Vec<Obligation>,
    /// Free on the device before the series starts.
    pub needs_device_bytes: Option<u64>,
    /// Bounds on the candidate's peaks.
    pub most_device_bytes: Option<u64>,
    pub most_rss_bytes: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Obligation {
    pub arm: String,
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
    /// The candidate first.
    pub fn arms(&self) -> Vec<&String> {
        [&self.candidate].into_iter().chain(self.against.iter().map(|o| &o.arm)).collect()
    }
}

/// The spec's name for the run behind a trial.
pub fn run_name(trial: &str) -> &str {
    trial.split(" (").next().unwrap_or(trial)
}

/// Empty in a spec whose checks are all commands.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Model {
    /// A folder or a GGUF file, or a hub id if there is a revision.
    pub source: String,
    pub revision: Option<String>,
    pub files: BTreeMap<String, Digest>,
}

impl Model {
    /// Where the files of a model that is not from the hub lie.
    pub fn folder(&self) -> &str {
        match self.source.ends_with(".gguf") {
            true => self.source.rsplit_once('/').map_or(".", |(folder, _)| folder),
            false => &self.source,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Oracle {
    pub pin: String,
    pub workload: String,
}

/// One start of the engine, and one piece of work.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Trial {
    /// A comparator, or else the project's own engine.
    #[serde(default)]
    pub engine: Option<String>,
    /// Whether the project's own engine is asked through its HTTP server.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub served: bool,
    pub settings: Settings,
    pub work: Work,
    #[serde(default)]
    pub environment: BTreeMap<String, String>,
    /// By the name of a counter, a resolved setting or `architecture`.
    #[serde(default)]
    pub expect: BTreeMap<String, Expect>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged, deny_unknown_fields, expecting = "a count, a text or { at_least = N }")]
pub enum Expect {
    Count(u64),
    Text(String),
    AtLeast { at_least: u64 },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Work {
    Job(Load),
    Ops,
    Command(Script),
}

/// A program that checks the engine by itself.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Script {
    pub run: Vec<String>,
    /// What it prints when its assertion has run and held.
    pub passes: String,
    /// What it prints when its assertion, and nothing else, has failed.
    pub fails: String,
    /// The files that define the check. A change to one voids its records and receipts.
    #[serde(default)]
    pub files: BTreeMap<String, Digest>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Load {
    pub workload: String,
    pub concurrency: usize,
    /// The oracle whose pinned tokens are probed. Its choices are forced, unless `free`.
    pub oracle: Option<String>,
    #[serde(default)]
    pub free: bool,
    #[serde(default)]
    pub state: bool,
}

impl Trial {
    pub fn new(settings: Settings, work: Work) -> Self {
        let (environment, expect) = Default::default();
        Self { engine: None, served: false, settings, work, environment, expect }
    }

    /// The project's own engine over the protocol, which must account for every step.
    pub fn is_direct(&self) -> bool {
        self.engine.is_none() && !self.served
    }

    pub fn starts_as(&self, other: &Self) -> bool {
        (&self.engine, self.served, &self.settings, &self.environment)
            == (&other.engine, other.served, &other.settings, &other.environment)
    }

    pub fn load(&self) -> Option<&Load> {
        match &self.work {
            Work::Job(load) => Some(load),
            Work::Ops | Work::Command(_) => None,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Claim {
    pub id: String,
    /// For whoever reads the evidence. Nothing is judged by it.
    pub says: String,
    pub rule: Rule,
    pub trials: Vec<String>,
    pub kills: Vec<Kill>,
    #[serde(default)]
    pub corruptions: Vec<Corruption>,
    pub red: Option<Red>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Rule {
    Exact(Compare),
    Precise,
    Distributional,
    Prefix { least_positions: usize },
    Ops,
    Command,
    Expected,
}

/// Each includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Compare {
    Tokens,
    Logprobs,
    Logits,
    State,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Kill {
    pub mutant: String,
    pub symptom: Symptom,
    /// Whether the mutant can fire on the plan's back end.
    pub runnable: bool,
}

/// How a mutant must show itself.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Symptom {
    Assertion,
    /// With this text in the engine's last words.
    Crash(String),
    Hang,
}

/// The claim that a check failed before its fix.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case", deny_unknown_fields)]
pub enum Red {
    /// The old engine said that it lacked the capability.
    Absent { before: String, capability: String },
    /// The old engine failed this assertion.
    Regression { before: String, reason: Assertion },
}

impl Red {
    pub fn before(&self) -> &str {
        let (Self::Absent { before, .. } | Self::Regression { before, .. }) = self;
        before
    }
}

/// What a rule itself asserts, as opposed to the guards around it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Assertion {
    TokensDiffer,
    LogitsDiffer,
    Imprecise,
    OutOfBand,
    OpWrong,
    CommandFailed,
    StateDiffers,
    Unexpected,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Bench {
    pub id: String,
    /// The two arms, which are trials of exact claims.
    pub baseline: String,
    pub candidate: String,
    /// The settings in which they differ.
    pub switches: Vec<String>,
    /// Zero in one arm and not in the other, if the switches took effect.
    pub counter: String,
    #[serde(default = "default_pairs")]
    pub pairs: usize,
}

pub fn default_pairs() -> usize {
    10
}

impl Plan {
    pub fn comparator(&self, trial: &Trial) -> Option<&Comparator> {
        self.comparators.get(trial.engine.as_ref()?)
    }

    /// The files that the trial's engine must read.
    pub fn model_of(&self, trial: &Trial) -> &Model {
        self.comparator(trial).and_then(|other| other.model.as_ref()).unwrap_or(&self.model)
    }

    /// The files and folders that the plan was compiled from, or will read.
    pub fn sources(&self) -> Vec<String> {
        let workloads = self.workloads.values().map(|workload| workload.path.clone());
        let pins = self.oracles.values().map(|oracle| oracle.pin.clone());
        let scripts = self.check_files().map(|(name, _)| name.clone());
        let plans = self.trials.values().filter_map(|trial| trial.settings.get("plan").cloned());
        let plans = plans.filter(|plan| plan != "auto" && plan != "none");
        let named = workloads.chain(pins).chain(scripts).chain(plans);
        [self.spec.clone()].into_iter().chain(named).collect()
    }

    pub fn check_files(&self) -> impl Iterator<Item = (&String, &Digest)> {
        let scripts = self.trials.values().filter_map(|trial| match &trial.work {
            Work::Command(script) => Some(script),
            Work::Job(_) | Work::Ops => None,
        });
        scripts.flat_map(|script| &script.files)
    }

    /// What to add to a command so that it means this plan.
    pub fn arguments(&self) -> String {
        let spec = crate::shell::quote(&self.spec);
        match &self.runtime {
            Some(runtime) => format!("{spec} --runtime {runtime}"),
            None if self.backend == "cpu" => spec,
            None => format!("{spec} --backend {}", self.backend),
        }
    }
}
