//! Times the arms of an A/B run, by the verifier's clock.

use anyhow::{Error, Result, ensure};
use proofmark_protocol::{Device, Job, Problem};
use serde::Serialize;

use crate::evidence::{Identity, JobAnswer, Stop};
use crate::lab::Lab;
use crate::plan::Bench;
use crate::receipt::Receipt;
use crate::rules::{self, Finding};
use crate::session::{Session, Timing};
use crate::spec::differences;
use crate::statistics::{Conclusion, Interval, conclude, median};

const DIAGNOSTIC_RUNS: usize = 3;

/// Of one run, or the medians of several.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Rates {
    /// Output tokens over the time from dispatch to the last end.
    pub aggregate_tok_s: f64,
    /// The median over requests, of their tokens after the first over the time that those took.
    pub decode_tok_s: f64,
    /// From dispatch to the earliest first token.
    pub first_token_ms: f64,
}

#[derive(Serialize)]
pub struct Comparison {
    pub conclusion: Conclusion,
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
pub fn compare(lab: &Lab, bench: &Bench, receipt: &Receipt) -> Result<([Rates; 2], Comparison)> {
    let start = |name| Arm::start(lab, name, Some(receipt));
    let mut arms = [start(&bench.baseline)?, start(&bench.baseline)?, start(&bench.candidate)?];
    let [a, b] = [1, 2].map(|arm| &arms[arm].identity.hello.settings);
    let differing = differences(a, b);
    let why = format!("the arms resolved to differ in {differing:?}, not in {:?}", bench.switches);
    ensure!(differing == bench.switches.iter().collect(), Problem::failed(why));

    let mut runs = [(); 3].map(|()| Vec::new());
    // Round 0 warms up. Rounds then alternate in direction, with the baseline always in the middle.
    for round in 0..=bench.pairs {
        eprintln!("{}: {} round {round} of {}", lab.plan.spec, bench.id, bench.pairs);
        let mut counts = [0; 3];
        for arm in if round % 2 == 0 { [0, 1, 2] } else { [2, 1, 0] } {
            let (answer, rates) = arms[arm].run()?;
            counts[arm] = answer.summary.count(&bench.counter);
            runs[arm].extend((round > 0).then_some(rates));
        }
        let why = format!(
            "the switch had no effect: `{}` was {} and {}",
            bench.counter, counts[1], counts[2]
        );
        ensure!((counts[1] == 0) != (counts[2] == 0), Problem::failed(why));
    }
    let over_baseline = |arm: usize| {
        let ratios = runs[arm]
            .iter()
            .zip(&runs[1])
            .map(|(run, base)| run.aggregate_tok_s / base.aggregate_tok_s);
        Interval::of(&Vec::from_iter(ratios)).expect("the compiler requires enough pairs")
    };
    let (control, gain) = (over_baseline(0), over_baseline(2));
    let rates = [Rates::medians(&runs[1]), Rates::medians(&runs[2])];
    Ok((rates, Comparison { conclusion: conclude(&gain, &control), gain, control, runs }))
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
    name: &'a str,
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
    fn start(lab: &'a Lab, name: &'a str, receipt: Option<&'a Receipt>) -> Result<Self> {
        let (engine, trial) = (lab.project.engine()?, &lab.plan.trials[name]);
        let refuse = |finding: Finding| match receipt {
            Some(_) => locked(lab, &finding.detail()),
            None => failure(&finding).into(),
        };
        let mut session = Session::start(&mut lab.command(trial, &engine), lab.timeout())?;
        let identity =
            lab.identify(session.hello().map_err(|stop| refuse(rules::stopped(name, &stop)))?)?;
        rules::identity(&lab.plan, name, &lab.series(&engine), &identity).map_err(refuse)?;
        let mut gated = None;
        if let Some(receipt) = receipt {
            let (statement, hello) = (receipt.statement(), &identity.hello);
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
        let (answer, timing) = self.session.run(&self.job).map_err(stopped)?;
        rules::complete(&self.lab.plan, name, &self.identity.hello, &answer)
            .map_err(|why| failure(&why))?;
        let gated = self.gated.iter().flat_map(|gated| &gated.completions);
        for (timed, gated) in answer.completions.iter().zip(gated) {
            let why =
                format!("a timed run of `{name}` left its gated tokens in request {}", timed.index);
            ensure!(timed.output_ids == gated.output_ids, Problem::failed(why));
        }
        let counts: Vec<usize> = answer.completions.iter().map(|c| c.output_ids.len()).collect();
        Ok((answer, Rates::of(&counts, &timing)))
    }
}

impl Rates {
    fn of(tokens: &[usize], timing: &Timing) -> Self {
        let seconds = timing.requests.iter().map(|times| times.map(|time| time.as_secs_f64()));
        let decoding = tokens.iter().zip(seconds.clone()).filter(|(count, _)| **count > 1);
        let decode = decoding.map(|(count, [first, end])| (count - 1) as f64 / (end - first));
        let last_end = seconds.clone().map(|[_, end]| end).fold(0.0, f64::max);
        Self {
            aggregate_tok_s: tokens.iter().sum::<usize>() as f64 / last_end,
            decode_tok_s: median(&Vec::from_iter(decode)),
            first_token_ms: 1e3 * seconds.map(|[first, _]| first).fold(f64::INFINITY, f64::min),
        }
    }

    fn medians(runs: &[Self]) -> Self {
        let of = |figure: fn(&Self) -> f64| median(&Vec::from_iter(runs.iter().map(figure)));
        Self {
            aggregate_tok_s: of(|run| run.aggregate_tok_s),
            decode_tok_s: of(|run| run.decode_tok_s),
            first_token_ms: of(|run| run.first_token_ms),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn rates_follow_their_definitions() {
        let requests =
            [[1, 3], [2, 4], [4, 5], [5, 5]].map(|times| times.map(Duration::from_secs)).to_vec();
        let rates = Rates::of(&[21, 41, 37, 1], &Timing { requests });
        assert_eq!(
            rates,
            Rates { aggregate_tok_s: 20.0, decode_tok_s: 20.0, first_token_ms: 1000.0 }
        );
    }
}
