//! Whether what will be timed is what was checked.
//!
//! The compiler has made sure that claims reach every arm. The lengths of prompts are known only
//! once a tokenizer has seen them, so they are judged here.

use proofmark_protocol::Request;

use crate::evidence::Evidence;
use crate::judge::rules::{Asked, Checked, Finding, pinned};
use crate::plan::{Role, Transport, TrialId, is_sampled};

/// The longest prompt of some work, and its longest prompt and output together, in tokens.
#[derive(Clone, Copy, Default)]
struct Reach {
    prompt: usize,
    context: usize,
}

impl Reach {
    /// Takes the lengths of each request's prompt and output.
    fn of(lengths: impl Iterator<Item = (usize, usize)>) -> Self {
        lengths.fold(Self::default(), |reach, (prompt, output)| Self {
            prompt: reach.prompt.max(prompt),
            context: reach.context.max(prompt + output),
        })
    }
}

fn pending<T>(why: String) -> Checked<T> {
    Err(Finding::Pending(why))
}

/// Returns what was found of every arm, or nothing for a plan that times none.
pub fn check(evidence: &Evidence) -> Option<Checked<String>> {
    let plan = &evidence.plan;
    let judge_all = || {
        let mut longest = 0;
        for arm in plan.benches.iter().flat_map(|bench| [&bench.baseline, &bench.candidate]) {
            longest = longest.max(tied(evidence, arm, Asked::of(plan, arm)?.requests)?);
        }
        for accept in plan.accept.iter() {
            for arm in accept.arms() {
                longest =
                    longest.max(tied(evidence, arm, &plan.workloads[&accept.workload].requests)?);
            }
            for obligation in &accept.against {
                switchable(
                    evidence,
                    [&accept.candidate, &obligation.arm],
                    obligation.counter.is_some(),
                )?;
            }
        }
        Ok(format!("an oracle has checked every arm, to a context of {longest} tokens"))
    };
    (!plan.benches.is_empty() || plan.accept.is_some()).then(judge_all)
}

/// Two arms of one engine must say how they differ, and a counter must be there to show it.
fn switchable(evidence: &Evidence, arms: [&TrialId; 2], has_counter: bool) -> Checked<()> {
    let plan = &evidence.plan;
    let [first, second] = arms.map(|arm| plan.engine(&plan.trials[arm]));
    let names = format!("`{}` and `{}`", arms[0].name, arms[1].name);
    if has_counter && [first, second].iter().any(|engine| engine.transport == Transport::Http) {
        return pending(format!(
            "a server reports no counter, so nothing shows that {names} differ as declared: time them over the protocol"
        ));
    } else if !has_counter && (first.name, first.transport) == (second.name, second.transport) {
        return pending(format!("{names} are one engine: name their `switches` and a `counter`"));
    }
    Ok(())
}

/// Returns the arm's longest timed context, if an oracle has checked the arm on work of that kind.
fn tied(evidence: &Evidence, arm: &TrialId, timed: &[Request]) -> Checked<usize> {
    let plan = &evidence.plan;
    let name = &arm.name;
    let gated = evidence.shipped.job(arm).ok_or_else(|| Finding::Unobserved(arm.clone()))?;
    let workload = Asked::of(plan, arm)?.workload;
    let lengths = timed.iter().map(|request| {
        let completion = gated.completions.get(workload.covering(request)?)?;
        Some((completion.prompt_ids.len(), request.max_tokens?))
    });
    let Some(lengths) = lengths.collect::<Option<Vec<_>>>() else {
        return pending(format!(
            "`{name}` did not answer every timed prompt: see the claims above"
        ));
    };
    let wanted = Reach::of(lengths.into_iter());
    // Under the prefix rule, the timed prompts are the pin's own.
    if arm.role != Role::Free {
        if timed.iter().any(is_sampled) {
            return pending(format!(
                "`{name}` samples, and the prefix rule sees only greedy tokens: check it by the distributional rule"
            ));
        }
        return Ok(wanted.context);
    }
    let claims = plan.checked();
    let mut ties = claims.ties(name);
    // A fault of wide batches would be in the free trial, and in no forced one.
    ties.retain(|tie| claims.concurrency(&tie.free) <= claims.concurrency(tie.forced));
    if ties.is_empty() {
        return pending(format!(
            "`{name}` is tied to an oracle only at a lower concurrency: compare it exactly with a run of that concurrency"
        ));
    }
    let mut seen = Reach::default();
    for tie in ties {
        let sequences = &pinned(&evidence.judge(), tie.forced)?.pin.truth.sequences;
        let reach =
            Reach::of(sequences.iter().map(|it| (it.prompt_ids.len(), it.output_ids.len())));
        seen = Reach {
            prompt: seen.prompt.max(reach.prompt),
            context: seen.context.max(reach.context),
        };
    }
    if seen.prompt < wanted.prompt || seen.context < wanted.context {
        return pending(format!(
            "`{name}` is timed on prompts of {} tokens and contexts of {}, and its oracle saw {} and {}: \
             add an oracle for {} with a distributional claim, and run `{} oracle capture {}`",
            wanted.prompt,
            wanted.context,
            seen.prompt,
            seen.context,
            workload.path,
            evidence.command,
            plan.spec
        ));
    }
    Ok(wanted.context)
}
