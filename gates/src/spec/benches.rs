//! Checks that each A/B run measures one declared difference between two gated arms.

use anyhow::Result;

use super::{Compiler, source};
use crate::plan::{Bench, Claim, Transport};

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
        let has_counters = engines.iter().all(|engine| engine.transport == Transport::Protocol);
        require(
            has_counters,
            "an arm is served, so no counter shows its switch",
            "time it in [accept]",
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
            counter: bench.counter.clone(),
            pairs: self.pairs(bench.pairs, spanned.span())?,
        })
    }
}
