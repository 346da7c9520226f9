//! Checks that each A/B run measures one declared difference between two gated arms.

use anyhow::Result;

use super::arms::NO_WITNESS;
use super::{Compiler, source};
use crate::plan::{Bench, Claim, Transport, Witness};

impl Compiler<'_> {
    pub(super) fn benches(&mut self, backend: &str, claims: &[Claim]) -> Result<Vec<Bench>> {
        self.spec.bench.iter().map(|bench| self.bench(bench, backend, claims)).collect()
    }

    fn bench(
        &mut self,
        spanned: &toml::Spanned<source::Bench>,
        backend: &str,
        claims: &[Claim],
    ) -> Result<Bench> {
        let bench = spanned.get_ref();
        let baseline = self.arm(&bench.baseline, spanned.span(), backend, claims)?;
        let candidate = self.arm(&bench.candidate, spanned.span(), backend, claims)?;
        let require = |holds, what: &str, help| self.require(holds, spanned.span(), what, help);
        let arms = [&baseline, &candidate].map(|arm| &self.trials[arm]);
        let engines = arms.map(|arm| self.engine(arm));
        require(
            engines[0].name == engines[1].name,
            "the arms are two engines",
            "compare engines in [accept]",
        )?;
        require(
            engines[0].transport == engines[1].transport,
            "only one arm is served",
            "time it in [accept]",
        )?;
        let named = [&bench.counter, &bench.metric, &bench.log];
        let [what, help] = NO_WITNESS;
        let witness = (self.witness(named, arms[0], spanned.span())?)
            .ok_or_else(|| self.source.error(spanned.span(), what, help))?;
        require(
            engines[0].transport == Transport::Protocol || !matches!(witness, Witness::Counter(_)),
            "an arm is served, so no counter shows its switch",
            "name a `metric` or a `log` line",
        )?;
        let work = arms.map(|arm| arm.load().map(|job| (&job.workload, job.concurrency)));
        require(
            work[0] == work[1],
            "the arms do different work",
            "give both one workload and concurrency",
        )?;
        self.require_switches(arms, &bench.switches, spanned.span())?;
        Ok(Bench {
            id: bench.id.clone(),
            baseline,
            candidate,
            switches: bench.switches.clone(),
            witness,
            pairs: self.pairs(bench.pairs, spanned.span())?,
        })
    }
}
