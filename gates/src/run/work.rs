//! What a trial asks of an engine that has started.

use proofmark_oracles::TOP;
use proofmark_protocol::{Hello, Job, Problem, capability};

use super::lab::Lab;
use super::session::Session;
use crate::evidence::{Answer, Stop};
use crate::judge::rules::op_cases;
use crate::plan::{JobPlan, Trial, Workload};

impl Lab<'_> {
    pub(super) fn work(
        &self,
        session: &mut Session,
        trial: &Trial,
        hello: &Hello,
    ) -> Result<Answer, Stop> {
        let job = trial.load().map(|load| self.observed_job(load, trial, hello));
        let asks = |asked: fn(&Job) -> bool| job.as_ref().is_some_and(asked);
        for (asked, needed) in [
            (job.is_none(), capability::OPS),
            (asks(|job| job.digests), capability::LOGIT_DIGESTS),
            (asks(|job| job.requests[0].forced_ids.is_some()), capability::TEACHER_FORCING),
            (asks(|job| job.state), capability::STEP_STATE),
            (asks(|job| !job.events.is_empty()), capability::EVENTS),
        ] {
            if asked && !hello.capabilities.contains(needed) {
                return Err(Stop::Reported(Problem::lacks(
                    needed,
                    "its handshake does not list it",
                )));
            }
        }
        let answer = match job {
            Some(job) => Answer::Job(session.run(&job)?.0),
            None => {
                let cases = op_cases(&hello.model.shape).into_iter();
                Answer::Ops(
                    cases
                        .map(|call| session.op(&call).map(|out| (call, out)))
                        .collect::<Result<_, _>>()?,
                )
            }
        };
        session.close()?;
        Ok(answer)
    }

    /// The job as a user would send it.
    pub fn plain_job(&self, load: &JobPlan) -> Job {
        let Workload { requests, events, .. } = self.plan.workloads[&load.workload].clone();
        Job { requests, events, concurrency: load.concurrency, ignore_eos: true, ..Job::default() }
    }

    fn observed_job(&self, load: &JobPlan, trial: &Trial, hello: &Hello) -> Job {
        let mut job = self.plain_job(load);
        let Some(oracle) = &load.oracle else {
            let digests =
                trial.is_direct() || hello.capabilities.contains(capability::LOGIT_DIGESTS);
            return Job { digests, state: load.state, ..job };
        };
        let truth = &self.oracles[oracle].pin.truth;
        let mut probes = truth.top_ids.chunks(TOP).map(<[u32]>::to_vec);
        for (request, sequence) in job.requests.iter_mut().zip(&truth.sequences) {
            request.forced_ids = (!load.free).then(|| sequence.output_ids.clone());
            request.probe_ids = probes.by_ref().take(sequence.output_ids.len()).collect();
        }
        job
    }
}
