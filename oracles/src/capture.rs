//! Runs the capture script, and installs its result as a pin.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use proofmark_protocol::{Digest, Request};
use serde::Deserialize;
use serde_json::json;

use crate::pin::{FORMAT, MANIFEST, Manifest, OUTPUTS, Pin};
use crate::{Ratified, Worker};

pub struct Capture<'a> {
    pub python: &'a Path,
    /// A torch device.
    pub device: &'a str,
    /// A folder or a GGUF file, or a hub id if there is a revision.
    pub model: &'a str,
    pub revision: Option<&'a str>,
    /// What the files must hash to.
    pub model_files: &'a BTreeMap<String, Digest>,
    pub requests: &'a [Request],
    pub workload: &'a Digest,
    /// Whether the BF16 runs round their cache to FP8.
    pub fp8_cache: bool,
    /// The command that repeats this capture.
    pub command: String,
}

#[derive(Deserialize)]
struct Facts {
    tool: String,
    device: String,
    model_files: BTreeMap<String, Digest>,
}

impl Capture<'_> {
    /// An earlier pin in `folder` stays unless this one is complete, and not degenerate.
    pub fn run(self, folder: &Path) -> Result<Pin> {
        let mut worker = Worker::start(self.python)?;
        self.run_on(&mut worker, folder)
    }

    /// Does what [`Self::run`] does, in a Python that has already started.
    pub fn run_on(self, worker: &mut Worker, folder: &Path) -> Result<Pin> {
        let staging = tempfile::tempdir()?;
        let out = staging.path();
        let job = json!({
            "model": self.model,
            "revision": self.revision,
            "requests": self.requests,
            "device": self.device,
            "fp8_cache": self.fp8_cache,
            "out": out,
        });
        worker.run("capture", job)?;
        let facts: Facts = serde_json::from_slice(&fs::read(out.join("capture.json"))?)?;
        ensure!(
            facts.model_files == *self.model_files,
            "the oracle read other model files than the spec pins: {}",
            json!(facts.model_files)
        );
        let manifest = Manifest {
            format: FORMAT,
            tool: facts.tool,
            device: facts.device,
            command: self.command,
            revision: self.revision.map(Into::into),
            model_files: facts.model_files,
            workload: self.workload.clone(),
            outputs: Digest::of_file(&out.join(OUTPUTS))?,
            kv_dtype: self.fp8_cache.then(|| "fp8".into()),
        };
        fs::write(out.join(MANIFEST), serde_json::to_string_pretty(&manifest)? + "\n")?;
        let pin = Pin::read(out)?;
        let install = || {
            fs::create_dir_all(folder)?;
            for name in [OUTPUTS, MANIFEST] {
                fs::write(folder.join(name), fs::read(out.join(name))?)?;
            }
            let band = Ratified::path(folder, &pin);
            if band.exists() { fs::remove_file(band) } else { Ok(()) }
        };
        install().with_context(|| format!("cannot write the pin to {}", folder.display()))?;
        Ok(pin)
    }
}
