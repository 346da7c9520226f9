//! The command that starts a trial.

use std::path::Path;
use std::process::Command;

use anyhow::Result;

use super::adapters;
use super::command::ENGINE_VARIABLE;
use super::lab::Lab;
use crate::plan::{Adapter, Trial, Work};
use crate::project::builds::Binary;

impl Lab<'_> {
    pub fn command(&self, trial: &Trial, binary: &Binary) -> Result<Command> {
        let (root, comparator) = (&self.project.root, self.plan.comparator(trial));
        let engine = root.join(&binary.path);
        let mut command = match (&trial.work, comparator) {
            (Work::Command(script), _) => {
                let mut command = Command::new(&script.run[0]);
                command.args(&script.run[1..]).env(ENGINE_VARIABLE, engine);
                command
            }
            (_, Some(comparator)) => adapters::command(self.project, comparator)?,
            (_, None) if trial.served => adapters::served(&engine)?,
            (_, None) => Command::new(engine),
        };
        command.envs(&trial.environment).envs(&self.environment).current_dir(root);
        if let Work::Command(_) = trial.work {
            return Ok(command);
        }
        let model = self.plan.model_of(trial);
        command.args(["protocol", "--backend", &self.plan.backend, "--model"]);
        match &model.revision {
            _ if comparator.is_some_and(|other| other.adapter != Adapter::Proofmark) => {
                command.arg(self.project.model_folder(model)?)
            }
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
