//! The project's list of attempts on each binding. It lies apart from their evidence folders, so
//! that a new `--out`, a deleted folder or a new gate forgets none.

use std::path::PathBuf;

use anyhow::Result;
use chrono::{SecondsFormat, Utc};
use proofmark_protocol::{Digest, list_files};
use serde::{Deserialize, Serialize};

use super::Project;
use crate::evidence::Binding;
use crate::evidence::acceptance::{Attempt, Standing};
use crate::system::files;

#[derive(Serialize, Deserialize)]
struct Saved {
    format: u32,
    attempt: Attempt,
}

pub fn now() -> String {
    Utc::now().to_rfc3339_opts(SecondsFormat::Millis, true)
}

/// The attempts on one binding and back end.
pub struct Attempts {
    path: PathBuf,
}

impl Attempts {
    pub fn on(project: &Project, binding: &Binding, backend: &str) -> Result<Self> {
        let key = Digest::of(serde_json::to_vec(&(binding, backend))?);
        Ok(Self { path: project.output().join("attempts").join(key.short()) })
    }

    /// Returns them as they were last saved, from the oldest on.
    pub fn saved(&self) -> Result<Vec<Attempt>> {
        let names = if self.path.exists() { list_files(&self.path, &["."])? } else { Vec::new() };
        let mut attempts = Vec::new();
        for name in names.iter().filter(|name| name.ends_with(".json")) {
            attempts.push(files::read_json::<Saved>(&self.path.join(name))?.attempt);
        }
        attempts.sort_by(|a, b| a.started.cmp(&b.started));
        Ok(attempts)
    }

    /// Saves a wrong token, a crash or a hang as soon as it is seen.
    pub fn save_failure(&self, started: &str, failure: &str) -> Result<()> {
        self.save(Attempt {
            started: started.into(),
            folder: None,
            verdict: Standing::NotAccepted,
            reason: failure.into(),
            failure: Some(failure.into()),
            silences: Vec::new(),
        })
    }

    /// A failure that is on the list stays, even if an older copy of its folder is resumed.
    pub fn save(&self, attempt: Attempt) -> Result<()> {
        let kind = if attempt.failure.is_some() { "failed" } else { "latest" };
        let path =
            |kind| self.path.join(format!("{}.{kind}.json", Digest::of(&attempt.started).short()));
        let [target, latest] = [kind, "latest"].map(path);
        files::write_json(&target, &Saved { format: files::FORMAT, attempt })?;
        if target == latest { Ok(()) } else { files::remove(&latest) }
    }
}
