//! Generates whole cases, has the oracle answer them, and judges an engine on them.
//!
//! `choices` become a `draw`, and a draw a `case`. `prepare` puts it on disk as an ordinary spec, so
//! the usual compiler, trials and rules judge it.

pub mod case;
pub mod choices;
mod claims;
pub mod covering;
mod draw;
pub mod driver;
pub mod engine;
mod experts;
pub mod explainer;
mod journal;
pub mod keep;
mod model;
pub mod pool;
pub mod prepare;
mod quantisation;
mod render;
mod rope;
mod served;
mod shrink;
mod soundness;
#[cfg(test)]
mod tests;
mod workloads;

use std::collections::{BTreeMap, BTreeSet};

use proofmark_protocol::Device;
use serde::{Deserialize, Serialize};

use crate::evidence::Status;
use crate::judge::diagnosis::Diagnosis;

#[derive(Serialize)]
pub struct Report {
    pub status: Status,
    pub seed: u64,
    /// The choices that no case could make, each with the reason.
    pub left_out: BTreeMap<String, String>,
    pub cases: Vec<Outcome>,
    /// The simplest case that was found to fail as the first failed case does.
    pub shrunken: Option<Outcome>,
    /// Why the cases are not of one engine, if they are not.
    pub void: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Outcome {
    /// Its number in the sweep, from 1.
    pub index: usize,
    pub spec: String,
    pub choices: BTreeSet<String>,
    pub device: Option<Device>,
    pub status: Status,
    /// The first claim that does not hold.
    pub claim: Option<String>,
    /// What failed or is missing, or else what the first claim measured.
    pub detail: String,
    /// Whether the engine answered wrongly, crashed or hung. Any other failure is of the set-up.
    #[serde(skip)]
    pub is_engines_failure: bool,
    /// Only a case that failed in this run has one.
    #[serde(skip_deserializing)]
    pub diagnosis: Option<Diagnosis>,
}
