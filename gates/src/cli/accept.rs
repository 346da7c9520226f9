//! `proofmark accept`.

use std::path::Path;

use anyhow::Result;
use serde::Serialize;

use super::output::{Format, print_predated};
use crate::evidence::{Status, Verifier};
use crate::judge::acceptance::Assessment;
use crate::project::Project;
use crate::report::tables;
use crate::run::lab::Lab;
use crate::run::placement::Placement;
use crate::system::terminal;
use crate::system::terminal::plain;
use crate::timing::accept;
use crate::timing::accept::Options;

#[derive(clap::Args)]
pub struct Arguments {
    /// A spec with an [accept] table, or its name
    spec: String,
    #[command(flatten)]
    placement: Placement,
    #[command(flatten)]
    options: Options,
}

#[derive(Serialize)]
struct Report<'a> {
    evidence: &'a Path,
    #[serde(flatten)]
    assessment: &'a Assessment,
}

pub fn run(arguments: &Arguments, format: Format) -> Result<Status> {
    let project = Project::find()?;
    let lab = Lab::open(&project, &project.find_spec(&arguments.spec)?, &arguments.placement)?;
    let (folder, assessment) = accept::accept(lab, arguments.placement.device, &arguments.options)?;
    show(Path::new(&project.relative(&folder.path)), &assessment, format)
}

pub fn show(evidence: &Path, assessment: &Assessment, format: Format) -> Result<Status> {
    let conclusion = &assessment.conclusion;
    format.print(&Report { evidence, assessment }, |_| {
        println!("{}", plain(&assessment.spec));
        let verdicts = [tables::chain(conclusion), tables::earlier(&assessment.earlier)];
        let all = verdicts.into_iter().chain(tables::figures(assessment));
        for table in all.filter(|table| !table.rows.is_empty()) {
            println!("\n{}", table.title);
            terminal::print_rows(&table.header, table.rows);
        }
        println!("\n{}", plain(&Verifier::credit(assessment.verifier.as_ref())));
        print_predated(&assessment.predates);
        println!("\n{}. {}", conclusion.verdict, plain(&conclusion.reason));
        println!("Evidence: {}\nNext: {}", evidence.display(), plain(&conclusion.next));
    })?;
    Ok(conclusion.verdict.status())
}
