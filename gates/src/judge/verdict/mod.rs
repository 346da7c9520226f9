//! A claim's verdict: its check holds, was red before its fix, and kills its mutants. No IO.

mod corruptions;
#[cfg(test)]
pub mod tests;
mod timed_work;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};

use super::red::judge_red;
use super::review;
use super::rules::{Cause, Finding, Judge};
use crate::evidence::Status;
use crate::evidence::{Evidence, Observations};
use crate::plan::{Claim, Kill, Safeguard, Symptom, TrialId};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Verdict {
    pub claim: String,
    pub status: Status,
    /// What was measured, what failed, or what is missing.
    pub detail: String,
    /// How the check failed before its fix.
    pub red: Option<String>,
    pub mutants: BTreeMap<String, Fate>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fate {
    pub outcome: Outcome,
    /// Whether that is the outcome that the claim asks for.
    pub satisfies: bool,
    pub detail: String,
}

/// Ordered from the clearest detection to none.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Killed,
    KilledByAnother,
    Crashed,
    TimedOut,
    Survived,
    NeverFired,
    Invalid,
    NotRun,
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Killed => "killed",
            Self::KilledByAnother => "killed by another check",
            Self::Crashed => "crashed",
            Self::TimedOut => "timed out",
            Self::Survived => "survived",
            Self::NeverFired => "never fired",
            Self::Invalid => "invalid",
            Self::NotRun => "not run",
        })
    }
}

impl Outcome {
    /// Whether a gate would fail on it, for whatever reason.
    pub fn caught(self) -> bool {
        self <= Self::TimedOut
    }
    fn satisfies(self, symptom: &Symptom, detail: &str) -> bool {
        match (self, symptom) {
            (Self::Killed, _) | (Self::TimedOut, Symptom::Hang) => true,
            (Self::Crashed, Symptom::Crash(words)) => detail.contains(words),
            _ => false,
        }
    }
}

impl Verdict {
    fn new(claim: &str, status: Status, detail: String) -> Self {
        Self { claim: claim.into(), status, detail, red: None, mutants: BTreeMap::new() }
    }
}

/// Why a claim does not pass.
type Objection = (Status, String);

impl Evidence {
    pub fn judge(&self) -> Judge<'_> {
        Judge { plan: &self.plan, oracles: &self.oracles, command: &self.command }
    }

    pub fn verdicts(&self) -> Vec<Verdict> {
        let mut verdicts = Vec::from_iter(self.plan.claims.iter().map(|claim| self.verdict(claim)));
        verdicts.extend(self.timed_work(&verdicts));
        verdicts.extend(self.plan.review.then(|| self.review()));
        verdicts.extend(self.unsteady());
        verdicts
    }

    fn unsteady(&self) -> Option<Verdict> {
        let what = self.changed.as_ref()?;
        let why = format!("{what} changed while the gate ran: leave it alone, and run it again");
        Some(Verdict::new("(inputs)", Status::Pending, why))
    }

    fn timed_work(&self, claims: &[Verdict]) -> Option<Verdict> {
        let checked = timed_work::check(self).filter(|_| self.plan.has(Safeguard::TimedWork))?;
        let finding = match checked {
            Ok(found) if claims.iter().all(|claim| claim.status == Status::Pass) => {
                Finding::Holds(found)
            }
            Ok(_) => {
                Finding::Pending("it rests on the claims above, and not all of them pass".into())
            }
            Err(finding) => finding,
        };
        Some(Verdict::new("(timed-work)", Status::of(&finding), finding.detail()))
    }

    fn verdict(&self, claim: &Claim) -> Verdict {
        let finding = self.judge().check(claim, &self.shipped);
        let mut verdict = Verdict::new(&claim.id, Status::of(&finding), finding.detail());
        if verdict.status != Status::Pass {
            return verdict;
        }
        let mut objections = Vec::from_iter(self.control(claim).err());
        // Where a mutant is possible, an edit of the replies does not stand in for it.
        let corruptions =
            claim.corruptions.iter().filter(|_| claim.added || !self.plan.can_mutate(claim));
        let corrupted =
            corruptions.map(|c| (c.id(), true, c.fate(&self.judge(), claim, &self.shipped)));
        let mutated = claim.kills.iter().map(|k| (&*k.mutant, k.runnable, self.fate(claim, k)));
        let fates = Vec::from_iter(mutated.chain(corrupted));
        if !fates.iter().any(|(_, runnable, _)| *runnable) {
            objections.push((Status::Fail, "no mutant shows that this check can fail".into()));
        }
        for (id, runnable, fate) in fates {
            if runnable && !fate.satisfies {
                objections.push((
                    fate.status(),
                    format!("mutant `{id}` {}: {}", fate.outcome, fate.detail),
                ));
            }
            verdict.mutants.insert(id.into(), fate);
        }
        let is_shown = verdict.mutants.values().any(|fate| fate.outcome == Outcome::Killed);
        if !is_shown && !claim.must_not_crash && self.plan.has(Safeguard::OwnAssertion) {
            let why = "it has no mutants, or they only crash or hang, so nothing shows that its assertion can fail: \
                       name one in `kills`, or set `must_not_crash = true` if that is the claim";
            objections.push((Status::Pending, why.into()));
        }
        match self.red_before(claim) {
            Ok(red) => verdict.red = red,
            Err(objection) => objections.push(objection),
        }
        if let Some(worst) = objections.into_iter().rev().max_by_key(|(status, _)| *status) {
            (verdict.status, verdict.detail) = worst;
        }
        verdict
    }

    fn red_before(&self, claim: &Claim) -> Result<Option<String>, Objection> {
        let Some(red) = &claim.red else { return Ok(None) };
        let pending = |why: &str| {
            let command = &self.command;
            let spec = crate::messages::quote(&self.plan.spec);
            let id = &claim.id;
            (Status::Pending, format!("{why}: run `{command} red {spec} --claim {id}`"))
        };
        let record =
            self.red.get(&claim.id).ok_or_else(|| pending("there is no red-before record"))?;
        if !record.is_current(&self.judge(), claim, red) {
            return Err(pending("the check has changed since its red-before record"));
        }
        match judge_red(&self.judge(), claim, red, &record.observations_beside(&self.shipped)) {
            Ok(detail) => Ok(Some(detail)),
            Err((Status::Pending, why)) => Err(pending(&format!("{why}; or record it afresh"))),
            Err(objection) => Err(objection),
        }
    }

    /// A kill means nothing unless the woven build, left alone, gives the shipped bits.
    fn control(&self, claim: &Claim) -> Result<(), Objection> {
        let mutants =
            claim.kills.iter().filter_map(|kill| self.mutants.get(&kill.mutant)?.as_ref().ok());
        let used: BTreeSet<&TrialId> =
            mutants.flat_map(|observations| observations.trials.keys()).collect();
        let mutable = claim.trials.iter().filter(|name| self.plan.is_mutable(name));
        for name in mutable.filter(|name| used.contains(name)) {
            let Some(control) = self.control.as_ref().filter(|it| it.trials.contains_key(name))
            else {
                return Err((Status::Pending, format!("`{name}` has no control run")));
            };
            if !self.judge().is_repeated(name, [control, &self.shipped]) {
                let why = format!(
                    "with no mutant active, the woven build differs from the shipped one in `{name}`"
                );
                return Err((Status::Fail, why));
            }
        }
        Ok(())
    }

    fn fate(&self, claim: &Claim, kill: &Kill) -> Fate {
        let unmet = |outcome, detail| Fate { outcome, satisfies: false, detail };
        let observations = match self.mutants.get(&kill.mutant).filter(|_| kill.runnable) {
            None => {
                return unmet(Outcome::NotRun, format!("it did not run on {}", self.plan.backend));
            }
            Some(Err(why)) => return unmet(Outcome::Invalid, why.clone()),
            Some(Ok(observations)) => observations,
        };
        let fate = fate_under(&self.judge(), claim, &kill.symptom, observations);
        let catches =
            |other: &&Claim| matches!(self.judge().check(other, observations), Finding::Broken(..));
        match self.plan.claims.iter().filter(|_| fate.outcome == Outcome::Survived).find(catches) {
            Some(other) => {
                unmet(Outcome::KilledByAnother, format!("only `{}` caught it", other.id))
            }
            None => fate,
        }
    }

    pub fn review(&self) -> Verdict {
        let (status, detail) = review::check(self);
        Verdict::new("(review)", status, detail)
    }
}

/// What one check made of a mutant's trials.
pub fn fate_under(
    judge: &Judge,
    claim: &Claim,
    symptom: &Symptom,
    observations: &Observations,
) -> Fate {
    let fired = claim
        .trials
        .iter()
        .any(|name| observations.trials.get(name).is_some_and(|seen| seen.fired));
    let finding = judge.check(claim, observations);
    let outcome = match &finding {
        Finding::Pending(_) | Finding::Unobserved(_) => Outcome::NotRun,
        _ if !fired => Outcome::NeverFired,
        Finding::Broken(Cause::Assertion(_), _) => Outcome::Killed,
        Finding::Broken(Cause::Crash, _) => Outcome::Crashed,
        Finding::Broken(Cause::Timeout, _) => Outcome::TimedOut,
        Finding::Broken(Cause::Guard | Cause::Lacks(_), _) => Outcome::KilledByAnother,
        Finding::Holds(_) => Outcome::Survived,
    };
    let detail = finding.detail();
    Fate { outcome, satisfies: outcome.satisfies(symptom, &detail), detail }
}

impl Fate {
    pub fn status(&self) -> Status {
        match self.outcome {
            _ if self.satisfies => Status::Pass,
            Outcome::NotRun => Status::Pending,
            _ => Status::Fail,
        }
    }
}
