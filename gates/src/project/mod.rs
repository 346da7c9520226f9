//! The tree that is being verified: a checkout with `proofmark.toml`, or a bundle made from one.

pub mod attempts;
pub mod builds;
mod config;
pub mod diffs;
pub mod git;
mod names;
pub mod python;
pub mod receipt;
mod records;
mod scratch;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, OnceLock};

use anyhow::{Context, Result, bail, ensure};
use proofmark_mutations::Catalogue;
use proofmark_protocol::{Digest, Problem, hub, list_files};
use serde::{Deserialize, Serialize};

use self::builds::{Binary, MutantBuilds};
pub use self::config::{Config, EngineConfig, GeneratedConfig, Runtime};
use self::git::Git;
use crate::messages;
use crate::messages::suggest;
use crate::plan::Model;
use crate::system::files;

pub const CONFIG: &str = "proofmark.toml";
pub const BUNDLE: &str = "bundle.json";
/// Where `new` and `init` put specs and pins.
pub const OWN_FOLDER: &str = "proofmark";

/// Stands in for git and cargo on a host that has neither.
#[derive(Serialize, Deserialize)]
pub struct Bundle {
    pub format: u32,
    pub commit: String,
    pub engine: Binary,
    pub mutants: MutantBuilds,
    pub files: BTreeMap<String, Digest>,
}

pub struct Project {
    pub root: PathBuf,
    pub config: Config,
    pub catalogue: Catalogue,
    pub bundle: Option<Bundle>,
    pub suite_folders: Vec<PathBuf>,
    /// How the one build of this run went. A second could replace the binary under a trial.
    built: OnceLock<Result<(), Problem>>,
    /// The mutants that broke the woven build in this run, which a later spec need not try again.
    unwoven: Mutex<BTreeSet<String>>,
}

impl Project {
    /// Looks in the working directory and above it.
    pub fn around() -> Result<Option<Self>> {
        let here = std::env::current_dir()?.canonicalize()?;
        here.ancestors().find(|folder| folder.join(CONFIG).exists()).map(Self::open).transpose()
    }

    pub fn find() -> Result<Self> {
        let here = std::env::current_dir()?;
        Self::around()?.with_context(|| {
            let here = here.display();
            format!("there is no {CONFIG} in {here} or above it: `proofmark new` or `proofmark init` writes one")
        })
    }

    pub fn open(root: &Path) -> Result<Self> {
        let mut config: Config = files::read_toml(&root.join(CONFIG))?;
        if let Some(why) = config.engine.as_ref().and_then(EngineConfig::objection) {
            bail!("{CONFIG}: {why}");
        }
        let entries = config.suites.values().flatten().map(PathBuf::from);
        let suite_folders = entries.filter(|entry| root.join(entry).is_dir()).collect();
        for suite in config.suites.values_mut() {
            *suite = suite.iter().flat_map(|entry| specs_of(root, entry)).collect();
        }
        let manifest = root.join(BUNDLE);
        Ok(Self {
            root: root.into(),
            catalogue: match &config.catalogue {
                Some(folder) => Catalogue::load(root, folder)?,
                None => Catalogue { mutants: BTreeMap::new(), digest: Digest::of("") },
            },
            built: OnceLock::new(),
            unwoven: Mutex::default(),
            config,
            suite_folders,
            bundle: manifest.exists().then(|| files::read_json(&manifest)).transpose()?,
        })
    }

    pub fn command(&self) -> &str {
        match (&self.bundle, &self.config.command) {
            (Some(_), _) => "bin/proofmark",
            (None, command) => command.as_deref().unwrap_or("proofmark"),
        }
    }

    /// Where the verifier keeps what it makes.
    pub fn output(&self) -> PathBuf {
        self.root.join("target/proofmark")
    }

    /// Whether this spec is a sweep's case.
    pub fn is_generated(&self, spec: &str) -> bool {
        self.root.join(spec).starts_with(self.output())
    }

    pub fn git(&self) -> Git<'_> {
        Git(&self.root)
    }

    /// From the root, if the path lies below it.
    pub fn relative(&self, path: &Path) -> String {
        path.strip_prefix(&self.root).unwrap_or(path).to_string_lossy().into_owned()
    }

    /// Every spec of every suite.
    pub fn all_specs(&self) -> BTreeSet<String> {
        self.config.suites.values().flatten().cloned().collect()
    }

    pub fn is_listed_by_folder(&self, spec: &str) -> bool {
        self.suite_folders.iter().any(|folder| Path::new(spec).parent() == Some(folder))
    }

    /// The specs named by path or by name, with those of `suite`, or else the default suite.
    pub fn select(&self, names: &[String], suite: Option<&str>) -> Result<Vec<String>> {
        let mut specs =
            names.iter().map(|name| self.find_spec(name)).collect::<Result<Vec<_>>>()?;
        if let Some(name) = suite.or(names.is_empty().then_some("default")) {
            let suites = &self.config.suites;
            let suite = suites.get(name).with_context(|| {
                format!("{CONFIG} has no suite `{name}`; {}", suggest(name, suites.keys()))
            })?;
            ensure!(!suite.is_empty(), "the suite `{name}` selects no spec: list one in {CONFIG}");
            specs.extend(suite.iter().cloned());
        }
        Ok(specs)
    }

    pub fn runtime(&self, name: &str) -> Result<&Runtime> {
        let runtimes = &self.config.runtimes;
        runtimes.get(name).with_context(|| {
            format!("{CONFIG} has no runtime `{name}`; {}", suggest(name, runtimes.keys()))
        })
    }

    /// Finds a spec by its path, by its name, or by a path from which it has moved into a subfolder.
    pub fn find_spec(&self, name: &str) -> Result<String> {
        if Path::new(name).is_file() {
            return Ok(self.relative(&Path::new(name).canonicalize()?));
        }
        self.listed_spec(name)
    }

    /// Finds a spec by a path from the root, or as [`Self::find_spec`] does among those of the suites.
    pub fn listed_spec(&self, name: &str) -> Result<String> {
        if self.root.join(name).is_file() {
            return Ok(name.into());
        }
        let given = Path::new(name.trim_start_matches("./"));
        let has_moved = |path: &Path| {
            path.file_name() == given.file_name()
                && given.parent().is_some_and(|folder| path.starts_with(folder))
        };
        let specs = self.all_specs();
        let found = specs.iter().filter(|path| stem(path) == name || has_moved(Path::new(path)));
        match &Vec::from_iter(found.map(String::as_str))[..] {
            [path] => Ok((*path).into()),
            [] => bail!(
                "there is no spec `{name}`; {}",
                suggest(name, specs.iter().map(|path| stem(path)))
            ),
            paths => bail!("`{name}` could be {}: give its path", paths.join(" or ")),
        }
    }

    pub fn engine_config(&self) -> Result<&EngineConfig> {
        let why = || format!("this needs an engine's source, and {CONFIG} has no [engine]");
        self.config.engine.as_ref().with_context(why)
    }

    /// Runs the engine's build command, unless this run has done so or a bundle holds the result.
    pub fn build(&self) -> Result<(), Problem> {
        let command = self.config.engine.as_ref().map_or(&[][..], |engine| &engine.build);
        if command.is_empty() || self.bundle.is_some() {
            return Ok(());
        }
        let build = || builds::run(command, &self.root)?.map_err(|it| Problem::failed(it.lines()));
        self.built.get_or_init(build).clone()
    }

    /// Returns the shipped engine, with the digest of its source.
    pub fn engine(&self) -> Result<Binary> {
        if let Some(bundle) = &self.bundle {
            return Ok(bundle.engine.clone());
        }
        let Some(EngineConfig { binary, inputs, build, .. }) = &self.config.engine else {
            return Ok(Binary { path: String::new(), build: Digest::of("") });
        };
        let advice = match build.is_empty() {
            true => format!("there is no engine at {binary}: correct `binary` in {CONFIG}"),
            false => format!("there is no engine at {binary}: run `{}`", messages::command(build)),
        };
        ensure!(self.root.join(binary).is_file(), Problem::absent(advice));
        Ok(Binary { path: binary.clone(), build: Digest::of_tree(&self.root, inputs)? })
    }

    /// Returns the digest of the shipped engine's binary, and of what its build made beside that.
    pub fn engine_digest(&self) -> Result<Digest> {
        Ok(match &self.config.engine {
            None => Digest::of(""),
            Some(engine) if engine.outputs.is_empty() => {
                Digest::of_file(&self.root.join(self.engine()?.path))?
            }
            Some(engine) => Digest::of_tree(&self.root, &engine.products())?,
        })
    }

    /// From the root. Fails as absent unless every pinned file is there.
    pub fn model_folder(&self, model: &Model) -> Result<PathBuf, Problem> {
        let Model { source, revision, files } = model;
        let (folder, remedy) = match revision {
            Some(revision) => (
                hub::model_cache(source).unwrap_or_default().join("snapshots").join(revision),
                format!("run `hf download {} --revision {revision}`", messages::quote(source)),
            ),
            None => (
                Path::new(".").join(model.folder()),
                self.supplier(source).map_or("put them there".into(), |it| format!("run `{it}`")),
            ),
        };
        let missing = files.keys().filter(|name| !self.root.join(&folder).join(name).exists());
        match &Vec::from_iter(missing.map(String::as_str))[..] {
            [] => Ok(folder),
            names => Err(Problem::absent(format!(
                "the model {source} lacks {}: {remedy}",
                names.join(", ")
            ))),
        }
    }

    /// The command that makes this path.
    pub fn supplier(&self, path: &str) -> Option<&String> {
        let mut supplies = self.config.supplies.iter();
        supplies
            .find_map(|(folder, command)| Path::new(path).starts_with(folder).then_some(command))
    }

    /// Why work on these files and the engine's cannot earn a receipt, if it cannot.
    pub fn uncommitted(&self, entries: &[String]) -> Result<Option<String>> {
        let mut entries = [entries, &[CONFIG.into()], self.config.catalogue.as_slice()].concat();
        if let Some(bundle) = &self.bundle {
            entries.push("bin".into());
            let mut files = list_files(&self.root, &entries)?.into_iter();
            let stray = files.find(|file| {
                bundle.files.get(file) != Digest::of_file(&self.root.join(file)).ok().as_ref()
            });
            return Ok(stray.map(|file| format!("{file} is not as it was bundled")));
        }
        let (Ok(modified), Ok(tracked)) = (self.git().modified(), self.git().tracked()) else {
            return Ok(Some("git has no commit of this project yet".into()));
        };
        entries.extend(self.config.inputs().iter().cloned());
        let tracked = BTreeSet::from_iter(tracked);
        let untracked =
            list_files(&self.root, &entries)?.into_iter().find(|f| !tracked.contains(f));
        let modified = modified.into_iter().find(|name| !is_python_cache(name));
        Ok(modified.or(untracked).map(|file| format!("{file} is not committed")))
    }
}

/// Python writes such a file again whenever an engine runs, even if it has been committed.
pub fn is_python_cache(name: &str) -> bool {
    name.split('/').any(|part| part == "__pycache__")
}

/// A suite's entry is a spec, or a folder that stands for the Markdown files directly in it.
/// A folder without any stands for itself, so that it is an error and not an empty pass.
fn specs_of(root: &Path, entry: &str) -> BTreeSet<String> {
    let listed = root.join(entry).read_dir().into_iter().flatten().flatten();
    let paths = listed.map(|file| Path::new(entry).join(file.file_name()));
    let specs = paths.filter(|path| path.extension().is_some_and(|it| it == "md"));
    let specs = BTreeSet::from_iter(specs.map(|path| path.to_string_lossy().into_owned()));
    if specs.is_empty() { [entry.into()].into() } else { specs }
}

pub fn stem(path: &str) -> &str {
    Path::new(path).file_stem().and_then(|stem| stem.to_str()).unwrap_or(path)
}
