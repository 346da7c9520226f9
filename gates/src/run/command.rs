//! Runs the program behind a command check.

use std::collections::BTreeMap;
use std::fs;
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::time::Duration;

use anyhow::Result;
use tempfile::TempDir;

use super::lab::Lab;
use crate::evidence::command::{CommandAnswer, CommandRun, DeadEngines, WatchedRun};
use crate::evidence::{Answer, Stop};
use crate::judge::rules::command::{dead_statuses, needs_watching};
use crate::messages::quote;
use crate::plan::{Script, TrialId};
use crate::system::files;
use crate::system::process::{Group, wait_until};
use crate::system::programs;

/// Tells a command which binary it is checking.
const ENGINE_VARIABLE: &str = "PROOFMARK_ENGINE";
/// How much of the end of the output is kept.
const OUTPUT_BYTES: u64 = 1 << 16;

/// What each check made of the dead engines. It is the same for every build, so it is run once.
pub type DeadEngineRuns = Mutex<BTreeMap<TrialId, DeadEngines>>;

impl Lab<'_> {
    /// Returns the check's program, told which engine to start and where to run it.
    pub(super) fn script_command(&self, script: &Script, engine: &Path) -> Command {
        let mut command = Command::new(&script.run[0]);
        command.args(&script.run[1..]).env(ENGINE_VARIABLE, engine);
        command.env("PROOFMARK_BACKEND", &self.plan.backend);
        command.env("PROOFMARK_DEVICE", self.device.unwrap_or(0).to_string());
        command.env("PROOFMARK_RUNTIME", self.plan.runtime.as_deref().unwrap_or_default());
        command
    }

    /// Runs the check on the engine that `command` names, and then whatever shows that it ran.
    pub(super) fn run_script(
        &self,
        name: &TrialId,
        script: &Script,
        mut command: Command,
        engine: &Path,
        timeout: Duration,
    ) -> Result<Result<Answer, Stop>> {
        let run = match run(&mut command, timeout)? {
            Ok(run) => run,
            Err(stop) => return Ok(Err(stop)),
        };
        let dead_engines = self.on_dead_engines(name, &mut command)?;
        let mut answer = CommandAnswer { run, dead_engines, watched: None };
        if needs_watching(script, &answer) {
            answer.watched = Some(self.watch(&mut command, engine)?);
        }
        Ok(Ok(Answer::Command(answer)))
    }

    fn on_dead_engines(&self, name: &TrialId, command: &mut Command) -> Result<DeadEngines> {
        let mut known = self.dead_engine_runs.lock().expect("no holder panics");
        if !known.contains_key(name) {
            let mut runs = BTreeMap::new();
            for status in dead_statuses(&self.plan) {
                let folder = self.program_folder()?;
                let stand_in = write_program(&folder, &format!("exit {status}"))?;
                runs.insert(
                    status.to_string(),
                    run(command.env(ENGINE_VARIABLE, stand_in), self.timeout())?,
                );
            }
            known.insert(name.clone(), runs);
        }
        Ok(known[name].clone())
    }

    fn watch(&self, command: &mut Command, engine: &Path) -> Result<WatchedRun> {
        let folder = self.program_folder()?;
        let log = folder.path().join("exits");
        files::write(&log, b"")?;
        let shell = if engine.metadata()?.permissions().mode() & 0o111 == 0 { "sh " } else { "" };
        let note = format!(">> {}", quote(&log.to_string_lossy()));
        let engine = quote(&engine.to_string_lossy());
        let launcher = format!(
            "echo started {note}\n{shell}{engine} \"$@\"\nset -- $?\necho $1 {note}\nexit $1"
        );
        let launcher = write_program(&folder, &launcher)?;
        let run = run(command.env(ENGINE_VARIABLE, launcher), self.timeout())?;
        let notes = files::read_data(&log)?;
        Ok(WatchedRun {
            run,
            starts: notes.lines().filter(|line| *line == "started").count(),
            exit_statuses: notes.lines().filter_map(|line| line.parse().ok()).collect(),
        })
    }

    /// It lies beside the builds, since the system's temporary folder may not allow programs.
    fn program_folder(&self) -> Result<TempDir> {
        let parent = self.project.output().join("stand-ins");
        fs::create_dir_all(&parent)?;
        Ok(tempfile::tempdir_in(parent)?)
    }
}

/// Writes a shell script that runs both as a program and under `sh`.
fn write_program(folder: &TempDir, body: &str) -> Result<PathBuf> {
    let path = folder.path().join("engine");
    files::write(&path, format!("#!/bin/sh\n{body}\n").as_bytes())?;
    fs::set_permissions(&path, fs::Permissions::from_mode(0o755))?;
    Ok(path)
}

fn run(command: &mut Command, timeout: Duration) -> Result<Result<CommandRun, Stop>> {
    let mut log = tempfile::tempfile()?;
    command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log.try_clone()?);
    let mut group = match Group::spawn(command) {
        Ok(group) => group,
        Err(why) => return Ok(Err(Stop::Reported(programs::unstartable(command, &why)))),
    };
    if !wait_until(timeout, || group.has_exited()) {
        return Ok(Err(Stop::TimedOut));
    }
    let status = group.child.wait()?;
    let mut output = Vec::new();
    log.seek(SeekFrom::Start(log.metadata()?.len().saturating_sub(OUTPUT_BYTES)))?;
    log.read_to_end(&mut output)?;
    let mut output = String::from_utf8_lossy(&output).into_owned();
    // Records are committed, and should not say where their author keeps the project.
    if let Some(root) = command.get_current_dir().and_then(|root| root.to_str()) {
        output = output.replace(&format!("{root}/"), "");
    }
    Ok(Ok(CommandRun { exit_code: status.code(), output }))
}
