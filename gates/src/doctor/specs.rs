//! Whether a spec can run here. Files are looked for, and the gate itself hashes them.

use std::collections::BTreeSet;

use anyhow::Result;
use serde::Serialize;

use super::Item;
use crate::evidence::Status;
use crate::plan::{BINARY, Origin, Plan, Taps, Work};
use crate::project::Project;
use crate::run::lab::Lab;
use crate::spec;
use crate::system::programs;
use crate::timing::accept;

#[derive(Serialize)]
pub struct Readiness {
    pub spec: String,
    /// The back ends, or the stand-in runtime, on which its gate lacks nothing.
    pub runs_on: Vec<String>,
    /// If there is none: what the nearest lacks, each with its remedy.
    pub missing: Vec<String>,
}

pub fn readiness(project: &Project, path: &str, machine: &[Item]) -> Readiness {
    let spec = path.into();
    let mut runs_on = Vec::new();
    if let Err(why) = spec::compile(project, path, None) {
        return Readiness { spec, runs_on, missing: vec![format!("{why:#}")] };
    }
    let mut shortfalls = Vec::new();
    for plan in spec::BACKENDS.iter().filter_map(|it| spec::compile(project, path, Some(it)).ok()) {
        let place = plan.runtime.clone().unwrap_or(plan.backend.clone());
        let missing = lacks(project, plan, machine).unwrap_or_else(|why| vec![format!("{why:#}")]);
        runs_on.extend(missing.is_empty().then_some(place));
        shortfalls.push(missing);
    }
    Readiness {
        spec,
        runs_on,
        missing: shortfalls.into_iter().min_by_key(Vec::len).unwrap_or_default(),
    }
}

fn lacks(project: &Project, plan: Plan, machine: &[Item]) -> Result<Vec<String>> {
    let item = |name: &str| machine.iter().find(|item| item.name == name);
    let mut needs = BTreeSet::from_iter(plan.needs.iter().map(String::as_str));
    let mut missing = Vec::new();
    let mut models = BTreeSet::new();
    let runtime = plan.runtime.as_ref().map(|name| project.runtime(name)).transpose()?;
    needs.extend(runtime.iter().flat_map(|runtime| &runtime.needs).map(String::as_str));
    for trial in plan.claims.iter().flat_map(|claim| &claim.trials).map(|name| &plan.trials[name]) {
        if let Work::Command(script) = &trial.work {
            needs.insert(&script.run[0]);
            continue;
        }
        if let Some(Taps::Measured(python)) = trial.load().and_then(|load| load.taps.as_ref()) {
            needs.insert(&python.program);
        }
        let engine = plan.engine(trial);
        if engine.is_attached() {
            continue;
        }
        needs.extend(match (engine.origin, engine.launch().0[0].as_str()) {
            (Origin::Source(source), _) if source.embeds_digest => Some(programs::ENGINE),
            (_, BINARY) => project.engine_config()?.build.first().map(String::as_str),
            (_, program) => Some(program),
        });
        models.extend(project.model_folder(engine.model).err().map(|why| why.message));
        match (runtime, plan.backend.as_str()) {
            (None, "hip") => needs.extend(["hip", "hiprtc"]),
            (None, "cuda") => needs.extend(["cuda", "nvrtc"]),
            _ => {}
        }
    }
    if project.bundle.is_none() && plan.claims.iter().any(|claim| !claim.kills.is_empty()) {
        needs.extend(project.engine_config()?.build.first().map(String::as_str));
    }
    for name in needs {
        let supply = match item(name) {
            Some(item) if item.usable => continue,
            None if programs::find(&project.root, name).is_some() => continue,
            Some(Item { detail, remedy: Some(remedy), .. }) => {
                missing.push(format!("{detail}: {remedy}"));
                continue;
            }
            Some(item) => item.supply.as_ref(),
            None => project.supplier(name),
        };
        let remedy = supply.map_or("install it".into(), |command| format!("run `{command}`"));
        missing.push(format!("there is no {name}: {remedy}"));
    }
    let devices = item(&plan.backend).map_or(&[][..], |item| &item.devices);
    let fits = devices.iter().any(|device| plan.architectures.contains(&device.architecture));
    if runtime.is_none() && !plan.architectures.is_empty() && !fits {
        missing.push(format!("it needs a device that is {}", plan.architectures.join(" or ")));
    }
    let pins = accept::oracle_links(&Lab::with_plan(project, plan)?);
    let unready = pins.into_iter().filter(|link| link.status != Status::Pass);
    missing
        .extend(unready.map(|link| format!("{}: {}", link.reason, link.next.unwrap_or_default())));
    missing.extend(models);
    Ok(missing)
}
