//! `proofmark first-run`.

use anyhow::Result;

use super::output::Format;
use crate::evidence::Status;
use crate::first_run::{self, Options, Summary};
use crate::project::Project;
use crate::system::terminal;
use crate::system::terminal::plain;

pub fn run(options: &Options, format: Format) -> Result<Status> {
    let summary = first_run::run(&Project::find()?, options)?;
    format.print(&summary, print)?;
    Ok(summary.status)
}

fn print(summary: &Summary) {
    println!("\n{} on {}", plain(&summary.spec), plain(&summary.device));
    let steps = summary.steps.iter().map(|step| {
        [
            step.name.into(),
            step.status.to_string(),
            format!("{:.0}", step.seconds),
            step.detail.clone(),
        ]
    });
    terminal::print(["step", "status", "seconds", "detail"], steps);
    let figures = summary.figures.iter().map(|figure| {
        let rates = &figure.rates;
        let [aggregate, decode, first] =
            [rates.aggregate_tok_s, rates.decode_tok_s, rates.first_token_ms]
                .map(|it| format!("{it:.1}"));
        [figure.arm.clone(), aggregate, decode, first, figure.standing.clone()]
    });
    if !summary.figures.is_empty() {
        println!();
        terminal::print(
            ["arm", "aggregate tok/s", "request decode tok/s", "first token ms", "standing"],
            figures,
        );
    }
    println!(
        "\n{}. Next: send {} to the project, whatever the result",
        terminal::painted(summary.status),
        plain(&summary.file.to_string_lossy())
    );
}
