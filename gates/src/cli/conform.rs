//! `proofmark conform`.

use anyhow::Result;

use super::output::Format;
use crate::conform::{self, Options};
use crate::evidence::Status;
use crate::system::terminal::{self, painted};

pub fn run(options: &Options, format: Format) -> Result<Status> {
    let report = conform::run(options)?;
    format.print(&report, |report| {
        let rows = report
            .checks
            .iter()
            .map(|it| [it.name.into(), it.status.to_string(), it.detail.clone()]);
        terminal::print(["check", "verdict", "detail"], rows);
        if !report.unchecked.is_empty() {
            let names = terminal::plain(&report.unchecked.join(", "));
            println!("These capabilities are checked only by the rules that use them: {names}");
        }
        println!(
            "{}. This says nothing of whether its numbers are right: a gate does.",
            painted(report.status)
        );
    })?;
    Ok(report.status)
}
