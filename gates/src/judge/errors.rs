//! How far a trial lies from its oracle at each position. No verdict depends on this.

use proofmark_oracles::{Band, TOP, View};
use proofmark_protocol::Completion;

use super::rules::{Judge, PRECISE_NATS, Sight, pinned};
use crate::evidence::Observations;
use crate::plan::{Claim, Role, Rule, TrialId};

/// What a rule allows of |Δ log-probability|.
#[derive(Clone, Copy)]
pub enum Bound {
    Precise,
    Band(Band),
}

impl Bound {
    pub fn max(self) -> f64 {
        match self {
            Self::Precise => PRECISE_NATS,
            Self::Band(band) => band.max(),
        }
    }
}

/// In nats, over the tokens that are pinned at one position. NaN counts as infinitely far.
#[derive(Clone, Copy)]
pub struct PositionError {
    pub mean: f64,
    pub max: f64,
    /// The engine's own choice, and how far it lies below the oracle's.
    pub choice: u32,
    pub gap: f64,
}

pub struct Errors<'e> {
    pub trial: &'e TrialId,
    pub bound: Bound,
    /// For each request, at the positions at which the engine had the oracle's context.
    pub requests: Vec<Vec<PositionError>>,
}

impl Judge<'_> {
    /// Returns the errors of each answered trial that the claim compares with a pin.
    pub fn errors<'c>(&self, claim: &'c Claim, observations: &Observations) -> Vec<Errors<'c>> {
        let of_trial = |trial| {
            let pinned = pinned(self, trial).ok()?;
            let (bound, view) = match claim.rule {
                Rule::Precise => (Bound::Precise, View::WHOLE),
                Rule::Distributional | Rule::Prefix { .. } | Rule::Scored => {
                    let sight = Sight::of(self, trial, observations).ok()?;
                    (Bound::Band(sight.band), sight.view)
                }
                _ => return None,
            };
            let truth = &pinned.pin.truth;
            let of_request = |(request, completion): (usize, &Completion)| {
                let sequence = truth.sequences.get(request)?;
                (completion.prompt_ids == sequence.prompt_ids).then_some(())?;
                let pairs = completion.output_ids.iter().zip(&sequence.output_ids);
                let shared = pairs.take_while(|(ours, theirs)| ours == theirs).count();
                let choices = match trial.role {
                    Role::ForcedBy(_) | Role::Scoring(_) => &completion.top_ids,
                    _ => &completion.output_ids,
                };
                let shown = sequence.output_ids.iter().take_while(|id| !view.hidden.contains(id));
                let rows = completion.probes.0.chunks_exact(TOP).zip(choices);
                let rows = rows.take(shown.count().min(shared + 1)).enumerate();
                let at_position = |(position, (probes, &choice))| {
                    let (ids, logprobs) = truth.top(request, position..position + 1);
                    let distances = logprobs.iter().zip(probes).map(distance).enumerate();
                    let distances = distances.filter(|(rank, _)| view.shows(*rank, ids[*rank]));
                    let distances = distances.map(|(_, distance)| distance);
                    PositionError {
                        mean: distances.clone().sum::<f64>() / distances.clone().count() as f64,
                        max: distances.fold(0.0, f64::max),
                        choice,
                        gap: truth.gap(request, position, choice),
                    }
                };
                Some(rows.map(at_position).collect())
            };
            let completions = observations.job(trial)?.completions.iter().enumerate();
            Some(Errors {
                trial,
                bound,
                requests: completions.map(of_request).collect::<Option<_>>()?,
            })
        };
        claim.trials.iter().filter_map(of_trial).collect()
    }
}

fn distance((a, b): (&f32, &f32)) -> f64 {
    let distance = (f64::from(*a) - f64::from(*b)).abs();
    if distance.is_nan() { f64::INFINITY } else { distance }
}
