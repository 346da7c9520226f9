//! Runs each check, the quickest first, against the mutants that it reaches and none has caught.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Result, bail, ensure};
use proofmark_mutations::Sources;
use proofmark_protocol::Digest;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::batch::{Batch, Results};
use super::build::Woven;
use super::list::{self, Listed};
use super::survey::Survey;
use super::{Bundled, Outcome, Report, Row};
use crate::evidence::Status;
use crate::messages::suggest;
use crate::mutate::{Shard, matrix, rows};
use crate::project::{Project, builds};
use crate::run::lab::Lab;
use crate::run::mutants::in_parallel;
use crate::run::snapshot::Snapshot;
use crate::system::files;
use crate::system::version::this_verifier;

/// The checks for each job, after which the build may be replaced by one with fewer mutants.
const BATCH: usize = 4;

pub struct Options<'a> {
    /// A catalogue file, to be run in place of generated mutants.
    pub faults: Option<&'a Path>,
    /// If there are any ids here, only these mutants run.
    pub only: &'a [String],
    pub shard: Shard,
    /// Reports of other runs. Only what all have missed is run, and the result is of them too.
    pub missed_in: &'a [PathBuf],
    pub jobs: NonZeroUsize,
}

/// The results that a control run has followed, kept in case the run is interrupted.
#[derive(Default, Serialize, Deserialize)]
struct Progress {
    format: u32,
    /// The names of those that have met every mutant.
    checks: BTreeSet<String>,
    /// The rows of the mutants that need no further check, by their ids.
    decided: BTreeMap<String, Row>,
    /// How many checks have reached each of the others.
    reached: BTreeMap<String, usize>,
}

impl Progress {
    fn open<'m>(&self, mutants: &[&'m Listed]) -> Vec<&'m Listed> {
        mutants.iter().copied().filter(|it| !self.decided.contains_key(&it.change.id)).collect()
    }

    fn add(&mut self, check: &str, Results { caught, reached }: Results) {
        self.checks.insert(check.into());
        self.decided.extend(caught.into_iter().map(|row| (row.id.clone(), row)));
        reached.into_iter().for_each(|id| *self.reached.entry(id).or_default() += 1);
    }

    fn row(&self, mutant: &Listed) -> Row {
        let id = &mutant.change.id;
        self.decided.get(id).cloned().unwrap_or_else(|| match self.reached.get(id) {
            Some(count) => mutant.row(Outcome::Survived, &format!("{count} checks reach it")),
            None => mutant.row(Outcome::Unreached, ""),
        })
    }
}

pub fn run(project: &Project, labs: &[Lab], options: &Options) -> Result<Report> {
    let sources = if project.bundle.is_some() { Sources::new() } else { builds::sources(project)? };
    let (all, mut woven) = listed(project, labs, &sources, options)?;
    let equivalent = list::equivalent(project)?;
    let snapshot = Snapshot::take(labs)?;
    let engine = labs[0].shipped()?;
    let changes = format!("{:?}", Vec::from_iter(all.iter().map(|mutant| &mutant.change)));
    let list = Digest::of(format!("{}{changes}", engine.build));
    let earlier = earlier_reports(options.missed_in, &list)?;
    let run = json!([matrix::bindings(labs, &engine), changes, options.only, equivalent]);
    let run = Digest::of(run.to_string());

    let mut checks = rows::checks(labs);
    let shipped = in_parallel(labs, options.jobs, |lab| {
        eprintln!("{}: checking", lab.plan.spec);
        let claims = lab.plan.claims.iter().filter(|claim| lab.plan.can_mutate(claim));
        Survey::of(lab, claims, &engine)
    })?;
    checks.sort_by_cached_key(|check| shipped[check.lab].cost(check.claim));
    let places = BTreeSet::from_iter(shipped.into_iter().filter_map(|survey| survey.place));

    let Shard { index, count } = options.shard;
    let is_wanted = |it: &&Listed| options.only.is_empty() || options.only.contains(&it.change.id);
    let mut wanted = Vec::from_iter(all.iter().filter(is_wanted).skip(index - 1).step_by(count));
    let unsettled = earlier.as_ref().map(Report::unsettled);
    wanted.retain(|it| unsettled.as_ref().is_none_or(|ids| ids.contains(&*it.change.id)));
    let key = json!([run, options.shard, unsettled, places, this_verifier()]);
    let key = Digest::of(key.to_string());
    let path = project.output().join("mutate").join(format!("{}.json", key.short()));
    let mut progress =
        files::read_json(&path).unwrap_or(Progress { format: files::FORMAT, ..Default::default() });
    for mutant in &wanted {
        let reason = equivalent.get(&mutant.change.id);
        let row = reason.map(|reason| mutant.row(Outcome::Equivalent, reason));
        progress.decided.extend(row.map(|row| (row.id.clone(), row)));
    }

    let waiting = Vec::from_iter(checks.iter().filter(|it| !progress.checks.contains(&it.name)));
    for checks_of_batch in waiting.chunks(BATCH * options.jobs.get()) {
        let open = progress.open(&wanted);
        if open.is_empty() {
            break;
        }
        let build = match woven.take().filter(|build| !build.is_worth_replacing(open.len())) {
            Some(build) => build,
            None => Woven::of(project, &sources, &open)?,
        };
        progress.decided.extend(build.left_out.iter().map(|row| (row.id.clone(), row.clone())));
        let batch = Batch::of(project, labs, &build.binary, progress.open(&wanted));
        let progress = Mutex::new(&mut progress);
        batch.run(checks_of_batch, options.jobs, |check, results| {
            snapshot.require_unchanged()?;
            let mut progress = progress.lock().expect("no holder panics");
            progress.add(&check.name, results);
            eprintln!(
                "{} of {} checks are done, and {} of {} mutants are left",
                progress.checks.len(),
                checks.len(),
                progress.open(&wanted).len(),
                wanted.len()
            );
            files::write_compact_json(&path, &**progress)
        })?;
        woven = Some(build);
    }
    files::remove(&path)?;
    let mutants = wanted.iter().map(|mutant| progress.row(mutant)).collect();
    let report = Report {
        format: files::FORMAT,
        status: Status::Fail,
        run,
        list: Some(list),
        shard: options.shard,
        places,
        mutants,
    };
    Ok(match earlier {
        Some(earlier) => earlier.followed_by(report),
        None => report.concluded(),
    })
}

/// Returns the reports as one.
fn earlier_reports(paths: &[PathBuf], list: &Digest) -> Result<Option<Report>> {
    let mut joined: Option<Report> = None;
    for path in paths {
        let report: Report = files::read_json(path)?;
        let name = path.display();
        let why =
            "is of another build of the engine or of other mutants, so its kills do not count here";
        ensure!(report.list.as_ref() == Some(list), "{name} {why}");
        joined = Some(match joined {
            None => report,
            Some(first) => {
                let is_within = report.mutants.iter().all(|row| first.has(&row.id));
                let why = "has mutants that the first report lacks: join shards with --merge";
                ensure!(is_within, "{name} {why}");
                first.followed_by(report)
            }
        });
    }
    Ok(joined)
}

/// A bundle's mutants come with their build.
fn listed(
    project: &Project,
    labs: &[Lab],
    sources: &Sources,
    options: &Options,
) -> Result<(Vec<Listed>, Option<Woven>)> {
    let backend = &labs[0].plan.backend;
    ensure!(
        labs.iter().all(|lab| lab.plan.backend == *backend),
        "these specs run on different back ends: choose one with --backend"
    );
    let (all, woven) = match (options.faults, &project.bundle) {
        (Some(_), Some(_)) => bail!("--faults needs the engine's source, and a bundle has none"),
        (Some(path), None) => (list::written(path, sources, backend)?, None),
        (None, None) => (list::generated(project, sources, backend)?, None),
        (None, Some(_)) => {
            Bundled::open(project, backend).map(|(all, woven)| (all, Some(woven)))?
        }
    };
    let ids = Vec::from_iter(all.iter().map(|mutant| &mutant.change.id));
    ensure!(!ids.is_empty(), "there is no mutant for the back end {backend}");
    for id in options.only {
        ensure!(ids.contains(&id), "there is no mutant `{id}`; {}", suggest(id, &ids));
    }
    Ok((all, woven))
}
