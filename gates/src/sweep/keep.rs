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

/// Adds cases to the covering set in a folder, until every pair meets. Returns the paths of their specs.
pub fn write_covering(sweep: &Sweep, target: &Path) -> Result<Vec<String>> {
    let project = sweep.engine.project;
    let parent = inside(project, target)?;
    let folder_of = |number: usize| Folder(format!("{parent}/covering-{number:02}"));
    let paths = (1..).map(|number| project.root.join(folder_of(number).spec()));
    let specs = paths.take_while(|path| path.exists()).map(|path| files::read_text(&path));
    let specs = specs.collect::<Result<Vec<_>>>()?;
    let entries = target.read_dir().map_or(usize::from(target.exists()), Iterator::count);
    ensure!(entries == 2 * specs.len(), "{parent} holds something other than a covering set");
    let open = covering::open_pairs(&specs).map_err(anyhow::Error::msg)?;
    let cases = in_parallel(&covering::draws(sweep.seed, &open), sweep.jobs, |draw| {
        // Another seed draws other values for the same choices.
        let redraw = |count| Ok(Draw { seed: draw.seed + count as u64, ..draw.clone() });
        let prepared = sweep.first_sound(redraw)?.1;
        eprintln!("made {}", prepared.folder.spec());
        Ok(prepared)
    })?;
    let keep = |(prepared, number): (&Prepared, usize)| {
        let folder = folder_of(number);
        prepared.keep(&folder, sweep.engine).map(|()| folder.spec())
    };
    cases.iter().zip(specs.len() + 1..).map(keep).collect()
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
