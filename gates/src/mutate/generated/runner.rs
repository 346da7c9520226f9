//! Runs each mutant against the checks that reach it, until one catches it.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::Mutex;

use anyhow::{Result, ensure};
use proofmark_protocol::Digest;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::list::{self, Listed};
use super::survey::{Survey, require_holds};
use super::{Outcome, Report, Row, build};
use crate::evidence::Status;
use crate::judge::verdict::{self, fate_under};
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

/// The mutants for each job between two control runs, and so the most that an interruption loses.
const BATCH: usize = 32;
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

/// The rows that a control run has followed, kept in case the run is interrupted.
#[derive(Serialize, Deserialize)]
struct Saved {
    format: u32,
    rows: BTreeMap<String, Row>,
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
    let runner = Runner {
        labs: &labs,
        surveys,
        checks: rows::checks(&labs),
        woven,
        unviable: project.config.generated.unviable.as_deref(),
        catchers: Mutex::default(),
    };

    let Shard { index, count } = options.shard;
    let is_wanted = |it: &&Listed| options.only.is_empty() || options.only.contains(&it.change.id);
    let wanted = Vec::from_iter(all.iter().filter(is_wanted).skip(index - 1).step_by(count));
    let key = Digest::of(json!([run, options.shard, places, this_verifier()]).to_string());
    let path = project.output().join("mutate").join(format!("{}.json", key.short()));
    let mut saved =
        files::read_json(&path).unwrap_or(Saved { format: files::FORMAT, rows: BTreeMap::new() });
    let waiting =
        Vec::from_iter(wanted.iter().filter(|it| !saved.rows.contains_key(&it.change.id)));
    for batch in waiting.chunks(BATCH * options.jobs.get()) {
        let rows = in_parallel(batch, options.jobs, |mutant| {
            let id = &mutant.change.id;
            match (left_out.get(id), equivalent.get(id)) {
                (_, Some(reason)) => Ok(mutant.row(Outcome::Equivalent, reason)),
                (Some(outcome), None) => Ok(mutant.row(*outcome, "")),
                (None, None) => runner.row(mutant),
            }
        })?;
        runner.control(&rows, options.jobs)?;
        snapshot.require_unchanged()?;
        saved.rows.extend(rows.into_iter().map(|row| (row.id.clone(), row)));
        files::write_compact_json(&path, &saved)?;
        eprintln!("{} of {} mutants are done", saved.rows.len(), wanted.len());
    }
    files::remove(&path)?;
    let mutants = wanted.iter().filter_map(|it| saved.rows.remove(&it.change.id)).collect();
    let shard = options.shard;
    Ok(Report { format: files::FORMAT, status: Status::Fail, run, shard, places, mutants }
        .concluded())
}

struct Runner<'a> {
    labs: &'a [Lab<'a>],
    surveys: Vec<Survey>,
    checks: Vec<Check<'a>>,
    woven: Binary,
    unviable: Option<&'a str>,
    /// By file: the checks that have caught one of its mutants, and so are likely to catch the next.
    catchers: Mutex<BTreeMap<String, BTreeSet<String>>>,
}

impl Runner<'_> {
    /// Returns the checks that reach the mutant: the likely ones first, and then the quick ones.
    fn reaching(&self, mutant: &Listed) -> Vec<&Check<'_>> {
        let catchers = self.catchers.lock().expect("no holder panics");
        let catchers = catchers.get(&mutant.change.file);
        let mut ranked = Vec::from_iter(self.checks.iter().filter_map(|check| {
            let cost = self.surveys[check.lab].cost(&check.claim.trials, &mutant.change.id)?;
            let is_likely = catchers.is_some_and(|names| names.contains(&check.name));
            Some(((!is_likely, cost), check))
        }));
        ranked.sort_by_key(|(rank, _)| *rank);
        ranked.into_iter().map(|(_, check)| check).collect()
    }

    fn row(&self, mutant: &Listed) -> Result<Row> {
        let id = Some(mutant.change.id.as_str());
        let subject = Subject { binary: &self.woven, mutant: id, always_fires: false };
        let reaching = self.reaching(mutant);
        let mut seen = BTreeMap::new();
        for check in &reaching {
            let lab = &self.labs[check.lab];
            let observations =
                seen.entry(check.lab).or_insert_with(|| lab.observations(&self.woven));
            lab.decide(check.claim, subject, observations)?;
            let fate = fate_under(&lab.judge(), check.claim, &Symptom::Assertion, observations);
            let is_unviable = self.unviable.is_some_and(|words| fate.detail.contains(words));
            let outcome = match fate.outcome {
                _ if is_unviable && !mutant.change.file.ends_with(".rs") => Outcome::Unviable,
                verdict::Outcome::Killed | verdict::Outcome::KilledByAnother => Outcome::Killed,
                verdict::Outcome::Crashed => Outcome::Crashed,
                verdict::Outcome::TimedOut => Outcome::TimedOut,
                _ => continue,
            };
            let mut catchers = self.catchers.lock().expect("no holder panics");
            catchers.entry(mutant.change.file.clone()).or_default().insert(check.name.clone());
            return Ok(Row {
                check: Some(check.name.clone()),
                ..mutant.row(outcome, &fate.detail)
            });
        }
        Ok(match reaching.len() {
            0 => mutant.row(Outcome::Unreached, ""),
            count => mutant.row(Outcome::Survived, &format!("{count} checks reach it")),
        })
    }

    /// A machine that breaks looks like a kill, so each check that caught something must then hold.
    fn control(&self, rows: &[Row], jobs: NonZeroUsize) -> Result<()> {
        let has_caught =
            |check: &&Check| rows.iter().any(|row| row.check.as_ref() == Some(&check.name));
        let checks = Vec::from_iter(self.checks.iter().filter(has_caught));
        let holds = |check: &&Check| {
            let lab = &self.labs[check.lab];
            let mut observations = lab.observations(&self.woven);
            let finding = lab.decide(check.claim, (&self.woven).into(), &mut observations)?;
            require_holds(lab, &check.claim.id, finding)
        };
        in_parallel(&checks, jobs, holds).map(drop)
    }
}
