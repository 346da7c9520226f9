//! Runs the capture script, and installs its result as a pin.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use proofmark_protocol::{Digest, Floats, Request};
use serde::Deserialize;
use serde_json::json;

use crate::names::NamedManifest;
use crate::pin::{FORMAT, MANIFEST, Manifest, OUTPUTS, Pin, Rerun};
use crate::{Located, Names, Ratified, Worker};

/// A capture that starts a Python of its own, and finds its model itself.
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

impl Capture<'_> {
    /// An earlier pin in `folder` stays unless this one is complete, and not degenerate.
    pub fn run(self, folder: &Path) -> Result<Pin> {
        let Self { device, revision, requests, workload, fp8_cache, command, .. } = self;
        let mut worker = Worker::start(self.python)?;
        let model = &worker.locate(self.model, revision)?;
        ensure!(
            model.files == *self.model_files,
            "the oracle read other model files than the spec pins: {}",
            json!(model.files)
        );
        let job = CaptureJob {
            device,
            model,
            revision,
            requests,
            workload,
            fp8_cache,
            nudged_runs: 0,
            with_names: false,
            command,
        };
        Ok(job.run(&mut worker, folder)?.pin)
    }
}

/// A capture by a Python that is running already.
pub struct CaptureJob<'a> {
    /// A torch device.
    pub device: &'a str,
    pub model: &'a Located,
    pub revision: Option<&'a str>,
    pub requests: &'a [Request],
    pub workload: &'a Digest,
    /// Whether the BF16 runs round their cache to FP8.
    pub fp8_cache: bool,
    /// How many more runs to make in BF16, and again in FP32, in which each key and value moves by up to
    /// one step of BF16 before the cache rounds it. With experts, a last one breaks the FP32 routers' near-ties.
    pub nudged_runs: usize,
    /// Whether the pin also holds the text of its tokens.
    pub with_names: bool,
    /// The command that repeats this capture.
    pub command: String,
}

#[derive(Deserialize)]
struct Facts {
    tool: String,
    device: String,
    names: Option<Names>,
    /// Each run's log-probabilities and choices.
    nudged: Vec<(Vec<f32>, Vec<u32>)>,
}

pub struct Captured {
    pub pin: Pin,
    pub names: Option<Names>,
    /// These are no part of the pin.
    pub nudged: Vec<Rerun>,
}

impl CaptureJob<'_> {
    /// An earlier pin in `folder` stays unless this one is complete, and not degenerate.
    pub fn run(self, worker: &mut Worker, folder: &Path) -> Result<Captured> {
        let staging = tempfile::tempdir()?;
        let out = staging.path();
        let job = json!({
            "model": self.model.path,
            "names": self.with_names,
            "requests": self.requests,
            "device": self.device,
            "fp8_cache": self.fp8_cache,
            "nudged_runs": self.nudged_runs,
            "out": out,
        });
        worker.run("capture", job)?;
        let facts: Facts = serde_json::from_slice(&fs::read(out.join("capture.json"))?)?;
        let manifest = Manifest {
            format: FORMAT,
            tool: facts.tool,
            device: facts.device,
            command: self.command,
            revision: self.revision.map(Into::into),
            model_files: self.model.files.clone(),
            workload: self.workload.clone(),
            outputs: Digest::of_file(&out.join(OUTPUTS))?,
            kv_dtype: self.fp8_cache.then(|| "fp8".into()),
        };
        let file = NamedManifest { manifest, names: facts.names };
        fs::write(out.join(MANIFEST), serde_json::to_string_pretty(&file)? + "\n")?;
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
        let rerun = |(logprobs, choices)| Rerun { logprobs: Floats(logprobs), choices };
        Ok(Captured {
            pin,
            names: file.names,
            nudged: facts.nudged.into_iter().map(rerun).collect(),
        })
    }
}
