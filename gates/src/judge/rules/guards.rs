//! What every trial must satisfy, whatever its rule: asked for is not the same as happened.

use std::fmt::Display;

use proofmark_protocol::{FinishReason, Hello, ProblemKind, Request, counter};
use serde_json::json;

use super::{Cause, Checked, Finding, expected, guard, has_graphs};
use crate::evidence::{JobAnswer, NAMELESS_TOKEN, Observations, Stop};
use crate::plan::TrialId;
use crate::plan::{
    CasePlan, Engine, JobPlan, Plan, Safeguard, Transport, Trial, Work, Workload, has_prefix_cache,
};

/// A graph that is only captured, or replayed once, has not shown that it reads new inputs.
const MIN_REPLAYS: u64 = 3;

pub fn stopped(name: impl Display, stop: &Stop) -> Finding {
    let (cause, why) = match stop {
        Stop::Reported(problem) => match &problem.kind {
            ProblemKind::Absent => return Finding::Pending(problem.message.clone()),
            ProblemKind::Lacks(capability) => (Cause::Lacks(capability.clone()), &*problem.message),
            ProblemKind::BadInput => (Cause::Guard, &*problem.message),
            ProblemKind::Failed => (Cause::Crash, &*problem.message),
        },
        Stop::Crashed(why) => (Cause::Crash, &**why),
        Stop::TimedOut => (Cause::Timeout, "the engine did not answer in time"),
        Stop::Silent { seconds, log } => {
            let advice = "if it is only slow, raise the spec's `timeout_s`";
            let log = if log.is_empty() { "is empty".into() } else { format!("ends:\n{log}") };
            let why =
                format!("the engine did not answer in time ({seconds} s): {advice}. Its log {log}");
            return Finding::Broken(Cause::Timeout, format!("`{name}`: {why}"));
        }
    };
    Finding::Broken(cause, format!("`{name}`: {why}"))
}

pub fn trial<'p>(plan: &'p Plan, name: &TrialId) -> Checked<&'p Trial> {
    let missing = || Finding::Broken(Cause::Guard, format!("the plan has no trial `{name}`"));
    plan.trials.get(name).ok_or_else(missing)
}

pub fn load<'p>(plan: &'p Plan, name: &TrialId) -> Checked<&'p JobPlan> {
    let load = trial(plan, name)?.load().filter(|load| plan.workloads.contains_key(&load.workload));
    load.ok_or_else(|| Finding::Broken(Cause::Guard, format!("`{name}` has no workload")))
}

pub fn cases<'p>(plan: &'p Plan, name: &TrialId) -> Checked<&'p CasePlan> {
    match &trial(plan, name)?.work {
        Work::Cases(cases) if plan.workloads.contains_key(&cases.workload) => Ok(cases),
        _ => Err(Finding::Broken(Cause::Guard, format!("`{name}` has no cases"))),
    }
}

/// The work that an answer must be to.
pub struct Asked<'p> {
    pub name: &'p TrialId,
    pub trial: &'p Trial,
    pub engine: Engine<'p>,
    pub workload: &'p Workload,
    pub requests: &'p [Request],
    pub concurrency: usize,
}

impl<'p> Asked<'p> {
    pub fn of(plan: &'p Plan, name: &'p TrialId) -> Checked<Self> {
        let trial = trial(plan, name)?;
        let load = load(plan, name)?;
        let workload = &plan.workloads[&load.workload];
        let concurrency = load.concurrency;
        Ok(Self {
            name,
            trial,
            engine: plan.engine(trial),
            workload,
            requests: &workload.requests,
            concurrency,
        })
    }
}

/// Each request was answered once, for the prompt that it had.
pub fn requests(asked: &Asked, answer: &JobAnswer) -> Checked<()> {
    let Asked { name, requests, .. } = asked;
    let indices = answer.completions.iter().map(|completion| completion.index);
    guard(indices.clone().eq(0..requests.len()), || {
        format!(
            "`{name}` has {} requests, and the answers are to [{}]",
            requests.len(),
            Vec::from_iter(indices.map(|index| index.to_string())).join(", ")
        )
    })?;
    for (request, completion) in requests.iter().zip(&answer.completions) {
        guard(request.prompt_ids.as_ref().is_none_or(|ids| *ids == completion.prompt_ids), || {
            format!("`{name}` changed the prompt of request {}", completion.index)
        })?;
    }
    Ok(())
}

/// Each request was answered with all of its tokens.
pub fn whole(asked: &Asked, answer: &JobAnswer) -> Checked<()> {
    requests(asked, answer)?;
    let Asked { name, engine, workload, .. } = *asked;
    for (request, completion) in asked.requests.iter().zip(&answer.completions) {
        // A server pays for log-probabilities, so it gives them only when they are probed.
        let logprobs = engine.has_full_interface().then_some(completion.logprobs.len());
        let counts = [Some(completion.output_ids.len()), logprobs.or(request.max_tokens)];
        let is_whole = match workload.cancels(completion.index) {
            true => {
                counts[0] < request.max_tokens
                    && completion.finish_reason == FinishReason::Cancelled
            }
            // The standard API cannot make a server go on past an end token.
            false if engine.speaks_text() && completion.finish_reason == FinishReason::Stop => {
                completion.output_ids.last() == Some(&NAMELESS_TOKEN)
                    && counts[0] <= request.max_tokens
            }
            false => {
                counts == [request.max_tokens; 2]
                    && completion.finish_reason == FinishReason::Length
            }
        };
        guard(is_whole, || {
            let index = completion.index;
            let count = completion.output_ids.len();
            let why = completion
                .error
                .clone()
                .unwrap_or(format!("its finish reason is {}", json!(completion.finish_reason)));
            format!("`{name}`: request {index} ended after {count} tokens: {why}")
        })?;
    }
    Ok(())
}

/// A timed run has a prefix cache only if the spec asks for one. That one is emptied before each job.
pub fn no_unasked_hits(
    plan: &Plan,
    asked: &Asked,
    hello: &Hello,
    answer: &JobAnswer,
) -> Checked<()> {
    let Asked { name, trial, engine, .. } = *asked;
    let is_on = has_prefix_cache(&hello.settings);
    // An adapter turns a server's cache off, so one that is on was turned on by the run's own flags.
    let is_asked =
        has_prefix_cache(&trial.settings) || is_on && engine.transport == Transport::Http;
    let cached = answer.summary.count(counter::CACHED_TOKENS);
    guard(is_asked || !is_on && cached == 0 || !plan.has(Safeguard::UnaskedHits), || {
        let cause =
            format!("has a prefix cache that the spec does not ask for ({cached} cached tokens)");
        format!(
            "`{name}` {cause}: turn it off with the run's `flags`, or the comparator's `fields`"
        )
    })
}

/// Every token was produced, at the concurrency and in the graph mode that the trial states.
pub fn complete(asked: &Asked, hello: &Hello, answer: &JobAnswer) -> Checked<()> {
    whole(asked, answer)?;
    let Asked { name, trial, engine, concurrency, .. } = *asked;
    if let Some(what) = expected::unmet(trial, hello, answer) {
        return Err(Finding::Broken(Cause::Guard, format!("`{name}`: {what}")));
    }
    let summary = &answer.summary;
    let steps = &answer.summary.steps;
    let stepless = !engine.reports_steps() && steps.is_empty();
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
    let replays = summary.count(counter::GRAPH_REPLAYS);
    let eager = summary.count(counter::EAGER_STEPS);
    let graphs = has_graphs(hello);
    let witnessed = if graphs { replays >= MIN_REPLAYS && eager == 0 } else { replays == 0 };
    guard(witnessed && replays + eager == steps.len() as u64, || {
        let mode = if graphs { "on" } else { "off" };
        format!(
            "`{name}` has graphs {mode}, with {replays} replays and {eager} eager steps of {}",
            steps.len()
        )
    })
}

/// [`complete`], for a trial that has been observed.
pub fn completed(plan: &Plan, name: &TrialId, observations: &Observations) -> Checked<()> {
    match (observations.hello(name), observations.job(name)) {
        (Some(hello), Some(answer)) => complete(&Asked::of(plan, name)?, hello, answer),
        _ => Err(Finding::Unobserved(name.clone())),
    }
}
