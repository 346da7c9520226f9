//! `proofmark init`.

use std::path::Path;

use anyhow::{Result, ensure};

use super::output::Format;
use crate::evidence::Status;
use crate::system::{files, programs};

macro_rules! embedded {
    ($($target:literal: $source:literal,)*) => {
        &[$(($target, include_bytes!(concat!("../../starter/", $source))),)*]
    };
}

/// The models, workloads and pins are links to the project's own.
const STARTER: &[(&str, &[u8])] = embedded! {
    "proofmark.toml": "project.toml",
    "proofmark/starter.md": "starter.md",
    "proofmark/mutants/starter.toml": "mutants.toml",
    "proofmark/example/largest.sh": "largest.sh",
    "proofmark/example/check.sh": "check.sh",
    "proofmark/engine.md": "engine.md",
    "proofmark/smollm2.md": "smollm2.md",
    "proofmark/tiny/config.json": "tiny/config.json",
    "proofmark/tiny/workload.toml": "tiny/workload.toml",
    "proofmark/tiny/pin/pin.json": "tiny/pin.json",
    "proofmark/tiny/pin/outputs.safetensors": "tiny/outputs.safetensors",
    "proofmark/tiny/pin/band-bf16.json": "tiny/band-bf16.json",
    "proofmark/smollm2/workload.toml": "smollm2/workload.toml",
    "proofmark/smollm2/pin/pin.json": "smollm2/pin.json",
    "proofmark/smollm2/pin/outputs.safetensors": "smollm2/outputs.safetensors",
    "proofmark/smollm2/pin/band-bf16.json": "smollm2/band-bf16.json",
};

pub fn run(format: Format) -> Result<Status> {
    let paths = Vec::from_iter(STARTER.iter().map(|(path, _)| *path));
    for path in &paths {
        let is_free = Path::new(path).symlink_metadata().is_err();
        ensure!(is_free, "{path} exists already, so nothing was written");
    }
    let has_engine = programs::find(Path::new("."), programs::ENGINE).is_some();
    for (done, (path, bytes)) in STARTER.iter().enumerate() {
        let filled = str::from_utf8(bytes).ok().map(|text| fill(text, has_engine));
        files::write(&Path::new(".").join(path), filled.as_ref().map_or(bytes, String::as_bytes))
            // Half a project would stand in the way of the next attempt.
            .inspect_err(|_| {
                paths[..done].iter().for_each(|path| _ = std::fs::remove_file(path))
            })?;
    }
    format.print(&paths, |paths| {
        paths.iter().for_each(|path| println!("wrote {path}"));
        match has_engine {
            true => println!("Next: proofmark gate, and on real weights: proofmark gate smollm2"),
            false => println!(
                "Next: proofmark gate. With proofmark-engine installed, add --suite engine"
            ),
        }
        println!("For a receipt, commit these files first, and have git ignore `target`");
    })?;
    Ok(Status::Pass)
}

fn fill(text: &str, has_engine: bool) -> String {
    let first = if has_engine { "default = [\"proofmark/engine.md\", " } else { "default = [" };
    text.replace("\"VERSION\"", concat!('"', env!("CARGO_PKG_VERSION"), '"'))
        .replace("default = [", first)
}
