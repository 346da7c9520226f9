//! Errors as they cross the protocol, and the exit codes of both binaries.

use std::fmt;

use serde::{Deserialize, Serialize};

pub mod exit {
    pub const PASS: u8 = 0;
    pub const FAIL: u8 = 1;
    pub const BAD_INPUT: u8 = 2;
    pub const PENDING: u8 = 3;
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Problem {
    pub kind: ProblemKind,
    pub message: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ProblemKind {
    /// Something went wrong while running.
    Failed,
    /// The caller's files or arguments are wrong.
    BadInput,
    /// The machine lacks a device, a library or a download.
    Absent,
    /// This build lacks the named capability.
    Lacks(String),
}

impl Problem {
    pub fn failed(message: impl Into<String>) -> Self {
        Self { kind: ProblemKind::Failed, message: message.into() }
    }

    pub fn bad_input(message: impl Into<String>) -> Self {
        Self { kind: ProblemKind::BadInput, message: message.into() }
    }

    pub fn absent(message: impl Into<String>) -> Self {
        Self { kind: ProblemKind::Absent, message: message.into() }
    }

    pub fn lacks(capability: &str, advice: &str) -> Self {
        let message = format!("this engine lacks the capability `{capability}`: {advice}");
        Self { kind: ProblemKind::Lacks(capability.into()), message }
    }

    pub fn exit_code(&self) -> u8 {
        match self.kind {
            ProblemKind::Failed => exit::FAIL,
            ProblemKind::BadInput => exit::BAD_INPUT,
            ProblemKind::Absent | ProblemKind::Lacks(_) => exit::PENDING,
        }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Problem {}
