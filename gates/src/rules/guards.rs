//! What every trial must satisfy, whatever its rule: asked for is not the same as happened.

use proofmark_protocol::{FinishReason, Hello, ProblemKind, Request, counter};

use super::{Cause, Checked, Finding, expected, guard};
use crate::evidence::{Identity, JobAnswer, Series, Stop};
use crate::plan::{Adapter, Comparator, Load, Plan, Trial};
use crate::workload::Workload;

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

/// The work that an answer must be to.
pub struct Asked<'p> {
    pub name: &'p str,
    pub trial: &'p Trial,
    pub workload: &'p Workload,
    pub requests: &'p [Request],
    pub concurrency: usize,
}

impl<'p> Asked<'p> {
    pub fn of(plan: &'p Plan, name: &'p str) -> Checked<Self> {
        let (trial, load) = (trial(plan, name)?, load(plan, name)?);
        let (workload, concurrency) = (&plan.workloads[&load.workload], load.concurrency);
        Ok(Self { name, trial, workload, requests: &workload.requests, concurrency })
    }
}

/// The right build, on the right model, with the settings that were asked for.
pub fn identity(plan: &Plan, name: &str, series: &Series, found: &Identity) -> Checked<()> {
    let (trial, Identity { hello, model_files, .. }) = (trial(plan, name)?, found);
    let (comparator, model) = (plan.comparator(trial), plan.model_of(trial));
    if comparator.is_none() && hello.build != series.build {
        let (was, is) = (hello.build.short(), series.build.short());
        let why = format!(
            "the engine is stale: it was built from {was}, and the source is {is}; rebuild it"
        );
        return Err(Finding::Pending(why));
    }
    let asked = trial.settings.iter().map(|(key, value)| (key.as_str(), value));
    for (key, value) in asked.chain([("backend", &series.backend)]) {
        let resolved = hello.settings.get(key);
        // A server sizes its own cache, and more room than was asked for changes no result.
        let roomier = comparator.is_some() && key == "kv-tokens" && {
            resolved.and_then(|tokens| tokens.parse::<u64>().ok()) > value.parse().ok()
        };
        guard(roomier || resolved.is_some_and(|r| r == value || value == "auto"), || {
            format!("`{name}` asked for {key} = {value}, and the engine has {resolved:?}")
        })?;
    }
    // Another engine is handed the revision's folder, so only the files' hashes speak for it.
    guard(comparator.is_some() || hello.model.revision == model.revision, || {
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
    if let Some(comparator) = comparator {
        guard(comparator.adapter != Adapter::Proofmark || hello.build != series.build, || {
            format!("`{name}` was built from this project's source, so mutants must check it")
        })?;
        return as_pinned(name, comparator, hello, &series.backend);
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

/// A version holds a commit if one of its words starts that commit, as in `0.2.dev7+g1a2b3c4d5`.
fn holds_commit(version: &str, commit: &str) -> bool {
    let words = version.split(|c: char| !c.is_ascii_alphanumeric());
    words.map(|word| word.trim_start_matches('g')).any(|w| w.len() >= 7 && commit.starts_with(w))
}

fn as_pinned(name: &str, comparator: &Comparator, hello: &Hello, backend: &str) -> Checked<()> {
    let found = hello.settings.get("version").map_or("no version", String::as_str);
    let release = found.split('+').next().unwrap_or(found);
    let versions = comparator.version.iter().map(|pin| (pin, pin == found || pin == release));
    let commits = comparator.revision.iter().map(|pin| (pin, holds_commit(found, pin)));
    for (pin, holds) in versions.chain(commits) {
        guard(holds, || format!("`{name}` reports {found}, and the spec pins {pin}"))?;
    }
    guard(backend == "cpu" || hello.settings.get("graph").is_some_and(|mode| mode == "on"), || {
        format!("`{name}` runs eager, and the spec pins it with graphs")
    })
}

/// Each request was answered once, for the prompt that it had.
pub fn requests(asked: &Asked, answer: &JobAnswer) -> Checked<()> {
    let Asked { name, requests, .. } = asked;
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
pub fn complete(asked: &Asked, hello: &Hello, answer: &JobAnswer) -> Checked<()> {
    requests(asked, answer)?;
    let Asked { name, trial, workload, concurrency, .. } = *asked;
    for (request, completion) in asked.requests.iter().zip(&answer.completions) {
        // A server pays for log-probabilities, so it gives them only when they are probed.
        let logprobs = trial.engine.is_none().then_some(completion.logprobs.len());
        let counts = [Some(completion.output_ids.len()), logprobs.or(request.max_tokens)];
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
    if let Some(what) = expected::unmet(trial, hello, answer) {
        return Err(Finding::Broken(Cause::Guard, format!("`{name}`: {what}")));
    }
    let (summary, steps) = (&answer.summary, &answer.summary.steps);
    let stepless = !trial.is_direct() && steps.is_empty();
    let peak = steps.iter().map(|step| step.live).max().unwrap_or(0);
    guard(stepless || peak == concurrency, || {
        format!("`{name}` asked for concurrency {concurrency}, and its widest step had {peak}")
    })?;
    guard(answer.overlap.map_or(!stepless, |overlap| overlap == concurrency), || {
        let seen = answer.overlap.unwrap_or(0);
        format!("`{name}` asked for concurrency {concurrency}, and at most {seen} overlapped")
    })?;
    if stepless {
        return Ok(());
    }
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
        (Some(hello), Some(answer)) => complete(&Asked::of(plan, name)?, hello, answer),
        _ => Err(Finding::Unobserved(name.into())),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_commit_is_found_in_a_version_only_as_a_word_of_seven_digits_or_more() {
        let commit = "e126687a9a828d513c01a07cd69f025f27d63280";
        let versions = ["0.1.dev1+ge126687a9.rocm7", "b9-e126687", "e12668", "0.1+ge126687b9", ""];
        let held = versions.map(|version| super::holds_commit(version, commit));
        assert_eq!(held, [true, true, false, false, false]);
    }
}
