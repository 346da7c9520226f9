//! The binaries that hold the catalogue's mutants.

use std::collections::BTreeMap;

use anyhow::Result;
use proofmark_mutations::{Sources, Weave};
use proofmark_protocol::{Digest, list_files};
use serde::{Deserialize, Serialize};

use crate::project::Project;
use crate::scratch::{Built, build_edited};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Binary {
    /// From the project's root.
    pub path: String,
    /// The digest of the source that it should have been built from.
    pub build: Digest,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct MutantBuilds {
    /// The build that most mutants share.
    pub woven: Option<Binary>,
    pub mutants: BTreeMap<String, Built>,
}

impl MutantBuilds {
    /// The whole catalogue is woven, so that all specs share one build. Of the mutants that need
    /// their own, only the wanted ones are built.
    pub fn get(project: &Project, wanted: impl Fn(&str) -> bool) -> Result<Self> {
        if let Some(bundle) = &project.bundle {
            return Ok(bundle.mutants.clone());
        }
        let (sources, mut mutants) = (sources(project)?, project.catalogue.mutants.clone());
        // A mutant that breaks the shared build moves to one of its own, so that it spoils no other.
        let (weave, woven) = loop {
            let weave = Weave::new(&sources, mutants.values());
            eprintln!("building a scratch copy, with {} mutants woven in", weave.woven.len());
            let woven = build_edited(project, &weave.edited)?;
            match woven.as_ref().err().and_then(|why| mutants.get_mut(weave.blame(why)?)) {
                Some(culprit) => culprit.alone = true,
                None => break (weave, woven),
            }
        };
        let mut builds = Self::default();
        builds.mutants.extend(weave.invalid.into_iter().map(|(id, why)| (id, Err(why))));
        builds.mutants.extend(weave.woven.into_iter().map(|id| (id, woven.clone())));
        builds.woven = woven.ok();
        for (id, edited) in weave.alone.into_iter().filter(|(id, _)| wanted(id)) {
            eprintln!("building the mutant `{id}` alone");
            builds.mutants.insert(id, build_edited(project, &edited)?);
        }
        Ok(builds)
    }
}

/// The engine's build inputs that are text.
pub fn sources(project: &Project) -> Result<Sources> {
    let names = list_files(&project.root, &project.config.engine.inputs)?.into_iter();
    Ok(names
        .filter_map(|name| {
            Some((name.clone(), std::fs::read_to_string(project.root.join(name)).ok()?))
        })
        .collect())
}
