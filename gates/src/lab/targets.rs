//! The flags that choose specs, and where they run.

use anyhow::Result;

use super::Lab;
use crate::project::Project;
use crate::shell;
use crate::spec::OutOfScope;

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
                Some(format!(" --{name} {}", shell::quote(value.as_ref()?)))
            })
            .collect()
    }
}

/// Which specs to run, and where.
#[derive(clap::Args)]
pub struct Targets {
    /// Spec files, or their names [default: the `default` suite]
    specs: Vec<String>,
    /// A suite of proofmark.toml
    #[arg(long)]
    suite: Option<String>,
    #[command(flatten)]
    pub placement: Placement,
}

impl Targets {
    pub fn open<'a>(&self, project: &'a Project) -> Result<Vec<Lab<'a>>> {
        let specs = project.select(&self.specs, self.suite.as_deref())?;
        let (mut labs, mut outside) = (Vec::new(), None);
        // Those that were named come first. One of a suite may claim nothing on this back end.
        for (index, spec) in specs.iter().enumerate() {
            match Lab::open(project, spec, &self.placement) {
                Err(why) if index >= self.specs.len() && why.is::<OutOfScope>() => {
                    eprintln!("left out: {why}");
                    outside = Some(why);
                }
                lab => labs.push(lab?),
            }
        }
        outside.filter(|_| labs.is_empty()).map_or(Ok(labs), Err)
    }
}
