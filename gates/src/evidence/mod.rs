//! What a gate saw. Verdicts are functions of this alone.

pub mod acceptance;
mod cases;
pub mod command;
pub mod device;
pub mod layers;
pub mod red;
pub mod review;
mod status;
pub mod timeline;
pub mod trace;
mod verifier;

use std::collections::BTreeMap;

use proofmark_oracles::{Names, Pin, Ratified};
use proofmark_protocol::op::{Call, Outputs};
use proofmark_protocol::tiling::{Excerpt, Excerpted, Tiled};
use proofmark_protocol::{
    Completion, Device, Digest, Floats, Hello, Problem, ProblemKind, Site, Summary,
};
use serde::{Deserialize, Serialize};

pub use self::cases::{CaseAnswer, ListedToken};
use self::command::CommandAnswer;
use self::layers::Layers;
use self::red::RedRecord;
use self::review::Review;
pub use self::status::Status;
pub use self::verifier::Verifier;
use crate::plan::{Case, Plan, TrialId};

#[derive(Serialize, Deserialize)]
pub struct Evidence {
    pub format: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub verifier: Option<Verifier>,
    /// When the gate began, in RFC 3339.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub started: Option<String>,
    /// Whether the model's weights come from a seed, if there is a model and it could be read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub seeded: Option<bool>,
    /// How to start the verifier, for the next actions in verdicts.
    pub command: String,
    pub plan: Plan,
    pub oracles: Oracles,
    pub engine_binary: Digest,
    pub catalogue: Digest,
    /// Why this run can earn no receipt, whatever its verdicts.
    pub uncommitted: Option<String>,
    /// An input that changed while the gate ran. The trials are then of no one engine and spec.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub changed: Option<String>,
    pub shipped: Observations,
    /// The woven build with no mutant active.
    pub control: Option<Observations>,
    /// A mutant's trials, or why it could not be built.
    pub mutants: BTreeMap<String, Result<Observations, String>>,
    /// Of each mutant that a claim names.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub mutant_sources: BTreeMap<String, MutantSource>,
    /// By claim.
    pub red: BTreeMap<String, RedRecord>,
    #[serde(default)]
    pub reviews: Vec<Review>,
}

/// For whoever reads the evidence. Nothing is judged by it.
#[derive(Serialize, Deserialize)]
pub struct MutantSource {
    pub fault: String,
    pub diff: String,
}

/// The pins that have been captured, by the spec's name for them.
pub type Oracles = BTreeMap<String, Pinned>;

#[derive(Clone, Serialize, Deserialize)]
pub struct Pinned {
    pub pin: Pin,
    pub ratified: Option<Ratified>,
    /// Only a pin for a server that knows tokens by their text has these.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub names: Option<Names>,
}

/// A server that knows tokens by their text has chosen one that has none: a special token, or
/// part of a character.
pub const NAMELESS_TOKEN: u32 = u32::MAX - 3;

/// The trials of one binary.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Observations {
    pub backend: String,
    /// The digest of the source that the binary should have been built from.
    pub build: Digest,
    pub trials: BTreeMap<TrialId, Observation>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Observation {
    pub identity: Option<Identity>,
    pub outcome: Result<Answer, Stop>,
    /// Whether the active mutant's code was reached.
    pub fired: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    pub hello: Hello,
    /// The files that the engine said it read, as the verifier hashed them.
    pub model_files: BTreeMap<String, Digest>,
    /// The spec's name for the engine, if it has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub engine: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    Job(JobAnswer),
    Ops(Vec<(Call, Outputs)>),
    /// From an engine that lists its tilings.
    TiledOps {
        cases: Vec<(Call, Outputs)>,
        tilings: Vec<TilingCase>,
    },
    Command(CommandAnswer),
    /// The unstopped requests come first, and then their variations.
    Cases(Vec<(Case, CaseAnswer)>),
    Draws(Draws),
}

/// What an engine drew after one prompt, for the softmax rule.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Draws {
    /// Its own, of the pinned tokens.
    pub logprobs: Floats,
    /// For each of the rule's filters, one for each seed.
    pub first_tokens: Vec<Vec<u32>>,
    /// Outputs at a temperature at which all tokens are equally likely.
    pub hot: Vec<Vec<u32>>,
    /// How many such outputs differed without a seed. They are not kept, since no control repeats them.
    pub distinct_unseeded: usize,
}

/// A tiling that the engine listed, and what it gave when that was run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TilingCase {
    pub listed: Tiled,
    /// Nothing is run for a listing that makes no sense.
    pub run: Option<(Excerpt, Excerpted)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobAnswer {
    /// Sorted by index, with any gaps and repeats left in.
    pub completions: Vec<Completion>,
    pub summary: Summary,
    /// The most requests that the verifier saw making tokens at the same time.
    #[serde(default)]
    pub overlap: Option<usize>,
    /// In a retraced trial: for each request that samples, one for each position.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub draws: BTreeMap<usize, Vec<ReferenceDraw>>,
    /// In a trial of the layers rule.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub layers: Option<Layers>,
}

/// What the reference sampler made of one row of logits. The rows themselves are too large to keep.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ReferenceDraw {
    /// The token that it draws, and any other that rounding could put in its place.
    pub tokens: Vec<u32>,
    /// Of the token that the engine drew, if the row gives it one.
    pub logprob: Option<f64>,
}

/// Why a trial gave no answer.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stop {
    Reported(Problem),
    Crashed(String),
    /// A command ran out of time, or an engine did in evidence from the first release.
    TimedOut,
    /// An engine made no reply for this long. With the end of its log.
    Silent {
        seconds: u64,
        log: String,
    },
}

impl Stop {
    /// Returns the problem, if it is that something is missing from the machine.
    pub fn absence(&self) -> Option<&Problem> {
        match self {
            Self::Reported(problem) if problem.kind == ProblemKind::Absent => Some(problem),
            _ => None,
        }
    }
}

impl Observation {
    /// What two builds that behave alike must agree on. As text, so that NaN equals NaN.
    pub fn behaviour(&self) -> Option<String> {
        match &self.outcome {
            Ok(Answer::Command(answer)) => Some(format!("{:?}", answer.run.exit_code)),
            outcome => serde_json::to_string(outcome).ok(),
        }
    }
}

impl Observations {
    pub fn new(backend: &str, build: &Digest) -> Self {
        Self { backend: backend.into(), build: build.clone(), trials: BTreeMap::new() }
    }

    /// Returns the handshake that names the run's device. A built engine's comes before any other.
    pub fn identity(&self) -> Option<&Identity> {
        let all = self.trials.values().filter_map(|observation| observation.identity.as_ref());
        all.min_by_key(|identity| identity.engine.is_some())
    }

    /// Commands have no handshake, and run on the host.
    pub fn device(&self) -> Option<Device> {
        let host = Device { site: Site::Cpu, name: "host".into(), architecture: "commands".into() };
        let commands =
            self.trials.values().any(|seen| matches!(seen.outcome, Ok(Answer::Command(_))));
        self.identity().map(|identity| identity.hello.device.clone()).or(commands.then_some(host))
    }

    /// Returns the device for a report, or says that no engine started on one.
    pub fn place(&self) -> String {
        let unknown = format!("{} (no engine has answered)", self.backend);
        self.device().map_or(unknown, |device| device.to_string())
    }

    pub fn hello(&self, trial: &TrialId) -> Option<&Hello> {
        Some(&self.trials.get(trial)?.identity.as_ref()?.hello)
    }

    pub fn job(&self, trial: &TrialId) -> Option<&JobAnswer> {
        match &self.trials.get(trial)?.outcome {
            Ok(Answer::Job(answer)) => Some(answer),
            _ => None,
        }
    }
}

/// Everything whose change voids a receipt, by a name fit for a message.
pub type Binding = BTreeMap<String, Digest>;
