//! Chooses the faults of a run: mutants of the catalogue, or a reviewer's own patches.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use proofmark_mutations::{Mutant, Sources};
use proofmark_protocol::Digest;

use crate::evidence::review::PATCH_PREFIX;
use crate::judge::review::{FaultKey, TriedFault};
use crate::messages;
use crate::messages::suggest;
use crate::project::diffs::{catalogue_diff, unified};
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
    /// Whether it survived an earlier review, and still stands.
    pub is_survivor: bool,
    /// The reviewer's reason to let it survive.
    pub waiver: Option<String>,
}

impl Fault {
    pub fn key(&self) -> FaultKey {
        FaultKey::of(&self.id, &self.diff)
    }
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
    pub mutant: Vec<String>,
    /// Try a unified diff of the engine against every check. May be repeated
    #[arg(long, value_name = "FILE")]
    patch: Vec<PathBuf>,
    /// Also try the patches that survived earlier reviews, from the diffs in their records
    #[arg(long)]
    survivors: bool,
    /// Let a patch survive, since it is equivalent to the engine for this reason. May be repeated
    #[arg(long, num_args = 2, value_names = ["PATCH", "REASON"])]
    waive: Vec<String>,
    /// Only the mutants whose file, or whose catalogue file, has changed since this commit
    #[arg(long, value_name = "REF", conflicts_with_all = ["mutant", "patch"])]
    in_diff: Option<String>,
}

impl Selection {
    pub fn is_about_survivors(&self) -> bool {
        self.survivors || !self.waive.is_empty()
    }

    /// `survivors` are those of the earlier reviews.
    pub fn faults(&self, project: &Project, survivors: &[TriedFault]) -> Result<Vec<Fault>> {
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
                is_survivor: false,
                waiver: None,
            });
        }
        for path in &self.patch {
            let fault = patch_file(project, path)?;
            ensure!(
                faults.iter().all(|other| other.id != fault.id),
                "two patches are named {}",
                path.display()
            );
            faults.push(fault);
        }
        // One with no diff is known only by its id, so it chooses that first.
        let mut survivors = Vec::from_iter(survivors.iter().filter(|it| it.is_patch()));
        survivors.sort_by_key(|survivor| !survivor.diff().is_empty());
        for survivor in survivors {
            match faults.iter_mut().find(|fault| fault.key() == survivor.key()) {
                Some(fault) => fault.is_survivor = true,
                None if self.survivors => faults.push(stored_patch(project, survivor, &faults)?),
                None => {}
            }
        }
        ensure!(!faults.is_empty(), "the selection matches no mutant");
        for [name, reason] in self.waive.as_chunks().0 {
            waive(project, &mut faults, name, reason)?;
        }
        Ok(faults)
    }
}

/// `name` is the patch's id, with or without its prefix.
fn waive(project: &Project, faults: &mut [Fault], name: &str, reason: &str) -> Result<()> {
    ensure!(
        !project.catalogue.mutants.contains_key(name),
        "`{name}` is a mutant of the catalogue, which cannot be waived: add a check that kills it"
    );
    ensure!(!reason.trim().is_empty(), "the waiver of `{name}` needs a reason");
    let id = format!("{PATCH_PREFIX}{}", name.strip_prefix(PATCH_PREFIX).unwrap_or(name));
    let mut patches = faults.iter_mut().filter(|fault| matches!(fault.origin, Origin::Patch(_)));
    let fault = patches.find(|fault| fault.id == id).with_context(|| {
        format!("this run has no `{id}` to waive: give its file with --patch, or add --survivors")
    })?;
    fault.waiver = Some(reason.trim().into());
    Ok(())
}

/// Any text before the diff itself says what the fault is.
pub fn patch_file(project: &Project, path: &Path) -> Result<Fault> {
    let text = files::read_text(path)?;
    let name = path.to_string_lossy();
    let preamble =
        text.lines().take_while(|line| !line.starts_with("diff ") && !line.starts_with("--- "));
    let (diff, edits) = apply(project, &text)?;
    Ok(Fault {
        id: format!("{PATCH_PREFIX}{}", stem(&name)),
        says: Vec::from_iter(preamble).join(" ").trim().into(),
        diff,
        wanted: true,
        flag: format!("--patch {}", messages::quote(&name)),
        origin: Origin::Patch(edits),
        is_survivor: false,
        waiver: None,
    })
}

/// It keeps the stored diff, by which the records know it, even if that no longer applies.
fn stored_patch(project: &Project, survivor: &TriedFault, others: &[Fault]) -> Result<Fault> {
    let diff = survivor.diff();
    let mut id = survivor.id.to_owned();
    let edits = if diff.is_empty() {
        ensure!(
            others.iter().all(|other| other.id != id),
            "`{id}` is also the name of a survivor whose record has no diff: rename your file"
        );
        Err("its record has no diff, so it can only be waived".into())
    } else {
        if others.iter().any(|other| other.id == id) {
            id = format!("{id}-{}", Digest::of(diff).short());
        }
        apply(project, diff)?.1
    };
    Ok(Fault {
        id,
        says: format!("It survived the review by {}.", survivor.review.reviewer),
        diff: diff.into(),
        wanted: true,
        flag: "--survivors".into(),
        origin: Origin::Patch(edits),
        is_survivor: true,
        waiver: None,
    })
}

/// Returns the diff in one spelling, however it was written, and the files that it changes.
fn apply(project: &Project, text: &str) -> Result<(String, Result<Sources, String>)> {
    ensure!(project.bundle.is_none(), "a patch needs the engine's source, and a bundle has none");
    let sources = builds::sources(project)?;
    let folder = tempfile::tempdir()?;
    sources
        .iter()
        .try_for_each(|(name, text)| files::write(&folder.path().join(name), text.as_bytes()))?;
    let mut edited = Sources::new();
    let mut diff = String::new();
    let applied = Git(folder.path()).apply(text);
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
    Ok((diff, edits))
}
