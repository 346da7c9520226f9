//! The id of a trial: what the spec calls it, and the part that it plays.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Files and messages spell an id as `Display` does, such as `graph-c4 (forced by transformers)`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub struct TrialId {
    /// The spec's name for the run. For `ops` and commands it is the claim's id.
    pub name: String,
    pub role: Role,
    /// Whether this is a second start of the same work, to show that the engine repeats itself.
    pub repeated: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    /// The engine chooses its own tokens, as it does for a user.
    Free,
    /// The engine must emit the tokens of this oracle.
    ForcedBy(String),
    /// The engine chooses its own tokens, and also scores those of this oracle.
    FreeBeside(String),
    /// The engine reads the tokens of this oracle as part of a prompt, and scores each.
    Scoring(String),
    /// The engine runs freely, and reports the device's state after each step.
    WithState,
    /// The engine must emit the tokens that it chose in the free trial of the same run.
    Retraced,
    /// The engine runs freely, and sends the residual stream of every row.
    Tapped,
    /// The engine answers the cases that the rule of this claim makes.
    CasesOf(String),
    Ops,
    Command,
}

const FORCED_BY: &str = "forced by ";
const FREE_BESIDE: &str = "free beside ";
const SCORING: &str = "scoring ";
const CASES_OF: &str = "cases of ";
const REPEATED: &str = " (repeated)";

impl TrialId {
    pub fn new(name: &str, role: Role) -> Self {
        Self { name: name.into(), role, repeated: false }
    }

    /// Returns the trial of the same run in another role.
    pub fn in_role(&self, role: Role) -> Self {
        Self::new(&self.name, role)
    }
}

impl Role {
    fn spelling(&self) -> Option<String> {
        Some(match self {
            Self::Free => return None,
            Self::ForcedBy(oracle) => format!("{FORCED_BY}{oracle}"),
            Self::FreeBeside(oracle) => format!("{FREE_BESIDE}{oracle}"),
            Self::Scoring(oracle) => format!("{SCORING}{oracle}"),
            Self::CasesOf(claim) => format!("{CASES_OF}{claim}"),
            Self::WithState => "with state".into(),
            Self::Retraced => "forced on its own tokens".into(),
            Self::Tapped => "tapped".into(),
            Self::Ops => "ops".into(),
            Self::Command => "command".into(),
        })
    }

    fn spelt(text: &str) -> Option<Self> {
        let forced = text.strip_prefix(FORCED_BY).map(|oracle| Self::ForcedBy(oracle.into()));
        let beside = text.strip_prefix(FREE_BESIDE).map(|oracle| Self::FreeBeside(oracle.into()));
        let scoring = text.strip_prefix(SCORING).map(|oracle| Self::Scoring(oracle.into()));
        let cases = text.strip_prefix(CASES_OF).map(|claim| Self::CasesOf(claim.into()));
        let mut plain =
            [Self::WithState, Self::Retraced, Self::Tapped, Self::Ops, Self::Command].into_iter();
        let named = forced.or(beside).or(scoring).or(cases);
        named.or_else(|| plain.find(|role| role.spelling().as_deref() == Some(text)))
    }
}

impl fmt::Display for TrialId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let role = self.role.spelling().map(|role| format!(" ({role})")).unwrap_or_default();
        write!(f, "{}{role}{}", self.name, if self.repeated { REPEATED } else { "" })
    }
}

impl From<TrialId> for String {
    fn from(id: TrialId) -> Self {
        id.to_string()
    }
}

/// Only stored files are read this way.
impl From<String> for TrialId {
    fn from(text: String) -> Self {
        let once = text.strip_suffix(REPEATED);
        let rest = once.unwrap_or(&text);
        let with_role = rest.match_indices(" (").find_map(|(at, opening)| {
            let role = Role::spelt(rest[at + opening.len()..].strip_suffix(')')?)?;
            Some(Self::new(&rest[..at], role))
        });
        Self { repeated: once.is_some(), ..with_role.unwrap_or(Self::new(rest, Role::Free)) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_is_stored_in_the_released_spelling_and_reads_back_the_same() {
        let repeated = TrialId { repeated: true, ..TrialId::new("a", Role::WithState) };
        for (id, text) in [
            (TrialId::new("a (fast)", Role::Free), "a (fast)"),
            (TrialId::new("a (b)", Role::ForcedBy("o (c)".into())), "a (b) (forced by o (c))"),
            (TrialId::new("a", Role::FreeBeside("o".into())), "a (free beside o)"),
            (TrialId::new("a", Role::Scoring("o".into())), "a (scoring o)"),
            (TrialId::new("a", Role::Retraced), "a (forced on its own tokens)"),
            (TrialId::new("a", Role::Tapped), "a (tapped)"),
            (TrialId::new("a", Role::CasesOf("c".into())), "a (cases of c)"),
            (TrialId::new("a", Role::Ops), "a (ops)"),
            (TrialId::new("a", Role::Command), "a (command)"),
            (repeated, "a (with state) (repeated)"),
        ] {
            assert_eq!(String::from(id.clone()), text);
            assert_eq!(TrialId::from(text.to_owned()), id);
        }
    }
}
