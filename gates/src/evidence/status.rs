//! How a claim, a mutant or a whole run stands.

use std::fmt;

use proofmark_protocol::exit;
use serde::{Deserialize, Serialize};

/// Ordered so that the worst is the greatest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Status {
    Pass,
    Pending,
    Fail,
}

impl Status {
    pub fn exit_code(self) -> u8 {
        match self {
            Self::Pass => exit::PASS,
            Self::Pending => exit::PENDING,
            Self::Fail => exit::FAIL,
        }
    }

    /// Of nothing, that is no pass.
    pub fn worst(all: impl IntoIterator<Item = Self>) -> Self {
        all.into_iter().max().unwrap_or(Self::Fail)
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_uppercase())
    }
}
