//! Runs each check, the quickest first, against the mutants that it reaches and none has caught.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::{Mutex, MutexGuard};

use anyhow::{Result, ensure};
use proofmark_protocol::Digest;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::groups::{self, Answer};
use super::list::{self, Listed};
use super::survey::{self, Survey, require_holds};
use super::{Outcome, Report, Row, build};
use crate::evidence::Status;
use crate::judge::verdict::{self, Fate, fate_under};
use crate::messages::suggest;
use crate::mutate::rows::{self, Check};
use crate::mutate::{Shard, matrix};
use crate::plan::Symptom;
use crate::project::Project;
use crate::project::builds::{self, Binary};
use crate::run::lab::{Lab, Subject};
use crate::run::mutants::in_parallel;
use crate::run::snapshot::Snapshot;
use crate::system::files;
use crate::system::version::this_verifier;

/// The checks for each job between two control runs, and so the most that an interruption loses.
const BATCH: usize = 8;
/// A mutant hangs if it is silent for this many times its spec's slowest trial, and a little more.
const PATIENCE: u32 = 10;
const LEAST_TIMEOUT_S: u64 = 3;

pub struct Options<'a> {
    /// A catalogue file, to be run in place of generated mutants.
    pub faults: Option<&'a Path>,
    /// If there are any ids here, only these mutants run.
    pub only: &'a [String],
    pub shard: Shard,
    pub jobs: NonZeroUsize,
}

/// The results that a control run has followed, kept in case the run is interrupted.
#[derive(Default, Serialize, Deserialize)]
struct Saved {
    format: u32,
    /// The names of those that have met every mutant.
    checks: BTreeSet<String>,
    caught: BTreeMap<String, Row>,
}

pub fn run(project: &Project, mut labs: Vec<Lab>, options: &Options) -> Result<Report> {
    let sources = builds::sources(project)?;
    let backend = labs[0].plan.backend.clone();
    ensure!(
        labs.iter().all(|lab| lab.plan.backend == backend),
        "these specs run on different back ends: choose one with --backend"
    );
    let all = match options.faults {
        Some(path) => list::written(path, &sources, &backend)?,
        None => list::generated(project, &sources, &backend)?,
    };
    let ids = Vec::from_iter(all.iter().map(|mutant| &mutant.change.id));
    ensure!(!ids.is_empty(), "there is no mutant for the back end {backend}");
    for id in options.only {
        ensure!(ids.contains(&id), "there is no mutant `{id}`; {}", suggest(id, &ids));
    }
    let equivalent = list::equivalent(project)?;
    let engine = labs[0].shipped()?;
    let (woven, left_out) = build::woven(project, &sources, &all)?;
    let run = json!([matrix::bindings(&labs, &engine), woven.build, options.only, equivalent]);
    let run = Digest::of(run.to_string());

    let surveys = in_parallel(&labs, options.jobs, |lab| Survey::of(lab, &woven))?;
    for (lab, survey) in labs.iter_mut().zip(&surveys) {
        lab.hang_s = Some(LEAST_TIMEOUT_S + (PATIENCE * survey.slowest_trial()).as_secs());
    }
    let snapshot = Snapshot::take(&labs)?;
    let places = BTreeSet::from_iter(surveys.iter().filter_map(|survey| survey.place.clone()));
    let mut checks = rows::checks(&labs);
    checks.sort_by_cached_key(|check| surveys[check.lab].cost(check.claim));

    let Shard { index, count } = options.shard;
    let is_wanted = |it: &&Listed| options.only.is_empty() || options.only.contains(&it.change.id);
    let wanted = Vec::from_iter(all.iter().filter(is_wanted).skip(index - 1).step_by(count));
    let set_aside = |mutant: &Listed| match equivalent.get(&mutant.change.id) {
        Some(reason) => Some(mutant.row(Outcome::Equivalent, reason)),
        None => left_out.get(&mutant.change.id).map(|outcome| mutant.row(*outcome, "")),
    };
    let key = Digest::of(json!([run, options.shard, places, this_verifier()]).to_string());
    let path = project.output().join("mutate").join(format!("{}.json", key.short()));
    let mut saved =
        files::read_json(&path).unwrap_or(Saved { format: files::FORMAT, ..Saved::default() });
    let runner = Runner {
        labs: &labs,
        surveys,
        woven,
        unviable: project.config.generated.unviable.as_deref(),
        mutants: Vec::from_iter(wanted.iter().copied().filter(|it| set_aside(it).is_none())),
        caught: Mutex::new(saved.caught.clone()),
    };
    let waiting = checks.iter().filter(|check| !saved.checks.contains(&check.name));
    let waiting = Vec::from_iter(waiting.zip((0..options.jobs.get()).cycle()));
    for batch in waiting.chunks(BATCH * options.jobs.get()) {
        // Each job starts at another mutant, or all would spend their time on the same ones.
        let start = |job: usize| job * runner.mutants.len() / options.jobs;
        in_parallel(batch, options.jobs, |(check, job)| runner.run(check, start(*job)))?;
        in_parallel(batch, options.jobs, |(check, _)| runner.control(check))?;
        snapshot.require_unchanged()?;
        saved.checks.extend(batch.iter().map(|(check, _)| check.name.clone()));
        saved.caught = runner.caught().clone();
        files::write_compact_json(&path, &saved)?;
        eprintln!(
            "{} of {} checks are done, and have caught {} of {} mutants",
            saved.checks.len(),
            checks.len(),
            saved.caught.len(),
            runner.mutants.len()
        );
    }
    files::remove(&path)?;
    let row = |mutant: &&Listed| {
        let known = set_aside(mutant).or_else(|| saved.caught.remove(&mutant.change.id));
        known.unwrap_or_else(|| {
            match checks.iter().filter(|it| runner.reaches(it, mutant)).count() {
                0 => mutant.row(Outcome::Unreached, ""),
                count => mutant.row(Outcome::Survived, &format!("{count} checks reach it")),
            }
        })
    };
    let mutants = wanted.iter().map(row).collect();
    let shard = options.shard;
    Ok(Report { format: files::FORMAT, status: Status::Fail, run, shard, places, mutants }
        .concluded())
}

struct Runner<'a> {
    labs: &'a [Lab<'a>],
    surveys: Vec<Survey>,
    woven: Binary,
    unviable: Option<&'a str>,
    mutants: Vec<&'a Listed>,
    /// The rows of those that need no further check, by their ids.
    caught: Mutex<BTreeMap<String, Row>>,
}

impl<'a> Runner<'a> {
    fn caught(&self) -> MutexGuard<'_, BTreeMap<String, Row>> {
        self.caught.lock().expect("no holder panics")
    }

    fn reaches(&self, check: &Check, mutant: &Listed) -> bool {
        self.surveys[check.lab].reaches(check.claim, &mutant.change.id)
    }

    fn run(&self, check: &Check, start: usize) -> Result<()> {
        let mut mutants = self.mutants.clone();
        mutants.rotate_left(start);
        mutants.retain(|mutant| self.reaches(check, mutant));
        let is_open = |mutant: &&Listed| !self.caught().contains_key(&mutant.change.id);
        groups::sift(mutants, is_open, |group| self.run_group(check, group))
    }

    fn run_group(&self, check: &Check, group: &[&'a Listed]) -> Result<Answer<&'a Listed>> {
        let lab = &self.labs[check.lab];
        let ids = Vec::from_iter(group.iter().map(|mutant| mutant.change.id.as_str())).join(",");
        let subject = Subject { binary: &self.woven, mutant: Some(&ids), always_fires: false };
        let mut observations = lab.observations(&self.woven);
        let trials = survey::observe(lab, check.claim, subject, &mut observations)?;
        let fate = fate_under(&lab.judge(), check.claim, &Symptom::Assertion, &observations);
        if fate.outcome == verdict::Outcome::Survived {
            let is_hidden =
                |it: &&Listed| self.surveys[check.lab].is_hidden(&it.change.id, &trials);
            return Ok(Answer::Holds { hidden: group.iter().copied().filter(is_hidden).collect() });
        }
        if let [mutant] = group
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
            verdict::Outcome::Crashed => Some(Outcome::Crashed),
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
        let mut observations = lab.observations(&self.woven);
        let finding = lab.decide(check.claim, (&self.woven).into(), &mut observations)?;
        require_holds(lab, &check.claim.id, finding)
    }
}
