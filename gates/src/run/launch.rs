//! The command that starts a trial.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use super::adapters;
use super::lab::Lab;
use crate::plan::{Trial, Work};
use crate::project::builds::Binary;

impl Lab<'_> {
    /// `binary` is the build of the project's source to use: the shipped one, a mutant or an old one.
    pub fn command(&self, trial: &Trial, binary: &Binary) -> Result<Command> {
        let root = &self.project.root;
        let built = root.join(&binary.path);
        let mut command = match &trial.work {
            Work::Command(script) => self.script_command(script, &built),
            Work::Job(_) | Work::Ops | Work::Cases(_) => self.engine_command(trial, &built)?,
        };
        command.envs(&trial.environment).envs(&self.environment).current_dir(root);
        Ok(command)
    }

    fn engine_command(&self, trial: &Trial, built: &Path) -> Result<Command> {
        let engine = self.plan.engine(trial);
        let mut command = adapters::command(self.project, &engine, built)?;
        command.args(["protocol", "--backend", &self.plan.backend, "--model"]);
        let model = engine.model;
        match &model.revision {
            _ if !engine.has_full_interface() => command.arg(self.project.model_folder(model)?),
            Some(revision) => command.args([&model.source, "--revision", revision]),
            None => command.arg(Path::new(".").join(&model.source)),
        };
        // A backtrace would push a panic's message out of the log's tail.
        command.env("RUST_BACKTRACE", "0");
        command.args(self.device.map(|device| format!("--device={device}")));
        command.args(trial.settings.iter().map(|(name, value)| format!("--{name}={value}")));
        Ok(command)
    }
}
