//! Runs the capture script, and installs its result as a pin.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use proofmark_protocol::{Digest, Request};
use serde::Deserialize;
use serde_json::json;

use crate::pin::{FORMAT, MANIFEST, Manifest, OUTPUTS, Pin};
use crate::{Located, Names, Ratified, Worker};

pub struct Capture<'a> {
    /// A torch device.
    pub device: &'a str,
    pub model: &'a Located,
    pub revision: Option<&'a str>,
    pub requests: &'a [Request],
    pub workload: &'a Digest,
    /// Whether the BF16 runs round their cache to FP8.
    pub fp8_cache: bool,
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
}

impl Capture<'_> {
    /// An earlier pin in `folder` stays unless this one is complete, and not degenerate.
    pub fn run(self, worker: &mut Worker, folder: &Path) -> Result<Pin> {
        let staging = tempfile::tempdir()?;
        let out = staging.path();
        let job = json!({
            "model": self.model.path,
            "names": self.with_names,
            "requests": self.requests,
            "device": self.device,
            "fp8_cache": self.fp8_cache,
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
            names: facts.names,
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
