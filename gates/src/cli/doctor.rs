//! `proofmark doctor`.

use anyhow::Result;
use serde::Serialize;

use super::output::Format;
use crate::doctor;
use crate::doctor::{Item, Readiness};
use crate::evidence::Status;
use crate::project::Project;
use crate::system::terminal;
use crate::system::terminal::plain;

#[derive(Serialize)]
struct Report {
    machine: Vec<Item>,
    specs: Vec<Readiness>,
    next: String,
}

/// It passes if the default suite can run, or outside a project if there is an engine.
pub fn run(format: Format) -> Result<Status> {
    let project = Project::around()?;
    let machine = doctor::survey(project.as_ref());
    let (specs, ready, next) = match &project {
        Some(project) => {
            let all = project.all_specs();
            let specs =
                Vec::from_iter(all.iter().map(|it| doctor::readiness(project, it, &machine)));
            let usual = project.config.suites.get("default").map_or(&[][..], Vec::as_slice);
            let ready = specs.iter().all(|it| !usual.contains(&it.spec) || it.missing.is_empty());
            (specs, ready, format!("{} gate", project.command()))
        }
        None => (Vec::new(), machine[0].usable, "proofmark init".into()),
    };
    let next = if ready { next } else { format!("supply what is missing, then run {next}") };
    format.print(&Report { machine, specs, next }, print)?;
    Ok(if ready { Status::Pass } else { Status::Pending })
}

fn print(Report { machine, specs, next }: &Report) {
    let mut rows = Vec::new();
    for Item { kind, name, usable, detail, supply, remedy, .. } in machine {
        let supply = supply.iter().map(|command| format!("to get it: {command}"));
        let supply = supply.chain(remedy.iter().map(|remedy| format!("to use it: {remedy}")));
        let mut lines = Some(detail.clone()).filter(|it| !it.is_empty()).into_iter().chain(supply);
        let state = if *usable { "found" } else { "missing" };
        rows.push([kind.clone(), name.clone(), state.into(), lines.next().unwrap_or_default()]);
        rows.extend(lines.map(|line| [String::new(), String::new(), String::new(), line]));
    }
    println!("This machine");
    terminal::print(["kind", "name", "state", "detail"], rows);
    let (ready, unready): (Vec<_>, Vec<_>) = specs.iter().partition(|it| it.missing.is_empty());
    if !ready.is_empty() {
        println!("\nSpecs that can run here");
        terminal::print(
            ["spec", "on"],
            ready.iter().map(|it| [it.spec.clone(), it.runs_on.join(", ")]),
        );
    }
    for spec in unready {
        println!("\n{} cannot run here", plain(&spec.spec));
        spec.missing.iter().for_each(|why| println!("  {}", plain(why)));
    }
    println!("\nNext: {next}");
}
