//! Makes a spec that is ready to gate, from a model, some prompts and an engine.
//!
//! The engine's handshake decides the `claims`, the oracle alone decides the `pin`, and `draft`
//! writes the spec. A failure leaves the project as it was.

mod claims;
mod draft;
mod pin;
mod project_file;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use proofmark_oracles::{Located, Worker};
use proofmark_protocol::{Problem, hub};
use serde::Serialize;

use self::draft::Draft;
pub use self::draft::{EngineOptions, SwitchOptions};
use crate::evidence::Identity;
use crate::judge::rules::{self, Cause, Finding};
use crate::plan::{Model, Rule};
use crate::project::python::OraclePython;
use crate::project::{CONFIG, OWN_FOLDER, Project, stem};
use crate::run::lab::Lab;
use crate::run::placement::Placement;
use crate::spec::Mutants;
use crate::system::files;
use crate::system::progress::Heartbeat;

#[derive(clap::Args)]
pub struct Options {
    /// The spec's name, of letters, digits, dots, dashes and underscores
    pub name: String,
    /// A folder, a GGUF file, or an id on the Hugging Face hub
    #[arg(long)]
    model: String,
    /// For a hub id: a branch, tag or commit. The spec pins the commit [default: main]
    #[arg(long)]
    revision: Option<String>,
    /// A text file with one prompt on each line. They are copied into the spec's workload
    #[arg(long, value_name = "FILE")]
    prompts: PathBuf,
    #[command(flatten)]
    python: OraclePython,
    /// Where the oracle runs
    #[arg(long, default_value = "cpu")]
    torch_device: String,
    /// Output tokens for each prompt [default: the first of 32, 16, 64 and 8 whose band is sound]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(4..))]
    max_tokens: Option<u32>,
    #[command(flatten)]
    engine: EngineOptions,
    #[command(flatten)]
    switch: SwitchOptions,
}

#[derive(Serialize)]
pub struct Scaffold {
    pub spec: String,
    /// The files and folders that were written or changed, from the project's root.
    pub written: Vec<String>,
    pub engine: String,
    #[serde(skip)]
    pub rules: Vec<Rule>,
    /// Whether its claims still need mutants.
    pub lacks_mutants: bool,
    pub command: String,
}

pub fn run(options: &Options) -> Result<Scaffold> {
    let name = &options.name;
    let is_plain = name.chars().all(|it| it.is_ascii_alphanumeric() || "._-".contains(it));
    ensure!(
        is_plain && name.starts_with(|it: char| it.is_ascii_alphanumeric()),
        "`{name}` cannot name a spec: use letters, digits, dots, dashes and underscores"
    );
    let prompts = prompts(&options.prompts)?;
    let known = Project::around()?;
    let root = match &known {
        Some(project) => project.root.clone(),
        None => std::env::current_dir()?.canonicalize()?,
    };
    let namesake = known.iter().flat_map(Project::all_specs).find(|spec| stem(spec) == name);
    let mut written = vec![format!("{OWN_FOLDER}/{name}.md"), format!("{OWN_FOLDER}/{name}")];
    let taken = written.iter().find(|path| root.join(path).symlink_metadata().is_ok());
    if let Some(path) = taken.or(namesake.as_ref()) {
        bail!(
            "{path} exists already, so nothing was written: choose another name, or edit that spec and its workload"
        );
    }
    if known.is_none() {
        written.push(CONFIG.into());
        project_file::create(&root)?;
    }
    write(&root, options, prompts).inspect_err(|_| {
        written.iter().for_each(|path| _ = files::remove(&root.join(path)));
        _ = std::fs::remove_dir(root.join(OWN_FOLDER));
    })
}

fn prompts(path: &Path) -> Result<Vec<String>> {
    let text = files::read_text(path)?;
    let prompts = Vec::from_iter(text.lines().filter(|it| !it.trim().is_empty()).map(String::from));
    ensure!(!prompts.is_empty(), "{} has no prompt: write one on each line", path.display());
    Ok(prompts)
}

fn write(root: &Path, options: &Options, prompts: Vec<String>) -> Result<Scaffold> {
    let project = Project::open(root)?;
    files::write(&project.output().join(".gitignore"), b"*\n")?;
    let mut draft = Draft::new(&project, options, prompts)?;
    let mut worker = Worker::start(&options.python.path())?;
    let located = locate(&project, options, &mut worker, &mut draft.model)?;

    let identity = greet(&open(&project, &draft)?)?;
    let engine = identity.hello.engine.clone();
    draft.adapt_to(&identity);
    require_honest(&open(&project, &draft)?, &identity)?;
    draft.facts = pin::capture(&project, &mut draft, &located, &mut worker)?;
    let rules = open(&project, &draft)?
        .plan
        .claims
        .iter()
        .filter(|it| !it.added)
        .map(|it| it.rule)
        .collect();
    options.python.remember(&project)?;
    project_file::add_to_default_suite(root, &draft.spec())?;
    Ok(Scaffold {
        spec: draft.spec(),
        written: vec![CONFIG.into(), draft.spec(), draft.folder()],
        engine,
        rules,
        lacks_mutants: options.engine.lacks_mutants(),
        command: project.command().into(),
    })
}

/// Writes the draft as it stands, and compiles it.
fn open<'p>(project: &'p Project, draft: &Draft) -> Result<Lab<'p>> {
    draft.write(&project.root)?;
    let mutants =
        if draft.options.engine.lacks_mutants() { Mutants::Ignored } else { Mutants::Required };
    Lab::open_with(project, &draft.spec(), &Placement::default(), mutants)
        .context("nothing was written, since these flags give a spec that is refused")
}

/// Finds the model, and fills in how the spec names it.
fn locate(
    project: &Project,
    options: &Options,
    worker: &mut Worker,
    model: &mut Model,
) -> Result<Located> {
    let given = &options.model;
    let _heartbeat = Heartbeat::start(format!("reading {given}"));
    let located = if Path::new(given).exists() {
        ensure!(options.revision.is_none(), "{given} is on this machine, so it has no --revision");
        // A link is kept, since a file in the hub's cache links to one that has no extension.
        let path = std::path::absolute(given)?;
        model.source =
            Some(project.relative(&path)).filter(|it| !it.is_empty()).unwrap_or(".".into());
        ensure!(
            path.is_dir() || given.ends_with(".gguf"),
            "{given} is neither a folder nor a GGUF file"
        );
        worker.locate(&path.to_string_lossy(), None)?
    } else {
        let is_id = !given.starts_with(['.', '/', '~']) && !given.ends_with(".gguf");
        ensure!(is_id && given.matches('/').count() <= 1, "there is no model at {given}");
        let located = worker.locate(given, Some(options.revision.as_deref().unwrap_or("main")))?;
        let commit = located.path.file_name().and_then(|name| name.to_str());
        let commit = commit.filter(|it| hub::is_commit(it)).context("the hub named no commit")?;
        model.source = given.clone();
        model.revision = Some(commit.into());
        located
    };
    ensure!(
        located.files.keys().any(|name| Model::needs_file(name)),
        "{given} has no config.json: give a Hugging Face folder, or a GGUF file itself"
    );
    model.files = located.files.clone();
    Ok(located)
}

fn refusal(finding: &Finding) -> Problem {
    let why = format!("the engine cannot be gated: {}", finding.detail());
    match finding {
        Finding::Pending(_) => Problem::absent(why),
        Finding::Broken(Cause::Guard, _) => Problem::bad_input(why),
        _ => Problem::failed(why),
    }
}

/// Starts the engine, takes its handshake, and stops it.
fn greet(lab: &Lab) -> Result<Identity> {
    let id = &lab.plan.claims[0].trials[0];
    let trial = &lab.plan.trials[id];
    let mut command = lab.gated_command(id, &lab.shipped()?)?;
    let _heartbeat = Heartbeat::start("starting the engine".into());
    let mut session = lab.start(id, &mut command, lab.timeout())?;
    let hello = session.hello().and_then(|hello| session.close().map(|()| hello));
    lab.identify(trial, &session, hello.map_err(|stop| refusal(&rules::stopped(&id.name, &stop)))?)
}

/// Fails if the gate would refuse this handshake, whatever the engine then answered.
fn require_honest(lab: &Lab, identity: &Identity) -> Result<()> {
    let claims = &lab.plan.claims;
    let id = claims.iter().flat_map(|claim| &claim.trials).find(|id| id.name == draft::RUN);
    let seen = lab.observations(&lab.shipped()?);
    let Some(id) = id else { return Ok(()) };
    rules::identity(&lab.plan, id, &seen, identity).map_err(|finding| refusal(&finding))?;
    match lab.shortfall(id, &identity.hello, true) {
        Some(stop) => bail!(refusal(&rules::stopped(&id.name, &stop))),
        None => Ok(()),
    }
}
