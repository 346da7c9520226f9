//! Runs one fault against the checks, and makes its row of the kill matrix.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use anyhow::Result;

use super::Row;
use super::faults::{Fault, Origin};
use crate::evidence::{Observations, Status};
use crate::judge::rules::Finding;
use crate::judge::verdict::{Fate, Outcome, fate_under};
use crate::plan::{Claim, Symptom, TrialId};
use crate::project::builds::{Binary, MutantBuilds, build_edited};
use crate::run::lab::Lab;

/// The selected specs, each with the shipped engine's trials.
pub struct Matrix<'a> {
    pub labs: &'a [Lab<'a>],
    pub shipped: &'a [Observations],
    pub engine: &'a Binary,
    pub builds: &'a MutantBuilds,
    pub detector_removal: bool,
    /// The command and flags that select these specs again.
    pub command: String,
}

#[derive(Clone)]
pub struct Check<'a> {
    pub name: String,
    pub lab: usize,
    pub claim: &'a Claim,
}

pub fn checks<'a>(labs: &'a [Lab]) -> Vec<Check<'a>> {
    let mut checks = Vec::new();
    for (lab, Lab { project, plan, .. }) in labs.iter().enumerate() {
        let spec = project.spec_name(&plan.spec);
        let claims = plan.claims.iter().filter(|claim| plan.can_mutate(claim));
        checks.extend(claims.map(|claim| Check {
            name: format!("{spec}/{}", claim.id),
            lab,
            claim,
        }));
    }
    checks
}

impl Check<'_> {
    /// How the fault must show, if this check names it and can run it.
    pub fn symptom(&self, id: &str) -> Option<&Symptom> {
        self.claim
            .kills
            .iter()
            .find(|kill| kill.runnable && kill.mutant == id)
            .map(|kill| &kill.symptom)
    }
}

impl Matrix<'_> {
    /// Returns the trials of the checks that caught any of these faults, each with its spec's index.
    pub fn catching_trials(&self, rows: &[Row]) -> BTreeSet<(usize, &TrialId)> {
        let caught = |check: &Check| {
            rows.iter()
                .filter_map(|row| row.cells.get(&check.name))
                .any(|fate| fate.outcome.caught())
        };
        let catchers = checks(self.labs).into_iter().filter(caught);
        catchers
            .flat_map(|check| check.claim.trials.iter().map(move |id| (check.lab, id)))
            .collect()
    }

    pub fn row(&self, fault: &Fault) -> Result<Row> {
        let (named, others): (Vec<_>, Vec<_>) =
            checks(self.labs).into_iter().partition(|c| c.symptom(&fault.id).is_some());
        let mut row = Row {
            id: fault.id.clone(),
            fault: fault.says.clone(),
            diff: fault.diff.clone(),
            status: fault.wanted.then_some(Status::Pending),
            outcome: Outcome::NotRun,
            detail: String::new(),
            named: named.iter().map(|check| check.name.clone()).collect(),
            cells: BTreeMap::new(),
            without_named: None,
            subtle: None,
            divergence: None,
            reproduce: format!("{} {}", self.command, fault.flag),
            seconds: 0.0,
            waived: None,
        };
        let built = match &fault.origin {
            Origin::Catalogue(backends)
                if !self.labs.iter().any(|lab| backends.contains(&lab.plan.backend)) =>
            {
                return Ok(Row {
                    detail: format!("it fires only on {}", backends.join(" and ")),
                    ..row
                });
            }
            Origin::Catalogue(_) if named.is_empty() && !fault.wanted => {
                return Ok(Row { detail: "no selected spec names it".into(), ..row });
            }
            Origin::Catalogue(_) => self
                .builds
                .mutants
                .get(&fault.id)
                .cloned()
                .unwrap_or(Err("it was not built".into())),
            Origin::Patch(Ok(edited)) => build_edited(self.labs[0].project, edited)?,
            Origin::Patch(Err(why)) => Err(why.clone()),
        };
        let binary = match built {
            Ok(binary) => binary,
            Err(why) => {
                return Ok(Row {
                    status: Some(Status::Fail),
                    outcome: Outcome::Invalid,
                    detail: why,
                    ..row
                });
            }
        };

        let started = Instant::now();
        let subject = self.builds.subject(&fault.id, &binary);
        let mut observations: Vec<Observations> =
            self.labs.iter().map(|lab| lab.observations(&binary)).collect();
        let mut run = |check: &Check| {
            let lab = &self.labs[check.lab];
            let observations = &mut observations[check.lab];
            lab.decide(check.claim, subject, observations)?;
            let symptom = check.symptom(&fault.id).unwrap_or(&Symptom::Assertion);
            anyhow::Ok((
                check.name.clone(),
                fate_under(&lab.judge(), check.claim, symptom, observations),
            ))
        };
        let by_named = named.iter().map(&mut run).collect::<Result<Vec<_>>>()?;
        let missed = by_named.is_empty() || by_named.iter().any(|(_, fate)| !fate.outcome.caught());
        let others = others.iter().filter(|_| missed || self.detector_removal);
        let by_others = others.map(&mut run).collect::<Result<Vec<_>>>()?;

        let fate = conclude(&by_named, &by_others);
        let catchers = by_others
            .iter()
            .filter(|(_, fate)| fate.outcome.caught())
            .map(|(name, _)| name.clone());
        row.without_named =
            (self.detector_removal && !named.is_empty()).then(|| catchers.collect());
        row.cells = by_named.into_iter().chain(by_others).collect();
        self.compare_tokens(
            named.first().map_or(0, |check| check.lab),
            subject,
            &mut observations,
            &mut row,
        )?;
        let status = Some(fate.status());
        let seconds = started.elapsed().as_secs_f64();
        Ok(Row { status, outcome: fate.outcome, detail: fate.detail, seconds, ..row })
    }
}

/// Every check that names a fault must kill it. If none does, any check's assertion will do.
fn conclude(named: &[(String, Fate)], others: &[(String, Fate)]) -> Fate {
    let signed = |(check, fate): &(String, Fate)| Fate {
        detail: format!("{check}: {}", fate.detail),
        ..fate.clone()
    };
    let best_other = others.iter().min_by_key(|(_, fate)| fate.outcome);
    match (named.iter().rev().max_by_key(|(_, fate)| fate.status()), best_other) {
        (Some((_, fate)), Some((check, other)))
            if fate.outcome == Outcome::Survived && other.outcome.caught() =>
        {
            Fate {
                outcome: Outcome::KilledByAnother,
                satisfies: false,
                detail: format!("only {check} caught it"),
            }
        }
        (None, Some((_, fate))) if fate.outcome == Outcome::Survived => {
            Fate { detail: "no check caught it".into(), ..fate.clone() }
        }
        (Some(cell), _) | (None, Some(cell)) => signed(cell),
        (None, None) => {
            Fate { outcome: Outcome::NotRun, satisfies: false, detail: "there is no check".into() }
        }
    }
}

/// The shipped engine's trials, or the first check that does not hold without any mutant.
pub fn baseline(lab: &Lab, engine: &Binary) -> Result<Result<Observations, (String, Finding)>> {
    let mut observations = lab.observations(engine);
    for claim in &lab.plan.claims {
        eprintln!("{}: checking {}", lab.plan.spec, claim.id);
        match lab.decide_shipped(claim, engine, &mut observations)? {
            Finding::Holds(_) => {}
            finding => return Ok(Err((claim.id.clone(), finding))),
        }
    }
    Ok(Ok(observations))
}
