//! Runs the script that captures a text pin.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};
use proofmark_protocol::{Digest, Problem, Request};
use serde_json::{Value, json};

use crate::TextPin;
use crate::pin::FORMAT;

pub struct TextCapture<'a> {
    pub python: &'a Path,
    /// A folder, or a hub id if there is a revision.
    pub model: &'a str,
    pub revision: Option<&'a str>,
    /// What the files must hash to.
    pub files: &'a BTreeMap<String, Digest>,
    pub requests: &'a [Request],
    /// The `messages` and `variables` of each request that is a chat, by its index.
    pub chats: Value,
    pub workload: &'a Digest,
    /// The command that repeats this capture.
    pub command: String,
}

impl TextCapture<'_> {
    pub fn run(self) -> Result<TextPin> {
        let python = || {
            let mut command = Command::new(self.python);
            command.stdin(Stdio::null()).stdout(std::io::stderr());
            command
        };
        let found = "import importlib.util as u; exit(not u.find_spec('transformers'))";
        ensure!(
            python().args(["-c", found]).status().is_ok_and(|status| status.success()),
            Problem::absent(format!(
                "`{}` is not a Python with transformers: name one with --python",
                self.python.display()
            ))
        );
        let staging = tempfile::tempdir()?;
        let out = staging.path();
        let job = json!({
            "model": self.model,
            "revision": self.revision,
            "files": self.files,
            "requests": self.requests,
            "chats": self.chats,
            "out": out,
        });
        fs::write(out.join("job.json"), job.to_string())?;
        let script = crate::python::unpack(out)?.join("text.py");
        let status = python().arg(script).stdin(fs::File::open(out.join("job.json"))?).status()?;
        ensure!(status.success(), Problem::failed(format!("the capture script failed ({status})")));
        Ok(TextPin {
            format: FORMAT,
            command: self.command,
            revision: self.revision.map(Into::into),
            files: self.files.clone(),
            workload: self.workload.clone(),
            truth: serde_json::from_slice(&fs::read(out.join("text.json"))?)?,
        })
    }
}
