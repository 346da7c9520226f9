//! Checks that each A/B run measures one declared difference between two gated arms.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use anyhow::Result;

use super::Compiler;
use crate::judge::statistics::MIN_PAIRS;
use crate::plan::{Bench, Claim, Rule, differences};

impl Compiler<'_> {
    pub(super) fn benches(&self, claims: &BTreeMap<&str, Vec<Claim>>) -> Result<Vec<Bench>> {
        let mut benches = Vec::new();
        for spanned in &self.spec.bench {
            let bench = spanned.get_ref();
            let require = |holds, what: &str, help| self.require(holds, spanned.span(), what, help);
            for arm in [&bench.baseline, &bench.candidate] {
                let run = self.declared("run", arm, spanned.span(), &self.spec.runs)?;
                let what = format!("the arm `{arm}` is another engine");
                require(run.engine.is_none(), &what, "compare engines in [accept]")?;
                let what = format!("the arm `{arm}` is served, so no counter shows its switch");
                require(!run.served, &what, "time it in [accept]")?;
                for (backend, claims) in claims {
                    let what = format!("on {backend}, no claim ties the arm `{arm}` to an oracle");
                    let help =
                        "compare it exactly with a run whose settings an oracle's check uses";
                    require(self.reaches_oracle(arm, claims), &what, help)?;
                }
            }
            let [a, b] = [&bench.baseline, &bench.candidate].map(|arm| &self.trials[arm]);
            let [work_a, work_b] = [a, b]
                .map(|arm| arm.load().map(|l| (&l.workload, l.concurrency, &arm.environment)));
            require(
                work_a == work_b,
                "the arms do different work",
                "give both one workload, concurrency and environment",
            )?;
            let differing = differences(&a.settings, &b.settings);
            let declared = !differing.is_empty() && differing == bench.switches.iter().collect();
            let what = format!(
                "the arms differ in {differing:?}, but the switches are {:?}",
                bench.switches
            );
            require(declared, &what, "the arms must differ, and in the declared switches only")?;
            self.enough_pairs(bench.pairs, spanned.span())?;
            benches.push(bench.clone());
        }
        Ok(benches)
    }

    pub(super) fn enough_pairs(&self, pairs: usize, span: Range<usize>) -> Result<()> {
        let what = format!("{pairs} pairs cannot give a 95% interval in both orders");
        let help = format!("use an even number from {MIN_PAIRS}");
        self.require(pairs >= MIN_PAIRS && pairs.is_multiple_of(2), span, &what, &help)
    }

    /// Whether exact claims link `arm` to a run with the settings of an oracle's check.
    pub(super) fn reaches_oracle(&self, arm: &String, claims: &[Claim]) -> bool {
        let mut linked = BTreeSet::new();
        for _ in claims {
            for claim in claims.iter().filter(|claim| matches!(claim.rule, Rule::Exact(_))) {
                if claim.trials.iter().any(|trial| trial == arm || linked.contains(trial)) {
                    linked.extend(&claim.trials);
                }
            }
        }
        let checked =
            claims.iter().filter(|c| matches!(c.rule, Rule::Precise | Rule::Distributional));
        checked.flat_map(|claim| &claim.trials).any(|checked| {
            let checked = &self.trials[checked];
            let mut linked = linked.iter().map(|trial| &self.trials[*trial]);
            linked.any(|trial| trial.starts_as(checked))
        })
    }
}
