//! The one tree in which mutants and old commits are built.
//!
//! A build's source is first written as a draft. Only the files that differ then reach the tree,
//! so a build tool that goes by modification times does no more than it must.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::Project;
use crate::system::files;

/// Between builds the tree has another name. A binary that still loads something from it, by a path
/// that the linker fixed, then fails to start, where it would have run some other mutant's code.
pub struct Scratch {
    tree: PathBuf,
    parked: PathBuf,
    draft: PathBuf,
    /// It lists the files that came from drafts.
    listing: PathBuf,
}

impl Scratch {
    /// The caller holds the lock.
    pub fn open(project: &Project) -> Result<Self> {
        let folder = project.output().join("scratch");
        let [tree, parked, draft, listing] =
            ["tree", "parked", "draft", "sources.json"].map(|name| folder.join(name));
        if parked.exists() {
            files::remove(&tree)?;
            fs::rename(&parked, &tree).with_context(|| parked.display().to_string())?;
        } else if !tree.exists() {
            for entry in folder.read_dir().into_iter().flatten() {
                files::remove(&entry?.path())?;
            }
            fs::create_dir_all(&draft).with_context(|| draft.display().to_string())?;
            seed(project, &draft)?;
            fs::rename(&draft, &tree)?;
        }
        Ok(Self { tree, parked, draft, listing })
    }

    /// Returns an empty folder for the source.
    pub fn draft(&self) -> Result<PathBuf> {
        files::remove(&self.draft)?;
        fs::create_dir_all(&self.draft)?;
        Ok(self.draft.clone())
    }

    /// Makes the tree's source that of the draft, and returns the tree.
    pub fn update(&self) -> Result<PathBuf> {
        let mut wanted = BTreeSet::new();
        list(&self.draft, Path::new(""), &mut wanted)?;
        let listed = fs::read(&self.listing).unwrap_or("[]".into());
        let earlier: BTreeSet<PathBuf> = serde_json::from_slice(&listed)?;
        for name in earlier.difference(&wanted) {
            files::remove(&self.tree.join(name))?;
        }
        // A file's time is coarse, and what is written now must be newer than the last build's output.
        let opened = self.draft.metadata()?.modified()?;
        files::write_compact_json(&self.listing, &wanted)?;
        while self.listing.metadata()?.modified()? == opened {
            files::write_compact_json(&self.listing, &wanted)?;
        }
        for name in &wanted {
            let [source, target] = [&self.draft, &self.tree].map(|folder| folder.join(name));
            if content(&source) == content(&target) {
                continue;
            }
            files::remove(&target)?;
            match source.read_link() {
                Ok(link) => {
                    fs::create_dir_all(target.parent().unwrap_or(&self.tree))?;
                    std::os::unix::fs::symlink(link, &target)?;
                }
                Err(_) => files::copy(&source, &target)?,
            }
        }
        Ok(self.tree.clone())
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = (fs::rename(&self.tree, &self.parked), files::remove(&self.draft));
    }
}

/// Returns all that makes two files or links the same to a build.
fn content(path: &Path) -> Option<impl PartialEq + use<>> {
    let permissions = path.symlink_metadata().ok()?.permissions();
    let link = path.read_link().ok();
    let bytes = link.is_none().then(|| fs::read(path).ok());
    Some((permissions, link, bytes))
}

/// Adds every file and link below a folder, hidden ones too.
fn list(root: &Path, folder: &Path, names: &mut BTreeSet<PathBuf>) -> Result<()> {
    for entry in fs::read_dir(root.join(folder))? {
        let entry = entry?;
        let name = folder.join(entry.file_name());
        match entry.file_type()?.is_dir() {
            true => list(root, &name, names)?,
            false => drop(names.insert(name)),
        }
    }
    Ok(())
}

/// Copies cargo's output, so that dependencies are not built twice. Other tools, such as CMake,
/// store the path of the source there, and would go on building the working tree.
fn seed(project: &Project, tree: &Path) -> Result<()> {
    let engine = project.engine_config()?;
    let built = Path::new(&engine.binary).parent().unwrap_or(Path::new(""));
    let is_cargos = project.root.join(built).join(".fingerprint").is_dir();
    if is_cargos { copy_with_times(project.root.join(built), tree.join(built)) } else { Ok(()) }
}

/// Cargo decides what is fresh by modification times.
fn copy_with_times(source: PathBuf, target: PathBuf) -> Result<()> {
    let metadata = source.metadata().with_context(|| source.display().to_string())?;
    if metadata.is_dir() {
        fs::create_dir_all(&target)?;
        for entry in fs::read_dir(&source)? {
            let name = entry?.file_name();
            copy_with_times(source.join(&name), target.join(&name))?;
        }
        return Ok(());
    }
    files::copy(&source, &target)?;
    Ok(fs::File::open(&target)?.set_modified(metadata.modified()?)?)
}
