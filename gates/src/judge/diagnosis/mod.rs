//! Where a failed check first went wrong, and what to run next. No verdict depends on this.

mod places;
#[cfg(test)]
mod tests;

use proofmark_protocol::Phase;
use proofmark_protocol::capability;
use serde::Serialize;

use super::rules::{Cause, Finding, Judge};
use crate::evidence::{Evidence, Observations};
use crate::messages::quote;
use crate::plan::{Claim, Rule, TrialId};

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Diagnosis {
    pub claim: String,
    /// A crash, a failed guard, and a rule that compares no tokens have no place.
    pub first_bad: Option<Place>,
    pub reproduce: String,
    /// Only for a failure that `explain` can trace to a layer.
    pub explain: Option<String>,
}

/// The earliest output position that is wrong in any request of the trial that failed.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Place {
    pub trial: TrialId,
    pub request: usize,
    /// If the workload gives it as text.
    pub prompt: Option<String>,
    pub prompt_ids: Vec<u32>,
    /// The output up to the position.
    pub output_ids: Vec<u32>,
    pub position: usize,
    /// The pass behind that position. Prefill makes the first token, and decode the others.
    pub phase: Phase,
    pub reference: Reference,
    pub expected: Choice,
    pub found: Choice,
    /// For a comparison with an oracle.
    pub excess: Option<Excess>,
}

/// What says which token belongs at a position.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Reference {
    Oracle(String),
    Trial(TrialId),
    /// The reference sampler, on the logits of this trial.
    Sampler(TrialId),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Choice {
    /// A request that ended early has none.
    pub token: Option<u32>,
    pub logprob: Option<f32>,
}

/// A statistic of one position that lies beyond its bound. JSON has null for an infinite one.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Excess {
    pub statistic: Statistic,
    pub nats: f64,
    pub bound_nats: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Statistic {
    Max,
    Gap,
    /// The position's largest error, against the bound of the whole run's p99.
    P99,
    Mean,
}

impl Judge<'_> {
    /// Returns nothing unless the claim's check fails on these observations.
    pub fn diagnose(&self, claim: &Claim, observations: &Observations) -> Option<Diagnosis> {
        let Finding::Broken(cause, _) = self.check(claim, observations) else { return None };
        let is_wrong = matches!(cause, Cause::Assertion(_));
        let has_layers = matches!(
            claim.rule,
            Rule::Precise | Rule::Distributional | Rule::Exact(_) | Rule::Layers
        );
        let gives_taps = |id: &TrialId| {
            self.plan.engine(&self.plan.trials[id]).has_full_interface()
                || observations
                    .hello(id)
                    .is_none_or(|it| it.capabilities.contains(capability::TAPS))
        };
        let has_layers = has_layers && claim.trials.iter().all(gives_taps);
        let command = self.command;
        let arguments = self.plan.arguments() + &self.device_flag(observations).unwrap_or_default();
        let explain = format!("{command} explain {arguments} --claim {}", quote(&claim.id));
        Some(Diagnosis {
            claim: claim.id.clone(),
            first_bad: is_wrong.then(|| places::first_bad(self, claim, observations)).flatten(),
            reproduce: format!("{command} gate {arguments}"),
            explain: (is_wrong && has_layers).then_some(explain),
        })
    }

    /// A plan does not hold `--device`, so the engine's handshake tells which one it was given.
    fn device_flag(&self, observations: &Observations) -> Option<String> {
        let unset = self.plan.trials.iter().filter(|(_, it)| !it.settings.contains_key("device"));
        let mut devices =
            unset.filter_map(|(id, _)| observations.hello(id)?.settings.get("device"));
        let device: u16 = devices.next()?.parse().ok()?;
        (device > 0).then(|| format!(" --device {device}"))
    }
}

impl Evidence {
    pub fn diagnoses(&self) -> Vec<Diagnosis> {
        let diagnose = |claim| self.judge().diagnose(claim, &self.shipped);
        self.plan.claims.iter().filter_map(diagnose).collect()
    }
}
