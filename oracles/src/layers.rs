//! The oracle's parts, in a Python process that stays up, since importing torch takes seconds.

use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context, Result};
use proofmark_protocol::{Floats, Problem};
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

/// Taps, and the model that should have made them.
#[derive(Serialize)]
pub struct TapsJob<'a> {
    /// A folder or a GGUF file, or a hub id if there is a revision.
    pub model: &'a str,
    pub revision: Option<&'a str>,
    /// What the engine rounds its cache to: `f32`, `bf16` or `fp8`.
    pub kv_dtype: &'a str,
    pub taps: TapsSource<'a>,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
pub enum TapsSource<'a> {
    /// One sequence, as safetensors.
    File(&'a Path),
    Recorded(Vec<RecordedSequence>),
}

/// The files hold rows of little-endian F32 values, as the protocol gave them.
#[derive(Serialize)]
pub struct RecordedSequence {
    /// The token of each row of `taps`.
    pub ids: Vec<u32>,
    pub taps: PathBuf,
    /// How many of the last rows also have a row in `logits`.
    pub outputs: usize,
    pub logits: PathBuf,
}

/// How far an engine's parts are from the oracle's, when both are given the engine's own input.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Distances {
    pub tool: String,
    pub layers: usize,
    /// The rows of each sequence.
    pub lengths: Vec<usize>,
    /// The embedding, each layer's mixer and MLP, and the head if there were logits. They end early
    /// at a place whose output is not finite.
    pub places: Vec<RowDistances>,
}

/// Each has a Euclidean distance from the FP32 part for each row, sequence after sequence.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RowDistances {
    /// The engine's.
    pub error: Floats,
    /// The oracle's own, in BF16.
    pub bf16: Floats,
    /// The oracle's own, in F32 with other roundings.
    pub f32: Floats,
}

pub struct LayerOracle {
    python: PathBuf,
    torch_device: String,
    has_one_thread: bool,
    process: Option<Process>,
}

struct Process {
    child: Child,
    replies: BufReader<ChildStdout>,
    _scripts: TempDir,
}

impl LayerOracle {
    /// Python is not started until it is first needed.
    pub fn new(python: &Path, torch_device: &str) -> Self {
        let torch_device = torch_device.into();
        Self { python: python.into(), torch_device, has_one_thread: false, process: None }
    }

    /// For small models, when several oracles run at once. With a thread for each core, they would all wait for one another.
    pub fn with_one_thread(self) -> Self {
        Self { has_one_thread: true, ..self }
    }

    pub fn measure(&mut self, job: &TapsJob) -> Result<Distances> {
        let line = serde_json::to_string(job).context("a path is not UTF-8: rename it")? + "\n";
        let mut process = self.process.take().map_or_else(|| self.start(), Ok)?;
        let reply =
            process.ask(&line).context("the oracle's script stopped: see its words above")?;
        self.process = Some(process);
        Ok(reply.map_err(Problem::bad_input)?)
    }

    fn start(&self) -> Result<Process> {
        const FOUND: &str = "import importlib.util as u; exit(not u.find_spec('torch') or not u.find_spec('transformers'))";
        let mut probe = Command::new(&self.python);
        probe.args(["-c", FOUND]).stdin(Stdio::null()).stdout(Stdio::null());
        if !probe.status().is_ok_and(|status| status.success()) {
            return Err(Problem::absent(format!(
                "`{}` is not a Python with torch and transformers: name one with --python, or as `python` in a spec's check",
                self.python.display()
            ))
            .into());
        }
        let scripts = tempfile::tempdir()?;
        let script = crate::python::unpack(scripts.path())?.join("layers.py");
        let mut command = Command::new(&self.python);
        command.arg(script).arg(&self.torch_device).stdin(Stdio::piped()).stdout(Stdio::piped());
        if self.has_one_thread {
            command.env("OMP_NUM_THREADS", "1");
        }
        // transformers' GGUF reader draws bars of its own, whatever its logging is told.
        let mut child = command.env("TQDM_DISABLE", "1").spawn()?;
        let replies = BufReader::new(child.stdout.take().expect("it is piped"));
        Ok(Process { child, replies, _scripts: scripts })
    }
}

impl Process {
    /// The inner error says what is wrong with the model or the taps.
    fn ask(&mut self, line: &str) -> Result<Result<Distances, String>> {
        self.child.stdin.as_mut().expect("it is piped").write_all(line.as_bytes())?;
        let mut reply = String::new();
        anyhow::ensure!(self.replies.read_line(&mut reply)? > 0, "it gave no reply");
        Ok(serde_json::from_str(&reply)?)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // It holds nothing that needs saving, and torch is slow to exit.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
