//! Runs every fault of a selection between two control runs, and resumes an interrupted run.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::path::Path;

use anyhow::Result;
use proofmark_protocol::{Digest, Problem};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::faults::{Fault, Origin, Selection};
use super::rows::{self, Matrix};
use super::{Report, Row, Shard, cargo_mutants, review};
use crate::evidence::{Observations, Status};
use crate::judge::receipt::binding;
use crate::judge::review::survivors;
use crate::judge::rules::Finding;
use crate::messages;
use crate::plan::TrialId;
use crate::project::Project;
use crate::project::builds::{Binary, MutantBuilds};
use crate::run::lab::Lab;
use crate::run::mutants;
use crate::run::placement::Placement;
use crate::run::snapshot::Snapshot;
use crate::system::files;

/// The flags of `proofmark mutate` that decide what runs.
pub struct Options<'a> {
    pub selection: &'a Selection,
    pub placement: &'a Placement,
    pub shard: Shard,
    pub jobs: NonZeroUsize,
    pub detector_removal: bool,
    pub cargo_mutants: bool,
    pub review: Option<&'a str>,
}

/// The most rows for each job that wait for a control run, and so the most that an interruption loses.
const WIDEST_BATCH: usize = 8;

/// A row that lay between two good control runs, kept in case the run is interrupted.
#[derive(Serialize, Deserialize)]
struct Saved {
    format: u32,
    row: Row,
}

pub fn run(project: &Project, labs: &[Lab], options: &Options) -> Result<Report> {
    let build = review::build(project)?;
    let mut earlier = Vec::new();
    if options.review.is_some() || options.selection.is_about_survivors() {
        earlier.extend(project.reviews(&build)?.into_values());
    }
    let survivors = survivors(&earlier, &labs[0].plan.backend, &build);
    let faults = options.selection.faults(project, &survivors)?;
    let snapshot = Snapshot::take(labs)?;
    let (engine, shipped) = baselines(labs)?;
    let run = identity(labs, &engine, &faults, options)?;
    let Shard { index, count } = options.shard;
    let faults: Vec<&Fault> = faults.iter().skip(index - 1).step_by(count).collect();

    let checks = rows::checks(labs);
    let runs = |fault: &&&Fault| {
        fault.wanted || checks.iter().any(|check| check.symptom(&fault.id).is_some())
    };
    let builds =
        MutantBuilds::get(project, |id| faults.iter().filter(runs).any(|fault| fault.id == id))?;
    let command = format!(
        "{} mutate {}",
        project.command(),
        Vec::from_iter(labs.iter().map(|lab| messages::quote(&lab.plan.spec))).join(" ")
    );
    let command = command + &options.placement.flags();
    let detector_removal = options.detector_removal;
    let matrix = Matrix {
        labs,
        shipped: &shipped,
        engine: &engine,
        builds: &builds,
        detector_removal,
        command,
    };

    let places = shipped
        .iter()
        .filter_map(|observations| Some(observations.device()?.to_string()))
        .collect();
    // The first release kept rows that no control had followed, under another name.
    let key = Digest::of(format!("controlled {run} {index}/{count} {places:?}"));
    let saved = project.output().join("mutate").join(key.short());
    let (mut rows, control_failures) =
        controlled_rows(&matrix, &faults, options.jobs, &saved, &snapshot)?;
    rows.iter_mut().zip(&faults).for_each(|(row, fault)| review::apply_waiver(row, fault));
    let cargo_mutants =
        options.cargo_mutants.then(|| cargo_mutants::run(project, options.shard)).transpose()?;
    files::remove(&saved)?;
    snapshot.require_unchanged()?;

    let checks = checks.into_iter().map(|check| check.name).collect();
    let shard = options.shard;
    let report = Report {
        format: files::FORMAT,
        status: Status::Fail,
        run,
        shard,
        places,
        checks,
        rows,
        control_failures,
        cargo_mutants,
    };
    if let Some(reviewer) = &options.review {
        review::write(&matrix, reviewer, &report, &faults, &survivors)?;
    }
    Ok(report.concluded())
}

/// Returns every fault's row, and what went wrong in the control runs around them.
///
/// A machine that breaks makes every check fail, which looks like a kill. So rows are run in
/// batches, and saved only once a control has followed them. The batches grow, so that a short run
/// saves something and a long one spends little on controls.
fn controlled_rows(
    matrix: &Matrix,
    faults: &[&Fault],
    jobs: NonZeroUsize,
    saved: &Path,
    snapshot: &Snapshot,
) -> Result<(Vec<Row>, Vec<String>)> {
    let path = |id: &str| saved.join(Digest::of(id).short());
    let mut rows = BTreeMap::new();
    let mut waiting = Vec::new();
    for fault in faults {
        match files::read_json(&path(&fault.id)) {
            Ok(Saved { row, .. }) => {
                eprintln!("mutant {}: kept from the interrupted run", fault.id);
                rows.insert(fault.id.clone(), row);
            }
            Err(_) => waiting.push(*fault),
        }
    }
    let mut failures = controls(matrix, "before", |_, _| true)?;
    let mut rest = &waiting[..];
    let mut width = 1;
    while !rest.is_empty() {
        let (batch, later) = rest.split_at(rest.len().min(width * jobs.get()));
        let done = mutants::in_parallel(batch, jobs, |fault| {
            let row = matrix.row(fault)?;
            if row.status.is_some() {
                eprintln!("mutant {}: {}", fault.id, row.outcome);
            }
            Ok(row)
        })?;
        if later.is_empty() {
            failures.extend(controls(matrix, "after", |_, _| true)?);
        } else if failures.is_empty() {
            let catchers = matrix.catching_trials(&done);
            failures =
                controls(matrix, "between mutants", |lab, id| catchers.contains(&(lab, id)))?;
        }
        snapshot.require_unchanged()?;
        let is_decided = |row: &&Row| !row.cells.is_empty() && row.status != Some(Status::Pending);
        for row in done.iter().filter(|row| failures.is_empty() && is_decided(row)) {
            let kept = Saved { format: files::FORMAT, row: row.clone() };
            files::write_compact_json(&path(&row.id), &kept)?;
        }
        if done.iter().any(|row| !row.cells.is_empty()) {
            width = WIDEST_BATCH.min(2 * width);
        }
        rows.extend(done.into_iter().map(|row| (row.id.clone(), row)));
        rest = later;
    }
    Ok((faults.iter().filter_map(|fault| rows.remove(&fault.id)).collect(), failures))
}

/// A check that fails with no mutant would seem to kill them all.
fn baselines(labs: &[Lab]) -> Result<(Binary, Vec<Observations>)> {
    let mut all = Vec::new();
    for lab in labs {
        all.push(rows::baseline(lab, &lab.shipped()?)?.map_err(|(claim, finding)| {
            let why = format!(
                "{}: `{claim}` does not hold with no mutant: {}",
                lab.plan.spec,
                finding.detail()
            );
            if matches!(finding, Finding::Broken(..)) {
                Problem::failed(why)
            } else {
                Problem::absent(why)
            }
        })?);
    }
    Ok((labs[0].project.engine()?, all))
}

/// By source and not by binary, so that shards may be built on different machines.
pub(super) fn bindings(labs: &[Lab], engine: &Binary) -> Vec<Value> {
    let of = |lab: &Lab| {
        let catalogue = &lab.project.catalogue.digest;
        let bound = binding(&lab.plan, &lab.oracles, &engine.build, &engine.build, catalogue);
        json!([bound, lab.plan.backend, lab.plan.runtime])
    };
    labs.iter().map(of).collect()
}

fn identity(labs: &[Lab], engine: &Binary, faults: &[Fault], options: &Options) -> Result<Digest> {
    let faults = faults.iter().map(|fault| {
        (&fault.id, &fault.diff, fault.wanted, matches!(fault.origin, Origin::Patch(_)))
    });
    let flags = (options.detector_removal, options.cargo_mutants, env!("CARGO_PKG_VERSION"));
    Ok(Digest::of(serde_json::to_vec(&json!([
        bindings(labs, engine),
        Vec::from_iter(faults),
        flags
    ]))?))
}

/// Runs the woven build with no mutant, on the trials that are `wanted` of each spec by its index.
fn controls(
    matrix: &Matrix,
    when: &str,
    wanted: impl Fn(usize, &TrialId) -> bool,
) -> Result<Vec<String>> {
    let mut failures = Vec::new();
    let Some(woven) = &matrix.builds.woven else {
        return Ok(vec!["the scratch copy does not build".into()]);
    };
    for (index, (lab, shipped)) in matrix.labs.iter().zip(matrix.shipped).enumerate() {
        let trials = Vec::from_iter(shipped.trials.keys().filter(|id| wanted(index, id)));
        if trials.is_empty() {
            continue;
        }
        let control = mutants::control(lab, woven, trials.into_iter())?;
        let differs = |name: &&TrialId| !lab.judge().is_repeated(name, [&control, shipped]);
        let failure = |name| {
            format!(
                "the control run {when} differed from the shipped engine in `{name}` of {}",
                lab.plan.spec
            )
        };
        failures.extend(control.trials.keys().find(differs).map(failure));
    }
    Ok(failures)
}
