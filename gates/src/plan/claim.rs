//! A claim: its rule, and the faults that show that its check can fail.

use super::TrialId;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Claim {
    pub id: String,
    /// For whoever reads the evidence. Nothing is judged by it.
    pub says: String,
    pub rule: Rule,
    pub trials: Vec<TrialId>,
    pub kills: Vec<Kill>,
    #[serde(default)]
    pub corruptions: Vec<Corruption>,
    pub red: Option<Red>,
    /// Whether not crashing is the claim, so that a declared crash or hang shows that it can fail.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub must_not_crash: bool,
    /// Whether the verifier added it. No spec names mutants for it, so corruptions show that it can fail.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub added: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Rule {
    Exact(Compare),
    Precise,
    Distributional,
    Prefix { least_positions: usize },
    Scored,
    Ops,
    Command,
    Expected,
    FreeRunning,
    Layers,
    Text,
    EndTokens,
    StopStrings,
    Softmax,
    Generation,
}

impl Rule {
    /// Whether it is judged by a text pin.
    pub fn is_of_text(self) -> bool {
        matches!(self, Self::Text | Self::EndTokens | Self::StopStrings)
    }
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
    WrongChoice,
    LayerWrong,
    WrongText,
    WrongEnding,
    WrongDistribution,
}

impl Assertion {
    /// As a spec spells it.
    pub fn name(self) -> String {
        serde_json::json!(self).as_str().unwrap_or_default().into()
    }
}

/// A fault for an engine whose source is not at hand: an edit of the replies that it gave.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Corruption {
    /// The first request's first choice is another token.
    SwappedToken,
    /// Each request's results lie one position early.
    ShiftedRow,
    /// The last request has no answer. It is for a guard to catch, so it shows no assertion.
    DroppedRequest,
}
