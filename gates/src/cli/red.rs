//! `proofmark red`.

use anyhow::{Result, ensure};

use super::output::Format;
use crate::evidence::Status;
use crate::project::Project;
use crate::run::lab::Lab;
use crate::run::placement::Placement;
use crate::run::red::{Replay, record, replay};
use crate::system::terminal;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("what").required(true))]
pub struct Arguments {
    /// The spec whose `red` claims to record
    #[arg(group = "what")]
    spec: Option<String>,
    /// Only this claim
    #[arg(long, requires = "spec")]
    claim: Option<String>,
    /// Replay every record, and write nothing
    #[arg(long, group = "what")]
    all: bool,
    /// Replay the most recently committed records, and write nothing
    #[arg(long, group = "what")]
    newest: bool,
    #[command(flatten)]
    placement: Placement,
}

pub fn run(arguments: &Arguments, format: Format) -> Result<Status> {
    let project = Project::find()?;
    let folder = &project.config.red_records;
    let replays = match &arguments.spec {
        Some(spec) => record(
            &Lab::open(&project, &project.find_spec(spec)?, &arguments.placement)?,
            arguments.claim.as_ref(),
        )?,
        None if arguments.all => {
            replay(&project, &proofmark_protocol::list_files(&project.root, &[folder])?)?
        }
        None => replay(&project, &project.git().newest(folder)?)?,
    };
    ensure!(!replays.is_empty(), "the selection matches no red-before claim or record");
    format.print(&replays, |replays| print(replays))?;
    Ok(Status::worst(replays.iter().map(|replay| replay.status)))
}

pub fn print(replays: &[Replay]) {
    let rows = replays.iter().map(|replay| {
        [
            replay.claim.clone(),
            replay.before[..12].into(),
            replay.status.to_string(),
            replay.detail.clone(),
        ]
    });
    terminal::print(["claim", "before", "verdict", "detail"], rows);
}
