//! Runs one of a plan's trials again, with taps.

use anyhow::{Context, Error, Result};
use proofmark_mutations::ACTIVE_VARIABLE;
use proofmark_protocol::{Hello, Job, Problem, capability};

use crate::evidence::layers::Span;
use crate::evidence::{JobAnswer, Stop};
use crate::judge::rules::{self, Asked, Cause, Finding};
use crate::plan::{Trial, TrialId};
use crate::run::lab::{Lab, Subject};
use crate::run::session::Session;
use crate::run::taps::{self, Sink};
use crate::system::progress::Heartbeat;

pub struct Tapped {
    pub hello: Hello,
    pub job: Job,
    pub answer: JobAnswer,
    pub spans: Vec<Span>,
}

pub fn run(lab: &Lab, id: &TrialId, subject: Subject, sink: &mut dyn Sink) -> Result<Tapped> {
    let _heartbeat = Heartbeat::start(format!("tapping `{id}`"));
    let stopped = |stop: Stop| match stop {
        Stop::Reported(problem) => Error::new(problem).context(format!("cannot tap `{id}`")),
        stop => error(rules::stopped(id, &stop)),
    };
    // A server cannot be tapped, but its engine takes the same path through the protocol.
    let trial = Trial { served: false, ..lab.plan.trials[id].clone() };
    let mut command = lab.command(&trial, subject.binary)?;
    command.env(ACTIVE_VARIABLE, subject.mutant.unwrap_or_default());
    let mut session = Session::start(&mut command, lab.timeout())?;
    let hello = session.hello().map_err(stopped)?;
    let identity = lab.identify(&trial, &session, hello.clone())?;
    rules::identity(&lab.plan, id, &lab.observations(subject.binary), &identity).map_err(error)?;
    let job = job(lab, &trial, &hello)?;
    let (answer, spans) = taps::run(&mut session, &hello, &job, sink).map_err(stopped)?;
    session.close().map_err(stopped)?;
    Asked::of(&lab.plan, id).and_then(|asked| rules::requests(&asked, &answer)).map_err(error)?;
    Ok(Tapped { hello, job, answer, spans })
}

/// The tokens are the pin's if the trial forces them. Any tokens will do, so a missing pin is no bar.
fn job(lab: &Lab, trial: &Trial, hello: &Hello) -> Result<Job> {
    let load = trial.load().context("only a run of requests can be tapped")?;
    let mut job = Job { state: load.state, ..lab.plain_job(load) };
    let can_force = !load.free && hello.capabilities.contains(capability::TEACHER_FORCING);
    if let Some(oracle) = load.oracle.as_ref().filter(|_| can_force)
        && let Ok(pinned) = rules::usable(&lab.judge(), oracle, &load.workload)
    {
        for (request, sequence) in job.requests.iter_mut().zip(&pinned.pin.truth.sequences) {
            request.forced_ids = Some(sequence.output_ids.clone());
        }
    }
    Ok(job)
}

/// Exit code 1 means a fault of the engine's, so a failed guard does not have it.
fn error(finding: Finding) -> Error {
    Error::new(match finding {
        Finding::Broken(Cause::Guard, why) => Problem::bad_input(why),
        Finding::Broken(_, why) => Problem::failed(why),
        other => Problem::absent(other.detail()),
    })
}
