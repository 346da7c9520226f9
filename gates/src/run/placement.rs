//! Where a plan runs.

use crate::messages;

/// Flags that say where to run, and are no part of a spec.
#[derive(clap::Args, Clone, Default)]
pub struct Placement {
    /// The back end [default: the first in each spec's scope]
    #[arg(long, value_parser = ["cpu", "hip", "cuda"])]
    pub backend: Option<String>,
    /// Which GPU
    #[arg(long)]
    pub device: Option<u16>,
    /// Run on a stand-in runtime of proofmark.toml, such as a simulator
    #[arg(long, conflicts_with = "backend")]
    pub runtime: Option<String>,
}

impl Placement {
    /// Returns the name and the value of each flag that was given.
    pub fn pairs(&self) -> impl Iterator<Item = (&'static str, String)> {
        let flags = [
            ("backend", self.backend.clone()),
            ("device", self.device.map(|device| device.to_string())),
            ("runtime", self.runtime.clone()),
        ];
        flags.into_iter().filter_map(|(name, value)| Some((name, value?)))
    }

    pub fn flags(&self) -> String {
        self.pairs().map(|(name, value)| format!(" --{name} {}", messages::quote(&value))).collect()
    }
}
