//! Other engines, each made to speak the protocol by a child process of its own.

mod dialect;
mod relay;
mod server;

use std::path::Path;
use std::process::Command;

use anyhow::Result;

pub use self::relay::{Arguments, run};
use crate::plan::{Adapter, Comparator};
use crate::project::Project;

/// It then takes the engine's own `protocol` arguments.
pub fn command(project: &Project, comparator: &Comparator) -> Result<Command> {
    let words = &comparator.command;
    let own = || {
        let mut command = Command::new(locate(&project.root, &words[0]));
        command.args(&words[1..]);
        command
    };
    let server = |profile: &str| {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["adapter", "--profile", profile]);
        command.args(words.iter().map(|word| format!("--server={word}")));
        anyhow::Ok(command)
    };
    let mut command = match comparator.adapter {
        Adapter::Vllm => server("vllm")?,
        Adapter::Sglang => server("sglang")?,
        Adapter::LlamaCpp => server("llama-cpp")?,
        Adapter::Protocol => own(),
        Adapter::Pytorch => {
            let mut command = own();
            command.arg(proofmark_oracles::pytorch_baseline(&project.output().join("python"))?);
            command
        }
    };
    command.envs(&comparator.environment);
    Ok(command)
}

/// A path starts at the project's root, and a bare name is looked up on `PATH`.
fn locate(root: &Path, program: &str) -> std::path::PathBuf {
    if program.contains('/') { root.join(program) } else { program.into() }
}

pub fn is_installed(root: &Path, program: &str) -> bool {
    let (program, path) = (locate(root, program), std::env::var_os("PATH").unwrap_or_default());
    let mut places = std::env::split_paths(&path).map(|folder| folder.join(&program));
    program.is_absolute() && program.is_file() || places.any(|place| place.is_file())
}
