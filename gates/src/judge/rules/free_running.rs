//! The free-running rule: the tokens that an engine chooses are those that its logits give.
//!
//! A forced trial never runs the code that chooses a token, and an exact check compares an engine
//! with itself. So the engine is forced on its own free tokens, which takes the path that the oracle
//! has checked, and each must be the token that this path would choose.

use proofmark_protocol::{Completion, capability};

use super::guards::{self, Asked};
use super::oracle::{PRECISE_NATS, pinned};
use super::sight::Sight;
use super::{Checked, Judge, fail, guard};
use crate::evidence::{JobAnswer, Observations, ReferenceDraw};
use crate::plan::{Assertion, Role, TrialId, is_sampled};

/// How many tokens were checked in each way.
#[derive(Default)]
struct Counts {
    greedy: usize,
    sampled: usize,
    beside_oracle: usize,
}

/// `trials` holds the free trials, the retraced one of each, and any forced ones of the same runs.
pub fn check(judge: &Judge, trials: &[TrialId], observations: &Observations) -> Checked<String> {
    let mut counts = Counts::default();
    for free in trials.iter().filter(|id| matches!(id.role, Role::Free | Role::FreeBeside(_))) {
        if free.role != Role::Free {
            pinned(judge, free)?;
        }
        judge.job(free, observations)?;
        guards::completed(judge.plan, free, observations)?;
        let hello = observations.hello(free);
        let can_be_forced =
            hello.is_some_and(|it| it.capabilities.contains(capability::TEACHER_FORCING));
        if !can_be_forced && free.role != Role::Free {
            counts.beside_oracle += beside_oracle(judge, free, observations)?;
            continue;
        }
        for forced in
            trials.iter().filter(|id| id.name == free.name && matches!(id.role, Role::ForcedBy(_)))
        {
            follows_forced(judge, [free, forced], observations)?;
        }
        retraced(judge, free, observations, &mut counts)?;
    }
    let parts = [
        (counts.greedy, "greedy tokens are the engine's top choices"),
        (counts.sampled, "sampled tokens are the reference sampler's"),
        (counts.beside_oracle, "tokens of an engine that cannot be forced follow the oracle"),
    ];
    let said =
        parts.iter().filter(|(count, _)| *count > 0).map(|(count, what)| format!("{count} {what}"));
    let said = Vec::from_iter(said);
    guard(!said.is_empty(), || "no run chose a token".into())?;
    Ok(said.join("; "))
}

fn wrong<T>(free: &TrialId, request: usize, position: usize, what: String) -> Checked<T> {
    fail(
        Assertion::WrongChoice,
        format!("`{free}`, request {request}, position {position}: {what}"),
    )
}

/// An engine that cannot be forced has only the prefix rule.
fn beside_oracle(judge: &Judge, free: &TrialId, observations: &Observations) -> Checked<usize> {
    let sight = Sight::of(judge, free, observations)?;
    let compare = |completion: &Completion| {
        (sight.near_tie(completion.index, completion, &sight.view.hidden))
            .or_else(|why| fail(Assertion::WrongChoice, format!("`{free}`: {why}")))
    };
    judge.job(free, observations)?.completions.iter().map(compare).sum()
}

/// Until a greedy run leaves the oracle's tokens, it has the forced run's context. So there it must
/// make the very choices that were checked against the oracle.
fn follows_forced(
    judge: &Judge,
    [free, forced]: [&TrialId; 2],
    observations: &Observations,
) -> Checked<()> {
    pinned(judge, forced)?;
    let requests = Asked::of(judge.plan, free)?.requests;
    let free_runs = &judge.job(free, observations)?.completions;
    let forced_runs = &judge.job(forced, observations)?.completions;
    for ((request, free_run), forced_run) in requests.iter().zip(free_runs).zip(forced_runs) {
        guard(free_run.prompt_ids == forced_run.prompt_ids, || {
            format!("`{free}` and `{forced}` differ in prompt {}", free_run.index)
        })?;
        if is_sampled(request) {
            continue;
        }
        let choices = forced_run.top_ids.iter().zip(&forced_run.output_ids);
        for (position, (token, (top, pinned))) in
            free_run.output_ids.iter().zip(choices).enumerate()
        {
            if token != top {
                let what = format!("it chose {token}, and its top choice is {top} in `{forced}`");
                return wrong(free, free_run.index, position, what);
            } else if token != pinned {
                break;
            }
        }
    }
    Ok(())
}

fn retraced(
    judge: &Judge,
    free: &TrialId,
    observations: &Observations,
    counts: &mut Counts,
) -> Checked<()> {
    let again = free.in_role(Role::Retraced);
    let requests = Asked::of(judge.plan, free)?.requests;
    let free_runs = &judge.job(free, observations)?.completions;
    let answer = judge.job(&again, observations)?;
    guards::completed(judge.plan, &again, observations)?;
    for ((request, free_run), forced_run) in requests.iter().zip(free_runs).zip(&answer.completions)
    {
        let index = free_run.index;
        let count = free_run.output_ids.len();
        let draws =
            is_sampled(request).then(|| answer.draws.get(&index).map_or(&[][..], Vec::as_slice));
        let lengths = [
            forced_run.output_ids.len(),
            forced_run.probes.0.len(),
            draws.map_or(forced_run.top_ids.len(), <[_]>::len),
        ];
        guard(forced_run.prompt_ids == free_run.prompt_ids && lengths == [count; 3], || {
            format!("`{again}` does not score every token of request {index}")
        })?;
        for position in 0..count {
            let draw = draws.map(|draws| &draws[position]);
            if let Some(what) = objection(free_run, forced_run, position, draw) {
                return wrong(free, index, position, what);
            }
        }
        *if draws.is_some() { &mut counts.sampled } else { &mut counts.greedy } += count;
    }
    Ok(())
}

/// Returns the first position of a request at which the free run departs from its retraced trial,
/// and the token that belongs there.
pub fn first_wrong_choice(free_run: &Completion, retraced: &JobAnswer) -> Option<(usize, u32)> {
    let forced_run = retraced.completions.get(free_run.index)?;
    let draws = retraced.draws.get(&free_run.index);
    let choices = draws.map_or(forced_run.top_ids.len(), Vec::len);
    let scored = choices.min(forced_run.output_ids.len()).min(forced_run.probes.0.len());
    (0..scored.min(free_run.output_ids.len())).find_map(|position| {
        let draw = draws.map(|draws| &draws[position]);
        objection(free_run, forced_run, position, draw)?;
        let token = free_run.output_ids[position];
        let wanted = match draw {
            Some(draw) if draw.tokens.contains(&token) => token,
            Some(draw) => *draw.tokens.first()?,
            None => forced_run.top_ids[position],
        };
        Some((position, wanted))
    })
}

/// Returns what is wrong with the free run's token at one position. A greedy one has no `draw`.
fn objection(
    free_run: &Completion,
    forced_run: &Completion,
    position: usize,
    draw: Option<&ReferenceDraw>,
) -> Option<String> {
    let token = free_run.output_ids[position];
    let scored = forced_run.probes.0[position];
    match draw {
        None if forced_run.top_ids[position] != token => {
            let top = forced_run.top_ids[position];
            return Some(format!(
                "it chose {token}, and its top choice is {top} when it is forced"
            ));
        }
        Some(draw) if !draw.tokens.contains(&token) => {
            let wanted = draw.tokens.first().map_or("nothing".into(), u32::to_string);
            return Some(format!("it drew {token}, and the reference sampler draws {wanted}"));
        }
        Some(draw)
            if !draw.logprob.is_some_and(|it| (it - f64::from(scored)).abs() <= PRECISE_NATS) =>
        {
            return Some(format!(
                "the log-probability {scored} is not that of {token} in its logits"
            ));
        }
        _ => {}
    }
    if forced_run.output_ids[position] != token {
        return Some(format!("it chose {token}, and was forced on another token"));
    }
    let reported = free_run.logprobs.get(position).filter(|reported| **reported != scored)?;
    Some(format!("it reported the log-probability {reported}, and {token} has {scored}"))
}
