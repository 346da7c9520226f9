//! The one path that every request takes: prepare a batch, run it, accept the picked tokens.

use std::collections::VecDeque;

use proofmark_protocol::{
    Action, Completion, FinishReason, Hello, Job, Phase, Problem, Reply, Step, Summary, VERSION,
    capability,
};

use crate::checkpoint::Checkpoint;
use crate::request::{Intake, Progress};
use crate::runner::Runner;
use crate::scheduler::{Scheduler, Sequence};
use crate::settings::{Options, Switch, settings, spelling};
use crate::{Result, admission, backend, inspect};

pub const BUILD: &str = env!("PROOFMARK_BUILD");
const CAPABILITIES: &[&str] = &[
    capability::TEACHER_FORCING,
    capability::LOGIT_DIGESTS,
    capability::OPS,
    capability::DECODE_GRAPH,
    capability::STEP_STATE,
    capability::EVENTS,
    capability::TOKEN_STREAM,
    capability::SAMPLING,
    capability::FP8_KV,
    capability::QWEN35,
    capability::GGUF,
];

pub struct Engine {
    pub hello: Hello,
    pub runner: Runner,
    scheduler: Scheduler<Progress>,
    intake: Intake,
    slots: usize,
}

type Emit<'a> = &'a mut dyn FnMut(Reply) -> Result<()>;

/// The parts of a job that apply to each token.
#[derive(Clone, Copy)]
struct Rules {
    ignore_eos: bool,
    digests: bool,
    stream: bool,
}

impl Engine {
    pub fn start(options: &Options) -> Result<Self> {
        let (limits, kv_dtype) = (options.limits(), options.kv_dtype()?);
        let backend = backend::open(options)?;
        let mut checkpoint = Checkpoint::open(&options.model, &options.revision)?;
        let tokenizer = checkpoint.tokenizer(options.tokenizer.as_deref())?;
        let use_graphs = admission::admits(
            options.graph,
            &options.graph_allow,
            &backend.device(),
            checkpoint.config.family,
        );
        let runner = Runner::new(backend, &checkpoint, limits, use_graphs, options.sampler)?;
        let mut resolved = runner.backend.settings();
        resolved.append(&mut settings([
            ("graph", spelling(if use_graphs { Switch::On } else { Switch::Off })),
            (
                "graph-allow",
                Vec::from_iter(options.graph_allow.iter().map(ToString::to_string)).join(","),
            ),
            ("precision", spelling(options.precision)),
            ("kv-dtype", format!("{kv_dtype:?}").to_lowercase()),
            ("sampler", spelling(options.sampler)),
            ("slots", limits.slots.to_string()),
            ("kv-tokens", limits.kv_tokens().to_string()),
            ("prefill-chunk", limits.prefill_chunk.to_string()),
        ]));
        let intake = Intake {
            tokenizer,
            vocab: checkpoint.config.shape.vocab,
            model_context: checkpoint.config.context,
            context: runner.resident.context,
        };
        let hello = Hello {
            protocol: VERSION,
            engine: concat!("proofmark-engine ", env!("CARGO_PKG_VERSION")).into(),
            build: BUILD.to_owned().try_into().map_err(Problem::failed)?,
            capabilities: CAPABILITIES.iter().map(|&name| name.into()).collect(),
            settings: resolved,
            device: runner.backend.device(),
            model: checkpoint.info,
        };
        Ok(Self { hello, runner, scheduler: Scheduler::new(limits), intake, slots: limits.slots })
    }

    /// Checks every request before it starts any.
    pub fn run(&mut self, job: Job, emit: Emit) -> Result<Summary> {
        if !(1..=self.slots).contains(&job.concurrency) {
            return Err(Problem::bad_input(format!(
                "the concurrency is {}, and must be from 1 to the {} slots (--slots)",
                job.concurrency, self.slots
            )));
        }
        let rules = Rules { ignore_eos: job.ignore_eos, digests: job.digests, stream: job.stream };
        let mut queue = (job.requests.into_iter().enumerate())
            .map(|(index, request)| self.intake.accept(index, request))
            .collect::<Result<VecDeque<_>>>()?;
        let mut steps = Vec::with_capacity(queue.iter().map(|s| s.payload.max_tokens).sum());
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
                return Ok(Summary { counters: self.runner.take_counters(), steps });
            }
            let vacant = queue.len().min(job.concurrency - self.scheduler.live());
            queue.drain(..vacant).for_each(|sequence| self.scheduler.submit(sequence));
            self.step(rules, emit)?;
            if self.scheduler.batch.phase == Phase::Decode {
                let live = self.runner.live_rows;
                let state = job.state.then(|| self.runner.state()).transpose()?;
                steps.push(Step { live, padded: self.runner.extent.rows, state });
            }
        }
    }

    fn act(
        &mut self,
        action: Action,
        queue: &mut VecDeque<Sequence<Progress>>,
        emit: Emit,
    ) -> Result<()> {
        match action {
            Action::Cancel(index) => {
                let is_it = |progress: &Progress| progress.completion.index == index;
                let queued = queue.iter().position(|sequence| is_it(&sequence.payload));
                match queued
                    .and_then(|at| queue.remove(at))
                    .or_else(|| self.scheduler.cancel(is_it))
                {
                    Some(sequence) => {
                        emit(Reply::Completion(self.complete(sequence, FinishReason::Cancelled)?))
                    }
                    None => Ok(()),
                }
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

    fn step(&mut self, rules: Rules, emit: Emit) -> Result<()> {
        self.scheduler.prepare(&mut self.runner)?;
        self.runner.run(&self.scheduler.batch)?;
        if rules.stream {
            let producers = self.scheduler.producers.iter().map(|at| &self.scheduler.running[*at]);
            let later = producers.filter(|sequence| sequence.generated() > 0);
            let indices = Vec::from_iter(later.map(|sequence| sequence.payload.completion.index));
            if !indices.is_empty() {
                emit(Reply::Tokens { indices })?;
            }
        }
        // Backwards, since retiring a sequence moves those after it.
        for output in (0..self.scheduler.producers.len()).rev() {
            let index = self.scheduler.producers[output];
            let sequence = &mut self.scheduler.running[index];
            let is_first = sequence.generated() == 0;
            let finish = accept_token(&mut self.runner, output, sequence, rules)?;
            if is_first && sequence.generated() == 1 {
                emit(Reply::FirstToken { index: sequence.payload.completion.index })?;
            }
            if let Some(reason) = finish {
                let sequence = self.scheduler.retire(index);
                emit(Reply::Completion(self.complete(sequence, reason)?))?;
            }
        }
        Ok(())
    }

    fn complete(&self, sequence: Sequence<Progress>, reason: FinishReason) -> Result<Completion> {
        let mut prompt_ids = sequence.tokens;
        let output_ids = prompt_ids.split_off(sequence.prompt_length);
        let text = self.intake.text(&output_ids)?;
        let completion = sequence.payload.completion;
        Ok(Completion { prompt_ids, output_ids, text, finish_reason: reason, ..completion })
    }
}

/// Appends the token of one output to its sequence, and says whether that ends it.
fn accept_token(
    runner: &mut Runner,
    output: usize,
    sequence: &mut Sequence<Progress>,
    rules: Rules,
) -> Result<Option<FinishReason>> {
    let (picked, position) = (runner.picks[output], sequence.generated());
    let Progress { max_tokens, probe_ids, completion } = &mut sequence.payload;
    let forced = sequence.forced.get(position);
    let (token, logprob) = (*forced.unwrap_or(&picked.top), picked.logprob(picked.forced_logit));
    if !logprob.is_finite() {
        completion.error = Some(format!(
            "the logits of output position {position} are not finite: check the weights for NaN"
        ));
        return Ok(Some(FinishReason::Error));
    }
    sequence.tokens.push(token);
    completion.logprobs.push(logprob);

    let probes = probe_ids.get(position);
    if rules.digests || probes.is_some() {
        let logits = runner.logits(output..output + 1)?;
        if let Some(ids) = probes {
            completion.top_ids.push(picked.top);
            completion.probes.0.extend(ids.iter().map(|id| picked.logprob(logits[*id as usize])));
        }
        if rules.digests {
            completion.digests.push(inspect::digest(bytemuck::cast_slice(logits)));
            completion.batches.push([runner.live_rows, runner.extent.rows]);
        }
    }

    let may_stop = !rules.ignore_eos && forced.is_none();
    if may_stop && runner.resident.model.config.stop_tokens.contains(&token) {
        return Ok(Some(FinishReason::Stop));
    }
    Ok((position + 1 == *max_tokens).then_some(FinishReason::Length))
}
