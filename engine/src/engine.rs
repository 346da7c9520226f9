//! The one path that every request takes: prepare a batch, run it, accept the picked tokens.

use std::sync::Arc;

use proofmark_protocol::{
    Completion, FinishReason, Floats, Hello, Problem, Reply, Tap, VERSION, capability,
};
use rayon::prelude::*;

use crate::batch::Output;
use crate::checkpoint::Checkpoint;
use crate::request::{Accepted, InputProcessor, RequestState};
use crate::runner::{Runner, footprint, graph_policy, inspect};
use crate::scheduler::Scheduler;
use crate::settings::{Options, Switch, settings, spelling};
use crate::{Result, backend, sampler};

pub const BUILD: &str = env!("PROOFMARK_BUILD");
const CAPABILITIES: &[&str] = &[
    capability::TEACHER_FORCING,
    capability::LOGIT_DIGESTS,
    capability::LOGITS,
    capability::TAPS,
    capability::OPS,
    capability::DECODE_GRAPH,
    capability::STEP_STATE,
    capability::EVENTS,
    capability::TOKEN_STREAM,
    capability::SAMPLING,
    capability::FP8_KV,
    capability::QWEN35,
    capability::QWEN2,
    capability::MISTRAL,
    capability::EXPERTS,
    capability::GGUF,
    capability::GGUF_TYPES,
    capability::SERVE,
    capability::PREFIX_CACHE,
    capability::REASONING,
];

pub struct Engine {
    pub hello: Hello,
    pub runner: Runner,
    pub scheduler: Scheduler<RequestState>,
    pub processor: Arc<InputProcessor>,
    pub slots: usize,
    /// The tokens of the last step, with the indices of their requests.
    pub new_tokens: Vec<(usize, Token)>,
    /// During a tapped job, this counts its passes.
    pub tapped_passes: Option<usize>,
}

pub type Emit<'a> = &'a mut dyn FnMut(Reply) -> Result<()>;

#[derive(Default)]
pub struct Token {
    pub id: u32,
    pub logprob: f32,
    /// The request says how many of the likeliest tokens are listed, with their log-probabilities.
    pub likeliest: Vec<(u32, f32)>,
    /// Where it stands in its sequence, whose prompt counts too.
    pub position: usize,
    /// How many of its prompt's tokens the prefix cache gave.
    pub cached_tokens: usize,
}

impl Token {
    /// Describes the token `id` by an output of the last pass.
    fn of(runner: &Runner, output: usize, sequence: &Accepted, id: u32, position: usize) -> Self {
        let picked = runner.picks[output];
        let count = sequence.payload.output_options.likeliest;
        let listed = (count > 0).then(|| sampler::largest(runner.logits(output), count));
        let likeliest = listed.into_iter().flatten().map(|(id, logit)| (id, picked.logprob(logit)));
        Self {
            id,
            logprob: picked.logprob(picked.forced_logit),
            likeliest: likeliest.collect(),
            position,
            cached_tokens: sequence.prefix.cached_tokens,
        }
    }
}

impl Engine {
    pub fn start(options: &Options) -> Result<(Self, Checkpoint)> {
        let kv_dtype = options.kv_dtype()?;
        let backend = backend::open(options)?;
        let mut limits = options.limits(&backend.device().architecture);
        let mut checkpoint = Checkpoint::open(&options.model, &options.revision)?;
        let tokenizer = checkpoint.tokenizer(options.tokenizer.as_deref())?;
        if options.kv_tokens.is_none() {
            limits.blocks =
                footprint::roomy_blocks(&*backend, &checkpoint, limits, options.contexts)?;
        }
        let use_graphs = graph_policy::uses_graphs(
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
            ("version", env!("CARGO_PKG_VERSION").into()),
            ("slots", limits.slots.to_string()),
            ("kv-tokens", limits.kv_tokens().to_string()),
            ("prefix-cache", spelling(if limits.prefix_cache { Switch::On } else { Switch::Off })),
            ("prefill-chunk", limits.prefill_chunk.to_string()),
        ]));
        let tokenizer_config = checkpoint.tokenizer_config.iter().map(ToString::to_string);
        resolved.extend(tokenizer_config.map(|digest| ("tokenizer-config.sha256".into(), digest)));
        let processor = Arc::new(InputProcessor {
            tokenizer,
            vocab: checkpoint.config.shape.vocab,
            model_context: checkpoint.config.context,
            context: runner.resident.context,
        });
        let has_tilings = runner.backend.device().site != proofmark_protocol::Site::Cpu;
        let capabilities = CAPABILITIES.iter().chain(has_tilings.then_some(&capability::TILINGS));
        let hello = Hello {
            protocol: VERSION,
            engine: concat!("proofmark-engine ", env!("CARGO_PKG_VERSION")).into(),
            build: BUILD.to_owned().try_into().map_err(Problem::failed)?,
            capabilities: capabilities.map(|&name| name.into()).collect(),
            settings: resolved,
            device: runner.backend.device(),
            model: checkpoint.info.clone(),
        };
        let scheduler = Scheduler::new(limits, runner.resident.cache.has_states());
        let slots = limits.slots;
        let new_tokens = Vec::new();
        Ok((
            Self { hello, runner, scheduler, processor, slots, new_tokens, tapped_passes: None },
            checkpoint,
        ))
    }

    /// Takes a request out, if it has been submitted and has not ended.
    pub fn cancel(&mut self, index: usize) -> Option<Accepted> {
        self.scheduler.cancel(|state| state.completion.index == index)
    }

    /// Runs one pass, which needs a live request. With `stream`, every token is announced.
    pub fn step(&mut self, stream: bool, emit: Emit) -> Result<()> {
        self.scheduler.prepare(&mut self.runner)?;
        self.runner.run(&self.scheduler.batch)?;
        self.new_tokens.clear();
        self.score_prompts()?;
        self.read_wanted_logits()?;
        self.process_logits();
        self.send_taps(emit)?;
        if stream {
            let producers = self.scheduler.producers.iter().map(|at| &self.scheduler.running[*at]);
            let later = producers.filter(|sequence| sequence.generated() > 0);
            let indices = Vec::from_iter(later.map(|sequence| sequence.payload.completion.index));
            if !indices.is_empty() {
                emit(Reply::Tokens { indices })?;
            }
        }
        // This goes backwards, since retiring a sequence moves those after it.
        for output in (0..self.scheduler.producers.len()).rev() {
            let index = self.scheduler.producers[output];
            let sequence = &mut self.scheduler.running[index];
            let is_first = sequence.generated() == 0;
            let finish = accept_token(&self.runner, output, sequence, &mut self.new_tokens);
            if is_first && sequence.generated() == 1 {
                emit(Reply::FirstToken { index: sequence.payload.completion.index })?;
            }
            if sequence.payload.output_options.logits {
                let values = Floats(self.runner.logits(output).to_vec());
                emit(Reply::Logits { index: sequence.payload.completion.index, values })?;
            }
            if let Some(reason) = finish {
                let sequence = self.scheduler.retire(index);
                emit(Reply::Completion(self.complete(sequence, reason)?))?;
            }
        }
        Ok(())
    }

    /// Reports the prompt tokens that follow this pass's rows, for the requests that ask. The head
    /// takes those rows a few at a time, and then the pass's own outputs again.
    fn score_prompts(&mut self) -> Result<()> {
        let Self { scheduler, runner, new_tokens, .. } = self;
        let scored = scheduler.rows().zip(0..).filter_map(|((sequence, position), row)| {
            let next = position + 1;
            let is_scored = sequence.payload.output_options.scores_prompt;
            (is_scored && next < sequence.prompt_length).then(|| {
                (Output { forced: sequence.tokens[next], ..Output::greedy(row) }, sequence, next)
            })
        });
        let scored = Vec::from_iter(scored);
        for group in scored.chunks(runner.most_outputs()) {
            runner.run_head(&Vec::from_iter(group.iter().map(|(output, ..)| *output)))?;
            runner.read_logits(0..group.len())?;
            for (index, (output, sequence, position)) in group.iter().enumerate() {
                let token = Token::of(runner, index, sequence, output.forced, *position);
                new_tokens.push((sequence.payload.completion.index, token));
            }
        }
        if scored.is_empty() { Ok(()) } else { runner.run_head(&scheduler.batch.outputs) }
    }

    /// Replaces the pick of each request that has a logits processor. Its log-probability stays the model's own.
    fn process_logits(&mut self) {
        let Scheduler { producers, running, .. } = &mut self.scheduler;
        if producers.iter().all(|at| running[*at].payload.logits_processor.is_none()) {
            return;
        }
        let sequences = running.iter_mut().enumerate().filter(|(at, _)| producers.contains(at));
        let rows = Vec::from_iter(sequences.zip(self.runner.picks_with_logits()));
        rows.into_par_iter().for_each(|((_, sequence), (picked, logits))| {
            let RequestState { logits_processor, finish, completion, .. } = &mut sequence.payload;
            let Some(processor) = logits_processor.as_mut().filter(|_| picked.mass.is_finite())
            else {
                return;
            };
            match processor.choose(logits, &sequence.tokens, sequence.prompt_length) {
                Ok(chosen) => {
                    picked.top = chosen.token;
                    picked.forced_logit = logits[chosen.token as usize];
                    *finish = chosen.ends_grammar.then_some(FinishReason::Stop);
                }
                Err(why) => {
                    completion.error = Some(why);
                    *finish = Some(FinishReason::Error);
                }
            }
        });
    }

    /// Reads logits back in one copy, however many requests want theirs.
    fn read_wanted_logits(&mut self) -> Result<()> {
        let Scheduler { producers, running, .. } = &self.scheduler;
        let wants = |at: &usize| running[*at].payload.wants_logits();
        match producers.iter().position(wants).zip(producers.iter().rposition(wants)) {
            Some((first, last)) => self.runner.read_logits(first..last + 1),
            None => Ok(()),
        }
    }

    fn send_taps(&mut self, emit: Emit) -> Result<()> {
        let Some(pass) = self.tapped_passes else { return Ok(()) };
        self.tapped_passes = Some(pass + 1);
        for (row, (sequence, position)) in self.scheduler.rows().enumerate() {
            let index = sequence.payload.completion.index;
            let values = Floats(self.runner.read_taps(row)?);
            emit(Reply::Tap(Tap { index, position, pass, values }))?;
        }
        Ok(())
    }

    pub fn complete(&self, sequence: Accepted, reason: FinishReason) -> Result<Completion> {
        let mut prompt_ids = sequence.tokens;
        let output_ids = prompt_ids.split_off(sequence.prompt_length);
        let text = self.processor.text(&output_ids)?;
        let completion = sequence.payload.completion;
        Ok(Completion { prompt_ids, output_ids, text, finish_reason: reason, ..completion })
    }
}

/// Appends the token of one output to its sequence, and says whether that ends it.
fn accept_token(
    runner: &Runner,
    output: usize,
    sequence: &mut Accepted,
    new_tokens: &mut Vec<(usize, Token)>,
) -> Option<FinishReason> {
    let picked = runner.picks[output];
    let position = sequence.generated();
    let forced = sequence.forced.get(position);
    let token = *forced.unwrap_or(&picked.top);
    let described = Token::of(runner, output, sequence, token, sequence.tokens.len());
    let logprob = described.logprob;
    let RequestState { max_tokens, probe_ids, output_options, completion, finish, .. } =
        &mut sequence.payload;
    if *finish == Some(FinishReason::Error) {
        return *finish;
    } else if !logprob.is_finite() {
        completion.error = Some(format!(
            "the logits of output position {position} are not finite: check the weights for NaN"
        ));
        return Some(FinishReason::Error);
    }
    sequence.tokens.push(token);
    completion.logprobs.push(logprob);

    let logits = || runner.logits(output);
    if let Some(ids) = probe_ids.get(position) {
        completion.top_ids.push(picked.top);
        completion.probes.0.extend(ids.iter().map(|id| picked.logprob(logits()[*id as usize])));
    }
    if output_options.digests {
        completion.digests.push(inspect::digest(bytemuck::cast_slice(logits())));
        completion.batches.push([runner.live_rows, runner.extent.rows]);
    }
    new_tokens.push((completion.index, described));

    let may_stop = !output_options.ignore_eos && forced.is_none();
    if may_stop && runner.resident.model.config.stop_tokens.contains(&token) {
        return Some(FinishReason::Stop);
    }
    finish.or((position + 1 == *max_tokens).then_some(FinishReason::Length))
}
