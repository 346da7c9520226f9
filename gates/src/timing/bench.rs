//! Times the arms of an A/B run, by the verifier's clock.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Error, Result, bail, ensure};
use proofmark_protocol::{Device, Hello, Job, Problem, Summary};
use serde::Serialize;

use crate::evidence::device::Contention;
use crate::evidence::timeline::Timeline;
use crate::evidence::{Evidence, Identity, JobAnswer, Stop};
use crate::hardware::{SAMPLE_PERIOD, Unit, Watch};
use crate::judge::acceptance::tokens;
use crate::judge::metrics::Rates;
use crate::judge::rules;
use crate::judge::rules::{Asked, Finding, switches};
use crate::judge::statistics::{Difference, Interval, conclude, order};
use crate::messages::list;
use crate::plan::{Bench, Metric, TrialId};
use crate::project::receipt::Receipt;
use crate::run::lab::Lab;
use crate::run::session::Session;
use crate::system::process::Family;

const DIAGNOSTIC_RUNS: usize = 3;
/// A brief timing starts no further run after this many, or after this long.
const BRIEF_RUNS: usize = 5;
const BRIEF_TIME: Duration = Duration::from_secs(10);

#[derive(Serialize)]
pub struct PairedRuns {
    pub conclusion: Difference,
    /// Aggregate rates: candidate over baseline.
    pub gain: Interval,
    /// A second process of the baseline, over the baseline.
    pub control: Interval,
    /// Every timed run: control, baseline and candidate.
    pub runs: [Vec<Rates>; 3],
}

pub fn locked(lab: &Lab, why: &str) -> Error {
    let gate = format!("{} gate {}", lab.project.command(), lab.plan.arguments());
    Problem::absent(format!("the bench is locked: {why}. Run `{gate}`")).into()
}

/// A wrong token, a crash or a hang, which no later run on the same inputs can undo.
#[derive(Debug)]
pub struct Failure(pub String);

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Failure {}

fn stopped(name: &TrialId, stop: &Stop) -> Failure {
    Failure(rules::stopped(name, stop).detail())
}

/// Returns the rates of the baseline and the candidate, and what follows from their pairs.
pub fn compare(
    lab: &Lab,
    bench: &Bench,
    receipt: &Receipt,
    unit: &Unit,
) -> Result<([Rates; 2], PairedRuns)> {
    ensure!(unit.settles(), Problem::absent("the GPU is in use: wait until it is idle"));
    let start = |name| Arm::start(lab, name, Some(receipt));
    let mut arms = [start(&bench.baseline)?, start(&bench.baseline)?, start(&bench.candidate)?];
    let settings = [1, 2].map(|arm| &arms[arm].identity.hello.settings);
    switches::alone_differ(
        &lab.plan,
        [&bench.baseline, &bench.candidate],
        settings,
        &bench.switches,
    )
    .map_err(|finding| problem(&finding))?;

    let families = arms.each_ref().map(|arm| arm.session.group.family.clone());
    let (runs, contention) = watched(unit, &families, || rounds(lab, bench, &mut arms));
    let runs = runs?;
    for arm in &mut arms {
        arm.session.close().map_err(|stop| stopped(arm.name, &stop))?;
    }
    require_alone(&contention)?;
    let over_baseline = |arm: usize| {
        let ratios =
            runs[arm].iter().zip(&runs[1]).map(|(run, base)| Metric::Aggregate.ratio(run, base));
        Interval::of(&Vec::from_iter(ratios)).expect("the compiler requires enough pairs")
    };
    let control = over_baseline(0);
    let gain = over_baseline(2);
    let rates = [Rates::medians(&runs[1]), Rates::medians(&runs[2])];
    Ok((rates, PairedRuns { conclusion: conclude(&gain, &control), gain, control, runs }))
}

/// Round 0 warms up. Rounds then alternate in direction, with the baseline always in the middle.
fn rounds(lab: &Lab, bench: &Bench, arms: &mut [Arm; 3]) -> Result<[Vec<Rates>; 3]> {
    let mut runs = [(); 3].map(|()| Vec::new());
    for round in 0..=bench.pairs {
        match round {
            0 => eprintln!("{}: {} warms up", lab.plan.spec, bench.id),
            _ => eprintln!("{}: {} round {round} of {}", lab.plan.spec, bench.id, bench.pairs),
        }
        let mut summaries: [Summary; 3] = Default::default();
        for arm in order(round, 3) {
            let (answer, rates) = arms[arm].run()?;
            summaries[arm] = answer.summary;
            runs[arm].extend((round > 0).then_some(rates));
        }
        // A line that the warm-up's last step logged may not have been read yet.
        if round > 0 {
            switches::took_effect(&bench.witness, [&summaries[1], &summaries[2]])
                .map_err(|finding| problem(&finding))?;
        }
    }
    Ok(runs)
}

/// Does the work, and says who else used the device meanwhile.
fn watched<T>(unit: &Unit, families: &[Family], work: impl FnOnce() -> T) -> (T, Contention) {
    let (running, ended) = mpsc::channel::<()>();
    std::thread::scope(|scope| {
        let watcher = scope.spawn(move || {
            let mut watch = Watch::default();
            let mut note = || {
                let reading = unit.read();
                watch.note(
                    unit,
                    &reading,
                    &Vec::from_iter(families.iter().flat_map(Family::members)),
                );
            };
            while unit.is_gpu()
                && ended.recv_timeout(SAMPLE_PERIOD) == Err(RecvTimeoutError::Timeout)
            {
                note();
            }
            note();
            watch.contention(unit)
        });
        let result = work();
        drop(running);
        (result, watcher.join().expect("the watcher does not panic"))
    })
}

fn require_alone(contention: &Contention) -> Result<(), Problem> {
    let why = match contention.intruders.join(", ") {
        names if !names.is_empty() => {
            format!("the GPU also ran {names}: stop that, and run the same command")
        }
        _ if contention.engine_unseen => {
            "the engine never ran on the leased GPU: make that the only visible device".into()
        }
        _ => return Ok(()),
    };
    Err(Problem::absent(format!("the figures are void, since {why}")))
}

/// Rates without a receipt, and so without a ratio.
pub fn diagnose(lab: &Lab, bench: &Bench) -> Result<(Device, [Rates; 2])> {
    let time = |name| {
        let mut arm = Arm::start(lab, name, None)?;
        let runs = (0..=DIAGNOSTIC_RUNS).map(|_| Ok(arm.run()?.1)).collect::<Result<Vec<_>>>()?;
        anyhow::Ok((arm.identity.hello.device.clone(), Rates::medians(&runs[1..])))
    };
    let (device, baseline) = time(&bench.baseline)?;
    Ok((device, [baseline, time(&bench.candidate)?.1]))
}

/// Returns the rates of each arm, from a few runs of it alone. Those are no pairs, and give no ratio.
pub fn briefly(
    lab: &Lab,
    bench: &Bench,
    receipt: Option<&Receipt>,
    unit: &Unit,
) -> Result<(Device, [Vec<Rates>; 2])> {
    let time = |name| {
        ensure!(unit.settles(), Problem::absent("the GPU is in use: wait until it is idle"));
        eprintln!("{}: {} times `{name}`", lab.plan.spec, bench.id);
        let mut arm = Arm::start(lab, name, receipt)?;
        let family = arm.session.group.family.clone();
        let (runs, contention) = watched(unit, &[family], || arm.run_briefly());
        let runs = runs?;
        arm.session.close().map_err(|stop| stopped(name, &stop))?;
        require_alone(&contention)?;
        Ok((arm.identity.hello.device, runs))
    };
    let (device, baseline) = time(&bench.baseline)?;
    Ok((device, [baseline, time(&bench.candidate)?.1]))
}

struct Arm<'a> {
    lab: &'a Lab<'a>,
    name: &'a TrialId,
    session: Session,
    identity: Identity,
    job: Job,
    gate: Option<&'a Evidence>,
}

fn problem(finding: &Finding) -> Problem {
    match finding {
        Finding::Pending(why) => Problem::absent(why),
        other => Problem::failed(other.detail()),
    }
}

impl<'a> Arm<'a> {
    fn start(lab: &'a Lab, name: &'a TrialId, receipt: Option<&'a Receipt>) -> Result<Self> {
        let engine = lab.project.engine()?;
        let trial = &lab.plan.trials[name];
        let refuse = |finding: Finding| match receipt {
            Some(_) => locked(lab, &finding.detail()),
            None => problem(&finding).into(),
        };
        let mut session = lab.start_timed(name, &mut lab.timed_command(name, &engine)?)?;
        let hello = session.hello().map_err(|stop| match stop.absence() {
            Some(_) => refuse(rules::stopped(name, &stop)),
            None => stopped(name, &stop).into(),
        })?;
        let identity = lab.identify(trial, &session, hello)?;
        rules::identity(&lab.plan, name, &lab.observations(&engine), &identity).map_err(refuse)?;
        if let Some(receipt) = receipt {
            let statement = receipt.statement();
            let hello = &identity.hello;
            let engine = lab.plan.engine(trial);
            let changed = statement
                .settings
                .get(name)
                .map(|gated| switches::changed(&engine, [gated, &hello.settings]));
            let gated = &receipt.evidence().shipped;
            let is_this_build =
                |it: &Hello| (&it.engine, &it.build) == (&hello.engine, &hello.build);
            if !gated.hello(name).is_none_or(is_this_build) {
                return Err(locked(lab, &format!("`{name}` is not the build that was gated")));
            }
            if gated.job(name).is_none()
                || statement.device != hello.device
                || !changed.as_ref().is_some_and(BTreeSet::is_empty)
            {
                let changed = changed.filter(|names| !names.is_empty());
                let changed = changed
                    .map(|names| format!(" (it differs in {})", list(names)))
                    .unwrap_or_default();
                return Err(locked(
                    lab,
                    &format!("`{name}` was not gated on this device with these settings{changed}"),
                ));
            }
        }
        let job = lab.plain_job(trial.load().expect("the compiler requires an arm to be a run"));
        let job = Job { stream: lab.needs_stream(trial, &identity.hello), ..job };
        Ok(Self { lab, name, session, identity, job, gate: receipt.map(Receipt::evidence) })
    }

    /// Runs a job, and holds its tokens to the gate's.
    fn ask(&mut self, job: &Job) -> Result<(JobAnswer, Timeline)> {
        let name = self.name;
        let (answer, timeline) = self.session.run(job).map_err(|stop| stopped(name, &stop))?;
        if let Some(Err(finding)) = self.gate.map(|it| tokens(it, name, &job.requests, &answer)) {
            bail!(Failure(format!("in a timed run, {}", finding.detail())));
        }
        Ok((answer, timeline))
    }

    /// One wave warms it up.
    fn run_briefly(&mut self) -> Result<Vec<Rates>> {
        let mut wave = self.job.clone();
        // A scenario's events name requests of the whole job.
        if wave.events.is_empty() {
            wave.requests.truncate(wave.concurrency);
        }
        self.ask(&wave)?;
        let started = Instant::now();
        let mut runs = vec![self.run()?.1];
        while runs.len() < BRIEF_RUNS && started.elapsed() < BRIEF_TIME {
            runs.push(self.run()?.1);
        }
        Ok(runs)
    }

    fn run(&mut self) -> Result<(JobAnswer, Rates)> {
        let name = self.name;
        let (answer, timeline) = self.ask(&self.job.clone())?;
        let plan = &self.lab.plan;
        let hello = &self.identity.hello;
        let asked = Asked::of(plan, name).map_err(|why| problem(&why))?;
        rules::complete(&asked, hello, &answer)
            .and_then(|()| rules::no_unasked_hits(plan, &asked, hello, &answer))
            .map_err(|why| problem(&why))?;
        let times = timeline.requests(self.job.requests.len(), self.job.concurrency);
        let rates = Rates::of(&answer.completions, &times.map_err(Problem::failed)?);
        Ok((answer, rates))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_compute_process_voids_the_figures_and_a_display_client_does_not() {
        let void =
            |contention| require_alone(&contention).err().map(|why| (why.exit_code(), why.message));
        let names = || vec!["python (7)".to_owned()];
        assert_eq!(void(Contention { display_clients: names(), ..Default::default() }), None);
        let (code, why) = void(Contention { intruders: names(), ..Default::default() }).unwrap();
        assert!(code == 3 && why.contains("the GPU also ran python (7)"));
        assert!(void(Contention { engine_unseen: true, ..Default::default() }).is_some());
    }
}
