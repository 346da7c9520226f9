//! What every trial must satisfy, whatever its rule: asked for is not the same as happened.

use proofmark_protocol::{FinishReason, Hello, ProblemKind, counter};

use super::{Cause, Checked, Finding, expected, guard};
use crate::evidence::{Identity, JobAnswer, Series, Stop};
use crate::plan::{Load, Plan, Trial};

/// A graph that is only captured, or replayed once, has not shown that it reads new inputs.
const MIN_REPLAYS: u64 = 3;

pub fn stopped(name: &str, stop: &Stop) -> Finding {
    let (cause, why) = match stop {
        Stop::Reported(problem) => match &problem.kind {
            ProblemKind::Absent => return Finding::Pending(problem.message.clone()),
            ProblemKind::Lacks(capability) => (Cause::Lacks(capability.clone()), &*problem.message),
            ProblemKind::BadInput => (Cause::Guard, &*problem.message),
            ProblemKind::Failed => (Cause::Crash, &*problem.message),
        },
        Stop::Crashed(why) => (Cause::Crash, &**why),
        Stop::TimedOut => (Cause::Timeout, "the engine did not answer in time"),
    };
    Finding::Broken(cause, format!("`{name}`: {why}"))
}

pub fn trial<'p>(plan: &'p Plan, name: &str) -> Checked<&'p Trial> {
    let missing = || Finding::Broken(Cause::Guard, format!("the plan has no trial `{name}`"));
    plan.trials.get(name).ok_or_else(missing)
}

pub fn load<'p>(plan: &'p Plan, name: &str) -> Checked<&'p Load> {
    let load = trial(plan, name)?.load().filter(|load| plan.workloads.contains_key(&load.workload));
    load.ok_or_else(|| Finding::Broken(Cause::Guard, format!("`{name}` has no workload")))
}

/// The right build, on the right model, with the settings that were asked for.
pub fn identity(plan: &Plan, name: &str, series: &Series, found: &Identity) -> Checked<()> {
    let Identity { hello, model_files } = found;
    if hello.build != series.build {
        let (was, is) = (hello.build.short(), series.build.short());
        let why = format!(
            "the engine is stale: it was built from {was}, and the source is {is}; rebuild it"
        );
        return Err(Finding::Pending(why));
    }
    let asked = trial(plan, name)?.settings.iter().map(|(key, value)| (key.as_str(), value));
    for (key, value) in asked.chain([("backend", &series.backend)]) {
        let resolved = hello.settings.get(key);
        guard(resolved.is_some_and(|resolved| resolved == value || value == "auto"), || {
            format!("`{name}` asked for {key} = {value}, and the engine has {resolved:?}")
        })?;
    }
    let model = &plan.model;
    guard(hello.model.revision == model.revision, || {
        format!(
            "the model is at {:?}, and the spec pins {:?}",
            hello.model.revision, model.revision
        )
    })?;
    for file in model_files.keys().chain(model.files.keys()) {
        guard(model_files.get(file) == model.files.get(file), || match model_files.get(file) {
            Some(digest) => {
                format!("the model's {file} has SHA-256 {digest}, which the spec does not pin")
            }
            None => format!("the spec pins the model's {file}, which the engine did not read"),
        })?;
    }
    let architecture = &hello.device.architecture;
    if !plan.architectures.is_empty() && !plan.architectures.contains(architecture) {
        let wanted = plan.architectures.join(" or ");
        return Err(Finding::Pending(format!("this device is {architecture}: run on {wanted}")));
    }
    guard(series.identity().is_none_or(|first| first.hello.device == hello.device), || {
        format!("`{name}` ran on {}, and other trials ran elsewhere", hello.device)
    })
}

/// Each request was answered once, for the prompt that it had.
pub fn requests(plan: &Plan, name: &str, answer: &JobAnswer) -> Checked<()> {
    let requests = &plan.workloads[&load(plan, name)?.workload].requests;
    let indices = answer.completions.iter().map(|completion| completion.index);
    guard(indices.clone().eq(0..requests.len()), || {
        format!(
            "`{name}` has {} requests, and the answers are to {:?}",
            requests.len(),
            Vec::from_iter(indices)
        )
    })?;
    for (request, completion) in requests.iter().zip(&answer.completions) {
        guard(request.prompt_ids.as_ref().is_none_or(|ids| *ids == completion.prompt_ids), || {
            format!("`{name}` changed the prompt of request {}", completion.index)
        })?;
    }
    Ok(())
}

/// Every token was produced, at the concurrency and in the graph mode that the trial states.
pub fn complete(plan: &Plan, name: &str, hello: &Hello, answer: &JobAnswer) -> Checked<()> {
    requests(plan, name, answer)?;
    let load = load(plan, name)?;
    let workload = &plan.workloads[&load.workload];
    for (request, completion) in workload.requests.iter().zip(&answer.completions) {
        let counts = [completion.output_ids.len(), completion.logprobs.len()].map(Some);
        let whole = match workload.cancels(completion.index) {
            true => {
                counts[0] < request.max_tokens
                    && completion.finish_reason == FinishReason::Cancelled
            }
            false => {
                counts == [request.max_tokens; 2]
                    && completion.finish_reason == FinishReason::Length
            }
        };
        guard(whole, || {
            let (index, count) = (completion.index, completion.output_ids.len());
            let why = completion.error.clone().unwrap_or(format!("{:?}", completion.finish_reason));
            format!("`{name}`: request {index} ended after {count} tokens: {why}")
        })?;
    }
    if let Some(what) = expected::unmet(trial(plan, name)?, hello, answer) {
        return Err(Finding::Broken(Cause::Guard, format!("`{name}`: {what}")));
    }
    let (summary, steps) = (&answer.summary, &answer.summary.steps);
    let peak = steps.iter().map(|step| step.live).max().unwrap_or(0);
    guard(peak == load.concurrency, || {
        format!(
            "`{name}` asked for concurrency {}, and its widest step had {peak}",
            load.concurrency
        )
    })?;
    let decoded: usize =
        answer.completions.iter().map(|c| c.output_ids.len().saturating_sub(1)).sum();
    guard(steps.iter().map(|step| step.live).sum::<usize>() == decoded, || {
        format!("the steps of `{name}` do not add up to its {decoded} decoded tokens")
    })?;
    let (replays, eager) =
        (summary.count(counter::GRAPH_REPLAYS), summary.count(counter::EAGER_STEPS));
    let graphs = hello.settings.get("graph").is_some_and(|mode| mode == "on");
    let witnessed = if graphs { replays >= MIN_REPLAYS && eager == 0 } else { replays == 0 };
    guard(witnessed && replays + eager == steps.len() as u64, || {
        let mode = if graphs { "on" } else { "off" };
        format!(
            "`{name}` has graphs {mode}, with {replays} replays and {eager} eager steps of {}",
            steps.len()
        )
    })
}

/// [`complete`], for a trial of a series.
pub fn completed(plan: &Plan, name: &str, series: &Series) -> Checked<()> {
    match (series.hello(name), series.job(name)) {
        (Some(hello), Some(answer)) => complete(plan, name, hello, answer),
        _ => Err(Finding::Unobserved(name.into())),
    }
}
