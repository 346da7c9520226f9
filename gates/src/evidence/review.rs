//! A review record: who ran which mutants on one build, and with what result.

use std::collections::{BTreeMap, BTreeSet};

use proofmark_protocol::Digest;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Review {
    pub format: u32,
    /// As the reviewer gave it. Nothing checks who that is.
    pub reviewer: String,
    /// The digest of the engine's build inputs.
    pub build: Digest,
    pub catalogue: Digest,
    pub backend: String,
    pub places: Vec<String>,
    /// Whether each mutant that ran, the reviewer's own patches too, was killed as required.
    pub killed: BTreeMap<String, bool>,
    /// The stand-in runtime that it ran on. The places of command checks do not show one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub runtime: Option<String>,
    /// The reviewer's own faults, by their ids in `killed`. The first release kept only those ids.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub patches: BTreeMap<String, Patch>,
    /// The digests of the reviews that the project held when this one was made. A kill settles only
    /// a survivor that came before it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub earlier: Option<BTreeSet<Digest>>,
}

/// Starts the id of a patch, and of no mutant of the catalogue.
pub const PATCH_PREFIX: &str = "patch:";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Patch {
    /// Empty if it stands for a survivor whose record has no diff.
    pub diff: String,
    /// Whether it could not be applied or built, so that it is no fault of this build.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub invalid: bool,
    /// Why the reviewer holds that no check could or should kill it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub waived: Option<String>,
    /// The other builds on which it had survived when this review was made. Records have no order,
    /// so this is what shows that a kill came after.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub survived_on: BTreeSet<Digest>,
}
