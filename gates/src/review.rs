//! Review records: who ran which mutants on one build, and with what result.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result};
use proofmark_protocol::{Digest, list_files};
use serde::{Deserialize, Serialize};

use crate::files;
use crate::plan::Plan;
use crate::project::Project;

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
}

impl Review {
    pub fn write(&self, project: &Project) -> Result<PathBuf> {
        let folder =
            project.config.reviews.as_ref().context("proofmark.toml names no `reviews` folder")?;
        let content = Digest::of(serde_json::to_vec(self)?);
        let path = project.root.join(folder).join(format!(
            "{}.{}.json",
            self.build.short(),
            content.short()
        ));
        files::write_json(&path, self).map(|()| path)
    }

    /// By path, the reviews of one build.
    pub fn load_all(project: &Project, build: &Digest) -> Result<BTreeMap<String, Self>> {
        let folder =
            project.config.reviews.iter().filter(|folder| project.root.join(folder).exists());
        let mut reviews = BTreeMap::new();
        for path in list_files(&project.root, &Vec::from_iter(folder))? {
            let review: Self = files::read_json(&project.root.join(&path))?;
            reviews.extend((review.build == *build).then_some((path, review)));
        }
        Ok(reviews)
    }

    /// It ran every mutant of the plan on this build, and nothing that it ran survived.
    pub fn clears(&self, plan: &Plan, build: &Digest, catalogue: &Digest) -> bool {
        let mut kills =
            plan.claims.iter().flat_map(|claim| &claim.kills).filter(|kill| kill.runnable);
        (&self.build, &self.catalogue, &self.backend) == (build, catalogue, &plan.backend)
            && self.killed.values().all(|killed| *killed)
            && kills.all(|kill| self.killed.contains_key(&kill.mutant))
    }
}
