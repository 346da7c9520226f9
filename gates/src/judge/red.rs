//! Whether a red-before record is current, and shows the failure that its claim declares.

use proofmark_protocol::Digest;
use serde_json::json;

use super::rules::{Cause, Finding, Judge};
use crate::evidence::Observations;
use crate::evidence::red::RedRecord;
use crate::plan::{Claim, Origin, Red, Work};

impl RedRecord {
    /// Whether the record is about this claim as it stands today.
    pub fn is_current(&self, judge: &Judge, claim: &Claim, red: &Red) -> bool {
        self.before == red.before() && self.inputs == inputs(judge, claim)
    }
}

/// Spelled out field by field, so that a change to the verifier's types voids no record.
pub fn inputs(judge: &Judge, claim: &Claim) -> Digest {
    let plan = judge.plan;
    let trials = claim.trials.iter().map(|name| {
        let trial = plan.trials.get(name)?;
        let load = trial.load().map(|load| {
            let workload = plan.workloads.get(&load.workload).map(|workload| &workload.digest);
            let pinned = load.oracle.as_ref().and_then(|name| judge.oracles.get(name));
            json!([workload, load.concurrency, pinned.map(|pinned| &pinned.pin.digest)])
        });
        match (&trial.work, plan.engine(trial).origin) {
            (Work::Command(script), _) => {
                Some(json!([name, script.run, script.passes, script.fails, script.files]))
            }
            (_, Origin::Source) if trial.served => {
                Some(json!([name, trial.settings, load, trial.environment, trial.expect, "served"]))
            }
            (_, Origin::Installed(comparator)) => {
                Some(json!([name, trial.settings, load, trial.environment, comparator]))
            }
            _ if !trial.environment.is_empty() || !trial.expect.is_empty() => {
                Some(json!([name, trial.settings, load, trial.environment, trial.expect]))
            }
            _ => Some(json!([name, trial.settings, load])),
        }
    });
    Digest::of(json!([claim.rule, plan.model.files, Vec::from_iter(trials)]).to_string())
}

/// How the old engine failed, or why that is not red.
pub fn judge_red(
    judge: &Judge,
    claim: &Claim,
    red: &Red,
    observations: &Observations,
) -> Result<String, String> {
    let declared = match red {
        Red::Absent { capability, .. } => Cause::Lacks(capability.clone()),
        Red::Regression { reason, .. } => Cause::Assertion(*reason),
    };
    match judge.check(claim, observations) {
        Finding::Broken(cause, detail) if cause == declared => Ok(detail),
        Finding::Broken(cause, detail) => Err(format!(
            "before the fix it failed by {cause:?}, not by the declared {declared:?}: {detail}"
        )),
        Finding::Holds(_) => {
            Err("the check already passed before the fix, so it shows no regression".into())
        }
        other => Err(format!("the check did not run before the fix: {}", other.detail())),
    }
}
