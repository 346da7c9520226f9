//! Checks that an acceptance times only arms that the spec's claims have qualified.

use std::collections::BTreeSet;
use std::ops::Range;

use anyhow::Result;

use super::arms::NO_WITNESS;
use super::{Compiler, source};
use crate::plan::{Acceptance, Claim, Metric, Obligation, TrialId};

impl Compiler<'_> {
    pub(super) fn acceptance(
        &mut self,
        backend: &str,
        claims: &[Claim],
    ) -> Result<Option<Acceptance>> {
        let Some(spanned) = &self.spec.accept else { return Ok(None) };
        let accept = spanned.get_ref();
        let span = spanned.span();
        let others = accept.against.iter().map(|against| &against.get_ref().run);
        let arms = [&accept.candidate].into_iter().chain(others);
        let trials = arms
            .map(|arm| self.arm(arm, span.clone(), backend, claims))
            .collect::<Result<Vec<_>>>()?;
        let require = |holds, what: &str, help: &str| self.require(holds, span.clone(), what, help);
        let levels = self.levels(accept, span.clone())?;
        let pairs = self.pairs(accept.pairs, span.clone())?;

        let distinct = trials.len() > 1 && BTreeSet::from_iter(&trials).len() == trials.len();
        require(distinct, "there is nothing to compare", "add [[accept.against]] for other runs")?;
        for arm in &trials {
            let gated = self.trials[arm].load().map(|load| &self.workloads[&load.workload]);
            let known = |request| gated.is_some_and(|gated| gated.covering(request).is_some());
            let what = format!("the arm `{}` is not checked on every timed prompt", arm.name);
            let mut timed = levels.iter().flat_map(|it| &self.workloads[&it.workload].requests);
            require(timed.all(known), &what, "give its run those prompts")?;
        }
        let highest = levels.iter().map(|level| level.concurrency).max().unwrap_or(1);
        let gated = claims.iter().flat_map(|claim| &claim.trials).map(|name| &self.trials[name]);
        let mut alike = gated.filter(|trial| trial.starts_as(&self.trials[&trials[0]]));
        let wide = alike.any(|trial| trial.load().is_some_and(|l| l.concurrency >= highest));
        let what = format!("no claim checks the candidate at concurrency {highest}");
        require(wide, &what, "add a run of that concurrency with the same settings")?;
        let against = (accept.against.iter().zip(&trials[1..]))
            .map(|(against, trial)| self.obligation(against, [&trials[0], trial], levels.len()));
        let workloads = Vec::from_iter(levels.iter().map(|level| level.workload.clone()));
        let is_one_workload = workloads.iter().all(|name| *name == workloads[0]);
        Ok(Some(Acceptance {
            workload: workloads[0].clone(),
            concurrencies: levels.iter().map(|level| level.concurrency).collect(),
            workloads: if is_one_workload { Vec::new() } else { workloads },
            pairs,
            against: against.collect::<Result<_>>()?,
            candidate: trials[0].clone(),
            needs_device_bytes: accept.needs_device_bytes,
            most_device_bytes: accept.most_device_bytes,
            most_rss_bytes: accept.most_rss_bytes,
        }))
    }

    /// Returns at least one level, each of a workload that can be timed at its concurrency.
    fn levels(
        &self,
        accept: &source::Accept,
        span: Range<usize>,
    ) -> Result<Vec<source::TimedLevel>> {
        let require = |holds, what: &str, help: &str| self.require(holds, span.clone(), what, help);
        let levels = match (&accept.workload, &accept.concurrencies, &accept.levels) {
            (Some(workload), Some(concurrencies), None) => {
                let rising = !concurrencies.is_empty() && concurrencies.is_sorted_by(|a, b| a < b);
                require(rising, "the concurrencies do not rise", "list them from low to high")?;
                let level =
                    |&concurrency| source::TimedLevel { workload: workload.clone(), concurrency };
                concurrencies.iter().map(level).collect()
            }
            (None, None, Some(levels)) => levels.clone(),
            _ => Vec::new(),
        };
        let help = "give a `workload` and its `concurrencies`, or else `levels`";
        require(!levels.is_empty(), "it is unclear what is timed", help)?;
        let distinct = BTreeSet::from_iter(&levels).len() == levels.len();
        require(distinct, "a level is listed twice", "for more runs of it, raise `pairs`")?;
        for source::TimedLevel { workload, concurrency } in &levels {
            let workload = self.declared("workload", workload, span.clone(), &self.workloads)?;
            require(workload.events.is_empty(), "a scenario cannot be timed", "remove its events")?;
            let what = format!("the workload has no requests for concurrency {concurrency}");
            let fits = (1..=workload.at(*concurrency).len()).contains(concurrency);
            require(fits, &what, "use a cohort's size, or at most the number of requests")?;
        }
        Ok(levels)
    }

    fn obligation(
        &self,
        against: &toml::Spanned<source::Against>,
        arms: [&TrialId; 2],
        levels: usize,
    ) -> Result<Obligation> {
        let require = |holds, what: &str, help| self.require(holds, against.span(), what, help);
        let source::Against { at_least, metrics, switches, counter, metric, log, .. } =
            against.get_ref();
        let at_least = match at_least {
            source::Ratios::Each(ratios) => ratios.clone(),
            source::Ratios::All(ratio) => vec![*ratio; levels],
        };
        let sound = at_least.len() == levels && at_least.iter().all(|r| *r > 0.0 && r.is_finite());
        let help = "give one, or one for each level";
        require(sound, "`at_least` is not a positive ratio for each level", help)?;
        let metrics = metrics.clone().unwrap_or(vec![Metric::Aggregate]);
        require(!metrics.is_empty(), "the obligation has no metric", "remove `metrics`")?;
        let trials = arms.map(|arm| &self.trials[arm]);
        let [candidate, other] = trials.map(|trial| self.engine(trial));
        let is_one_engine = (candidate.name, candidate.transport) == (other.name, other.transport);
        let witness = self.witness([counter, metric, log], trials[0], against.span())?;
        // A released spec could leave these out for a comparator. The judge then asks for them.
        if is_one_engine && (candidate.has_source() || witness.is_some()) {
            self.require_switches(trials, switches, against.span())?;
            let [what, help] = NO_WITNESS;
            require(witness.is_some(), what, help)?;
        }
        if let Some(name) = other.name.filter(|_| other.name != candidate.name) {
            let help = match other.speaks_text() {
                true => "its adapter cannot show that it does not, so it can only be the candidate",
                false => "set `graphs = true`: a ratio over a slowed engine means nothing",
            };
            let what = format!("the comparator `{name}` runs eager");
            require(other.is_pinned_with_graphs(), &what, help)?;
            let pin =
                other.comparator().and_then(|it| it.version.as_ref().or(it.revision.as_ref()));
            let what = format!("the comparator `{name}` is unpinned");
            require(pin.is_some(), &what, "a ratio must say what it is over: give its `version`")?;
        }
        let switches = switches.clone();
        Ok(Obligation { arm: arms[1].clone(), at_least, metrics, switches, witness })
    }
}
