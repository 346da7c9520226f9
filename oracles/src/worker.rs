//! A Python process that runs the oracle's jobs, one after another.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Result, bail, ensure};
use proofmark_protocol::Problem;
use serde_json::{Value, json};
use tempfile::TempDir;

/// How many of its last lines a failed job shows, if it was quiet.
const LOG_LINES: usize = 12;

pub struct Worker {
    child: Child,
    exit_codes: BufReader<ChildStdout>,
    /// This holds the scripts, and the log of the last job.
    folder: TempDir,
    is_batch: bool,
}

impl Worker {
    /// Its jobs use every core, and say what they are doing.
    pub fn start(python: &Path) -> Result<Self> {
        let found = "import importlib.util as u; exit(not u.find_spec('torch') or not u.find_spec('transformers'))";
        let mut check = Command::new(python);
        check.args(["-c", found]).stdin(Stdio::null()).stdout(std::io::stderr());
        ensure!(
            check.status().is_ok_and(|status| status.success()),
            Problem::absent(format!(
                "`{}` is not a Python with torch and transformers: name one with --python",
                python.display()
            ))
        );
        let folder = tempfile::tempdir()?;
        let mut command = Command::new(python);
        command.arg(crate::python::unpack(folder.path())?.join("worker.py"));
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let exit_codes = BufReader::new(child.stdout.take().expect("it is piped"));
        Ok(Self { child, exit_codes, folder, is_batch: false })
    }

    /// For many small jobs: each has one thread, and its output shows only if it fails.
    pub fn start_batch(python: &Path) -> Result<Self> {
        let mut worker = Self::start(python)?;
        worker.is_batch = true;
        Ok(worker)
    }

    /// Saves a model with random weights. `oracles/python/save.py` defines the job.
    pub fn save_model(&mut self, job: Value) -> Result<()> {
        self.run("save", job)
    }

    pub(crate) fn run(&mut self, kind: &str, job: Value) -> Result<()> {
        let log = self.folder.path().join("log");
        let line = json!({
            "kind": kind,
            "job": job,
            "log": self.is_batch.then_some(&log),
            "threads": self.is_batch.then_some(1),
        });
        // If the worker has gone, the missing exit code says so.
        let _ = writeln!(self.child.stdin.as_mut().expect("it is piped"), "{line}");
        let mut code = String::new();
        self.exit_codes.read_line(&mut code)?;
        let how = match code.trim() {
            "0" => return Ok(()),
            "" => self.child.wait()?.to_string(),
            code => format!("exit status: {code}"),
        };
        let log = String::from_utf8_lossy(&std::fs::read(log).unwrap_or_default()).into_owned();
        let lines = Vec::from_iter(log.lines().map(|line| format!("\n  {line}")));
        let tail = lines[lines.len().saturating_sub(LOG_LINES)..].concat();
        bail!(Problem::failed(format!("the {kind} script failed ({how}){tail}")))
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // It is idle, and a Python that has torch is slow to exit by itself.
        let _ = (self.child.kill(), self.child.wait());
    }
}
