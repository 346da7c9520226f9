//! Builds the engine with mutants woven in, or at an old commit. The working tree is never edited.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};

use anyhow::{Result, bail, ensure};
use proofmark_mutations::{Sources, Weave};
use proofmark_protocol::{Digest, Problem, list_files};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::scratch::Scratch;
use super::{CONFIG, Config, Project};
use crate::messages;
use crate::plan::digest_of;
use crate::system::files;
use crate::system::progress::Heartbeat;

/// In the folder of a kept build, its files lie below this as they do below the project's root.
const KEPT_TREE: &str = "files";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Binary {
    /// From the project's root.
    pub path: String,
    /// The digest of the source that it should have been built from.
    pub build: Digest,
}

impl Binary {
    /// Returns the folder from which the paths of this build start.
    pub fn tree(&self, project: &Project) -> PathBuf {
        let builds = project.output().join("builds");
        let path = project.root.join(&self.path);
        let key = path.strip_prefix(&builds).ok().and_then(|rest| rest.iter().next());
        key.map_or(project.root.clone(), |key| builds.join(key).join(KEPT_TREE))
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct MutantBuilds {
    /// The build that most mutants share, if any can. With none switched on, it is the control.
    pub woven: Option<Binary>,
    pub mutants: BTreeMap<String, Built>,
    /// Those with a build of their own that still report when they fire.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub reporting: BTreeSet<String>,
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
        let unwoven = || project.unwoven.lock().expect("no holder panics");
        mutants.iter_mut().for_each(|(id, mutant)| mutant.alone |= unwoven().contains(id));
        // A mutant that breaks the shared build moves to one of its own, so that it spoils no other.
        let (weave, woven) = loop {
            let weave = Weave::new(&sources, mutants.values());
            if weave.woven.is_empty() {
                break (weave, None);
            }
            eprintln!("building a scratch copy, with {} mutants woven in", weave.woven.len());
            let woven = build_edited(project, &weave.edited)?;
            match woven.as_ref().err().and_then(|why| mutants.get_mut(weave.blame(why)?)) {
                Some(culprit) => {
                    culprit.alone = true;
                    unwoven().insert(culprit.id.clone());
                }
                None => break (weave, Some(woven)),
            }
        };
        let mut builds = Self::default();
        builds.mutants.extend(weave.invalid.into_iter().map(|(id, why)| (id, Err(why))));
        for (id, edited) in weave.alone.into_iter().filter(|(id, _)| wanted(id)) {
            eprintln!("building the mutant `{id}` alone");
            builds.reporting.extend(mutants[&id].reports_firing().then(|| id.clone()));
            builds.mutants.insert(id, build_edited(project, &edited)?);
        }
        // This control comes last, so that it shows a fault that the build tool failed to take out again.
        let control = || {
            eprintln!("building a scratch copy, as the control");
            let built = build_after(project, &Sources::new(), &json!(builds.mutants))?;
            anyhow::Ok(built.map_err(FailedBuild::complaint))
        };
        let woven = woven.map_or_else(control, Ok)?;
        builds.mutants.extend(weave.woven.into_iter().map(|id| (id, woven.clone())));
        builds.woven = woven.ok();
        Ok(builds)
    }
}

/// The engine's build inputs that are text.
pub fn sources(project: &Project) -> Result<Sources> {
    let names = list_files(&project.root, &project.engine_config()?.inputs)?.into_iter();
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
    /// Returns the lines from its first error on, or else its last ones.
    fn excerpt(&self, count: usize) -> Vec<&str> {
        let lines = Vec::from_iter(self.log.lines());
        let first = lines.iter().position(|line| line.contains("error"));
        lines[first.unwrap_or(lines.len().saturating_sub(count))..]
            .iter()
            .copied()
            .take(count)
            .collect()
    }

    /// Returns the first error, in one line.
    pub fn complaint(self) -> String {
        let excerpt = Vec::from_iter(self.excerpt(6).into_iter().map(str::trim));
        format!("it does not build ({}): {}", self.status, excerpt.join(" "))
    }

    /// Returns the first errors, as the compiler laid them out.
    pub fn lines(self) -> String {
        format!("the engine does not build ({}):\n{}", self.status, self.excerpt(30).join("\n"))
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
    build_after(project, edited, &Value::Null)
}

/// A build is made again unless a kept one came after the same `earlier` ones.
fn build_after(
    project: &Project,
    edited: &Sources,
    earlier: &Value,
) -> Result<Result<Binary, FailedBuild>> {
    let engine = project.engine_config()?;
    let source = Digest::of_tree(&project.root, &engine.inputs)?;
    let key = digest_of(json!([engine.build, engine.products(), source, edited, earlier]));
    build(project, key.short(), |draft| {
        let entries = [&engine.inputs[..], &engine.build_needs, &[CONFIG.into()]].concat();
        for name in list_files(&project.root, &entries)? {
            files::copy(&project.root.join(&name), &draft.join(&name))?;
        }
        // The wait for the scratch tree can be long, and the result is kept under the key.
        let changed = Problem::absent(
            "the engine's source changed while it was being copied: leave it alone, and run this again",
        );
        ensure!(Digest::of_tree(draft, &engine.inputs)? == source, changed);
        // In place, so that a script stays a program.
        Ok(edited.iter().try_for_each(|(name, text)| fs::write(draft.join(name), text))?)
    })
}

pub fn build_commit(project: &Project, commit: &str) -> Result<Built> {
    let commit = project.git().commit(commit)?;
    let built = build(project, &commit, |draft| project.git().export(&commit, draft))?;
    Ok(built.map_err(FailedBuild::complaint))
}

/// Keeps the result under `key`, which must determine the source.
fn build(
    project: &Project,
    key: &str,
    write_source: impl FnOnce(&Path) -> Result<()>,
) -> Result<Result<Binary, FailedBuild>> {
    let kept = project.output().join("builds").join(key);
    let _lock = files::lock(&project.output().join("scratch.lock"))?;
    let record = kept.join("binary.json");
    if let Ok(Ok(binary)) = fs::read(&record).map(|bytes| serde_json::from_slice(&bytes)) {
        return Ok(Ok(binary));
    }

    if let Some(path) = project.engine_config()?.outside() {
        bail!("{CONFIG}: {path} must lie in the project, since mutants are built in a copy of it");
    }
    let scratch = Scratch::open(project)?;
    let draft = scratch.draft()?;
    write_source(&draft)?;
    // An old commit is built in its own way.
    let own: Option<Config> = files::read_toml(&draft.join(CONFIG)).ok();
    let own = own.as_ref().and_then(|config| config.engine.as_ref());
    let engine = own.map_or_else(|| project.engine_config(), Ok)?;
    let build = Digest::of_tree(&draft, &engine.inputs)?;
    let tree = scratch.update()?;
    if !engine.build.is_empty() {
        // A failed build must not leave the last binary to be scored.
        if !draft.join(&engine.binary).exists() {
            files::remove(&tree.join(&engine.binary))?;
        }
        if let Err(failure) = run(&engine.build, &tree)? {
            return Ok(Err(failure));
        }
    }
    ensure!(tree.join(&engine.binary).is_file(), "`engine.build` did not make {}", engine.binary);
    let products = kept.join(KEPT_TREE);
    for name in list_files(&tree, &engine.products())? {
        files::copy(&tree.join(&name), &products.join(&name))?;
    }
    let binary = Binary { path: project.relative(&products.join(&engine.binary)), build };
    files::write_json(&record, &binary)?;
    Ok(Ok(binary))
}

/// Runs a build command in a tree.
pub fn run(build: &[String], tree: &Path) -> Result<Result<(), FailedBuild>, Problem> {
    let (program, arguments) =
        build.split_first().ok_or(Problem::bad_input("a build command is empty"))?;
    let _heartbeat = Heartbeat::start(format!("running `{}`", messages::command(build)));
    let mut command = Command::new(program);
    command.args(arguments).current_dir(tree).env("CARGO_TARGET_DIR", tree.join("target"));
    // Errors are traced to mutants by their text.
    command.env("CARGO_TERM_COLOR", "never");
    let output = (command.stdin(Stdio::null()).output())
        .map_err(|why| Problem::absent(format!("cannot run `{program}`: {why}")))?;
    // Ninja prints a compiler's errors on standard output.
    let log = String::from_utf8_lossy(&[output.stderr, output.stdout].concat()).into_owned();
    Ok(if output.status.success() {
        Ok(())
    } else {
        Err(FailedBuild { status: output.status, log })
    })
}
