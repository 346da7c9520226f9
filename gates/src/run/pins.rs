//! Has the oracle capture a plan's pins.

use anyhow::{Result, bail};
use proofmark_oracles::{CaptureJob, Captured, Located, Worker};

use crate::messages::quote;
use crate::plan::{Model, Plan};
use crate::project::Project;
use crate::system::progress::Heartbeat;

/// Returns the plan's model, if it is the one that the spec pins.
pub fn locate(project: &Project, plan: &Plan, worker: &mut Worker) -> Result<Located> {
    let Model { source, revision, files } = &plan.model;
    let _heartbeat = Heartbeat::start(format!("reading {source}"));
    let found = match revision {
        Some(revision) => worker.locate(source, Some(revision))?,
        None => {
            project.model_folder(&plan.model)?;
            worker.locate(&project.root.join(source).to_string_lossy(), None)?
        }
    };
    if let Some(name) = Model::difference(files, &found.files) {
        let rehash = format!("{} rehash {}", project.command(), quote(&plan.spec));
        bail!("the model's {name} is not as the spec pins it: if that is meant, run `{rehash}`");
    }
    Ok(found)
}

pub fn capture(
    project: &Project,
    plan: &Plan,
    name: &str,
    model: &Located,
    worker: &mut Worker,
    torch_device: &str,
) -> Result<Captured> {
    let oracle = &plan.oracles[name];
    let mut checked = (plan.trials.values())
        .filter(|trial| trial.load().is_some_and(|load| load.oracle.as_deref() == Some(name)));
    let workload = &plan.workloads[&oracle.workload];
    let [spec, pin, device] = [&plan.spec, name, torch_device].map(quote);
    let capture = CaptureJob {
        device: torch_device,
        model,
        revision: plan.model.revision.as_deref(),
        requests: &workload.requests,
        workload: &workload.digest,
        nudged_runs: 0,
        with_names: checked.clone().any(|trial| plan.engine(trial).speaks_text()),
        fp8_cache: checked.any(|it| it.settings.get("kv-dtype").is_some_and(|it| it == "fp8")),
        command: format!("proofmark oracle capture {spec} --pin {pin} --torch-device {device}"),
    };
    let _heartbeat = Heartbeat::start(format!("capturing `{name}`"));
    capture.run(worker, &project.root.join(&oracle.pin))
}
