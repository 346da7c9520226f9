//! Times the arms of an A/B run, by the verifier's clock.

use anyhow::{Error, Result, ensure};
use proofmark_protocol::{Device, Job, Problem};
use serde::Serialize;

use crate::evidence::{Identity, JobAnswer, Stop};
use crate::judge::metrics::Rates;
use crate::judge::rules;
use crate::judge::rules::{Asked, Finding, switches};
use crate::judge::statistics::{Difference, Interval, conclude, order};
use crate::plan::{Bench, Metric, TrialId};
use crate::project::receipt::Receipt;
use crate::run::lab::Lab;
use crate::run::session::Session;

const DIAGNOSTIC_RUNS: usize = 3;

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

/// The rates of the baseline and the candidate, and what follows from their pairs.
pub fn compare(lab: &Lab, bench: &Bench, receipt: &Receipt) -> Result<([Rates; 2], PairedRuns)> {
    let start = |name| Arm::start(lab, name, Some(receipt));
    let mut arms = [start(&bench.baseline)?, start(&bench.baseline)?, start(&bench.candidate)?];
    let settings = [1, 2].map(|arm| &arms[arm].identity.hello.settings);
    switches::alone_differ(settings, &bench.switches).map_err(|finding| failure(&finding))?;

    let mut runs = [(); 3].map(|()| Vec::new());
    // Round 0 warms up. Rounds then alternate in direction, with the baseline always in the middle.
    for round in 0..=bench.pairs {
        eprintln!("{}: {} round {round} of {}", lab.plan.spec, bench.id, bench.pairs);
        let mut counts = [0; 3];
        for arm in order(round, 3) {
            let (answer, rates) = arms[arm].run()?;
            counts[arm] = answer.summary.count(&bench.counter);
            runs[arm].extend((round > 0).then_some(rates));
        }
        switches::took_effect(&bench.counter, [counts[1], counts[2]])
            .map_err(|finding| failure(&finding))?;
    }
    for arm in &mut arms {
        arm.session.close().map_err(|stop| failure(&rules::stopped(arm.name, &stop)))?;
    }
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

struct Arm<'a> {
    lab: &'a Lab<'a>,
    name: &'a TrialId,
    session: Session,
    identity: Identity,
    job: Job,
    gated: Option<&'a JobAnswer>,
}

fn failure(finding: &Finding) -> Problem {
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
            None => failure(&finding).into(),
        };
        let mut session = Session::start(&mut lab.command(trial, &engine)?, lab.timeout())?;
        let identity = lab.identify(
            trial,
            session.hello().map_err(|stop| refuse(rules::stopped(name, &stop)))?,
        )?;
        rules::identity(&lab.plan, name, &lab.observations(&engine), &identity).map_err(refuse)?;
        let mut gated = None;
        if let Some(receipt) = receipt {
            let statement = receipt.statement();
            let hello = &identity.hello;
            gated = receipt.evidence().shipped.job(name);
            if gated.is_none()
                || statement.device != hello.device
                || statement.settings.get(name) != Some(&hello.settings)
            {
                return Err(locked(
                    lab,
                    &format!("`{name}` was not gated on this device with these settings"),
                ));
            }
        }
        let job = lab.plain_job(trial.load().expect("the compiler requires an arm to be a run"));
        Ok(Self { lab, name, session, identity, job, gated })
    }

    fn run(&mut self) -> Result<(JobAnswer, Rates)> {
        let name = self.name;
        let stopped = |stop: Stop| failure(&rules::stopped(name, &stop));
        let (answer, timeline) = self.session.run(&self.job).map_err(stopped)?;
        Asked::of(&self.lab.plan, name)
            .and_then(|asked| rules::complete(&asked, &self.identity.hello, &answer))
            .map_err(|why| failure(&why))?;
        let gated = self.gated.iter().flat_map(|gated| &gated.completions);
        for (timed, gated) in answer.completions.iter().zip(gated) {
            let why =
                format!("a timed run of `{name}` left its gated tokens in request {}", timed.index);
            ensure!(timed.output_ids == gated.output_ids, Problem::failed(why));
        }
        let times = timeline.requests(self.job.requests.len(), self.job.concurrency);
        let rates = Rates::of(&answer.completions, &times.map_err(Problem::failed)?);
        Ok((answer, rates))
    }
}
