//! The engines that a plan starts.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Claim, Model, Plan, Trial, TrialId};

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
    Source,
    /// It is installed, so it is known by its pinned version, and only its replies can be corrupted.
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
        comparators: &'p BTreeMap<String, Comparator>,
        model: &'p Model,
    ) -> Self {
        let name = trial.engine.as_deref();
        let comparator = name.and_then(|name| comparators.get(name));
        let adapter = comparator.map_or(Adapter::Proofmark, |comparator| comparator.adapter);
        let is_server = matches!(adapter, Adapter::Vllm | Adapter::Sglang | Adapter::LlamaCpp);
        Self {
            name,
            origin: comparator.map_or(Origin::Source, Origin::Installed),
            adapter,
            transport: if is_server || trial.served {
                Transport::Http
            } else {
                Transport::Protocol
            },
            model: comparator.and_then(|comparator| comparator.model.as_ref()).unwrap_or(model),
        }
    }

    pub fn has_source(&self) -> bool {
        matches!(self.origin, Origin::Source)
    }

    /// Whether it has the whole interface of `docs/protocol.md`: it takes every setting as it is
    /// given, fetches its own model, and scores every token. Any other engine is asked only for
    /// capacity, and is handed a folder.
    pub fn has_full_interface(&self) -> bool {
        self.adapter == Adapter::Proofmark
    }

    /// Whether it must account for every decode step.
    pub fn reports_steps(&self) -> bool {
        self.has_full_interface() && self.transport == Transport::Protocol
    }
}

impl Plan {
    pub fn engine<'p>(&'p self, trial: &'p Trial) -> Engine<'p> {
        Engine::of(trial, &self.comparators, &self.model)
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

/// An installed engine, as a spec pins it.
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
