//! The cases that an unfinished sweep has judged, so that it goes on where it stopped and forgets no failure.

use std::path::PathBuf;

use anyhow::Result;
use proofmark_protocol::Digest;
use serde::{Deserialize, Serialize};

use super::Outcome;
use crate::project::Project;
use crate::system::files;

pub struct Journal(PathBuf);

#[derive(Serialize, Deserialize)]
struct Entry {
    format: u32,
    outcome: Outcome,
}

impl Journal {
    /// `run` is the digest of everything that decides a verdict, apart from the case.
    pub fn of(project: &Project, run: &Digest) -> Self {
        Self(project.output().join("sweep/unfinished").join(run.short()))
    }

    fn path(&self, index: usize) -> PathBuf {
        self.0.join(format!("{index}.json"))
    }

    /// Returns the outcome of this very spec, if it has one.
    pub fn outcome(&self, index: usize, spec: &str) -> Option<Outcome> {
        let entry: Entry = files::read_json(&self.path(index)).ok()?;
        Some(entry.outcome).filter(|outcome| outcome.spec == spec)
    }

    pub fn note(&self, outcome: &Outcome) -> Result<()> {
        let entry = Entry { format: files::FORMAT, outcome: outcome.clone() };
        files::write_json(&self.path(outcome.index), &entry)
    }

    /// A sweep that has passed is run afresh the next time.
    pub fn close(self) -> Result<()> {
        files::remove(&self.0)
    }
}
