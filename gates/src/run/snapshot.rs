//! Whether everything that a receipt binds stayed as it was while a command ran.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use proofmark_protocol::{Digest, Problem, list_files};

use super::comparator_files;
use super::lab::Lab;
use crate::judge::receipt::{binding, first_change};
use crate::project::{CONFIG, Project};
use crate::system::files::{self, Stamp};

/// The kernel's stamps are compared, and not the content, so a change that was undone still shows.
pub struct Snapshot<'l> {
    labs: &'l [Lab<'l>],
    /// By path from the root.
    stamps: BTreeMap<String, Option<Stamp>>,
    /// What had changed already, since the plans were compiled.
    outdated: Option<String>,
}

impl<'l> Snapshot<'l> {
    /// Builds the engine first, if the plans need that. The labs are of one project.
    pub fn take(labs: &'l [Lab<'l>]) -> Result<Self> {
        labs.iter().try_for_each(|lab| lab.shipped().map(drop))?;
        let mut stamps = BTreeMap::new();
        let mut outdated = None;
        for lab in labs {
            for name in inputs(lab).into_iter().chain(model_files(lab)) {
                stamps.entry(name).or_insert_with_key(|name| stamp(lab, name));
            }
            outdated = outdated.or(changed_since_compiled(lab)?);
        }
        Ok(Self { labs, stamps, outdated })
    }

    /// Returns an input that was written, replaced, removed or added.
    pub fn changed(&self) -> Option<String> {
        let lab = self.labs.first()?;
        let touched = self.stamps.iter().find(|(name, then)| stamp(lab, name) != **then);
        let added = || self.labs.iter().flat_map(inputs).find(|it| !self.stamps.contains_key(it));
        self.outdated.clone().or(touched.map(|(name, _)| name.clone())).or_else(added)
    }

    pub fn require_unchanged(&self) -> Result<()> {
        match self.changed() {
            Some(what) => bail!(Problem::absent(format!(
                "{what} changed during the run, so its results count for nothing: leave it alone, and run the same command"
            ))),
            None => Ok(()),
        }
    }
}

fn stamp(lab: &Lab, name: &str) -> Option<Stamp> {
    files::stamp(&lab.project.root.join(name)).ok()
}

fn inputs(lab: &Lab) -> Vec<String> {
    let project = lab.project;
    let config = &project.config;
    let mut entries = lab.plan.sources();
    entries.push(CONFIG.into());
    entries.extend(config.catalogue.clone());
    match &project.bundle {
        Some(bundle) => entries.push(bundle.engine.path.clone()),
        None => {
            entries.extend(config.inputs().iter().cloned());
            entries.extend(config.engine.iter().flat_map(|engine| engine.products()));
        }
    }
    let comparators = comparator_files::paths(project, &lab.plan).into_values();
    entries.extend(comparators.map(|path| project.relative(&path)));
    let listed = |entry: &String| list_files(&project.root, &[entry]).unwrap_or_default();
    entries.iter().flat_map(listed).collect()
}

/// A model that is not here yet is left out, since the engine may fetch it.
fn model_files(lab: &Lab) -> Vec<String> {
    let converted = lab.plan.comparators.values().filter_map(|other| other.model.as_ref());
    let mut names = Vec::new();
    for model in converted {
        if let Ok(folder) = lab.project.model_folder(model) {
            names.extend(model.files.keys().map(|name| lab.project.relative(&folder.join(name))));
        }
    }
    if let Ok(folder) = lab.project.model_folder(&lab.plan.model) {
        names.extend(lab.plan.model_files().map(|name| lab.project.relative(&folder.join(name))));
    }
    names
}

/// A plan may have waited long, for a lease or for the specs before it.
fn changed_since_compiled(lab: &Lab) -> Result<Option<String>> {
    let project = Project::open(&lab.project.root)?;
    let mut plan = crate::spec::compile(&project, &lab.plan.spec, Some(&lab.plan.backend))?;
    plan.comparator_files = comparator_files::digests(&project, &plan)?;
    let now = Lab::with_plan(&project, plan)?;
    // No plan holds the engine's digests, which are taken after the stamps.
    let none = Digest::of("");
    let bound =
        |lab: &Lab| binding(&lab.plan, &lab.oracles, &none, &none, &lab.project.catalogue.digest);
    Ok(first_change(&bound(lab), &bound(&now)).cloned())
}
