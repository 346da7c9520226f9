//! Finds the first bad position under each rule that compares tokens.

use proofmark_oracles::TOP;
use proofmark_protocol::{Completion, Phase};

use super::{Choice, Excess, Place, Reference, Statistic};
use crate::evidence::Observations;
use crate::judge::errors::{Bound, Errors, PositionError};
use crate::judge::rules::{Finding, Judge, first_wrong_choice, pinned};
use crate::plan::{Claim, Compare, Role, Rule, TrialId, is_sampled};

pub fn first_bad(judge: &Judge, claim: &Claim, observations: &Observations) -> Option<Place> {
    let finder = Finder { judge, observations };
    match claim.rule {
        Rule::Precise | Rule::Distributional | Rule::Prefix { .. } | Rule::Scored => {
            let fails = |errors: &&Errors| {
                let alone = Claim { trials: vec![errors.trial.clone()], ..claim.clone() };
                matches!(judge.check(&alone, observations), Finding::Broken(..))
            };
            finder.off_the_oracle(judge.errors(claim, observations).iter().find(fails)?)
        }
        Rule::Exact(compare) => {
            let (first, others) = claim.trials.split_first()?;
            others.iter().find_map(|other| finder.parting(compare, first, other))
        }
        Rule::FreeRunning => {
            let is_free = |id: &&TrialId| matches!(id.role, Role::Free | Role::FreeBeside(_));
            claim.trials.iter().filter(is_free).find_map(|free| {
                let is_forced =
                    |id: &&TrialId| id.name == free.name && matches!(id.role, Role::ForcedBy(_));
                let forced = claim.trials.iter().filter(is_forced);
                let departures = forced.filter_map(|forced| finder.off_the_forced(free, forced));
                earliest(departures.chain(finder.off_the_retraced(free)))
            })
        }
        _ => None,
    }
}

struct Finder<'a> {
    judge: &'a Judge<'a>,
    observations: &'a Observations,
}

fn emitted(completion: &Completion, position: usize) -> Choice {
    Choice {
        token: completion.output_ids.get(position).copied(),
        logprob: completion.logprobs.get(position).copied(),
    }
}

/// Of those at one position, the first request's.
fn earliest(places: impl Iterator<Item = Place>) -> Option<Place> {
    places.min_by_key(|place| place.position)
}

impl Finder<'_> {
    fn completions(&self, trial: &TrialId) -> &[Completion] {
        self.observations.job(trial).map_or(&[], |answer| &answer.completions)
    }

    fn request(&self, trial: &TrialId, index: usize) -> Option<&proofmark_protocol::Request> {
        let plan = self.judge.plan;
        plan.workloads.get(&plan.trials.get(trial)?.load()?.workload)?.requests.get(index)
    }

    /// What was found is what the trial emitted there.
    fn place(
        &self,
        trial: &TrialId,
        completion: &Completion,
        position: usize,
        reference: Reference,
        expected: Choice,
    ) -> Place {
        Place {
            trial: trial.clone(),
            request: completion.index,
            prompt: self.request(trial, completion.index).and_then(|it| it.prompt.clone()),
            prompt_ids: completion.prompt_ids.clone(),
            output_ids: completion.output_ids.iter().take(position).copied().collect(),
            position,
            phase: if position == 0 || matches!(trial.role, Role::Scoring(_)) {
                Phase::Prefill
            } else {
                Phase::Decode
            },
            reference,
            expected,
            found: emitted(completion, position),
            excess: None,
        }
    }

    fn off_the_oracle(&self, errors: &Errors) -> Option<Place> {
        let trial = errors.trial;
        let (Role::ForcedBy(oracle) | Role::FreeBeside(oracle) | Role::Scoring(oracle)) =
            &trial.role
        else {
            return None;
        };
        let truth = &pinned(self.judge, trial).ok()?.pin.truth;
        let first_beyond = |limits: &[(Statistic, f64)]| {
            let requests = errors.requests.iter().zip(self.completions(trial)).enumerate();
            earliest(requests.filter_map(|(request, (errors, completion))| {
                let mut positions = errors.iter().enumerate();
                let (position, excess) =
                    positions.find_map(|(at, error)| Some((at, excess(error, limits)?)))?;
                let (ids, logprobs) = truth.top(request, position..position + 1);
                let choice = errors[position].choice;
                let rank = ids.iter().position(|id| *id == choice);
                let logprob = rank.map(|rank| completion.probes.0[position * TOP + rank]);
                let expected = Choice { token: Some(ids[0]), logprob: Some(logprobs[0]) };
                let reference = Reference::Oracle(oracle.clone());
                Some(Place {
                    found: Choice { token: Some(choice), logprob },
                    excess: Some(excess),
                    ..self.place(trial, completion, position, reference, expected)
                })
            }))
        };
        let max = errors.bound.max();
        match errors.bound {
            Bound::Precise => first_beyond(&[(Statistic::Max, max), (Statistic::Gap, 2.0 * max)]),
            // A healthy position may lie beyond the whole run's p99 or mean, so those come last.
            Bound::Band(band) => first_beyond(&[(Statistic::Max, max), (Statistic::Gap, max)])
                .or_else(|| first_beyond(&[(Statistic::P99, band.p99())]))
                .or_else(|| first_beyond(&[(Statistic::Mean, band.mean())])),
        }
    }

    fn parting(&self, compare: Compare, first: &TrialId, other: &TrialId) -> Option<Place> {
        let pairs = self.completions(first).iter().zip(self.completions(other));
        earliest(pairs.filter_map(|(a, b)| {
            let differs = |&at: &usize| {
                let digests = a.digests.get(at).zip(b.digests.get(at));
                let logprobs = a.logprobs.get(at).zip(b.logprobs.get(at));
                let bits_differ =
                    digests.is_some_and(|(a, b)| a != b) || logprobs.is_some_and(|(a, b)| a != b);
                a.output_ids.get(at) != b.output_ids.get(at)
                    || compare >= Compare::Logprobs && bits_differ
            };
            let position = (0..a.output_ids.len().max(b.output_ids.len())).find(differs)?;
            let reference = Reference::Trial(first.clone());
            Some(self.place(other, b, position, reference, emitted(a, position)))
        }))
    }

    /// A greedy run has the forced run's context until it leaves the oracle's tokens.
    fn off_the_forced(&self, free: &TrialId, forced: &TrialId) -> Option<Place> {
        let pairs = self.completions(free).iter().zip(self.completions(forced));
        let greedy = pairs.filter(|(it, _)| !self.request(free, it.index).is_some_and(is_sampled));
        earliest(greedy.filter_map(|(free_run, forced_run)| {
            let choices = forced_run.top_ids.iter().zip(&forced_run.output_ids);
            let mut positions = free_run.output_ids.iter().zip(choices).enumerate();
            let (position, (token, (top, _))) =
                positions.find(|(_, (token, (top, pinned)))| token != top || token != pinned)?;
            let expected = Choice { token: Some(*top), logprob: None };
            let reference = Reference::Trial(forced.clone());
            (token != top).then(|| self.place(free, free_run, position, reference, expected))
        }))
    }

    fn off_the_retraced(&self, free: &TrialId) -> Option<Place> {
        let again = free.in_role(Role::Retraced);
        let retraced = self.observations.job(&again)?;
        earliest(self.completions(free).iter().filter_map(|free_run| {
            let (position, token) = first_wrong_choice(free_run, retraced)?;
            // The retraced trial scores only the token that the free one emitted.
            let scored = retraced.completions[free_run.index].probes.0[position];
            let logprob = (token == free_run.output_ids[position]).then_some(scored);
            let reference = match retraced.draws.contains_key(&free_run.index) {
                true => Reference::Sampler(again.clone()),
                false => Reference::Trial(again.clone()),
            };
            let expected = Choice { token: Some(token), logprob };
            Some(self.place(free, free_run, position, reference, expected))
        }))
    }
}

fn excess(error: &PositionError, limits: &[(Statistic, f64)]) -> Option<Excess> {
    limits.iter().find_map(|&(statistic, bound_nats)| {
        let nats = match statistic {
            Statistic::Max | Statistic::P99 => error.max,
            Statistic::Gap => error.gap,
            Statistic::Mean => error.mean,
        };
        (nats > bound_nats).then_some(Excess { statistic, nats, bound_nats })
    })
}
