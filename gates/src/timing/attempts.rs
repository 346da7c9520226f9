//! Keeps the project's list of attempts in step with the folders of acceptances.

use anyhow::Result;

use super::accept::Folder;
use crate::evidence::acceptance::{Attempt, Standing};
use crate::project::Project;
use crate::project::attempts::Attempts;

impl Attempts {
    /// Returns them from the oldest on. A run that was killed could not say how it ended, but its folder can.
    pub fn refreshed(&self, project: &Project) -> Result<Vec<Attempt>> {
        let from_folder = |saved: &Attempt| {
            let path = saved.folder.as_ref().filter(|_| saved.verdict == Standing::Pending)?;
            let now = summary(project, &Folder::read(&project.root.join(path)).ok()?)?;
            (now.started == saved.started).then_some(now)
        };
        Ok(self.saved()?.into_iter().map(|saved| from_folder(&saved).unwrap_or(saved)).collect())
    }

    pub fn save_folder(&self, project: &Project, folder: &Folder) -> Result<()> {
        summary(project, folder).map_or(Ok(()), |attempt| self.save(attempt))
    }
}

/// A folder in which no engine has run yet is no attempt.
fn summary(project: &Project, folder: &Folder) -> Option<Attempt> {
    folder.journal.gates.first()?;
    let (assessment, _) = folder.journal.assess()?;
    Some(Attempt {
        started: folder.journal.started.clone()?,
        folder: Some(project.relative(&folder.path.canonicalize().ok()?)),
        verdict: assessment.conclusion.verdict,
        reason: assessment.conclusion.reason,
        failure: assessment.failure,
        silences: folder.journal.unexplained_silences(),
    })
}
