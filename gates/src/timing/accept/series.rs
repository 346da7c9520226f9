//! Takes the lease, and does whatever the records say is due until nothing is.

use std::fs::{self, File};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use proofmark_protocol::{Problem, Request};

use super::marks::Marks;
use super::{Folder, leg, preflight};
use crate::evidence::acceptance::{Attempt, Entry, Leg, Link, Standing, Start, Turn};
use crate::evidence::{JobAnswer, Status};
use crate::hardware::{Lease, Unit, boot_id};
use crate::judge::acceptance::{Assessment, Due, Gate, tokens};
use crate::judge::rules;
use crate::messages;
use crate::plan::Acceptance;
use crate::project::attempts::{self, Attempts};
use crate::run::lab::Lab;
use crate::run::snapshot::Snapshot;
use crate::run::{comparator_files, gather};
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
    /// Trace no HIP calls, for a device on which a full trace does not complete
    #[arg(long, requires = "profile")]
    kernels_only: bool,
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
    // The gate may build the engine, and it is that build which must be bound.
    lab.shipped()?;
    let start = Start {
        verifier: Some(crate::system::version::this_verifier()),
        command: format!(
            "{} accept {}{device}{}",
            lab.project.command(),
            lab.plan.arguments(),
            String::from_iter(out)
        ),
        started: attempts::now(),
        plan: lab.plan.clone(),
        binding: lab.binding()?,
        hardware: unit.ok().map(|unit| unit.hardware.clone()),
        boot_id: boot_id()?,
        links: preflight::links(&lab, &accept, unit)?,
    };
    let (mut folder, _lock) = open(&lab, &start, options.out.as_deref())?;
    eprintln!("evidence: {}", lab.project.relative(&folder.path));
    let attempts = Attempts::on(lab.project, &start.binding, &lab.plan.backend)?;
    resume(&lab, start, &attempts, &mut folder)?;
    if let Ok(unit) = unit {
        Series { lab: &lab, accept: &accept, unit, attempts: &attempts, options }
            .run(&mut folder)?;
    }
    attempts.save_folder(lab.project, &folder)?;
    let assessment = assess(&folder)?.0;
    if folder.journal.conclusion.is_none() {
        folder.add(Entry::Verdict(assessment.conclusion.clone()))?;
    }
    Ok((folder, assessment))
}

fn assess(folder: &Folder) -> Result<(Assessment, Due)> {
    folder.journal.assess().context("the folder has no start")
}

/// Records what has happened since the folder was last written.
fn resume(lab: &Lab, mut start: Start, attempts: &Attempts, folder: &mut Folder) -> Result<()> {
    let was_finished = is_finished(folder);
    if let Some(unfinished) = folder.journal.unfinished.clone().filter(|_| !was_finished) {
        folder.add(Entry::Interrupted(Box::new(unfinished)))?;
        Marks::remove(&folder.path, folder.journal.begun)?;
    }
    if !was_finished {
        let is_ready = start.links.iter().all(|link| link.status == Status::Pass);
        if let Some(gate) = folder.journal.gates.last().filter(|gate| is_ready && has_passed(gate))
        {
            let lapse = gather::lapse(lab, &gate.evidence)?;
            start.links.extend(lapse.map(|why| Link::pending("correctness", &why)));
        }
        folder.add(Entry::Start(Box::new(start)))?;
    }
    let own_failure = assess(folder)?.0.failure;
    let mut others = attempts.refreshed(lab.project)?;
    others.retain(|other| {
        Some(&other.started) != folder.journal.started.as_ref()
            || other.failure.is_some() && own_failure.is_none()
    });
    // The folder may have come from another checkout, whose attempts this one never saw.
    let is_listed = |known: &&Attempt| others.iter().any(|other| other.started == known.started);
    let unlisted =
        Vec::from_iter(folder.journal.earlier.iter().filter(|it| !is_listed(it)).cloned());
    others.splice(..0, unlisted);
    let is_due = !was_finished || others.iter().any(|other| other.failure.is_some());
    if is_due && others != folder.journal.earlier {
        folder.add(Entry::Earlier(others))?;
    }
    Ok(())
}

struct Series<'a> {
    lab: &'a Lab<'a>,
    accept: &'a Acceptance,
    unit: &'a Unit,
    attempts: &'a Attempts,
    options: &'a Options,
}

impl Series<'_> {
    fn run(&self, folder: &mut Folder) -> Result<()> {
        let options = self.options;
        if matches!(assess(folder)?.1, Due::Nothing) && !options.profile {
            return Ok(());
        }
        let snapshot = Snapshot::take(std::slice::from_ref(self.lab))?;
        let mut has_gated = false;
        loop {
            match assess(folder)?.1 {
                Due::Gate if !std::mem::replace(&mut has_gated, true) => {
                    folder.add(Entry::Gate(Box::new(gather::gather(self.lab, options.jobs)?)))?;
                    self.attempts.save_folder(self.lab.project, folder)?;
                }
                Due::Leg(turn) if self.run_leg(turn.clone(), &snapshot, folder)? => {}
                _ => break,
            }
        }
        if options.profile && !assess(folder)?.0.figures.is_empty() {
            for arm in self.accept.arms() {
                self.run_leg(Turn { arm: arm.clone(), round: None }, &snapshot, folder)?;
            }
        }
        Ok(())
    }

    /// Says whether the leg counts. A void one ends this run, since its cause is probably still there.
    fn run_leg(&self, turn: Turn, snapshot: &Snapshot, folder: &mut Folder) -> Result<bool> {
        let Self { lab, accept, unit, attempts, options } = *self;
        match turn.round {
            Some(round) => eprintln!("round {} of {}: {}", round + 1, accept.pairs, turn.arm.name),
            None => eprintln!("under the profiler: {}", turn.arm.name),
        }
        let traces = turn.round.is_none().then(tempfile::tempdir).transpose()?;
        let traces = traces.as_ref().map(tempfile::TempDir::path);
        let marks = Marks::create(&folder.path, folder.journal.begun + 1)?;
        folder.add(Entry::Begun(turn.clone()))?;
        attempts.save_folder(lab.project, folder)?;
        let journal = &folder.journal;
        let arm = turn.arm.clone();
        // The folder's marks have each answer too, but a folder can be deleted before its leg ends.
        let check = |requests: &[Request], answer: &JobAnswer| {
            let Some((gate, started)) = journal.gates.last().zip(journal.started.as_ref()) else {
                return;
            };
            if let Err(finding) = tokens(&gate.evidence, &arm, requests, answer)
                && snapshot.changed().is_none()
                && let Err(why) = attempts.save_failure(started, &finding.detail())
            {
                eprintln!("{why:#}");
            }
        };
        let profile =
            traces.map(|folder| leg::Profile { folder, kernels_only: options.kernels_only });
        let mut leg = leg::run(lab, accept, unit, turn, &marks, profile, &check)?;
        leg.comparator_files = comparator_files::digests(lab.project, &lab.plan)?;
        leg.changed = snapshot.changed();
        // The leg is kept even if its trace cannot be read.
        let traced = traces.map(|traces| add_trace(traces, &mut leg, folder));
        let counts = leg.void().is_none();
        let has_stopped = leg.stop.is_some();
        folder.add(Entry::Leg(Box::new(leg)))?;
        attempts.save_folder(lab.project, folder)?;
        Marks::remove(&folder.path, folder.journal.begun)?;
        traced.filter(|_| !has_stopped).transpose().map(|_| counts)
    }
}

fn add_trace(traces: &Path, leg: &mut Leg, folder: &mut Folder) -> Result<()> {
    folder.add_trace(traces, &trace::files_in(traces)?)?;
    let trace = Trace::read(traces)?;
    for level in &mut leg.levels {
        level.trace = Some(trace.analyse(Some(&level.window_ns)));
    }
    Ok(())
}

fn has_passed(gate: &Gate) -> bool {
    gate.verdicts.iter().all(|verdict| verdict.status == Status::Pass)
}

fn is_finished(folder: &Folder) -> bool {
    folder.journal.conclusion.as_ref().is_some_and(|done| done.verdict != Standing::Pending)
}

/// What the folder was begun with that is no longer so.
fn changed(folder: &Folder, now: &Start) -> Option<String> {
    let then = folder.journal.start.as_ref().filter(|_| !folder.journal.gates.is_empty())?;
    let input = crate::judge::receipt::first_change(&then.binding, &now.binding).cloned();
    let moved = (&then.hardware, &then.plan.backend) != (&now.hardware, &now.plan.backend);
    let is_older = !is_finished(folder) && then.plan.safeguards != now.plan.safeguards;
    let verifier = is_older.then(|| "the verifier".into());
    input.or(moved.then(|| "the device or its driver".into())).or(verifier)
}

/// Returns the settings of an arm that are no longer those that passed the gate, such as its
/// runtime's version. Every leg is checked for this too, but one that fails it ends its series.
///
/// Only a Proofmark engine reports its libraries, and a server can take minutes to start.
fn changed_settings(lab: &Lab, folder: &Folder, now: &Start) -> Result<Option<String>> {
    let will_run = !is_finished(folder) && now.links.iter().all(|it| it.status == Status::Pass);
    let Some(gate) = folder.journal.gates.last().filter(|it| will_run && has_passed(it)) else {
        return Ok(None);
    };
    for arm in lab.plan.accept.iter().flat_map(Acceptance::arms) {
        let trial = &lab.plan.trials[arm];
        let engine = lab.plan.engine(trial);
        let gated = gate.evidence.shipped.hello(arm).filter(|_| engine.has_full_interface());
        let Some(gated) = gated else { continue };
        let mut command = lab.timed_command(arm, &lab.project.engine()?)?;
        let mut session = lab.start_timed(arm, &mut command)?;
        let hello = session.hello().map_err(|stop| {
            let why = rules::stopped(&arm.name, &stop).detail();
            Problem::absent(format!("the series cannot resume, since {why}"))
        })?;
        let found = lab.identify(trial, &session, hello)?.hello;
        let changed = rules::switches::changed(&engine, [&gated.settings, &found.settings]);
        if !changed.is_empty() {
            return Ok(Some(format!(
                "what `{}` reports as {}",
                arm.name,
                messages::list(&changed)
            )));
        }
    }
    Ok(None)
}

/// With a lock that keeps other writers out.
fn open(lab: &Lab, start: &Start, out: Option<&Path>) -> Result<(Folder, File)> {
    let spec = lab.project.spec_name(&lab.plan.spec);
    let numbered = |number: u32| {
        let name = format!("accept/{spec}.{}.{number}", lab.plan.backend);
        lab.project.output().join(name)
    };
    let obstacle = |folder: &Folder| match changed(folder, start) {
        None => changed_settings(lab, folder, start),
        what => Ok(what),
    };
    let path = match out {
        Some(out) => out.into(),
        None => {
            let unused = (1..).find(|number| !numbered(*number).exists()).unwrap_or(1);
            let last = (unused > 1).then(|| Folder::read(&numbered(unused - 1)).ok()).flatten();
            match last {
                Some(last) if !is_finished(&last) && obstacle(&last)?.is_none() => last.path,
                _ => numbered(unused),
            }
        }
    };
    let lock = fs::create_dir_all(&path).and_then(|()| File::open(&path));
    let lock = lock.with_context(|| format!("cannot write to {}", path.display()))?;
    let busy = Problem::absent(format!("another run is writing {}: pass --out", path.display()));
    ensure!(lock.try_lock().is_ok(), busy);
    let folder = Folder::read(&path)?;
    // Without `--out`, the arms have been asked already.
    let what = if out.is_some() { obstacle(&folder)? } else { changed(&folder, start) };
    if let Some(what) = what {
        anyhow::bail!("{what} has changed since {} was begun: use a new folder", path.display());
    }
    Ok((folder, lock))
}
