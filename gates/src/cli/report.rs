//! `proofmark report`.

use std::path::PathBuf;

use anyhow::Result;
use serde_json::json;

use super::output::Format;
use super::verify::Verified;
use crate::evidence::Status;
use crate::report;
use crate::system::files;

#[derive(clap::Args)]
pub struct Arguments {
    /// An evidence folder that `accept` or `gate` wrote
    folder: PathBuf,
    /// The page to write [default: report.html in the folder]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
}

pub fn run(arguments: &Arguments, format: Format) -> Result<Status> {
    let page = match Verified::read(&arguments.folder)? {
        Verified::Acceptance(folder, assessment) => {
            report::acceptance(&folder.journal, &assessment)
        }
        Verified::Gate(receipt) => report::gate(&receipt),
    };
    let out = arguments.out.clone().unwrap_or(arguments.folder.join("report.html"));
    files::write(&out, page.as_bytes())?;
    format.print(&json!({ "report": out }), |_| println!("Wrote {}", out.display()))?;
    Ok(Status::Pass)
}
