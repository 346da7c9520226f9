//! Chooses the faults of a run: mutants of the catalogue, or a reviewer's own patches.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use proofmark_mutations::{Mutant, Sources};
use similar::TextDiff;

use crate::messages;
use crate::messages::suggest;
use crate::project::git::Git;
use crate::project::{Project, builds, stem};
use crate::system::files;

pub struct Fault {
    pub id: String,
    pub says: String,
    pub diff: String,
    /// Whether it was picked out, so that failing to run it is no pass.
    pub wanted: bool,
    /// The flag that selects it again.
    pub flag: String,
    pub origin: Origin,
}

pub enum Origin {
    /// With the back ends on which it can fire.
    Catalogue(Vec<String>),
    /// The files that it changes, or why it cannot be applied.
    Patch(Result<Sources, String>),
}

#[derive(clap::Args)]
pub struct Selection {
    /// Only this mutant of the catalogue. May be repeated
    #[arg(long, value_name = "ID")]
    mutant: Vec<String>,
    /// Try a unified diff of the engine against every check. May be repeated
    #[arg(long, value_name = "FILE")]
    patch: Vec<PathBuf>,
    /// Only the mutants whose file, or whose catalogue file, has changed since this commit
    #[arg(long, value_name = "REF", conflicts_with_all = ["mutant", "patch"])]
    in_diff: Option<String>,
}

impl Selection {
    pub fn faults(&self, project: &Project) -> Result<Vec<Fault>> {
        let catalogue = &project.catalogue.mutants;
        for id in &self.mutant {
            ensure!(
                catalogue.contains_key(id),
                "there is no mutant `{id}`; {}",
                suggest(id, catalogue.keys())
            );
        }
        let changed =
            self.in_diff.as_ref().map(|base| project.git().changed_since(base, ".")).transpose()?;
        let chosen = |mutant: &&Mutant| match &changed {
            Some(files) => files.contains(&mutant.file) || files.contains(&mutant.defined_in),
            None => {
                self.mutant.contains(&mutant.id) || self.mutant.is_empty() && self.patch.is_empty()
            }
        };
        let mut faults = Vec::new();
        for mutant in catalogue.values().filter(chosen) {
            faults.push(Fault {
                id: mutant.id.clone(),
                says: mutant.fault.clone(),
                diff: catalogue_diff(project, mutant),
                wanted: self.mutant.contains(&mutant.id),
                flag: format!("--mutant {}", mutant.id),
                origin: Origin::Catalogue(mutant.backends.clone()),
            });
        }
        for path in &self.patch {
            let fault = patch(project, path)?;
            ensure!(
                faults.iter().all(|other| other.id != fault.id),
                "two patches are named {}",
                path.display()
            );
            faults.push(fault);
        }
        ensure!(!faults.is_empty(), "the selection matches no mutant");
        Ok(faults)
    }
}

fn unified(file: &str, old: &str, new: &str) -> String {
    let diff = TextDiff::from_lines(old, new);
    diff.unified_diff()
        .context_radius(2)
        .header(&format!("a/{file}"), &format!("b/{file}"))
        .to_string()
}

/// A bundle has no source, so there the diff is of the anchor alone.
fn catalogue_diff(project: &Project, mutant: &Mutant) -> String {
    let source = files::read_text(&project.root.join(&mutant.file)).ok();
    let old =
        source.filter(|text| text.contains(&mutant.anchor)).unwrap_or(mutant.anchor.clone() + "\n");
    unified(&mutant.file, &old, &old.replacen(&mutant.anchor, &mutant.replacement, 1))
}

/// Any text before the diff itself says what the fault is.
fn patch(project: &Project, path: &Path) -> Result<Fault> {
    ensure!(project.bundle.is_none(), "a patch needs the engine's source, and a bundle has none");
    let text = files::read_text(path)?;
    let name = path.to_string_lossy();
    let preamble =
        text.lines().take_while(|line| !line.starts_with("diff ") && !line.starts_with("--- "));
    let sources = builds::sources(project)?;
    let folder = tempfile::tempdir()?;
    sources
        .iter()
        .try_for_each(|(name, text)| files::write(&folder.path().join(name), text.as_bytes()))?;
    let mut edited = Sources::new();
    let mut diff = String::new();
    let applied = Git(folder.path()).apply(&text);
    for (file, old) in &sources {
        let new = std::fs::read_to_string(folder.path().join(file)).unwrap_or_default();
        if new != *old {
            diff += &unified(file, old, &new);
            edited.insert(file.clone(), new);
        }
    }
    let edits = match applied {
        Err(why) => Err(format!("it does not apply to the engine's build inputs: {why}")),
        Ok(()) if edited.is_empty() => Err("it changes none of the engine's build inputs".into()),
        Ok(()) => Ok(edited),
    };
    Ok(Fault {
        id: format!("patch:{}", stem(&name)),
        says: Vec::from_iter(preamble).join(" ").trim().into(),
        diff,
        wanted: true,
        flag: format!("--patch {}", messages::quote(&name)),
        origin: Origin::Patch(edits),
    })
}
