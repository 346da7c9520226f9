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
    pub fn flags(&self) -> String {
        let flags = [
            ("backend", self.backend.clone()),
            ("device", self.device.map(|device| device.to_string())),
            ("runtime", self.runtime.clone()),
        ];
        flags
            .iter()
            .filter_map(|(name, value)| {
                Some(format!(" --{name} {}", messages::quote(value.as_ref()?)))
            })
            .collect()
    }
}
