//! Runs a few checks against the mutants that they reach, between a survey and a control run.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::sync::{Mutex, MutexGuard};

use anyhow::Result;
use rayon::prelude::*;

use super::groups::{self, Answer};
use super::list::Listed;
use super::survey::{self, Survey, require_holds};
use super::{Outcome, Row};
use crate::judge::verdict::{self, Fate, fate_under};
use crate::mutate::rows::Check;
use crate::plan::Symptom;
use crate::project::builds::Binary;
use crate::project::{GeneratedConfig, Project};
use crate::run::lab::{Lab, Subject};

/// A mutant hangs if it is silent for this many times its check's slowest trial, and a little more.
const PATIENCE: u32 = 10;
const LEAST_TIMEOUT_S: u64 = 3;

pub struct Batch<'a> {
    labs: &'a [Lab<'a>],
    woven: &'a Binary,
    config: &'a GeneratedConfig,
    mutants: Vec<&'a Listed>,
    caught: Mutex<BTreeMap<String, Row>>,
}

/// What one check has found, once its control run has held.
pub struct Results {
    pub caught: Vec<Row>,
    /// The ids of the mutants that it reaches.
    pub reached: Vec<String>,
}

impl<'a> Batch<'a> {
    pub fn of(
        project: &'a Project,
        labs: &'a [Lab<'a>],
        woven: &'a Binary,
        mutants: Vec<&'a Listed>,
    ) -> Self {
        Self { labs, woven, config: &project.config.generated, mutants, caught: Mutex::default() }
    }

    /// Gives each check's results to `keep`, as soon as it has them.
    pub fn run(
        self,
        checks: &[&Check],
        jobs: NonZeroUsize,
        keep: impl Fn(&Check, Results) -> Result<()> + Sync,
    ) -> Result<()> {
        // Each job starts at another mutant, or all would spend their time on the same ones.
        let starts = (0..jobs.get()).map(|job| job * self.mutants.len() / jobs).cycle();
        let work = checks.iter().zip(starts).par_bridge();
        let pool = rayon::ThreadPoolBuilder::new().num_threads(jobs.get()).build()?;
        pool.install(|| {
            work.try_for_each(|(check, start)| keep(check, self.run_check(check, start)?))
        })
    }

    fn caught(&self) -> MutexGuard<'_, BTreeMap<String, Row>> {
        self.caught.lock().expect("no holder panics")
    }

    fn run_check(&self, check: &Check, start: usize) -> Result<Results> {
        let survey = Survey::of(&self.labs[check.lab], [check.claim], self.woven)?;
        let mut mutants = self.mutants.clone();
        mutants.rotate_left(start);
        mutants.retain(|mutant| survey.reaches(&mutant.change.id));
        let reached = mutants.iter().map(|mutant| mutant.change.id.clone()).collect();
        let is_open = |mutant: &&Listed| !self.caught().contains_key(&mutant.change.id);
        groups::sift(mutants, &is_open, &|group| self.run_group(check, &survey, group))?;
        let is_own = |row: &&Row| row.check.as_ref() == Some(&check.name);
        let caught = Vec::from_iter(self.caught().values().filter(is_own).cloned());
        if !caught.is_empty() {
            self.control(check)?;
        }
        Ok(Results { caught, reached })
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
            self.caught().entry(row.id.clone()).or_insert(row);
        }
        Ok(Answer::DoesNotHold)
    }

    fn outcome(&self, mutant: &Listed, fate: &Fate) -> Option<Outcome> {
        let says =
            |words: &Option<String>| words.as_ref().is_some_and(|it| fate.detail.contains(it));
        let is_compiled_at_run_time = !mutant.change.file.ends_with(".rs");
        match fate.outcome {
            _ if is_compiled_at_run_time && says(&self.config.unviable) => Some(Outcome::Unviable),
            _ if says(&self.config.unsupported) => None,
            verdict::Outcome::Killed | verdict::Outcome::KilledByAnother => Some(Outcome::Killed),
            // It finds its device or a library absent, where the survey and the control do not.
            verdict::Outcome::Crashed | verdict::Outcome::NotRun => Some(Outcome::Crashed),
            verdict::Outcome::TimedOut => Some(Outcome::TimedOut),
            _ => None,
        }
    }

    /// A machine that breaks looks like a kill, so a check that caught something must then hold.
    fn control(&self, check: &Check) -> Result<()> {
        let lab = &self.labs[check.lab];
        let mut observations = lab.observations(self.woven);
        let finding = lab.decide(check.claim, self.woven.into(), &mut observations)?;
        require_holds(lab, &check.claim.id, finding)
    }
}
