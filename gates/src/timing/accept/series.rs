//! Takes the lease, and does whatever the records say is due until nothing is.

use std::fs::{self, File};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use proofmark_protocol::Problem;

use super::{Folder, leg, preflight};
use crate::evidence::acceptance::{Entry, Standing, Start, Turn};
use crate::hardware::{Lease, Unit, boot_id};
use crate::judge::acceptance::{Assessment, Due};
use crate::messages;
use crate::plan::Acceptance;
use crate::run::gather;
use crate::run::lab::Lab;
use crate::system::programs;
use crate::timing::trace;
use crate::timing::trace::Trace;

#[derive(clap::Args)]
pub struct Options {
    /// The evidence folder. One that is unfinished is resumed [default: under target/proofmark/accept]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// How long to wait for another run's lease
    #[arg(long, value_name = "SECONDS", default_value_t = 3600)]
    wait: u64,
    /// After the series, run each arm once under rocprofv3. Those legs give no throughput
    #[arg(long)]
    profile: bool,
    /// Mutants to run at once while qualifying. Each loads the model
    #[arg(long, default_value = "1")]
    jobs: NonZeroUsize,
}

pub fn accept(
    mut lab: Lab,
    device: Option<u16>,
    options: &Options,
) -> Result<(Folder, Assessment)> {
    let accept = lab
        .plan
        .accept
        .clone()
        .with_context(|| format!("{} has no [accept] table", lab.plan.spec))?;
    let absent =
        Problem::absent(format!("--profile needs {}, which comes with ROCm", leg::PROFILER));
    ensure!(!options.profile || programs::find(&lab.project.root, leg::PROFILER).is_some(), absent);
    let lease = match Unit::find(&lab.plan.backend, device.unwrap_or(0)) {
        Ok(unit) => Ok(Lease::take(unit, Duration::from_secs(options.wait))?),
        Err(problem) => Err(problem),
    };
    let unit = lease.as_ref().map(|lease| &lease.unit);
    unit.iter().for_each(|unit| lab.confine(unit.variables.clone()));
    let device = device.map(|device| format!(" --device {device}")).unwrap_or_default();
    let out =
        options.out.iter().map(|out| format!(" --out {}", messages::quote(&out.to_string_lossy())));
    let start = Start {
        command: format!(
            "{} accept {}{device}{}",
            lab.project.command(),
            lab.plan.arguments(),
            String::from_iter(out)
        ),
        plan: lab.plan.clone(),
        binding: lab.binding()?,
        hardware: unit.ok().map(|unit| unit.hardware.clone()),
        boot_id: boot_id()?,
        links: preflight::links(&lab, &accept, unit)?,
    };
    let (mut folder, _lock) = open(&lab, &start, options.out.as_deref())?;
    eprintln!("evidence: {}", lab.project.relative(&folder.path));
    let assess = |folder: &Folder| folder.journal.assess().context("the folder has no start");
    if !is_finished(&folder) {
        folder.add(Entry::Start(Box::new(start)))?;
    }
    if let Ok(unit) = unit {
        let mut has_gated = false;
        loop {
            match assess(&folder)?.1 {
                Due::Gate if !std::mem::replace(&mut has_gated, true) => {
                    folder.add(Entry::Gate(Box::new(gather::gather(&lab, options.jobs)?)))?;
                }
                Due::Leg(turn) if run_leg(&lab, &accept, unit, turn.clone(), &mut folder)? => {}
                _ => break,
            }
        }
        if options.profile && !assess(&folder)?.0.figures.is_empty() {
            for arm in accept.arms() {
                run_leg(&lab, &accept, unit, Turn { arm: arm.clone(), round: None }, &mut folder)?;
            }
        }
    }
    let assessment = assess(&folder)?.0;
    if folder.journal.conclusion.is_none() {
        folder.add(Entry::Verdict(assessment.conclusion.clone()))?;
    }
    Ok((folder, assessment))
}

/// Says whether the leg counts. A void one ends this run, since its cause is probably still there.
fn run_leg(
    lab: &Lab,
    accept: &Acceptance,
    unit: &Unit,
    turn: Turn,
    folder: &mut Folder,
) -> Result<bool> {
    match turn.round {
        Some(round) => {
            eprintln!("round {} of {}: {}", round + 1, accept.pairs, &turn.arm.name)
        }
        None => eprintln!("under the profiler: {}", &turn.arm.name),
    }
    let traces = turn.round.is_none().then(tempfile::tempdir).transpose()?;
    let traces = traces.as_ref().map(tempfile::TempDir::path);
    folder.add(Entry::Begun(turn.clone()))?;
    let mut leg = leg::run(lab, accept, unit, turn, traces)?;
    if let Some(traces) = traces {
        folder.add_trace(traces, &trace::files_in(traces)?)?;
        let trace = Trace::read(traces)?;
        leg.levels
            .iter_mut()
            .for_each(|level| level.trace = Some(trace.analyse(Some(&level.window_ns))));
    }
    let counts = leg.void().is_none();
    folder.add(Entry::Leg(Box::new(leg))).map(|()| counts)
}

fn is_finished(folder: &Folder) -> bool {
    folder.journal.conclusion.as_ref().is_some_and(|done| done.verdict != Standing::Pending)
}

/// What the folder was begun with that is no longer so.
fn changed(folder: &Folder, now: &Start) -> Option<String> {
    let then = folder.journal.start.as_ref().filter(|_| folder.journal.gate.is_some())?;
    let input = crate::judge::receipt::first_change(&then.binding, &now.binding).cloned();
    let moved = (&then.hardware, &then.plan.backend) != (&now.hardware, &now.plan.backend);
    input.or(moved.then(|| "the device or its driver".into()))
}

/// With a lock that keeps other writers out.
fn open(lab: &Lab, start: &Start, out: Option<&Path>) -> Result<(Folder, File)> {
    let spec = lab.project.spec_name(&lab.plan.spec);
    let numbered = |number: u32| {
        let name = format!("accept/{spec}.{}.{number}", lab.plan.backend);
        lab.project.output().join(name)
    };
    let path = out.map_or_else(
        || {
            let unused = (1..).find(|number| !numbered(*number).exists()).unwrap_or(1);
            let resumes = |last: Folder| !is_finished(&last) && changed(&last, start).is_none();
            let last = numbered(unused - 1);
            if unused > 1 && Folder::read(&last).is_ok_and(resumes) {
                last
            } else {
                numbered(unused)
            }
        },
        Into::into,
    );
    let lock = fs::create_dir_all(&path).and_then(|()| File::open(&path));
    let lock = lock.with_context(|| format!("cannot write to {}", path.display()))?;
    let busy = Problem::absent(format!("another run is writing {}: pass --out", path.display()));
    ensure!(lock.try_lock().is_ok(), busy);
    let folder = Folder::read(&path)?;
    if let Some(what) = changed(&folder, start) {
        anyhow::bail!("{what} has changed since {} was begun: use a new folder", path.display());
    }
    Ok((folder, lock))
}
