//! `proofmark mutate`.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::Result;

use super::output::Format;
use super::targets::Targets;
use crate::evidence::Status;
use crate::mutate::faults::Selection;
use crate::mutate::{Report, Shard, generated, matrix, render};
use crate::project::Project;
use crate::system::files;

const FOR_THE_CATALOGUE: [&str; 10] = [
    "patch",
    "survivors",
    "waive",
    "in_diff",
    "detector_removal",
    "cargo_mutants",
    "details",
    "junit",
    "markdown",
    "review",
];

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    targets: Targets,
    #[command(flatten)]
    selection: Selection,
    /// Also run each mutant against the checks that do not name it
    #[arg(long)]
    detector_removal: bool,
    /// Also run cargo-mutants, as .cargo/mutants.toml sets it up
    #[arg(long)]
    cargo_mutants: bool,
    /// Run generated mutants against every check, in place of the catalogue
    #[arg(long, group = "unnamed", conflicts_with_all = FOR_THE_CATALOGUE)]
    generated: bool,
    /// Run the mutants of this catalogue file against every check, in place of the project's own
    #[arg(long, value_name = "FILE", group = "unnamed", conflicts_with_all = FOR_THE_CATALOGUE)]
    faults: Option<PathBuf>,
    /// Run only the mutants that this `--json` report has missed, and report on both runs. It can be repeated
    #[arg(long, value_name = "FILE", requires = "unnamed", conflicts_with_all = ["shard", "merge"])]
    missed_in: Vec<PathBuf>,
    /// Run one part of the work
    #[arg(long, value_name = "K/N", default_value = "1/1")]
    shard: Shard,
    /// Run nothing, and join the `--json` output of every shard
    #[arg(long, value_name = "FILE", num_args = 1.., conflicts_with_all = ["shard", "review", "specs"])]
    merge: Vec<PathBuf>,
    /// Mutants to run at once. Each loads the model
    #[arg(long, default_value = "1")]
    jobs: NonZeroUsize,
    /// Show the assertion, divergence and diff of killed mutants too
    #[arg(long)]
    details: bool,
    /// Also write JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    /// Also write a Markdown summary
    #[arg(long, value_name = "FILE")]
    markdown: Option<PathBuf>,
    /// Write a review record of this run under this name
    #[arg(long, value_name = "REVIEWER", conflicts_with = "shard", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    review: Option<String>,
}

pub fn run(arguments: &Arguments, format: Format) -> Result<Status> {
    if arguments.generated || arguments.faults.is_some() {
        return run_generated(arguments, format);
    }
    let report = match &arguments.merge[..] {
        [] => mutate(&Project::find()?, arguments)?,
        paths => {
            Report::merge(paths.iter().map(|path| files::read_json(path)).collect::<Result<_>>()?)?
        }
    };
    format.print(&report, |report| render::text(report, arguments.details))?;
    if let Some(path) = &arguments.junit {
        files::write(path, render::junit(&report).as_bytes())?;
    }
    if let Some(path) = &arguments.markdown {
        files::write(path, render::markdown(&report).as_bytes())?;
    }
    Ok(report.status)
}

fn mutate(project: &Project, arguments: &Arguments) -> Result<Report> {
    let options = matrix::Options {
        selection: &arguments.selection,
        placement: &arguments.targets.placement_in(project),
        shard: arguments.shard,
        jobs: arguments.jobs,
        detector_removal: arguments.detector_removal,
        cargo_mutants: arguments.cargo_mutants,
        review: arguments.review.as_deref(),
    };
    matrix::run(project, &arguments.targets.open(project)?, &options)
}

fn run_generated(arguments: &Arguments, format: Format) -> Result<Status> {
    let report = if arguments.merge.is_empty() {
        let project = Project::find()?;
        let options = generated::Options {
            faults: arguments.faults.as_deref(),
            only: &arguments.selection.mutant,
            shard: arguments.shard,
            missed_in: &arguments.missed_in,
            jobs: arguments.jobs,
        };
        generated::run(&project, &arguments.targets.open(&project)?, &options)?
    } else {
        let shards = arguments.merge.iter().map(|path| files::read_json(path));
        generated::Report::merge(shards.collect::<Result<_>>()?)?
    };
    format.print(&report, generated::print)?;
    Ok(report.status)
}
