//! What a bench and an acceptance both ask of their arms.

use std::ops::Range;

use anyhow::Result;

use super::Compiler;
use crate::judge::statistics::MIN_PAIRS;
use crate::messages::list;
use crate::plan::{
    Claim, Claims, Compare, Role, Rule, Transport, Trial, TrialId, Witness, differences,
};

pub const NO_WITNESS: [&str; 2] = [
    "nothing shows that the switches took effect",
    "name a `counter`, a server's `metric`, or a `log` line",
];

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
        let free = self.trial(run, None, Rule::Exact(Compare::Tokens))?;
        self.require(
            !self.engine(&free).is_attached(),
            span.clone(),
            &format!("the arm `{name}` is a running server, whose build and device are unproven"),
            "to time it, give the comparator a `command` in place of its `url`",
        )?;
        if arm.role == Role::Free {
            self.add_trial(&arm, free, span)?;
        }
        Ok(arm)
    }

    /// Where the engine's own flags or variables differ, the settings that they change may be listed too.
    pub(super) fn require_switches(
        &self,
        [first, second]: [&Trial; 2],
        switches: &[String],
        span: Range<usize>,
    ) -> Result<()> {
        let own = first.own_switches(second);
        let mut differing = differences(&first.settings, &second.settings);
        differing.extend(&own);
        let is_declared = differing.iter().all(|name| switches.contains(name))
            && (!own.is_empty() || switches.iter().all(|name| differing.contains(&name)));
        let what = format!(
            "the arms differ in {}, but the switches are {}",
            list(&differing),
            list(switches)
        );
        let help = "the arms must differ, and in the declared settings, flags and variables only";
        self.require(!differing.is_empty() && is_declared, span, &what, help)
    }

    /// Returns the one witness that is named, if any is.
    pub(super) fn witness(
        &self,
        [counter, metric, log]: [&Option<String>; 3],
        arm: &Trial,
        span: Range<usize>,
    ) -> Result<Option<Witness>> {
        let named = [
            counter.clone().map(Witness::Counter),
            metric.clone().map(Witness::Metric),
            log.clone().map(Witness::Log),
        ];
        let named = Vec::from_iter(named.into_iter().flatten());
        let is_blank = [counter, metric, log].into_iter().flatten().any(|it| it.trim().is_empty());
        let help = "give one of `counter`, `metric` and `log`, with a name or a text";
        let what = "it is unclear what shows that the switches took effect";
        self.require(named.len() <= 1 && !is_blank, span.clone(), what, help)?;
        let has_metrics = metric.is_none() || self.engine(arm).transport == Transport::Http;
        self.require(
            has_metrics,
            span,
            "only a server has metrics",
            "name a `counter` or a `log`",
        )?;
        Ok(named.into_iter().next())
    }

    pub(super) fn pairs(&self, given: Option<usize>, span: Range<usize>) -> Result<usize> {
        let pairs = given.unwrap_or(DEFAULT_PAIRS);
        let what = format!("{pairs} pairs cannot give a 95% interval in both orders");
        let help = format!("use an even number from {MIN_PAIRS}");
        self.require(pairs >= MIN_PAIRS && pairs.is_multiple_of(2), span, &what, &help)
            .map(|()| pairs)
    }
}
