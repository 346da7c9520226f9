//! Checks that an acceptance times only arms that the spec's claims have qualified.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use super::{Compiler, source};
use crate::plan::{Acceptance, Claim, Metric, Obligation, Rule, differences};

impl Compiler<'_> {
    pub(super) fn acceptance(
        &self,
        claims: &BTreeMap<&str, Vec<Claim>>,
    ) -> Result<Option<Acceptance>> {
        let Some(spanned) = &self.spec.accept else { return Ok(None) };
        let (accept, span) = (spanned.get_ref(), spanned.span());
        let require = |holds, what: &str, help: &str| self.require(holds, span.clone(), what, help);
        let workload =
            self.declared("workload", &accept.workload, span.clone(), &self.workloads)?;
        require(workload.events.is_empty(), "a scenario cannot be timed", "remove its events")?;
        let levels = &accept.concurrencies;
        let rising = !levels.is_empty() && levels.is_sorted_by(|a, b| a < b);
        require(rising, "the concurrencies do not rise", "list them from low to high")?;
        for level in levels {
            let what = format!("the workload has no requests for concurrency {level}");
            let fits = (1..=workload.at(*level).len()).contains(level);
            require(fits, &what, "use a cohort's size, or at most the number of requests")?;
        }
        let pairs = accept.pairs.unwrap_or_else(crate::plan::default_pairs);
        self.enough_pairs(pairs, span.clone())?;

        let arms = accept.against.iter().map(|against| &against.get_ref().run);
        let arms = Vec::from_iter([&accept.candidate].into_iter().chain(arms));
        let distinct = arms.len() > 1 && BTreeSet::from_iter(&arms).len() == arms.len();
        require(distinct, "there is nothing to compare", "add [[accept.against]] for other runs")?;
        let mut trials = Vec::new();
        for arm in arms {
            self.declared("run", arm, span.clone(), &self.spec.runs)?;
            let mut trial = None;
            for (backend, claims) in claims {
                let what = format!("on {backend}, no claim qualifies the arm `{arm}`");
                let help = "another engine's run needs a prefix check; this engine's needs an \
                            exact check that links it to an oracle's";
                trial = self.qualifying(arm, claims);
                require(trial.is_some(), &what, help)?;
            }
            let trial = trial.expect("a spec has a back end");
            let gated = self.trials[&trial].load().map(|load| &self.workloads[&load.workload]);
            let known = |request| gated.is_some_and(|gated| gated.covering(request).is_some());
            let what = format!("the arm `{arm}` is not checked on every timed prompt");
            require(workload.requests.iter().all(known), &what, "give its run those prompts")?;
            trials.push(trial);
        }
        let (candidate, highest) = (&self.trials[&trials[0]], levels[levels.len() - 1]);
        for claims in claims.values() {
            let gated =
                claims.iter().flat_map(|claim| &claim.trials).map(|name| &self.trials[name]);
            let mut alike = gated.filter(|trial| trial.starts_as(candidate));
            let wide = alike.any(|trial| trial.load().is_some_and(|l| l.concurrency >= highest));
            let what = format!("no claim checks the candidate at concurrency {highest}");
            require(wide, &what, "add a run of that concurrency with the same settings")?;
        }
        let against = (accept.against.iter().zip(&trials[1..]))
            .map(|(against, trial)| self.obligation(against, [&trials[0], trial], levels.len()));
        Ok(Some(Acceptance {
            workload: accept.workload.clone(),
            concurrencies: levels.clone(),
            pairs,
            against: against.collect::<Result<_>>()?,
            candidate: trials[0].clone(),
            needs_device_bytes: accept.needs_device_bytes,
            most_device_bytes: accept.most_device_bytes,
            most_rss_bytes: accept.most_rss_bytes,
        }))
    }

    /// The trial in which the run was checked.
    fn qualifying(&self, run: &String, claims: &[Claim]) -> Option<String> {
        if self.spec.runs[run].engine.is_none() {
            return self.reaches_oracle(run, claims).then(|| run.clone());
        }
        let prefixed = claims.iter().filter(|claim| matches!(claim.rule, Rule::Prefix { .. }));
        let start = format!("{run} (free beside ");
        prefixed.flat_map(|claim| &claim.trials).find(|name| name.starts_with(&start)).cloned()
    }

    fn obligation(
        &self,
        against: &toml::Spanned<source::Against>,
        arms: [&String; 2],
        levels: usize,
    ) -> Result<Obligation> {
        let require = |holds, what: &str, help| self.require(holds, against.span(), what, help);
        let source::Against { at_least, metrics, switches, counter, .. } = against.get_ref();
        let at_least = match at_least {
            source::Ratios::Each(ratios) => ratios.clone(),
            source::Ratios::All(ratio) => vec![*ratio; levels],
        };
        let sound = at_least.len() == levels && at_least.iter().all(|r| *r > 0.0 && r.is_finite());
        let help = "give one, or one for each concurrency";
        require(sound, "`at_least` is not a positive ratio for each concurrency", help)?;
        let metrics = metrics.clone().unwrap_or(vec![Metric::Aggregate]);
        require(!metrics.is_empty(), "the obligation has no metric", "remove `metrics`")?;
        let [a, b] = arms.map(|arm| &self.trials[arm]);
        if a.engine.is_none() && b.engine.is_none() {
            let differing = differences(&a.settings, &b.settings);
            let declared = !differing.is_empty() && differing == switches.iter().collect();
            let what =
                format!("the arms differ in {differing:?}, but the switches are {switches:?}");
            let help = "arms of one binary differ in their `switches` only, and name a `counter`";
            require(declared && counter.is_some() && a.environment == b.environment, &what, help)?;
        }
        let (switches, counter) = (switches.clone(), counter.clone());
        Ok(Obligation { arm: arms[1].clone(), at_least, metrics, switches, counter })
    }
}
