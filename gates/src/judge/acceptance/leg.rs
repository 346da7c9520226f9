//! Whether one leg was the run that the spec describes. No IO.

use std::collections::BTreeSet;

use proofmark_protocol::{Completion, Request, capability};

use crate::evidence::acceptance::{Leg, Level};
use crate::evidence::timeline::RequestTimes;
use crate::evidence::{Evidence, Identity, JobAnswer};
use crate::judge::rules;
use crate::judge::rules::{Asked, Cause, Checked, Finding, Sight, guard};
use crate::messages::list;
use crate::plan::{Acceptance, Adapter, PlannedLevel};
use crate::plan::{PREFIX_CACHE, Plan, Role, Safeguard, TrialId, has_prefix_cache};

impl Leg {
    /// Why it says nothing about its engine, and must be run again.
    pub fn void(&self) -> Option<String> {
        let names = self.contention.intruders.join(", ");
        let shared = format!("the GPU also ran {names}: stop that, and run the same command");
        (!self.contention.intruders.is_empty()).then_some(shared).or(self.absence())
    }

    /// Returns what the machine lacked, if that kept the engine from starting.
    pub fn absence(&self) -> Option<String> {
        let problem = self.stop.as_ref()?.absence().filter(|_| self.identity.is_none())?;
        Some(problem.message.clone())
    }
}

/// The setting in which llama.cpp's adapter lists the end tokens, which it masks in a timed run.
pub const MASKED_TOKENS: &str = "masked-when-timed";

fn broken(why: String) -> Finding {
    Finding::Broken(Cause::Guard, why)
}

/// It was the qualified engine, on the leased device, and it ended cleanly.
pub fn leg<'l>(gate: &Evidence, accept: &Acceptance, leg: &'l Leg) -> Checked<&'l Identity> {
    let arm = &leg.turn.arm;
    let name = &leg.turn.arm.name;
    if let Some(found) = &leg.identity {
        rules::identity(&gate.plan, arm, &gate.shipped, found)?;
    }
    leg.stop.iter().try_for_each(|stop| Err(rules::stopped(name, stop)))?;
    let (found, gated) = (leg.identity.as_ref().zip(gate.shipped.hello(arm)))
        .ok_or_else(|| broken(format!("`{name}` has no handshake")))?;
    let hello = &found.hello;
    let same = (&hello.engine, &hello.build, &hello.device)
        == (&gated.engine, &gated.build, &gated.device);
    guard(same && leg.engine_binary == gate.engine_binary, || {
        format!("`{name}` is not the build, or not on the device, that was qualified")
    })?;
    let engine = gate.plan.engine(&gate.plan.trials[arm]);
    let changed = rules::switches::changed(&engine, [&hello.settings, &gated.settings]);
    guard(changed.is_empty(), || {
        format!("`{name}` has changed its settings {} since it was qualified", list(&changed))
    })?;
    guard(
        !must_have_graphs(&gate.plan, accept, arm) || rules::is_not_eager(&engine, hello),
        || format!("`{name}` runs eager, and a ratio over a slowed engine means nothing"),
    )?;
    let is_on = has_prefix_cache(&hello.settings);
    let candidate = gate.shipped.hello(&accept.candidate);
    let is_alike = candidate.is_none_or(|it| has_prefix_cache(&it.settings) == is_on);
    let mut obligations = accept.against.iter().filter(|it| it.arm == *arm);
    let is_switch = obligations.all(|it| it.switches.iter().any(|name| name == PREFIX_CACHE));
    guard(is_alike || is_switch || !gate.plan.has(Safeguard::UnaskedHits), || {
        format!(
            "only one of `{name}` and the candidate has a prefix cache, and that is no declared switch"
        )
    })?;
    guard(!leg.contention.engine_unseen, || format!("`{name}` never ran on the leased device"))?;
    guard(leg.levels.iter().map(|level| &level.concurrency).eq(&accept.concurrencies), || {
        format!("`{name}` did not run at the spec's concurrencies")
    })?;
    Ok(found)
}

/// A comparator may be pinned with graphs, and no engine may be eager as another's denominator.
fn must_have_graphs(plan: &Plan, accept: &Acceptance, arm: &TrialId) -> bool {
    let [engine, candidate] = [arm, &accept.candidate].map(|id| plan.engine(&plan.trials[id]));
    engine.is_pinned_with_graphs()
        || plan.has(Safeguard::EveryEngine) && engine.name != candidate.name
}

/// It did the whole workload, at the concurrency, and gave tokens that the gate vouches for.
pub fn level(
    gate: &Evidence,
    planned: &PlannedLevel,
    arm: &TrialId,
    found: &Identity,
    level: &Level,
) -> Checked<Vec<RequestTimes>> {
    let name = &arm.name;
    let workload = &gate.plan.workloads[planned.workload];
    let Level { concurrency, answer, timeline, .. } = level;
    guard(level.workload == workload.digest, || {
        format!("`{name}` ran another version of the workload")
    })?;
    // The run's `expect` is about the job that qualified it.
    let trial = crate::plan::Trial { expect: Default::default(), ..gate.plan.trials[arm].clone() };
    let requests = workload.at(*concurrency);
    let concurrency = *concurrency;
    let asked = Asked {
        name: &arm.in_role(Role::Free),
        trial: &trial,
        engine: gate.plan.engine(&trial),
        workload,
        requests,
        concurrency,
    };
    rules::complete(&asked, &found.hello, answer)?;
    rules::no_unasked_hits(&gate.plan, &asked, &found.hello, answer)?;
    let overlap = match gate.plan.has(Safeguard::TokenOverlap) {
        true => timeline.concurrency(&answer.summary),
        false => timeline.peak_overlap(),
    };
    guard(answer.overlap == Some(overlap), || format!("`{name}` has no overlap"))?;
    let times = timeline.requests(requests.len(), concurrency);
    let times = times.map_err(|why| broken(format!("`{name}`: {why}")))?;
    let streams = found.hello.capabilities.contains(capability::TOKEN_STREAM);
    for (completion, times) in answer.completions.iter().zip(&times) {
        guard(times.tokens.len() == if streams { completion.output_ids.len() } else { 1 }, || {
            format!(
                "`{name}` announced {} tokens of request {}",
                times.tokens.len(),
                completion.index
            )
        })?;
    }
    tokens(gate, arm, requests, answer)?;
    capacity(name, found, level).map(|()| times)
}

/// The rule for every answer that `accept` or `bench` gets. An arm that exact claims qualified must
/// repeat its gated tokens. One that the prefix rule qualified may leave the oracle's, but only at a
/// near-tie.
pub fn tokens(
    gate: &Evidence,
    arm: &TrialId,
    requests: &[Request],
    answer: &JobAnswer,
) -> Checked<()> {
    let qualified = Asked::of(&gate.plan, arm)?;
    rules::requests(&Asked { name: &arm.in_role(Role::Free), requests, ..qualified }, answer)?;
    let sight = (arm.role != Role::Free).then(|| timed_sight(gate, &qualified)).transpose()?;
    requests.iter().zip(&answer.completions).try_for_each(|(request, completion)| {
        request_tokens(gate, &qualified, sight.as_ref(), request, completion)
    })
}

/// Returns what the prefix rule sees of an arm, and the tokens at which a timed comparison ends.
fn timed_sight<'g>(gate: &'g Evidence, qualified: &Asked) -> Checked<(Sight<'g>, BTreeSet<u32>)> {
    let arm = qualified.name;
    let sight = Sight::of(&gate.judge(), arm, &gate.shipped)?;
    let masked = gate.shipped.hello(arm).and_then(|hello| hello.settings.get(MASKED_TOKENS));
    let masked = masked.filter(|_| qualified.engine.adapter == Adapter::LlamaCpp);
    let mut hidden = sight.view.hidden.clone();
    hidden.extend(masked.iter().flat_map(|ids| ids.split(',')).flat_map(str::parse::<u32>));
    Ok((sight, hidden))
}

fn request_tokens(
    gate: &Evidence,
    qualified: &Asked,
    sight: Option<&(Sight, BTreeSet<u32>)>,
    request: &Request,
    completion: &Completion,
) -> Checked<()> {
    let arm = qualified.name;
    let name = &arm.name;
    let index = completion.index;
    // A scenario may cancel one of two requests that are alike, so a request stands for itself first.
    let itself = Some(index).filter(|index| qualified.requests.get(*index) == Some(request));
    let gated = itself.or(qualified.workload.covering(request));
    let (at, gated) = (gated
        .and_then(|at| Some((at, gate.shipped.job(arm)?.completions.get(at)?))))
    .ok_or_else(|| broken(format!("`{name}` was not qualified on request {index}")))?;
    guard(completion.prompt_ids == gated.prompt_ids, || {
        format!("`{name}` changed the prompt of request {index}")
    })?;
    let count = completion.output_ids.len();
    let is_cancelled = qualified.workload.cancels(at) && count == gated.output_ids.len();
    guard(Some(count) == request.max_tokens || is_cancelled, || {
        format!("`{name}`: request {index} ended after {count} tokens")
    })?;
    let Some((sight, hidden)) = sight else {
        return guard(gated.output_ids.starts_with(&completion.output_ids), || {
            format!("`{name}` left its gated tokens in request {index}")
        });
    };
    sight
        .near_tie(at, completion, hidden)
        .map(drop)
        .map_err(|why| broken(format!("`{name}`: {why}")))
}

/// By the engine's own report, it had a slot and cache for every live request.
fn capacity(name: &str, found: &Identity, level: &Level) -> Checked<()> {
    let lengths = level.answer.completions.iter().map(|c| c.prompt_ids.len() + c.output_ids.len());
    let mut lengths = Vec::from_iter(lengths);
    lengths.sort_unstable();
    let tokens = lengths.iter().rev().take(level.concurrency).sum();
    [("slots", level.concurrency), ("kv-tokens", tokens)].into_iter().try_for_each(
        |(key, needed)| {
            let has = found.hello.settings.get(key).and_then(|value| value.parse::<usize>().ok());
            guard(has >= Some(needed), || {
                let has = has.map_or("no".into(), |count| count.to_string());
                format!("`{name}` reports {has} {key}, and this level needs {needed}")
            })
        },
    )
}
