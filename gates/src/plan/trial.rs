//! A trial: one start of an engine, and one piece of work.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroUsize;

use super::{CasePlan, TrialId};
use proofmark_protocol::{Digest, Settings};
use serde::{Deserialize, Serialize};

/// The setting that says whether prompts reuse what earlier ones computed.
pub const PREFIX_CACHE: &str = "prefix-cache";

/// An engine that does not report the setting is taken to have no such cache.
pub fn has_prefix_cache(settings: &Settings) -> bool {
    settings.get(PREFIX_CACHE).is_some_and(|state| state == "on")
}

/// The engine's own flags, as it spells them, each with its value if it takes one.
pub type Flags = BTreeMap<String, Option<String>>;

/// One start of the engine, and one piece of work.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Trial {
    /// The comparator that it starts, if it is not the engine of `proofmark.toml`. See `Plan::engine`.
    #[serde(default)]
    pub engine: Option<String>,
    /// Whether an engine that has both transports is asked through its HTTP server.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub served: bool,
    pub settings: Settings,
    pub work: Work,
    #[serde(default)]
    pub environment: BTreeMap<String, String>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub flags: Flags,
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
    Job(JobPlan),
    Ops,
    Command(Script),
    Cases(CasePlan),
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
pub struct JobPlan {
    pub workload: String,
    pub concurrency: usize,
    /// The oracle whose pinned tokens are probed. Its choices are forced, unless `free`.
    pub oracle: Option<String>,
    #[serde(default)]
    pub free: bool,
    #[serde(default)]
    pub state: bool,
    /// The trial whose tokens are forced, in place of an oracle's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retraces: Option<TrialId>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub taps: Option<Taps>,
    /// How many times the engine does the job before the time that is judged.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub warm_ups: Option<NonZeroUsize>,
}

/// What becomes of a tapped job's rows.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Taps {
    /// They are only counted, so that an exact claim can show that tapping changes nothing.
    Counted,
    /// The oracle's parts measure them.
    Measured(Python),
}

/// Where the oracle runs.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Python {
    pub program: String,
    pub torch_device: String,
}

impl Trial {
    pub fn new(settings: Settings, work: Work) -> Self {
        let (environment, flags, expect) = Default::default();
        Self { engine: None, served: false, settings, work, environment, flags, expect }
    }

    pub fn starts_as(&self, other: &Self) -> bool {
        (&self.engine, self.served, &self.settings)
            == (&other.engine, other.served, &other.settings)
            && self.own_switches(other).is_empty()
    }

    /// Returns the names of the engine's own flags and variables in which two trials differ.
    pub fn own_switches<'t>(&'t self, other: &'t Self) -> BTreeSet<&'t String> {
        fn differing<V: PartialEq>(
            [a, b]: [&BTreeMap<String, V>; 2],
        ) -> impl Iterator<Item = &String> {
            a.keys().chain(b.keys()).filter(|name| a.get(*name) != b.get(*name))
        }
        let flags = differing([&self.flags, &other.flags]);
        flags.chain(differing([&self.environment, &other.environment])).collect()
    }

    /// Returns the engine's own flags as words of its command.
    pub fn flag_words(&self) -> impl Iterator<Item = &String> {
        self.flags.iter().flat_map(|(name, value)| [name].into_iter().chain(value))
    }

    pub fn script(&self) -> Option<&Script> {
        match &self.work {
            Work::Command(script) => Some(script),
            Work::Job(_) | Work::Ops | Work::Cases(_) => None,
        }
    }

    pub fn cases(&self) -> Option<&CasePlan> {
        match &self.work {
            Work::Cases(cases) => Some(cases),
            Work::Job(_) | Work::Ops | Work::Command(_) => None,
        }
    }

    pub fn load(&self) -> Option<&JobPlan> {
        match &self.work {
            Work::Job(load) => Some(load),
            Work::Ops | Work::Command(_) | Work::Cases(_) => None,
        }
    }
}

/// `X.sha256` is the digest of what the setting `X` names, so it is part of a difference in `X`.
pub fn differences<'a>(a: &'a Settings, b: &'a Settings) -> BTreeSet<&'a String> {
    let differs = |name: &str| a.get(name) != b.get(name);
    let follows = |name: &str| name.strip_suffix(".sha256").is_some_and(differs);
    a.keys().chain(b.keys()).filter(|name| differs(name) && !follows(name)).collect()
}
