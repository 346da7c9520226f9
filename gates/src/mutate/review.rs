//! Turns a mutation run into a review record, and lets a reviewer waive a patch.

use anyhow::{Result, ensure};
use proofmark_protocol::Digest;

use super::faults::{Fault, Origin};
use super::rows::Matrix;
use super::{Report, Row};
use crate::evidence::Status;
use crate::evidence::review::{Patch, Review};
use crate::judge::review::TriedFault;
use crate::judge::verdict::Outcome;
use crate::project::Project;
use crate::system::files;

/// Returns the digest of the source under review, which need not have been built yet.
pub fn build(project: &Project) -> Result<Digest> {
    match &project.bundle {
        Some(bundle) => Ok(bundle.engine.build.clone()),
        None => Ok(Digest::of_tree(&project.root, &project.engine_config()?.inputs)?),
    }
}

/// A new patch must run and survive to be called equivalent. An earlier survivor may by now be
/// beyond running or killing, and a waiver is then the only way to say what became of it.
pub fn apply_waiver(row: &mut Row, fault: &Fault) {
    let can_be_waived = match row.outcome {
        Outcome::Killed | Outcome::NotRun => false,
        Outcome::Survived => true,
        _ => fault.is_survivor,
    };
    match &fault.waiver {
        Some(reason) if can_be_waived => {
            row.status = Some(Status::Pass);
            row.waived = Some(reason.clone());
        }
        Some(_) => eprintln!("mutant {}: not waived, since it did not survive", row.id),
        None => {}
    }
}

/// `faults` are in the order of the report's rows, and `survivors` are those of earlier reviews.
pub fn write(
    matrix: &Matrix,
    reviewer: &str,
    report: &Report,
    faults: &[&Fault],
    survivors: &[TriedFault],
) -> Result<()> {
    let project = matrix.labs[0].project;
    let backend = &matrix.labs[0].plan.backend;
    ensure!(
        matrix.labs.iter().all(|lab| lab.plan.backend == *backend),
        "a review is of one back end: give --backend"
    );
    let is_sound = report.control_failures.is_empty();
    let killed = |row: &Row| {
        Some((row.id.clone(), row.status? == Status::Pass && row.waived.is_none() && is_sound))
    };
    let patch = |(row, fault): (&Row, &&Fault)| {
        let same = survivors.iter().filter(|survivor| survivor.key() == fault.key());
        let builds = same.map(|survivor| survivor.review.build.clone());
        let patch = Patch {
            diff: fault.diff.clone(),
            invalid: row.outcome == Outcome::Invalid,
            waived: row.waived.clone().filter(|_| is_sound),
            survived_on: builds.filter(|build| *build != matrix.engine.build).collect(),
        };
        matches!(fault.origin, Origin::Patch(_)).then(|| (row.id.clone(), patch))
    };
    let review = Review {
        format: files::FORMAT,
        reviewer: reviewer.into(),
        build: matrix.engine.build.clone(),
        catalogue: project.catalogue.digest.clone(),
        backend: backend.clone(),
        places: report.places.iter().cloned().collect(),
        killed: report.rows.iter().filter_map(killed).collect(),
        runtime: matrix.labs.iter().find_map(|lab| lab.plan.runtime.clone()),
        patches: report.rows.iter().zip(faults).filter_map(patch).collect(),
        earlier: Some(
            project.reviews(&matrix.engine.build)?.values().map(Review::digest).collect(),
        ),
    };
    eprintln!("wrote {}: commit it", project.relative(&project.write_review(&review)?));
    Ok(())
}
