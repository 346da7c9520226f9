//! What a pass does not show: the blind spot of each rule, and what an adapter cannot check.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::rules::GRAPHS_UNCHECKED;
use crate::evidence::Evidence;
use crate::plan::{Rule, Safeguard};

impl Rule {
    /// As a spec spells it.
    pub fn name(self) -> &'static str {
        self.description().0
    }

    /// Returns the chief kind of fault that passes it.
    pub fn cannot_see(self) -> &'static str {
        self.description().1
    }

    fn description(self) -> (&'static str, &'static str) {
        match self {
            Self::Exact(_) => ("exact", "a fault that all of its runs share"),
            Self::Precise => {
                ("precise", "a fault of another precision, or one that its prompts never reach")
            }
            Self::Distributional => ("distributional", "a fault that is smaller than BF16's noise"),
            Self::Prefix { .. } => (
                "prefix",
                "anything past the first token that differs from the oracle's, or below BF16's noise",
            ),
            Self::Scored => {
                ("scored", "a fault of decoding, since it only prefills, or one below BF16's noise")
            }
            Self::Ops => ("ops", "a fault in how the model joins its operations"),
            Self::Command => ("command", "whatever its program does not check"),
            Self::Expected => ("expected", "a counter or a setting that the engine misreports"),
            Self::FreeRunning => ("free-running", "a fault in the logits from which it chooses"),
            Self::Layers => ("layers", "a fault that is smaller than the noise of one part"),
            Self::Text => ("text", "a fault that its prompts and chats never reach"),
            Self::EndTokens => ("end-tokens", "an ending that its outputs never reach"),
            Self::StopStrings => ("stop-strings", "a string that its outputs never hold"),
            Self::Softmax => ("softmax", "a small error in a temperature"),
            Self::Generation => ("generation", "a value of a field that its requests never have"),
        }
    }
}

/// Something about an engine that the verifier could not check.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Fact {
    Build,
    ModelFiles,
    Device,
    Settings,
    GraphMode,
    PromptTokens,
}

/// By the name of an engine. That of `proofmark.toml` is "engine".
pub type Unproven = BTreeMap<String, BTreeSet<Fact>>;

impl Evidence {
    pub fn unproven(&self) -> Unproven {
        let mut unproven = Unproven::new();
        for (id, trial) in &self.plan.trials {
            let engine = self.plan.engine(trial);
            let graph = self.shipped.hello(id).and_then(|hello| hello.settings.get("graph"));
            let is_opaque = engine.is_attached() || engine.speaks_text();
            // An adapter names the host's GPU, and cannot see whether its server uses that.
            let is_assumed = engine.adapter.is_for_a_server()
                && self.plan.backend != "cpu"
                && self.plan.has(Safeguard::EveryEngine);
            let facts = [
                (engine.is_attached(), Fact::Build),
                (is_opaque, Fact::ModelFiles),
                (engine.is_attached() || is_assumed, Fact::Device),
                (is_opaque, Fact::Settings),
                (is_opaque || graph.is_some_and(|it| it == GRAPHS_UNCHECKED), Fact::GraphMode),
                (engine.speaks_text(), Fact::PromptTokens),
            ];
            for (_, fact) in facts.into_iter().filter(|(is_unproven, _)| *is_unproven) {
                unproven.entry(engine.name.unwrap_or("engine").into()).or_default().insert(fact);
            }
        }
        unproven
    }
}

/// Returns one sentence for each engine, with no full stop.
pub fn sentences(unproven: &Unproven) -> impl Iterator<Item = String> {
    let words = |fact: &Fact| match fact {
        Fact::Build => "its build",
        Fact::ModelFiles => "which model files it read",
        Fact::Device => "its device",
        Fact::Settings => "its settings and caches",
        Fact::GraphMode => "its graph mode",
        Fact::PromptTokens => "its prompts' tokens",
    };
    unproven.iter().map(move |(engine, facts)| {
        let facts = Vec::from_iter(facts.iter().map(words)).join(", ");
        format!("Unproven of `{engine}`: {facts}")
    })
}
