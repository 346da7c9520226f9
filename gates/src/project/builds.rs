//! Builds the engine with mutants woven in, or at an old commit. The working tree is never edited.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};

use anyhow::{Context, Result, ensure};
use proofmark_mutations::{Sources, Weave};
use serde::{Deserialize, Serialize};

use proofmark_protocol::{Digest, Problem, list_files};

use super::{CONFIG, Config, Project};
use crate::system::files;
use crate::system::progress::Heartbeat;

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
        let sources = sources(project)?;
        let mut mutants = project.catalogue.mutants.clone();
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

/// The binary, or the compiler's complaint.
pub type Built = Result<Binary, String>;

/// A build command that did not succeed.
pub struct FailedBuild {
    status: ExitStatus,
    pub log: String,
}

impl FailedBuild {
    /// Returns the first error, in one line.
    pub fn complaint(self) -> String {
        let first = self.log.lines().position(|line| line.contains("error")).unwrap_or(0);
        let excerpt = Vec::from_iter(self.log.lines().skip(first).take(6).map(str::trim));
        format!("it does not build ({}): {}", self.status, excerpt.join(" "))
    }
}

/// Builds the working tree, with some files replaced.
pub fn build_edited(project: &Project, edited: &Sources) -> Result<Built> {
    Ok(build_edited_with_log(project, edited)?.map_err(FailedBuild::complaint))
}

pub fn build_edited_with_log(
    project: &Project,
    edited: &Sources,
) -> Result<Result<Binary, FailedBuild>> {
    let engine = &project.config.engine;
    let source = Digest::of_tree(&project.root, &engine.inputs)?;
    let key = Digest::of(format!("{:?}{source}{edited:?}", engine.build));
    build(project, key.short(), |tree| {
        let entries = [&engine.inputs[..], &engine.build_needs, &[CONFIG.into()]].concat();
        for name in list_files(&project.root, &entries)? {
            files::copy(&project.root.join(&name), &tree.join(&name))?;
        }
        // The wait for the scratch tree can be long, and the result is kept under the key.
        let changed = Problem::absent(
            "the engine's source changed while it was being copied: leave it alone, and run this again",
        );
        ensure!(Digest::of_tree(tree, &engine.inputs)? == source, changed);
        edited.iter().try_for_each(|(name, text)| files::write(&tree.join(name), text.as_bytes()))
    })
}

pub fn build_commit(project: &Project, commit: &str) -> Result<Built> {
    let commit = project.git().commit(commit)?;
    let built = build(project, &commit, |tree| project.git().export(&commit, tree))?;
    Ok(built.map_err(FailedBuild::complaint))
}

/// Keeps the result under `key`, which must determine the source.
fn build(
    project: &Project,
    key: &str,
    write_source: impl FnOnce(&Path) -> Result<()>,
) -> Result<Result<Binary, FailedBuild>> {
    let scratch = project.output().join("scratch");
    let kept = project.output().join("builds").join(key);
    let _lock = files::lock(&project.output().join("scratch.lock"))?;
    let path = kept.join("engine");
    let marker = kept.join("build");
    let binary = |build| Binary { path: project.relative(&path), build };
    if let Some(build) = fs::read_to_string(&marker).ok().and_then(|text| text.try_into().ok()) {
        return Ok(Ok(binary(build)));
    }

    prepare(project, &scratch)?;
    write_source(&scratch)?;
    // An old commit is built in its own way.
    let own: Option<Config> = files::read_toml(&scratch.join(CONFIG)).ok();
    let engine = &own.as_ref().unwrap_or(&project.config).engine;
    // A failed build must not leave the last binary to be scored.
    files::remove(&scratch.join(&engine.binary))?;
    if let Err(failure) = run_with_log(&engine.build, &scratch)? {
        return Ok(Err(failure));
    }
    ensure!(
        scratch.join(&engine.binary).is_file(),
        "`engine.build` did not make {}",
        engine.binary
    );
    let build = Digest::of_tree(&scratch, &engine.inputs)?;
    files::copy(&scratch.join(&engine.binary), &path)?;
    files::write(&marker, build.to_string().as_bytes())?;
    Ok(Ok(binary(build)))
}

/// Empties the scratch tree of all but its `target`, which starts as a copy of the project's own
/// so that dependencies are not built twice.
fn prepare(project: &Project, scratch: &Path) -> Result<()> {
    fs::create_dir_all(scratch).with_context(|| format!("cannot create {}", scratch.display()))?;
    for entry in fs::read_dir(scratch)? {
        let entry = entry?;
        if entry.file_name() != "target" {
            files::remove(&entry.path())?;
        }
    }
    let built = Path::new(&project.config.engine.binary).parent().unwrap_or(Path::new(""));
    if built.starts_with("target")
        && built != Path::new("target")
        && !scratch.join("target").exists()
    {
        let partial = scratch.join("partial");
        copy_with_times(project.root.join(built), partial.join(built))?;
        fs::rename(partial.join("target"), scratch.join("target"))?;
    }
    Ok(())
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

pub fn run_build(build: &[String], tree: &Path) -> Result<Result<(), String>> {
    Ok(run_with_log(build, tree)?.map_err(FailedBuild::complaint))
}

fn run_with_log(build: &[String], tree: &Path) -> Result<Result<(), FailedBuild>> {
    let (program, arguments) = build.split_first().context("a build command is empty")?;
    let _heartbeat = Heartbeat::start(format!("running `{}`", build.join(" ")));
    let mut command = Command::new(program);
    command.args(arguments).current_dir(tree).env("CARGO_TARGET_DIR", tree.join("target"));
    // Errors are traced to mutants by their text.
    command.env("CARGO_TERM_COLOR", "never");
    let output = (command.stdin(Stdio::null()).output())
        .map_err(|why| Problem::absent(format!("cannot run `{program}`: {why}")))?;
    let log = String::from_utf8_lossy(&output.stderr).into_owned();
    Ok(if output.status.success() {
        Ok(())
    } else {
        Err(FailedBuild { status: output.status, log })
    })
}
