//! The command that starts a trial.

use std::ffi::OsString;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use proofmark_protocol::{Digest, Problem};

use super::adapters::{self, Extras, Vocabulary};
use super::lab::Lab;
use super::log::Log;
use super::session::Session;
use crate::plan::{Adapter, BINARY, Engine, Rule, TREE, Transport, Trial, TrialId, Work};
use crate::project::Project;
use crate::project::builds::Binary;
use crate::system::files;
use crate::system::programs::locate;

/// One start of an engine, as a program that speaks the protocol.
struct Launch<'a> {
    project: &'a Project,
    engine: Engine<'a>,
    trial: &'a Trial,
    backend: &'a str,
    device: Option<u16>,
    /// The build of the project's source to use: the shipped one, a mutant or an old one.
    binary: &'a Binary,
    extras: Extras,
    /// It is `protocol`, or another verb of `proofmark-engine` that takes the same flags.
    verb: &'a str,
}

impl Launch<'_> {
    fn command(&self) -> Result<Command> {
        let Self { project, engine, trial, .. } = self;
        let (own_words, environment) = engine.launch();
        let mut words =
            Vec::from_iter(own_words.iter().map(|word| OsString::from(self.fill(word))));
        if let Some(program) = own_words.first() {
            words[0] = locate(&project.root, &self.fill(program)).into();
        }
        if engine.adapter == Adapter::Pytorch {
            let script = proofmark_oracles::pytorch_baseline(&project.output().join("python"))?;
            words.push(script.into());
        }
        let mut flags = Vec::from_iter(trial.flag_words());
        if engine.transport == Transport::Http {
            words =
                adapters::relay_command(engine, words, &std::mem::take(&mut flags), &self.extras)?;
        }
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).args([self.verb, "--backend", self.backend, "--model"]);
        command.args(self.model_words()?);
        command.args(self.device.map(|device| format!("--device={device}")));
        command.args(trial.settings.iter().map(|(name, value)| format!("--{name}={value}")));
        command.args(flags);
        // A backtrace would push a panic's message out of the log's tail, and Python would hold a
        // server's lines back.
        command.env("RUST_BACKTRACE", "0").env("PYTHONUNBUFFERED", "1");
        let variables = environment.iter().chain(&trial.environment);
        command.envs(variables.map(|(name, value)| (name, self.fill(value))));
        command.current_dir(&project.root);
        Ok(command)
    }

    fn fill(&self, word: &str) -> String {
        let binary = self.project.root.join(&self.binary.path);
        let tree = self.binary.tree(self.project);
        match self.engine.has_source() {
            true => word
                .replace(TREE, &tree.to_string_lossy())
                .replace(BINARY, &binary.to_string_lossy()),
            false => word.into(),
        }
    }

    fn model_words(&self) -> Result<Vec<OsString>, Problem> {
        let Engine { model, adapter, .. } = self.engine;
        let path = || vec![Path::new(".").join(&model.source).into()];
        if self.engine.is_attached() {
            return Ok(vec![model.source.as_str().into()]);
        } else if self.engine.has_full_interface() {
            let from_hub =
                |revision| [&model.source, "--revision", revision].map(Into::into).into();
            return Ok(model.revision.as_deref().map_or_else(path, from_hub));
        }
        let folder = self.project.model_folder(model)?;
        let is_one_file = adapter.is_for_a_server() && model.folder() != model.source;
        Ok(if is_one_file { path() } else { vec![folder.into()] })
    }
}

impl Lab<'_> {
    pub fn command(&self, trial: &Trial, binary: &Binary) -> Result<Command> {
        self.command_with(trial, binary, Extras::default())
    }

    /// If the trial qualifies an arm, its adapter also reads the metrics that witness its switch.
    pub fn gated_command(&self, id: &TrialId, binary: &Binary) -> Result<Command> {
        let extras = Extras::watching(&self.plan.witnesses(id));
        self.command_with(&self.plan.trials[id], binary, extras)
    }

    /// An arm starts as its trial did, but an adapter then adds no request of its own to a job.
    pub fn timed_command(&self, arm: &TrialId, binary: &Binary) -> Result<Command> {
        let extras = Extras::watching(&self.plan.witnesses(arm)).timed();
        self.command_with(&self.plan.trials[arm], binary, extras)
    }

    /// A profiler writes its trace as the engine ends, so a server gets the spec's timeout for that.
    pub fn profiled_command(&self, arm: &TrialId, binary: &Binary) -> Result<Command> {
        let mut extras = Extras::watching(&self.plan.witnesses(arm)).timed();
        extras.stop_seconds = Some(self.plan.timeout_s);
        self.command_with(&self.plan.trials[arm], binary, extras)
    }

    /// Starts a trial or an arm, and counts the log lines that witness its switch.
    pub fn start(
        &self,
        id: &TrialId,
        command: &mut Command,
        timeout: Duration,
    ) -> Result<Session, Problem> {
        Session::start_logging(command, timeout, Log::watching(&self.plan.witnesses(id)))
    }

    pub fn start_timed(&self, arm: &TrialId, command: &mut Command) -> Result<Session, Problem> {
        self.start(arm, command, self.timeout())
    }

    /// Returns the command that tunes a Proofmark engine for the trial's model and settings.
    pub fn tune_command(&self, trial: &Trial, binary: &Binary) -> Result<Command> {
        let trial = Trial { served: false, ..trial.clone() };
        let mut command = Launch { verb: "tune", ..self.launch(&trial, binary) }.command()?;
        command.envs(&self.environment);
        Ok(command)
    }

    fn launch<'l>(&'l self, trial: &'l Trial, binary: &'l Binary) -> Launch<'l> {
        Launch {
            project: self.project,
            engine: self.plan.engine(trial),
            trial,
            backend: &self.plan.backend,
            device: self.device,
            binary,
            extras: Extras::default(),
            verb: "protocol",
        }
    }

    fn command_with(&self, trial: &Trial, binary: &Binary, mut extras: Extras) -> Result<Command> {
        let project = self.project;
        let engine = self.plan.engine(trial);
        let mut command = if let Work::Command(script) = &trial.work {
            self.script_command(script, &project.root.join(&binary.path))
        } else {
            if engine.speaks_text() {
                let json = serde_json::to_vec(&Vocabulary::of(&self.plan, &self.oracles))?;
                let path = project.output().join("vocabularies").join(Digest::of(&json).short());
                if !path.exists() {
                    files::write(&path, &json)?;
                }
                extras.vocabulary = Some(path);
            }
            extras.model_defaults = trial.cases().is_some_and(|it| it.rule == Rule::Generation);
            Launch { extras, ..self.launch(trial, binary) }.command()?
        };
        command.envs(&self.environment).current_dir(&project.root);
        Ok(command)
    }
}
