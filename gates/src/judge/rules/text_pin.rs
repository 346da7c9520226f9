//! Whether a text oracle's pin was captured for the plan's model and workload.

use std::collections::BTreeMap;

use proofmark_oracles::{Generation, TextTruth};
use proofmark_protocol::Digest;

use super::{Checked, Finding, Judge};
use crate::messages::quote;
use crate::plan::{CasePlan, TextOracle, Workload};

/// What a pin of either kind says of where it came from.
struct Origin<'p> {
    files: &'p BTreeMap<String, Digest>,
    revision: &'p Option<String>,
    workload: &'p Digest,
    requests: usize,
}

pub fn texts<'p>(judge: &Judge<'p>, cases: &CasePlan) -> Checked<(&'p Workload, &'p TextTruth)> {
    current(judge, cases, |oracle| {
        let pin = oracle.captured.as_ref()?;
        let requests = pin.truth.prompts.len();
        let origin = Origin {
            files: &pin.files,
            revision: &pin.revision,
            workload: &pin.workload,
            requests,
        };
        Some((origin, &pin.truth))
    })
}

pub fn generations<'p>(
    judge: &Judge<'p>,
    cases: &CasePlan,
) -> Checked<(&'p Workload, &'p [Generation])> {
    current(judge, cases, |oracle| {
        let pin = oracle.generated.as_ref()?;
        let requests = pin.generations.len();
        let origin = Origin {
            files: &pin.files,
            revision: &pin.revision,
            workload: &pin.workload,
            requests,
        };
        Some((origin, &pin.generations[..]))
    })
}

fn current<'p, T>(
    judge: &Judge<'p>,
    cases: &CasePlan,
    pin_of: impl Fn(&'p TextOracle) -> Option<(Origin<'p>, T)>,
) -> Checked<(&'p Workload, T)> {
    let plan = judge.plan;
    let pending = |why| {
        let remedy = format!("{} oracle capture {}", judge.command, quote(&plan.spec));
        Finding::Pending(format!("the pin `{}` {why}: run `{remedy}`", cases.oracle))
    };
    let oracle = plan.text_oracles.get(&cases.oracle);
    let (oracle, (origin, truth)) = oracle
        .and_then(|oracle| Some((oracle, pin_of(oracle)?)))
        .ok_or_else(|| pending("is not captured"))?;
    let workload = plan.workloads.get(&cases.workload).filter(|workload| {
        workload.digest == *origin.workload && workload.requests.len() == origin.requests
    });
    let workload = workload.ok_or_else(|| pending("is of another workload"))?;
    if (origin.files, origin.revision) != (&oracle.files, &plan.model.revision) {
        return Err(pending("is of another model"));
    }
    Ok((workload, truth))
}
