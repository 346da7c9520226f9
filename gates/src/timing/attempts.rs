//! The project's list of attempts on each binding. It lies apart from their evidence folders, so
//! that a new `--out`, a deleted folder or a new gate forgets none.

use std::path::PathBuf;

use anyhow::Result;
use chrono::{SecondsFormat, Utc};
use proofmark_protocol::{Digest, list_files};
use serde::{Deserialize, Serialize};

use super::accept::Folder;
use crate::evidence::Binding;
use crate::evidence::acceptance::{Attempt, Standing};
use crate::project::Project;
use crate::system::files;

#[derive(Serialize, Deserialize)]
struct Saved {
    format: u32,
    attempt: Attempt,
}

/// The attempts on one binding and back end.
pub struct Attempts<'p> {
    project: &'p Project,
    path: PathBuf,
}

pub fn now() -> String {
    Utc::now().to_rfc3339_opts(SecondsFormat::Millis, true)
}

impl<'p> Attempts<'p> {
    pub fn on(project: &'p Project, binding: &Binding, backend: &str) -> Result<Self> {
        let key = Digest::of(serde_json::to_vec(&(binding, backend))?);
        Ok(Self { project, path: project.output().join("attempts").join(key.short()) })
    }

    /// Returns them from the oldest on.
    pub fn all(&self) -> Result<Vec<Attempt>> {
        let names = if self.path.exists() { list_files(&self.path, &["."])? } else { Vec::new() };
        let mut attempts = Vec::new();
        for name in names.iter().filter(|name| name.ends_with(".json")) {
            let Saved { attempt, .. } = files::read_json(&self.path.join(name))?;
            attempts.push(self.refreshed(&attempt).unwrap_or(attempt));
        }
        attempts.sort_by(|a, b| a.started.cmp(&b.started));
        Ok(attempts)
    }

    /// A run that was killed could not say how it ended, but its folder can.
    fn refreshed(&self, saved: &Attempt) -> Option<Attempt> {
        let path = saved.folder.as_ref().filter(|_| saved.verdict == Standing::Pending)?;
        let now = self.summary(&Folder::read(&self.project.root.join(path)).ok()?)?;
        (now.started == saved.started).then_some(now)
    }

    /// A folder in which no engine has run yet is no attempt.
    fn summary(&self, folder: &Folder) -> Option<Attempt> {
        folder.journal.gates.first()?;
        let (assessment, _) = folder.journal.assess()?;
        Some(Attempt {
            started: folder.journal.started.clone()?,
            folder: Some(self.project.relative(&folder.path.canonicalize().ok()?)),
            verdict: assessment.conclusion.verdict,
            reason: assessment.conclusion.reason,
            failure: assessment.failure,
        })
    }

    pub fn save_folder(&self, folder: &Folder) -> Result<()> {
        self.summary(folder).map_or(Ok(()), |attempt| self.save(attempt))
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
