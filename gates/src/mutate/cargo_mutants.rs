//! Runs cargo-mutants against the unit tests. `.cargo/mutants.toml` says where.

use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use proofmark_protocol::Problem;
use serde::{Deserialize, Serialize};

use super::Shard;
use crate::evidence::Status;
use crate::project::Project;
use crate::system::files;

pub(super) const LEAST_PERCENT: usize = 95;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Tally {
    pub caught: usize,
    /// These hung the tests, which also shows them.
    pub timed_out: usize,
    pub unviable: usize,
    pub missed: Vec<String>,
    pub seconds: f64,
}

impl Tally {
    pub fn viable(&self) -> usize {
        self.caught + self.timed_out + self.missed.len()
    }

    /// The share is judged on the whole run only.
    pub fn status(&self, shard: Shard) -> Status {
        let enough = self.viable() > 0
            && 100 * (self.caught + self.timed_out) >= LEAST_PERCENT * self.viable();
        if enough || shard != Shard::WHOLE { Status::Pass } else { Status::Fail }
    }

    pub fn add(&mut self, other: Self) {
        self.caught += other.caught;
        self.timed_out += other.timed_out;
        self.unviable += other.unviable;
        self.missed.extend(other.missed);
        self.seconds += other.seconds;
    }
}

/// Returns `cargo mutants`, to be run in the project, if it is installed.
pub(super) fn command(project: &Project) -> Result<Command> {
    let cargo = || {
        let mut cargo = Command::new("cargo");
        cargo.arg("mutants").current_dir(&project.root).stdin(Stdio::null());
        cargo
    };
    ensure!(
        cargo().arg("--version").output().is_ok_and(|output| output.status.success()),
        Problem::absent(
            "cargo-mutants is not installed: run `cargo install --locked cargo-mutants`"
        )
    );
    Ok(cargo())
}

pub fn run(project: &Project, shard: Shard) -> Result<Tally> {
    let mut cargo = command(project)?;
    cargo.stdout(std::io::stderr());
    let folder = project.output().join("cargo-mutants");
    let started = std::time::Instant::now();
    files::remove(&folder)?;
    std::fs::create_dir_all(&folder)?;
    let part = format!("--shard={}/{}", shard.index - 1, shard.count);
    let status = cargo.args(["--workspace", &part, "--output"]).arg(&folder).status()?;
    // 2 and 3 mean that mutants were missed or timed out. Anything else means that it did not finish.
    ensure!(
        matches!(status.code(), Some(0 | 2 | 3)),
        Problem::failed(format!("cargo-mutants failed ({status})"))
    );
    let list = |name: &str| {
        let text = files::read_text(&folder.join("mutants.out").join(name))
            .context("cargo-mutants left no results")?;
        anyhow::Ok(Vec::from_iter(text.lines().map(String::from)))
    };
    Ok(Tally {
        caught: list("caught.txt")?.len(),
        timed_out: list("timeout.txt")?.len(),
        unviable: list("unviable.txt")?.len(),
        missed: list("missed.txt")?,
        seconds: started.elapsed().as_secs_f64(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_needs_viable_mutants_and_nineteen_in_twenty_caught() {
        let status = |caught, missed| {
            Tally { caught, missed: vec![String::new(); missed], unviable: 9, ..Tally::default() }
                .status(Shard::WHOLE)
        };
        assert_eq!(
            [status(0, 0), status(18, 1), status(19, 1)],
            [Status::Fail, Status::Fail, Status::Pass]
        );
    }
}
