//! Gives free-running claims their trials, and adds one for every run that the spec leaves out.

use anyhow::Result;

use super::Compiler;
use crate::plan::{Claim, Claims, Compare, Corruption, JobPlan, Role, Rule, Trial, TrialId, Work};

const ADDED_CLAIM: &str = "(free-running)";

impl Compiler<'_> {
    /// `arms` are the trials that will be timed.
    pub(super) fn cover_free_running(
        &mut self,
        claims: &mut Vec<Claim>,
        arms: &[&TrialId],
    ) -> Result<()> {
        let checked = Claims { claims, trials: &self.trials };
        let forced = Vec::from_iter(checked.forced().cloned());
        let mut wanted = Vec::from_iter(forced.iter().map(|id| id.in_role(Role::Free)));
        for arm in arms {
            wanted.extend(checked.ties(&arm.name).into_iter().map(|tie| tie.free));
            wanted.extend((arm.role != Role::Free).then(|| (*arm).clone()));
        }
        let claimed = claims.iter().filter(|claim| claim.rule == Rule::FreeRunning);
        let claimed = Vec::from_iter(claimed.flat_map(|claim| &claim.trials).map(|id| &id.name));
        wanted.retain(|id| !claimed.contains(&&id.name));
        wanted.sort();
        wanted.dedup();
        claims.extend((!wanted.is_empty()).then(|| added_claim(wanted)));

        for claim in claims.iter_mut().filter(|claim| claim.rule == Rule::FreeRunning) {
            let mut trials = Vec::new();
            for free in &claim.trials {
                trials.extend(forced.iter().filter(|id| id.name == free.name).cloned());
                trials.push(self.add_retraced(free)?);
            }
            // A corruption edits a claim's last trial, which must be a free one.
            claim.trials.splice(..0, trials);
        }
        Ok(())
    }

    /// Adds the run's retraced trial, and its free one if no other claim has.
    fn add_retraced(&mut self, free: &TrialId) -> Result<TrialId> {
        let run = &self.spec.runs[&free.name];
        let plain = self.trial(run, None, Rule::Exact(Compare::Tokens))?;
        let job = plain.load().map(|job| JobPlan { retraces: Some(free.clone()), ..job.clone() });
        let work = Work::Job(job.expect("a run is a job"));
        // The run's `expect` is about its free trial: a forced one does not sample, for one.
        let retraced = Trial { work, expect: Default::default(), ..plain.clone() };
        if free.role == Role::Free {
            self.add_trial(free, plain, run.workload.span())?;
        }
        let id = free.in_role(Role::Retraced);
        self.add_trial(&id, retraced, run.workload.span()).map(|()| id)
    }
}

fn added_claim(trials: Vec<TrialId>) -> Claim {
    Claim {
        id: ADDED_CLAIM.into(),
        says: "The tokens that the engine chooses are those that its logits give.".into(),
        rule: Rule::FreeRunning,
        trials,
        kills: Vec::new(),
        corruptions: vec![Corruption::SwappedToken],
        red: None,
        must_not_crash: false,
        added: true,
    }
}
