//! Compares a case that has passed with the oracle once more, part by part.

use std::path::{Path, PathBuf};

use anyhow::Result;
use proofmark_oracles::LayerOracle;

use super::Outcome;
use super::pool::Pool;
use crate::evidence::Status;
use crate::explain::explain_spec;
use crate::run::lab::{Lab, Subject};

pub struct Explainer {
    python: PathBuf,
    idle: Pool<LayerOracle>,
}

impl Explainer {
    pub fn new(python: &Path) -> Self {
        Self { python: python.into(), idle: Pool::new() }
    }

    /// Returns the outcome as it is, unless some place in the model is at fault.
    pub fn examine(&self, lab: &Lab, subject: Subject, passed: Outcome) -> Result<Outcome> {
        let fresh = || LayerOracle::new(&self.python, "cpu").with_one_thread();
        let mut oracle = self.idle.take().unwrap_or_else(fresh);
        let explanation = explain_spec(lab, None, subject, &mut oracle)?;
        self.idle.give_back(Some(oracle));
        let Some(fault) = explanation.fault else {
            return Ok(Outcome {
                detail: format!("{}; no layer is at fault", passed.detail),
                ..passed
            });
        };
        Ok(Outcome {
            status: Status::Fail,
            claim: fault.claim,
            detail: format!("`explain` blames {}: {}", fault.place, fault.detail),
            is_engines_failure: true,
            ..passed
        })
    }
}
