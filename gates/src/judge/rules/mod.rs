//! Decides one check from recorded trials. Nothing here does IO.
//!
//! A check has guards around its rule's own assertion, and a finding says which of them failed.
//! Only an assertion counts as a killed mutant or as a red regression.

pub mod command;
mod exact;
mod expected;
mod free_running;
pub mod generation;
mod guards;
mod identity;
mod layers;
mod ops;
mod oracle;
mod prefix;
mod sampler;
mod scored;
mod sight;
pub mod softmax;
pub mod switches;
#[cfg(test)]
mod tests;
pub mod text;
pub mod text_pin;

pub use self::free_running::first_wrong_choice;
pub use self::guards::{Asked, complete, no_unasked_hits, requests, stopped};
use self::identity::has_graphs;
pub use self::identity::{GRAPHS_UNCHECKED, identity, is_not_eager, out_of_scope};
pub use self::layers::compare as compare_layers;
pub use self::ops::{op_cases, tiling_case};
pub use self::oracle::{PRECISE_NATS, band, pinned, usable};
pub use self::sampler::reference_draw;
pub use self::scored::scored_tokens;
pub use self::sight::{LISTED_TOKENS, Sight};
use crate::evidence::Status;
use crate::evidence::{Answer, JobAnswer, Observations, Oracles};
use crate::plan::TrialId;
use crate::plan::{Assertion, Claim, Compare, Plan, Role, Rule, Transport};

#[derive(Clone, Debug, PartialEq)]
pub enum Finding {
    /// With what was measured.
    Holds(String),
    Broken(Cause, String),
    /// With what is missing, and the next action.
    Pending(String),
    /// The decision needs this trial.
    Unobserved(TrialId),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Cause {
    Assertion(Assertion),
    /// The trial was not the one that the spec describes, or it was incomplete.
    Guard,
    Lacks(String),
    Crash,
    Timeout,
}

/// An error is any finding but `Holds`.
pub type Checked<T> = Result<T, Finding>;

pub fn guard(holds: bool, why: impl FnOnce() -> String) -> Checked<()> {
    if holds { Ok(()) } else { Err(Finding::Broken(Cause::Guard, why())) }
}

fn fail<T>(assertion: Assertion, detail: String) -> Checked<T> {
    Err(Finding::Broken(Cause::Assertion(assertion), detail))
}

#[derive(Clone, Copy)]
pub struct Judge<'a> {
    pub plan: &'a Plan,
    pub oracles: &'a Oracles,
    pub command: &'a str,
}

impl Judge<'_> {
    pub fn check(&self, claim: &Claim, observations: &Observations) -> Finding {
        let checked =
            guard(!claim.trials.is_empty(), || "the check has no trial".into()).and_then(|()| {
                match claim.rule {
                    Rule::Exact(compare) => {
                        exact::check(self, compare, &claim.trials, observations)
                    }
                    Rule::Precise | Rule::Distributional => {
                        oracle::check(self, claim, observations)
                    }
                    Rule::Prefix { least_positions } => {
                        prefix::check(self, least_positions, &claim.trials, observations)
                    }
                    Rule::Scored => scored::check(self, &claim.trials, observations),
                    Rule::Command => command::check(self, &claim.trials[0], observations),
                    Rule::Expected => expected::check(self, &claim.trials, observations),
                    Rule::FreeRunning => free_running::check(self, &claim.trials, observations),
                    Rule::Layers => layers::check(self, &claim.trials, observations),
                    Rule::Text | Rule::EndTokens | Rule::StopStrings => {
                        text::check(self, &claim.trials, observations)
                    }
                    Rule::Softmax => softmax::check(self, &claim.trials, observations),
                    Rule::Generation => generation::check(self, &claim.trials, observations),
                    Rule::Ops => ops::check(self, &claim.trials[0], observations),
                }
            });
        checked.map_or_else(|finding| finding, Finding::Holds)
    }

    /// Whether a trial of the control build did as that of the shipped one. Requests meet in a server
    /// as they happen to arrive, so one that makes no promise about batches need only pass again.
    pub fn is_repeated(&self, id: &TrialId, [control, shipped]: [&Observations; 2]) -> bool {
        let behaviour = |seen: &Observations| seen.trials.get(id).and_then(|it| it.behaviour());
        let may_vary = self.plan.trials.get(id).is_some_and(|trial| {
            let engine = self.plan.engine(trial);
            let is_batched = trial.load().is_some_and(|load| load.concurrency > 1);
            is_batched && engine.transport == Transport::Http && !engine.has_full_interface()
        });
        let passes = |claim: &Claim| {
            let alone = Claim { trials: vec![id.clone()], ..claim.clone() };
            matches!(self.check(&alone, control), Finding::Holds(_))
        };
        let claims = self.plan.claims.iter().filter(|it| !it.added && it.trials.contains(id));
        behaviour(control) == behaviour(shipped)
            || may_vary && claims.map(passes).min() == Some(true)
    }

    /// Returns the wrong answer, crash or hang behind a failed check. Any other failed guard is about
    /// the set-up, and says nothing of the engine.
    pub fn engine_failure(&self, claim: &Claim, observations: &Observations) -> Option<String> {
        let Finding::Broken(cause, why) = self.check(claim, observations) else { return None };
        let answered_wrongly = |id| self.answered_wrongly(id, observations) == Some(true);
        let is_the_engines = match cause {
            Cause::Assertion(_) | Cause::Crash | Cause::Timeout => true,
            Cause::Guard => claim.trials.iter().any(answered_wrongly),
            Cause::Lacks(_) => false,
        };
        is_the_engines.then(|| format!("the claim `{}` is FAIL, since {why}", claim.id))
    }

    /// Whether the answer is incomplete, or differs from that of a trial which must give the same.
    fn answered_wrongly(&self, id: &TrialId, observations: &Observations) -> Option<bool> {
        match observations.trials.get(id)?.outcome.as_ref().ok()? {
            Answer::Cases(answered) => Some(answered.iter().any(|(_, it)| it.error.is_some())),
            Answer::Draws(draws) => Some(!softmax::is_whole(draws)),
            Answer::Job(answer) => {
                let tokens = |it: &JobAnswer| {
                    Vec::from_iter(it.completions.iter().map(|c| c.output_ids.clone()))
                };
                let first_time = observations.job(&TrialId { repeated: false, ..id.clone() })?;
                let is_whole = matches!(id.role, Role::Scoring(_))
                    || guards::whole(&Asked::of(self.plan, id).ok()?, answer).is_ok();
                let is_disturbed = id.role == Role::Tapped && {
                    let pair = [id.in_role(Role::Free), id.clone()];
                    let compared = exact::check(self, Compare::Logits, &pair, observations);
                    matches!(compared, Err(Finding::Broken(Cause::Assertion(_), _)))
                };
                Some(!is_whole || tokens(first_time) != tokens(answer) || is_disturbed)
            }
            _ => None,
        }
    }

    /// The trial's answer, if it came from the engine, settings and model that the plan names.
    fn answer<'s>(&self, name: &TrialId, observations: &'s Observations) -> Checked<&'s Answer> {
        let observation =
            observations.trials.get(name).ok_or_else(|| Finding::Unobserved(name.clone()))?;
        if let Some(found) = &observation.identity {
            identity(self.plan, name, observations, found)?;
        }
        let answer = observation.outcome.as_ref().map_err(|stop| guards::stopped(name, stop))?;
        guard(observation.identity.is_some(), || format!("`{name}` has no handshake"))?;
        Ok(answer)
    }

    fn job<'s>(&self, name: &TrialId, observations: &'s Observations) -> Checked<&'s JobAnswer> {
        match self.answer(name, observations)? {
            Answer::Job(answer) => {
                guards::requests(&Asked::of(self.plan, name)?, answer).map(|()| answer)
            }
            _ => Err(Finding::Broken(Cause::Guard, format!("`{name}` ran no job"))),
        }
    }
}

impl Finding {
    pub fn detail(&self) -> String {
        match self {
            Self::Holds(detail) | Self::Broken(_, detail) | Self::Pending(detail) => detail.clone(),
            Self::Unobserved(trial) => format!("the trial `{trial}` was not run"),
        }
    }
}

impl Status {
    pub fn of(finding: &Finding) -> Self {
        match finding {
            Finding::Holds(_) => Self::Pass,
            Finding::Broken(..) => Self::Fail,
            Finding::Pending(_) | Finding::Unobserved(_) => Self::Pending,
        }
    }
}
