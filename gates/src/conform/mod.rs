//! Whether a program speaks the protocol. It needs no project, spec or oracle.

mod checks;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use proofmark_protocol::Hello;
use serde::Serialize;

use self::checks::{CHECKS, Subject, Wrong};
use crate::evidence::{Status, Stop};
use crate::judge::rules;
use crate::run::session::Session;
use crate::spec::BACKENDS;
use crate::system::programs;

#[derive(clap::Args)]
pub struct Options {
    /// A model's folder, which the engine is started on
    #[arg(long, value_name = "DIR")]
    model: PathBuf,
    #[arg(long, default_value = "cpu", value_parser = BACKENDS)]
    backend: String,
    /// The longest wait for one reply
    #[arg(long, value_name = "SECONDS", default_value_t = 300)]
    timeout: u64,
    /// The program that starts the engine, and its own arguments
    #[arg(last = true, required = true)]
    command: Vec<String>,
}

#[derive(Serialize)]
pub struct Report {
    pub status: Status,
    pub checks: Vec<Row>,
    /// The capabilities that it lists, and that nothing here tries.
    pub unchecked: Vec<String>,
}

#[derive(Serialize)]
pub struct Row {
    pub name: &'static str,
    pub status: Status,
    pub detail: String,
}

impl Row {
    fn of(name: &'static str, says: &str, found: Result<(), Wrong>) -> Self {
        let (status, detail) = match found {
            Ok(()) => (Status::Pass, says.into()),
            Err(Wrong::Answer(why)) => (Status::Fail, why),
            Err(Wrong::Stop(Stop::Silent { seconds, log })) => {
                let advice = "see that it flushes each line, or raise --timeout";
                (Status::Fail, format!("it made no reply for {seconds} s: {advice}\n{log}"))
            }
            Err(Wrong::Stop(stop)) => {
                let finding = rules::stopped("the engine", &stop);
                (Status::of(&finding), finding.detail().replacen("`the engine`: ", "", 1))
            }
        };
        Self { name, status, detail }
    }
}

fn start(options: &Options) -> Result<Result<(Session, Hello), Stop>> {
    let mut command = Command::new(programs::locate(Path::new("."), &options.command[0]));
    command.args(&options.command[1..]).args([
        "protocol",
        "--backend",
        &options.backend,
        "--model",
    ]);
    let mut session =
        Session::start(command.arg(&options.model), Duration::from_secs(options.timeout))?;
    Ok(session.hello().map(|hello| (session, hello)))
}

pub fn run(options: &Options) -> Result<Report> {
    ensure!(options.model.exists(), "there is no model at {}", options.model.display());
    let mut rows = Vec::new();
    let mut unchecked = Vec::new();
    let mut running = None;
    for check in CHECKS {
        let (mut session, hello) =
            match running.take().map_or_else(|| start(options), |it| Ok(Ok(it)))? {
                Ok(started) => started,
                Err(stop) => {
                    rows.push(Row::of(check.name, check.says, Err(stop.into())));
                    break;
                }
            };
        let is_tried = |name: &&String| CHECKS.iter().any(|check| check.needs == Some(name));
        unchecked = hello.capabilities.iter().filter(|name| !is_tried(name)).cloned().collect();
        let mut subject = Subject {
            session: &mut session,
            hello: &hello,
            backend: &options.backend,
            model: &options.model,
        };
        let applies = check.needs.is_none_or(|name| hello.capabilities.contains(name))
            && (check.applies)(&subject);
        let found = applies.then(|| (check.run)(&mut subject));
        let has_stopped = matches!(found, Some(Err(Wrong::Stop(_))));
        let row = found.map(|found| Row::of(check.name, check.says, found));
        // Every later check runs a job, and would only fail in the same way.
        let is_last = check.name == checks::GREEDY
            && row.as_ref().is_some_and(|it| it.status != Status::Pass);
        rows.extend(row);
        if is_last {
            break;
        }
        running = (!has_stopped).then_some((session, hello));
    }
    Ok(Report { status: Status::worst(rows.iter().map(|row| row.status)), checks: rows, unchecked })
}
