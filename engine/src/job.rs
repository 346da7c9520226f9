//! A job: a closed loop over a list of requests, with the events of a scenario.

use std::collections::VecDeque;

use proofmark_protocol::{Action, FinishReason, Job, Phase, Problem, Reply, Step, Summary};

use crate::engine::{Emit, Engine};
use crate::request::{Accepted, OutputOptions};
use crate::{Result, backend};

impl Engine {
    /// Checks every request before it starts any. With `logits`, each token's row of them is sent.
    pub fn run(&mut self, mut job: Job, logits: bool, emit: Emit) -> Result<Summary> {
        let output_options = OutputOptions {
            ignore_eos: job.ignore_eos,
            digests: job.digests,
            logits,
            ..OutputOptions::default()
        };
        let accept = |(index, request)| {
            (self.processor.accept(index, request, output_options))
                .map_err(|why| Problem::bad_input(format!("request {index}: {why}")))
        };
        let queue = job.requests.drain(..).enumerate().map(accept).collect::<Result<_>>()?;
        self.run_accepted(queue, job, emit)
    }

    /// Runs a job with its logits, and sends each row's taps too. It leaves nothing of them behind.
    pub fn run_tapped(&mut self, job: Job, emit: Emit) -> Result<Summary> {
        self.runner.start_taps()?;
        self.tapped_passes = Some(0);
        let summary = self.run(job, true, emit);
        self.tapped_passes = None;
        let stopped = self.runner.stop_taps();
        summary.and_then(|summary| stopped.map(|()| summary))
    }

    /// Runs the sequences of `queue` in place of the job's own requests.
    pub fn run_accepted(
        &mut self,
        mut queue: VecDeque<Accepted>,
        job: Job,
        emit: Emit,
    ) -> Result<Summary> {
        if !(1..=self.slots).contains(&job.concurrency) {
            return Err(Problem::bad_input(format!(
                "the concurrency is {}, and must be from 1 to the {} slots (--slots)",
                job.concurrency, self.slots
            )));
        }
        let mut steps = Vec::with_capacity(queue.iter().map(|s| s.payload.max_tokens).sum());
        // The first wave arrives as one, in the order that the job chose.
        queue.iter_mut().take(job.concurrency).for_each(|sequence| sequence.may_overtake = false);
        // So a warm-up or a repeat gains nothing from the jobs before it.
        self.scheduler.forget_prefixes();
        if self.tapped_passes.is_some() {
            queue.iter_mut().for_each(|sequence| sequence.prefix.is_never_reused = true);
        }
        let mut events = job.events.into_iter().peekable();
        if job.state {
            self.runner.resident.cache.fill(self.runner.backend.as_mut(), backend::POISON)?;
        }
        loop {
            let finished = self.scheduler.live() + queue.len() == 0;
            if let Some(event) = events.next_if(|event| finished || event.step <= steps.len()) {
                self.act(event.action, &mut queue, emit)?;
                continue;
            }
            if finished {
                let mut counters = self.runner.take_counters();
                counters.extend(self.scheduler.take_counters().map(|(name, it)| (name.into(), it)));
                return Ok(Summary { counters, steps });
            }
            let vacant = queue.len().min(job.concurrency - self.scheduler.live());
            queue.drain(..vacant).for_each(|sequence| self.scheduler.submit(sequence));
            self.step(job.stream, emit)?;
            if self.scheduler.batch.phase == Phase::Decode {
                let live = self.runner.live_rows;
                let state = job.state.then(|| self.runner.state()).transpose()?;
                steps.push(Step { live, padded: self.runner.extent.rows, state });
            }
        }
    }

    fn act(&mut self, action: Action, queue: &mut VecDeque<Accepted>, emit: Emit) -> Result<()> {
        match action {
            Action::Cancel(index) => {
                let queued = queue.iter().position(|it| it.payload.completion.index == index);
                let sequence =
                    queued.and_then(|at| queue.remove(at)).or_else(|| self.cancel(index));
                sequence.map_or(Ok(()), |sequence| {
                    emit(Reply::Completion(self.complete(sequence, FinishReason::Cancelled)?))
                })
            }
            Action::GrowCache(blocks) => {
                self.scheduler.add_blocks(blocks.into());
                self.runner.grow_cache(blocks.into())
            }
            Action::DropGraphs => self.runner.drop_graphs(),
            Action::Relaunch => self.runner.relaunch(),
            _ => Err(Problem::bad_input(format!("this engine does not know the event {action:?}"))),
        }
    }
}
