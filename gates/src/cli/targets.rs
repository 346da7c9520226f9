//! The flags that choose specs, and where they run.

use anyhow::Result;

use crate::project::Project;
use crate::run::lab::Lab;
use crate::run::placement::Placement;
use crate::spec::OutOfScope;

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
    /// Returns the flags, with the suite's own runtime if they name no other place.
    pub fn placement_in(&self, project: &Project) -> Placement {
        let mut placement = self.placement.clone();
        if let (Some(suite), None, None) = (&self.suite, &placement.backend, &placement.runtime) {
            let own = project.config.runtimes.iter().find(|(_, it)| it.suites.contains(suite));
            placement.runtime = own.map(|(name, _)| name.clone());
        }
        placement
    }

    pub fn open<'a>(&self, project: &'a Project) -> Result<Vec<Lab<'a>>> {
        let specs = project.select(&self.specs, self.suite.as_deref())?;
        let placement = self.placement_in(project);
        let mut labs = Vec::new();
        let mut outside = None;
        // Those that were named come first. One of a suite may claim nothing on this back end.
        for (index, spec) in specs.iter().enumerate() {
            match Lab::open(project, spec, &placement) {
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
