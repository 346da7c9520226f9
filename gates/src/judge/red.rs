//! Whether a red-before record is current, and shows the failure that its claim declares.

use proofmark_protocol::Digest;
use serde_json::json;

use super::rules::{Cause, Finding, Judge};
use crate::evidence::red::RedRecord;
use crate::evidence::{Answer, Observations, Status};
use crate::plan::digest_of;
use crate::plan::{Claim, Origin, Red, TextOracle, Work};

impl RedRecord {
    /// Whether the record is about this claim as it stands today.
    pub fn is_current(&self, judge: &Judge, claim: &Claim, red: &Red) -> bool {
        self.before == red.before() && self.inputs == inputs(judge, claim)
    }

    /// Returns the old engine's trials, with what today's run saw of each check on dead engines.
    /// That is a fact about the check alone, so it also speaks for a record that predates it.
    pub fn observations_beside(&self, shipped: &Observations) -> Observations {
        let mut observations = self.observations.clone();
        for (name, old) in &mut observations.trials {
            let today = shipped.trials.get(name).map(|seen| &seen.outcome);
            if let (Ok(Answer::Command(old)), Some(Ok(Answer::Command(today)))) =
                (&mut old.outcome, today)
            {
                old.dead_engines = today.dead_engines.clone();
            }
        }
        observations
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
        let released = match (&trial.work, plan.engine(trial).origin) {
            (Work::Command(script), _) => {
                Some(json!([name, script.run, script.passes, script.fails, script.files]))
            }
            (Work::Cases(cases), _) => {
                let workload = plan.workloads.get(&cases.workload).map(|it| &it.digest);
                let pin = judge.oracles.get(&cases.oracle).map(|pinned| &pinned.pin.digest);
                let text_pin = plan.text_oracles.get(&cases.oracle).map(TextOracle::digest);
                let load = json!([workload, cases.concurrency, pin, text_pin]);
                Some(json!([name, trial.settings, load, trial.environment, trial.served]))
            }
            (_, Origin::Source(_)) if trial.served => {
                Some(json!([name, trial.settings, load, trial.environment, trial.expect, "served"]))
            }
            (_, Origin::Installed(comparator)) => {
                Some(json!([name, trial.settings, load, trial.environment, comparator]))
            }
            _ if !trial.environment.is_empty() || !trial.expect.is_empty() => {
                Some(json!([name, trial.settings, load, trial.environment, trial.expect]))
            }
            _ => Some(json!([name, trial.settings, load])),
        };
        let flagged =
            if trial.flags.is_empty() { released } else { Some(json!([released, trial.flags])) };
        match trial.load().and_then(|load| load.warm_ups) {
            Some(count) => Some(json!([flagged, count])),
            None => flagged,
        }
    });
    digest_of(json!([claim.rule, plan.model.files, Vec::from_iter(trials)]))
}

/// Returns how the old engine failed, or why that is not red, or not known to be.
pub fn judge_red(
    judge: &Judge,
    claim: &Claim,
    red: &Red,
    observations: &Observations,
) -> Result<String, (Status, String)> {
    let declared = match red {
        Red::Absent { capability, .. } => Cause::Lacks(capability.clone()),
        Red::Regression { reason, .. } => Cause::Assertion(*reason),
    };
    let why = match judge.check(claim, observations) {
        Finding::Broken(cause, detail) if cause == declared => return Ok(detail),
        Finding::Broken(cause, detail) => format!(
            "before the fix it failed by {}, not by the declared {}: {detail}",
            described(&cause),
            described(&declared)
        ),
        Finding::Holds(_) => {
            "the check already passed before the fix, so it shows no regression".into()
        }
        Finding::Pending(why) => return Err((Status::Pending, format!("before the fix, {why}"))),
        other => format!("the check did not run before the fix: {}", other.detail()),
    };
    Err((Status::Fail, why))
}

fn described(cause: &Cause) -> String {
    match cause {
        Cause::Assertion(reason) => format!("assertion `{}`", reason.name()),
        Cause::Guard => "a guard".into(),
        Cause::Lacks(capability) => format!("lack of `{capability}`"),
        Cause::Crash => "a crash".into(),
        Cause::Timeout => "a hang".into(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;
    use crate::judge::verdict::tests::{evidence, seen};
    use crate::plan::Assertion;

    fn inputs_with<const N: usize>(edits: [(&str, Value); N]) -> Digest {
        let evidence = evidence(edits);
        inputs(&evidence.judge(), &evidence.plan.claims[0])
    }

    #[test]
    fn the_inputs_are_spelt_as_the_first_release_spelt_them() {
        let environment = json!({"A": "b"});
        let expect = json!({"steps": 1});
        let comparator = json!({
            "adapter": "vllm", "revision": null, "version": "1", "command": [], "environment": {}, "model": null,
        });
        let spelt = |rest: Value| {
            let mut trial = vec![json!("main")];
            trial.extend(rest.as_array().unwrap().clone());
            let mut inputs = json!(["command", {"config.json": Digest::of("model")}, [trial]]);
            inputs.sort_all_objects();
            Digest::of(inputs.to_string())
        };
        assert_eq!(inputs_with([]), spelt(json!([["x"], "good", "bad", {}])));
        for (field, value, rest) in [
            ("settings", json!({"a": "b"}), json!([{"a": "b"}, null])),
            ("served", json!(true), json!([{}, null, {}, {}, "served"])),
            ("environment", environment.clone(), json!([{}, null, environment, {}])),
            ("expect", expect.clone(), json!([{}, null, {}, expect])),
            ("engine", json!("other"), json!([{}, null, {}, comparator])),
            (
                "work",
                json!({"job": {"workload": "w", "concurrency": 2}}),
                json!([{}, [null, 2, null]]),
            ),
        ] {
            let found = inputs_with([
                ("/plan/comparators", json!({"other": comparator})),
                ("/plan/trials/main/work", json!("ops")),
                (&format!("/plan/trials/main/{field}"), value),
            ]);
            assert_eq!(found, spelt(rest), "{field}");
        }
    }

    #[test]
    fn a_record_is_current_only_for_its_own_commit_and_inputs() {
        let evidence = evidence([]);
        let red = Red::Absent { before: "a".into(), capability: "x".into() };
        let is_current = |before: &str, inputs| {
            let record = RedRecord {
                format: 1,
                spec: String::new(),
                claim: String::new(),
                before: before.into(),
                runtime: None,
                inputs,
                observations: evidence.shipped.clone(),
            };
            record.is_current(&evidence.judge(), &evidence.plan.claims[0], &red)
        };
        assert!(is_current("a", inputs_with([])));
        assert!(!is_current("b", inputs_with([])));
        assert!(!is_current("a", Digest::of("another check")));
    }

    #[test]
    fn only_the_declared_failure_is_red() {
        let regression = Red::Regression { before: "a".into(), reason: Assertion::CommandFailed };
        let absent = Red::Absent { before: "a".into(), capability: "x".into() };
        let stopped =
            |stop| json!({"main": {"identity": null, "fired": false, "outcome": {"Err": stop}}});
        let lacking = stopped(json!({"reported": {"kind": {"lacks": "x"}, "message": "no x"}}));
        let printed = |exit_code, output| json!({"main": seen(exit_code, output)});
        for (red, trials, status, words) in [
            (&regression, printed(1, "bad"), Status::Pass, "bad"),
            (&absent, lacking.clone(), Status::Pass, "no x"),
            (&absent, printed(1, "bad"), Status::Fail, "by assertion `command-failed`, not"),
            (&regression, lacking, Status::Fail, "by lack of `x`, not"),
            (&regression, printed(9, ""), Status::Fail, "by a crash, not"),
            (&regression, printed(0, ""), Status::Fail, "by a guard, not"),
            (&regression, stopped(json!("timed_out")), Status::Fail, "by a hang, not"),
            (&regression, printed(0, "good"), Status::Fail, "already passed"),
            (&regression, json!({}), Status::Fail, "did not run"),
            (&regression, printed(3, "no GPU"), Status::Pending, "no GPU"),
        ] {
            let old = evidence([("/shipped/trials", trials)]);
            let judged = judge_red(&old.judge(), &old.plan.claims[0], red, &old.shipped);
            let (found, detail) = judged.map_or_else(|refusal| refusal, |how| (Status::Pass, how));
            assert!(found == status && detail.contains(words), "{found}: {detail}");
        }
    }
}
