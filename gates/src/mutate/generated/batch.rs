//! Runs a few checks against the mutants that they reach, between a survey and a control run.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::sync::{Mutex, MutexGuard};

use anyhow::Result;

use super::groups::{self, Answer};
use super::list::Listed;
use super::survey::{self, Survey, require_holds};
use super::{Outcome, Row};
use crate::judge::verdict::{self, Fate, fate_under};
use crate::mutate::rows::Check;
use crate::plan::Symptom;
use crate::project::Project;
use crate::project::builds::Binary;
use crate::run::lab::{Lab, Subject};
use crate::run::mutants::in_parallel;

/// A mutant hangs if it is silent for this many times its check's slowest trial, and a little more.
const PATIENCE: u32 = 10;
const LEAST_TIMEOUT_S: u64 = 3;

pub struct Batch<'a> {
    labs: &'a [Lab<'a>],
    woven: &'a Binary,
    unviable: Option<&'a str>,
    mutants: Vec<&'a Listed>,
    caught: Mutex<BTreeMap<String, Row>>,
}

pub struct Results {
    /// By the mutants' ids.
    pub caught: BTreeMap<String, Row>,
    /// A mutant's id, once for each check that reached it.
    pub reached: Vec<String>,
}

impl<'a> Batch<'a> {
    pub fn of(
        project: &'a Project,
        labs: &'a [Lab<'a>],
        woven: &'a Binary,
        mutants: Vec<&'a Listed>,
    ) -> Self {
        let unviable = project.config.generated.unviable.as_deref();
        Self { labs, woven, unviable, mutants, caught: Mutex::default() }
    }

    pub fn run(self, checks: &[&Check], jobs: NonZeroUsize) -> Result<Results> {
        // Each job starts at another mutant, or all would spend their time on the same ones.
        let starts = (0..jobs.get()).map(|job| job * self.mutants.len() / jobs).cycle();
        let work = Vec::from_iter(checks.iter().zip(starts));
        let reached = in_parallel(&work, jobs, |(check, start)| self.run_check(check, *start))?;
        in_parallel(checks, jobs, |check| self.control(check))?;
        let caught = self.caught.into_inner().expect("no holder panics");
        Ok(Results { caught, reached: reached.concat() })
    }

    fn caught(&self) -> MutexGuard<'_, BTreeMap<String, Row>> {
        self.caught.lock().expect("no holder panics")
    }

    /// Returns the ids of the mutants that the check reaches.
    fn run_check(&self, check: &Check, start: usize) -> Result<Vec<String>> {
        let survey = Survey::of(&self.labs[check.lab], [check.claim], self.woven)?;
        let mut mutants = self.mutants.clone();
        mutants.rotate_left(start);
        mutants.retain(|mutant| survey.reaches(&mutant.change.id));
        let reached = mutants.iter().map(|mutant| mutant.change.id.clone()).collect();
        let is_open = |mutant: &&Listed| !self.caught().contains_key(&mutant.change.id);
        groups::sift(mutants, is_open, |group| self.run_group(check, &survey, group))?;
        Ok(reached)
    }

    fn run_group(
        &self,
        check: &Check,
        survey: &Survey,
        group: &[&'a Listed],
    ) -> Result<Answer<&'a Listed>> {
        let lab = &self.labs[check.lab];
        let ids = Vec::from_iter(group.iter().map(|mutant| mutant.change.id.as_str())).join(",");
        let hang_s = Some(LEAST_TIMEOUT_S + (PATIENCE * survey.slowest_trial()).as_secs());
        let subject = Subject { mutant: Some(&ids), hang_s, ..self.woven.into() };
        let mut observations = lab.observations(self.woven);
        let trials = survey::observe(lab, check.claim, subject, &mut observations)?;
        let fate = fate_under(&lab.judge(), check.claim, &Symptom::Assertion, &observations);
        if fate.outcome == verdict::Outcome::Survived {
            let is_hidden = |it: &&Listed| survey.is_hidden(&it.change.id, &trials);
            return Ok(Answer::Holds { hidden: group.iter().copied().filter(is_hidden).collect() });
        }
        if let [mutant] = group
            && trials.values().any(|trial| trial.has(&mutant.change.id))
            && let Some(outcome) = self.outcome(mutant, &fate)
        {
            let row = Row { check: Some(check.name.clone()), ..mutant.row(outcome, &fate.detail) };
            self.caught().insert(row.id.clone(), row);
        }
        Ok(Answer::DoesNotHold)
    }

    fn outcome(&self, mutant: &Listed, fate: &Fate) -> Option<Outcome> {
        let is_unviable = self.unviable.is_some_and(|words| fate.detail.contains(words));
        match fate.outcome {
            _ if is_unviable && !mutant.change.file.ends_with(".rs") => Some(Outcome::Unviable),
            verdict::Outcome::Killed | verdict::Outcome::KilledByAnother => Some(Outcome::Killed),
            // It finds its device or a library absent, where the survey and the control do not.
            verdict::Outcome::Crashed | verdict::Outcome::NotRun => Some(Outcome::Crashed),
            verdict::Outcome::TimedOut => Some(Outcome::TimedOut),
            _ => None,
        }
    }

    /// A machine that breaks looks like a kill, so a check that caught something must then hold.
    fn control(&self, check: &Check) -> Result<()> {
        if !self.caught().values().any(|row| row.check.as_ref() == Some(&check.name)) {
            return Ok(());
        }
        let lab = &self.labs[check.lab];
        let mut observations = lab.observations(self.woven);
        let finding = lab.decide(check.claim, self.woven.into(), &mut observations)?;
        require_holds(lab, &check.claim.id, finding)
    }
}
