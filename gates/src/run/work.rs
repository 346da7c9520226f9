//! What a trial asks of an engine that has started.

use std::collections::BTreeMap;

use proofmark_oracles::TOP;
use proofmark_protocol::{Hello, Job, Problem, capability};

use super::lab::Lab;
use super::session::Session;
use super::taps;
use crate::evidence::{Answer, JobAnswer, Observations, Stop, TilingCase};
use crate::judge::rules::{op_cases, reference_draw, scored_tokens, tiling_case};
use crate::plan::is_sampled;
use crate::plan::{JobPlan, Role, Taps, Trial, TrialId, Witness, Work, Workload};

impl Lab<'_> {
    pub(super) fn work(
        &self,
        session: &mut Session,
        id: &TrialId,
        hello: &Hello,
        earlier: &Observations,
    ) -> Result<Answer, Stop> {
        let trial = &self.plan.trials[id];
        if let Work::Cases(cases) = &trial.work {
            return self.cases(session, trial, cases, hello);
        }
        let job =
            trial.load().map(|load| self.observed_job(load, id, hello, earlier)).transpose()?;
        if let Some(load) = trial.load() {
            for _ in 0..load.warm_ups.map_or(0, usize::from) {
                session.run(&self.plain_job(load))?;
            }
        }
        let is_retraced = trial.load().is_some_and(|load| load.retraces.is_some());
        let mut answer = match job {
            Some(job) if is_retraced && job.requests.iter().any(is_sampled) => {
                Answer::Job(with_draws(session, hello, &job)?)
            }
            Some(job) => Answer::Job(match trial.load().and_then(|load| load.taps.as_ref()) {
                Some(Taps::Measured(python)) => {
                    self.measured_job(session, trial, hello, &job, python)?
                }
                Some(Taps::Counted) => taps::run(session, hello, &job, &mut ())?.0,
                None => session.run(&job)?.0,
            }),
            None => operations(session, hello)?,
        };
        session.close()?;
        if let Answer::Job(answer) = &mut answer {
            let counters = &mut answer.summary.counters;
            counters.extend(session.final_log_counts());
            // A control must repeat this answer, and a metric or a log need not repeat its count.
            for witness in self.plan.witnesses(id) {
                if !matches!(witness, Witness::Counter(_)) {
                    counters.entry(witness.to_string()).and_modify(|it| *it = u64::from(*it > 0));
                }
            }
        }
        Ok(answer)
    }

    /// Whether only a stream of tokens can show how many requests the engine runs at once.
    pub fn needs_stream(&self, trial: &Trial, hello: &Hello) -> bool {
        !self.plan.engine(trial).reports_steps()
            && hello.capabilities.contains(capability::TOKEN_STREAM)
    }

    /// The job as a user would send it.
    pub fn plain_job(&self, load: &JobPlan) -> Job {
        let Workload { requests, events, .. } = self.plan.workloads[&load.workload].clone();
        Job { requests, events, concurrency: load.concurrency, ignore_eos: true, ..Job::default() }
    }

    fn observed_job(
        &self,
        load: &JobPlan,
        id: &TrialId,
        hello: &Hello,
        earlier: &Observations,
    ) -> Result<Job, Stop> {
        let trial = &self.plan.trials[id];
        let mut job = Job { stream: self.needs_stream(trial, hello), ..self.plain_job(load) };
        if let Some(free) = &load.retraces {
            let answer = earlier
                .job(free)
                .ok_or_else(|| Stop::Crashed(format!("`{free}` gave no tokens")))?;
            for (request, completion) in job.requests.iter_mut().zip(&answer.completions) {
                let mut tokens = completion.output_ids.clone();
                // A request that is cancelled must still be running when its event comes.
                tokens.resize(request.max_tokens.unwrap_or(tokens.len()), 0);
                request.probe_ids = tokens.iter().map(|token| vec![*token]).collect();
                request.forced_ids = Some(tokens);
            }
        } else if let Some(oracle) = &load.oracle {
            let truth = &self.oracles[oracle].pin.truth;
            let mut probes = truth.top_ids.chunks(TOP).map(<[u32]>::to_vec);
            for (request, sequence) in job.requests.iter_mut().zip(&truth.sequences) {
                request.forced_ids = (!load.free).then(|| sequence.output_ids.clone());
                request.probe_ids = probes.by_ref().take(sequence.output_ids.len()).collect();
            }
            if let Role::Scoring(_) = id.role {
                let scored = scored_tokens(&self.judge(), id)
                    .map_err(|finding| Stop::Reported(Problem::absent(finding.detail())))?;
                for (request, tokens) in job.requests.iter_mut().zip(scored) {
                    request.probe_ids.truncate(tokens.len());
                    request.forced_ids = Some(tokens.into());
                }
            }
        } else {
            job.digests = hello.capabilities.contains(capability::LOGIT_DIGESTS);
            job.state = load.state;
        }
        Ok(job)
    }
}

/// Runs a retraced job, and puts each row of logits that sampled through the reference sampler.
fn with_draws(session: &mut Session, hello: &Hello, job: &Job) -> Result<JobAnswer, Stop> {
    if !hello.capabilities.contains(capability::LOGITS) {
        return Err(Stop::Reported(Problem::absent(
            "sampled tokens cannot be checked without the capability `logits`: add it to the engine, or use a greedy workload",
        )));
    }
    let mut draws: BTreeMap<usize, Vec<_>> = BTreeMap::new();
    let answer = session.run_with_logits(job, |index, logits| {
        let Some(request) = job.requests.get(index).filter(|request| is_sampled(request)) else {
            return;
        };
        let made = draws.entry(index).or_default();
        let position = made.len();
        let drawn = request.forced_ids.as_ref().and_then(|tokens| tokens.get(position));
        made.push(reference_draw(request, position, logits, drawn.copied().unwrap_or(0)));
    })?;
    Ok(JobAnswer { draws, ..answer })
}

fn operations(session: &mut Session, hello: &Hello) -> Result<Answer, Stop> {
    // The judge refuses a shape that has no cases.
    let calls = op_cases(&hello.model.shape).unwrap_or_default().into_iter();
    let cases = calls.map(|call| session.op(&call).map(|outputs| (call, outputs)));
    let cases = cases.collect::<Result<_, _>>()?;
    if !hello.capabilities.contains(capability::TILINGS) {
        return Ok(Answer::Ops(cases));
    }
    let mut tilings = Vec::new();
    for (index, listed) in session.tilings()?.into_iter().enumerate() {
        let run = tiling_case(&listed, index);
        let run = run.map(|excerpt| session.excerpt(&excerpt).map(|found| (excerpt, found)));
        tilings.push(TilingCase { listed, run: run.transpose()? });
    }
    Ok(Answer::TiledOps { cases, tilings })
}
