//! Checks that the verifier has gained since its first release.
//!
//! A plan lists those that were in force when it was compiled, and evidence holds its plan. So old
//! evidence is judged as it was when it was gathered, and `verify` can name what it predates.

use serde::{Deserialize, Serialize};

use super::Plan;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Safeguard {
    EveryEngine,
    FreeRunning,
    TimedWork,
    OwnAssertion,
    DeadEngine,
    CommandDevice,
    PatchContent,
    SteadyInputs,
    TokenOverlap,
    EveryFailure,
    WholeLegMemory,
    BoundsCanFail,
    Tilings,
    PromptFirstTokens,
    OneTransport,
    UnaskedHits,
}

impl Safeguard {
    /// Each one, with what it makes sure of.
    pub const ALL: &[(Self, &str)] = &[
        (
            Self::EveryEngine,
            "every engine meets the guards on architecture, device and twin prompts",
        ),
        (
            Self::FreeRunning,
            "the tokens that an engine chooses are those that its checked logits give",
        ),
        (Self::TimedWork, "an oracle has checked each timed arm at as long a context"),
        (Self::OwnAssertion, "each claim's own assertion has caught a fault"),
        (Self::DeadEngine, "a command check's failure counts only if the engine ran"),
        (
            Self::CommandDevice,
            "a command check vouches for no device that the verifier did not see",
        ),
        (
            Self::PatchContent,
            "a reviewer's patch that survived stands until the same edit is killed",
        ),
        (Self::SteadyInputs, "no input changed during the run, a comparator's own files included"),
        (Self::TokenOverlap, "requests that count as concurrent made tokens at the same time"),
        (
            Self::EveryFailure,
            "no warm-up, earlier attempt, or void, profiled or interrupted leg hid a failure",
        ),
        (Self::WholeLegMemory, "peak memory counts the load, and what lay between two samples"),
        (Self::BoundsCanFail, "no operation's bound is so wide that zeros would pass"),
        (Self::Tilings, "each tiling that the engine can choose has met the FP64 reference"),
        (Self::PromptFirstTokens, "no rate was raised by first tokens that were reported late"),
        (Self::OneTransport, "no candidate was timed over a pipe, against a server over HTTP"),
        (Self::UnaskedHits, "no timed run reported a prefix cache that the spec did not ask for"),
    ];
}

impl Plan {
    pub fn has(&self, safeguard: Safeguard) -> bool {
        self.safeguards.contains(&safeguard)
    }

    /// Returns what today's verifier makes sure of, and the one that compiled this plan did not.
    pub fn predates(&self) -> Vec<&'static str> {
        let missing = Safeguard::ALL.iter().filter(|(safeguard, _)| !self.has(*safeguard));
        missing.map(|(_, assurance)| *assurance).collect()
    }
}
