//! Puts generated cases into the project, to be committed.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::covering;
use super::draw::Draw;
use super::driver::Sweep;
use super::engine::Swept;
use super::prepare::{CASE, Prepared};
use super::render::Folder;
use crate::project::Project;
use crate::run::mutants::in_parallel;
use crate::system::files;

/// Copies a case that a sweep has made to `target`, which is to be its spec. Returns that path.
pub fn keep(engine: &Swept, spec: &Path, target: &Path) -> Result<String> {
    let project = engine.project;
    let source = folder(project, spec)?;
    let case = files::read_json(&project.root.join(source.file(CASE)))
        .with_context(|| format!("{} is not a spec that a sweep has made", spec.display()))?;
    let target = folder(project, target)?;
    for taken in [target.spec(), target.0.clone()] {
        let is_free = project.root.join(&taken).symlink_metadata().is_err();
        ensure!(is_free, "{taken} exists already, so nothing was written");
    }
    Prepared { case, folder: source }.keep(&target, engine)?;
    Ok(target.spec())
}

/// Writes the covering set into a folder that is new or empty. Returns the paths of its specs.
pub fn write_covering(sweep: &Sweep, target: &Path) -> Result<Vec<String>> {
    let project = sweep.engine.project;
    let parent = inside(project, target)?;
    let is_free = target.read_dir().map_or(!target.exists(), |mut all| all.next().is_none());
    ensure!(is_free, "{parent} is not empty: remove the old set first");
    let cases = in_parallel(&covering::draws(sweep.seed), sweep.jobs, |draw| {
        // Another seed draws other values for the same choices.
        let redraw = |count| Ok(Draw { seed: draw.seed + count as u64, ..draw.clone() });
        let prepared = sweep.first_sound(redraw)?.1;
        eprintln!("made {}", prepared.folder.spec());
        Ok(prepared)
    })?;
    let keep = |(prepared, number): (&Prepared, usize)| {
        let folder = Folder(format!("{parent}/covering-{number:02}"));
        prepared.keep(&folder, sweep.engine).map(|()| folder.spec())
    };
    cases.iter().zip(1..).map(keep).collect()
}

/// Returns the folder that goes with a spec's path.
fn folder(project: &Project, spec: &Path) -> Result<Folder> {
    let path = inside(project, spec)?;
    Ok(Folder(path.strip_suffix(".md").unwrap_or(&path).into()))
}

/// Returns the path from the project's root.
fn inside(project: &Project, path: &Path) -> Result<String> {
    let whole = std::env::current_dir()?.canonicalize()?.join(path);
    let is_inside = whole.starts_with(&project.root) && !whole.iter().any(|part| part == "..");
    ensure!(is_inside, "give {} as a path inside {}", path.display(), project.root.display());
    Ok(project.relative(&whole.components().collect::<std::path::PathBuf>()))
}
