//! `proofmark report`.

use std::path::PathBuf;

use anyhow::Result;
use serde_json::json;

use super::output::Format;
use super::verify::Verified;
use crate::evidence::Status;
use crate::report;
use crate::system::files;
use crate::system::terminal::painted;

#[derive(clap::Args)]
pub struct Arguments {
    /// An evidence folder that `accept` or `gate` wrote
    folder: PathBuf,
    /// The page to write [default: report.html in the folder]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
}

pub fn run(arguments: &Arguments, format: Format) -> Result<Status> {
    let (page, status) = match Verified::read(&arguments.folder)? {
        Verified::Acceptance(folder, assessment) => {
            (report::acceptance(&folder.journal, &assessment), Status::Pass)
        }
        Verified::Gate(receipt) => (report::gate(&receipt), Status::Pass),
        Verified::Unpassed(gate) => (report::unpassed(&gate), gate.status()),
    };
    let out = arguments.out.clone().unwrap_or(arguments.folder.join("report.html"));
    files::write(&out, page.as_bytes())?;
    let mut result = json!({ "report": out });
    if status != Status::Pass {
        result["status"] = json!(status);
    }
    format.print(&result, |_| {
        println!("Wrote {}", out.display());
        if status != Status::Pass {
            println!("The gate is {}, so there is no receipt.", painted(status));
        }
    })?;
    Ok(status)
}
