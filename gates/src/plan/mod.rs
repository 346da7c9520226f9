//! A compiled spec: the trials to run, and the claims that they decide.

mod capabilities;
mod cases;
mod claim;
mod digest;
mod engine;
mod safeguard;
mod tie;
mod timing;
mod trial;
mod trial_id;
mod workload;

use std::collections::{BTreeMap, BTreeSet};

use proofmark_protocol::{Digest, RANDOM_PLAN};
use serde::{Deserialize, Serialize};

pub use self::capabilities::strongest_forced_rule;
pub use self::cases::{Case, CasePlan, TextOracle};
pub use self::claim::{Assertion, Claim, Compare, Corruption, Kill, Red, Rule, Symptom};
pub use self::digest::digest_of;
pub use self::engine::{
    Adapter, BINARY, Comparator, Engine, Origin, SourceEngine, TREE, Transport,
};
pub use self::safeguard::Safeguard;
pub use self::tie::Claims;
pub use self::timing::{Acceptance, Bench, Metric, Obligation, PlannedLevel, Witness};
pub use self::trial::{
    Expect, Flags, JobPlan, PREFIX_CACHE, Python, Script, Taps, Trial, Work, differences,
    has_prefix_cache,
};
pub use self::trial_id::{Role, TrialId};
pub use self::workload::{Chat, Fields, Workload, is_sampled, sampling};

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
    /// Whether every command check must itself tell a dead engine from a wrong one.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub strict_commands: bool,
    pub model: Model,
    pub workloads: BTreeMap<String, Workload>,
    pub oracles: BTreeMap<String, Oracle>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub text_oracles: BTreeMap<String, TextOracle>,
    pub trials: BTreeMap<TrialId, Trial>,
    /// Only those that apply to the back end.
    pub claims: Vec<Claim>,
    pub benches: Vec<Bench>,
    #[serde(default)]
    pub source_engine: SourceEngine,
    #[serde(default)]
    pub comparators: BTreeMap<String, Comparator>,
    /// The programs and files that the engines' commands name, as this machine has them.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub comparator_files: BTreeMap<String, Digest>,
    #[serde(default)]
    pub accept: Option<Acceptance>,
    #[serde(default)]
    pub safeguards: BTreeSet<Safeguard>,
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
    /// Whether an engine or the oracle could get other logits without a file of this name.
    pub fn needs_file(name: &str) -> bool {
        name == "config.json" || name.ends_with(".safetensors") || name.ends_with(".gguf")
    }

    /// Returns a file in which two sets of a model's files disagree. A reader may do without one
    /// that decides no logit, such as `generation_config.json`.
    pub fn difference<'f>(
        ours: &'f BTreeMap<String, Digest>,
        theirs: &'f BTreeMap<String, Digest>,
    ) -> Option<&'f String> {
        ours.keys().chain(theirs.keys()).find(|name| match (ours.get(*name), theirs.get(*name)) {
            (Some(ours), Some(theirs)) => ours != theirs,
            _ => Self::needs_file(name),
        })
    }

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

impl Plan {
    pub fn checked(&self) -> Claims<'_> {
        Claims { claims: &self.claims, trials: &self.trials }
    }

    /// The files and folders that the plan was compiled from, or will read.
    pub fn sources(&self) -> Vec<String> {
        let workloads = self.workloads.values().map(|workload| workload.path.clone());
        let pins = self.oracles.values().map(|oracle| oracle.pin.clone());
        let pins = pins.chain(self.text_oracles.values().map(|oracle| oracle.pin.clone()));
        let scripts = self.check_files().map(|(name, _)| name.clone());
        let plans = self.trials.values().filter_map(|trial| trial.settings.get("plan").cloned());
        let plans =
            plans.filter(|plan| plan != "auto" && plan != "none" && !plan.starts_with(RANDOM_PLAN));
        let named = workloads.chain(pins).chain(scripts).chain(plans);
        [self.spec.clone()].into_iter().chain(named).collect()
    }

    /// The names of the model's files that a receipt binds.
    pub fn model_files(&self) -> impl Iterator<Item = &String> {
        let of_text = self.text_oracles.values().flat_map(|oracle| oracle.files.keys());
        self.model.files.keys().chain(of_text)
    }

    pub fn check_files(&self) -> impl Iterator<Item = (&String, &Digest)> {
        self.trials.values().filter_map(Trial::script).flat_map(|script| &script.files)
    }

    /// What to add to a command so that it means this plan.
    pub fn arguments(&self) -> String {
        let spec = crate::messages::quote(&self.spec);
        match &self.runtime {
            Some(runtime) => format!("{spec} --runtime {runtime}"),
            None if self.backend == "cpu" => spec,
            None => format!("{spec} --backend {}", self.backend),
        }
    }
}
