//! What a bench and an acceptance both ask of their arms.

use std::ops::Range;

use anyhow::Result;

use super::Compiler;
use crate::judge::statistics::MIN_PAIRS;
use crate::plan::{Claim, Claims, Compare, Role, Rule, Trial, TrialId, differences};

const DEFAULT_PAIRS: usize = 10;

impl Compiler<'_> {
    /// Returns the trial that qualifies the run for timing.
    pub(super) fn arm(
        &mut self,
        name: &str,
        span: Range<usize>,
        backend: &str,
        claims: &[Claim],
    ) -> Result<TrialId> {
        let run = self.declared("run", name, span.clone(), &self.spec.runs)?;
        let arm = Claims { claims, trials: &self.trials }.qualifying(name).ok_or_else(|| {
            let what = format!("on {backend}, no claim ties the arm `{name}` to an oracle");
            let help = "check it against an oracle, or compare it exactly with a run whose settings \
                        a precise or distributional claim uses";
            self.source.error(span.clone(), &what, help)
        })?;
        if arm.role == Role::Free {
            self.add_trial(&arm, self.trial(run, None, Rule::Exact(Compare::Tokens))?, span)?;
        }
        Ok(arm)
    }

    pub(super) fn require_switches(
        &self,
        [first, second]: [&Trial; 2],
        switches: &[String],
        span: Range<usize>,
    ) -> Result<()> {
        let differing = Vec::from_iter(differences(&first.settings, &second.settings));
        let is_declared = differing.iter().all(|name| switches.contains(name))
            && switches.iter().all(|name| differing.contains(&name));
        let holds = !differing.is_empty() && is_declared && first.environment == second.environment;
        let what = format!("the arms differ in {differing:?}, but the switches are {switches:?}");
        let help = "the arms must differ, and in the declared switches only, under one environment";
        self.require(holds, span, &what, help)
    }

    pub(super) fn pairs(&self, given: Option<usize>, span: Range<usize>) -> Result<usize> {
        let pairs = given.unwrap_or(DEFAULT_PAIRS);
        let what = format!("{pairs} pairs cannot give a 95% interval in both orders");
        let help = format!("use an even number from {MIN_PAIRS}");
        self.require(pairs >= MIN_PAIRS && pairs.is_multiple_of(2), span, &what, &help)
            .map(|()| pairs)
    }
}
