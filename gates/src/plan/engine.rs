//! The engines that a plan starts.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{Claim, Model, Plan, Trial, TrialId};

/// In the command of an engine whose source is here, this stands for the build to run.
pub const BINARY: &str = "{binary}";
/// And this for the folder from which the paths of that build start.
pub const TREE: &str = "{tree}";

/// The engine that a trial starts. Which rules apply to it follows from these fields and from the
/// capabilities in its handshake, and never from whose it is.
#[derive(Clone, Copy, Debug)]
pub struct Engine<'p> {
    /// The spec's name for it. The engine of `proofmark.toml` has none.
    pub name: Option<&'p str>,
    pub origin: Origin<'p>,
    pub adapter: Adapter,
    pub transport: Transport,
    /// The files that it must read.
    pub model: &'p Model,
}

#[derive(Clone, Copy, Debug)]
pub enum Origin<'p> {
    /// The project builds it, so it is known by its source, and mutants can change it.
    Source(&'p SourceEngine),
    /// It is installed or running, and only its replies can be corrupted.
    Installed(&'p Comparator),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Transport {
    Protocol,
    /// An adapter relays the protocol to its server.
    Http,
}

impl<'p> Engine<'p> {
    pub fn of(
        trial: &'p Trial,
        source: &'p SourceEngine,
        comparators: &'p BTreeMap<String, Comparator>,
        model: &'p Model,
    ) -> Self {
        let name = trial.engine.as_deref();
        let comparator = name.and_then(|name| comparators.get(name));
        let adapter = comparator.map_or(source.adapter, |comparator| comparator.adapter);
        let is_attached = comparator.is_some_and(|comparator| comparator.url.is_some());
        Self {
            name,
            origin: comparator.map_or(Origin::Source(source), Origin::Installed),
            adapter,
            transport: if adapter.is_for_a_server() || is_attached || trial.served {
                Transport::Http
            } else {
                Transport::Protocol
            },
            model: comparator.and_then(|comparator| comparator.model.as_ref()).unwrap_or(model),
        }
    }

    pub fn comparator(&self) -> Option<&'p Comparator> {
        match self.origin {
            Origin::Source(_) => None,
            Origin::Installed(comparator) => Some(comparator),
        }
    }

    pub fn has_source(&self) -> bool {
        self.comparator().is_none()
    }

    /// Whether it is a server that was running already, so that the verifier knows only its answers.
    pub fn is_attached(&self) -> bool {
        self.comparator().is_some_and(|comparator| comparator.url.is_some())
    }

    /// Whether it has the whole interface of `docs/protocol.md`: it takes every setting as it is
    /// given, fetches its own model, and scores every token. Any other engine is handed a folder.
    pub fn has_full_interface(&self) -> bool {
        self.adapter == Adapter::Proofmark && !self.is_attached()
    }

    /// Whether it must account for every decode step.
    pub fn reports_steps(&self) -> bool {
        self.has_full_interface() && self.transport == Transport::Protocol
    }

    /// Whether it knows prompts and tokens only by their text, and stops at an end token.
    pub fn speaks_text(&self) -> bool {
        self.adapter == Adapter::Openai
    }

    /// Whether the spec says that it runs with graphs.
    pub fn is_pinned_with_graphs(&self) -> bool {
        self.comparator().is_some_and(|comparator| comparator.graphs)
    }

    /// Returns the words that start it, and the variables that it gets in every run.
    pub fn launch(&self) -> (&'p [String], &'p BTreeMap<String, String>) {
        match self.origin {
            Origin::Source(source) => (&source.command, &source.environment),
            Origin::Installed(comparator) => (&comparator.command, &comparator.environment),
        }
    }

    /// Returns what each request to an `openai` server holds beside the standard fields.
    pub fn fields(&self) -> &'p Map<String, Value> {
        match self.origin {
            Origin::Source(source) => &source.fields,
            Origin::Installed(comparator) => &comparator.fields,
        }
    }
}

impl Plan {
    pub fn engine<'p>(&'p self, trial: &'p Trial) -> Engine<'p> {
        Engine::of(trial, &self.source_engine, &self.comparators, &self.model)
    }

    /// Whether a mutant of the source can change any trial of the claim.
    pub fn can_mutate(&self, claim: &Claim) -> bool {
        claim.trials.iter().any(|id| self.is_mutable(id))
    }

    /// Whether a mutant of the source can change the trial.
    pub fn is_mutable(&self, id: &TrialId) -> bool {
        self.trials.get(id).is_none_or(|trial| self.engine(trial).has_source())
    }
}

/// How the engine of `proofmark.toml` is started.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SourceEngine {
    pub adapter: Adapter,
    pub command: Vec<String>,
    pub environment: BTreeMap<String, String>,
    pub fields: Map<String, Value>,
    /// Whether its handshake shows that it is fresh. If not, the verifier has built it.
    pub embeds_digest: bool,
}

/// Plans from the first release have no such table, and knew only this kind of engine.
impl Default for SourceEngine {
    fn default() -> Self {
        Self {
            adapter: Adapter::Proofmark,
            command: vec![BINARY.into()],
            environment: BTreeMap::new(),
            fields: Map::new(),
            embeds_digest: true,
        }
    }
}

/// An engine that is installed or running, as a spec declares it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Comparator {
    pub adapter: Adapter,
    pub revision: Option<String>,
    pub version: Option<String>,
    /// Empty if there is a `url`.
    pub command: Vec<String>,
    pub environment: BTreeMap<String, String>,
    /// Its own form of the spec's model, such as a GGUF file.
    pub model: Option<Model>,
    /// The first release took no comparator without them, and did not store this.
    #[serde(default = "yes", skip_serializing_if = "Clone::clone")]
    pub graphs: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
    /// The name of the variable that holds the server's key. The key itself is never stored.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key_variable: Option<String>,
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    pub fields: Map<String, Value>,
    /// Files and folders that its program loads.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub inputs: Vec<String>,
}

impl Comparator {
    /// Whether it is a program of the user's own, for whose code no version and no `inputs` speak.
    pub fn may_load_any_file(&self) -> bool {
        [&self.url, &self.version, &self.revision].iter().all(|it| it.is_none())
            && self.inputs.is_empty()
    }
}

fn yes() -> bool {
    true
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Adapter {
    Vllm,
    Sglang,
    #[serde(rename = "llama.cpp")]
    LlamaCpp,
    /// Any server that has OpenAI's completions route.
    Openai,
    Pytorch,
    /// The command speaks the protocol itself.
    Protocol,
    /// `proofmark-engine`, or a program that takes all of its settings and fetches its own model.
    Proofmark,
}

impl Adapter {
    pub fn is_for_a_server(self) -> bool {
        matches!(self, Self::Vllm | Self::Sglang | Self::LlamaCpp | Self::Openai)
    }

    /// Whether the engine is someone's product, which says what version it is.
    pub fn reports_a_version(self) -> bool {
        !matches!(self, Self::Openai | Self::Protocol)
    }
}
