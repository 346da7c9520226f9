//! Compares a case that has passed with the oracle once more, part by part.

use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::Result;
use proofmark_oracles::LayerOracle;

use super::Outcome;
use crate::evidence::Status;
use crate::explain::explain_spec;
use crate::run::lab::{Lab, Subject};

pub struct Explainer {
    python: PathBuf,
    /// The oracle's Pythons that are not at work.
    idle: Mutex<Vec<LayerOracle>>,
}

impl Explainer {
    pub fn new(python: &Path) -> Self {
        Self { python: python.into(), idle: Mutex::default() }
    }

    /// Returns the outcome as it is, unless some place in the model is at fault.
    pub fn examine(&self, lab: &Lab, subject: Subject, passed: Outcome) -> Result<Outcome> {
        let idle = || self.idle.lock().expect("no holder panics");
        let mut oracle = idle().pop().unwrap_or_else(|| LayerOracle::new(&self.python, "cpu"));
        let explanation = explain_spec(lab, None, subject, &mut oracle)?;
        idle().push(oracle);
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
