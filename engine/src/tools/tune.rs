//! Fills a plan by timing whole passes, since how kernels overlap decides which tiling is fastest.
//!
//! The search changes one field of one product's tiling at a time, and keeps what is faster. It
//! takes no device memory besides the model's own buffers.

use std::collections::BTreeSet;

use proofmark_protocol::op::BLOCK_TOKENS;
use proofmark_protocol::{Phase, Problem};
use serde::Serialize;

use super::candidates;
use crate::Result;
use crate::backend::gpu::launch_plan::{LaunchPlan, Product, bucket};
use crate::backend::gpu::tiling::Tiling;
use crate::backend::gpu::{Gpu, fusion};
use crate::backend::{self, Backend, Memory};
use crate::batch::{Batch, Inputs, Output, Row};
use crate::checkpoint::Checkpoint;
use crate::model::Scratch;
use crate::ops::{Command, Picked};
use crate::runner::graph_policy;
use crate::runner::resident::Resident;
use crate::settings::Options;

/// A candidate must save this fraction of a pass, which is more than the timer's noise.
const LEAST_GAIN: f64 = 0.0007;
const SAMPLES: usize = 5;
/// The cache blocks that each decode row attends to.
const DECODE_BLOCKS: usize = 3;

#[derive(clap::Args)]
pub struct Search {
    /// Only this phase
    #[arg(long, value_parser = ["prefill", "decode"])]
    phase: Option<String>,
    /// Only the buckets of these batch sizes [default: all up to --slots and --prefill-chunk]
    #[arg(long, value_delimiter = ',', value_parser = clap::value_parser!(u16).range(1..))]
    rows: Vec<u16>,
    /// How often each field of each tiling is revisited
    #[arg(long, default_value_t = 2, value_parser = clap::value_parser!(u8).range(0..=8))]
    rounds: u8,
}

/// What came of one bucket.
#[derive(Serialize)]
pub struct Tuned {
    pub phase: Phase,
    pub rows: usize,
    pub candidates: usize,
    pub before_us: f64,
    pub after_us: f64,
    pub choices: Vec<(Product, Tiling)>,
    #[serde(skip)]
    pub architecture: String,
    #[serde(skip)]
    pub processors: usize,
}

pub fn tune(
    options: &Options,
    search: &Search,
    report: &mut dyn FnMut(&Tuned) -> Result<()>,
) -> Result<()> {
    let vendor = backend::vendor(options)?
        .ok_or_else(|| Problem::absent("only a GPU has a plan to tune"))?;
    // The plan's file need not exist yet.
    let gpu = &mut Gpu::open(vendor, &Options { plan: "none".into(), ..options.clone() })?;
    let device = gpu.device();
    let limits = options.limits(&device.architecture);
    let architecture = &gpu.plan.architecture.clone();
    let path = LaunchPlan::path(&options.plan, architecture)
        .ok_or_else(|| Problem::bad_input("there is nowhere to keep the plan: use --plan FILE"))?;
    let mut kept = LaunchPlan::empty(architecture).with_file(&path, true)?;
    let buckets = search.buckets(limits.slots, limits.prefill_chunk)?;
    // An unwritable file is found before the search, not after it.
    kept.save(&path)?;
    gpu.plan.tilings = LaunchPlan::open(&options.plan, architecture)?.tilings;

    let checkpoint = Checkpoint::open(&options.model, &options.revision)?;
    let family = checkpoint.config.family;
    let graphs = graph_policy::uses_graphs(options.graph, &options.graph_allow, &device, family);
    gpu.self_test(graphs)?;
    let mut resident = Resident::load(gpu, &checkpoint, limits)?;
    let most = limits.prefill_chunk.max(limits.slots);
    resident.scratch.buffers().into_iter().try_for_each(|buffer| gpu.free(buffer))?;
    resident.scratch = Scratch::new(gpu, &resident.model, most)?;
    resident.cache.fill(gpu, 0)?;
    for (phase, rows) in buckets {
        let batch = batch(phase, rows, &resident, limits.blocks)?;
        let mut inputs = Inputs::default();
        let mut commands = Vec::new();
        inputs.fill(&batch, batch.extent());
        gpu.upload(resident.inputs, inputs.bytes())?;
        resident.forward(phase, batch.extent(), &mut commands);
        let graph = graphs && phase == Phase::Decode;
        let tuned =
            TimedPass { gpu, resident: &resident, commands, graph }.descend(search.rounds)?;
        kept.tilings.extend(tuned.choices.iter().copied());
        kept.save(&path)?;
        report(&tuned)?;
    }
    eprintln!("the plan is in {}", path.display());
    Ok(())
}

impl Search {
    /// Lists each bucket, as the most rows of it that the limits allow.
    fn buckets(&self, slots: usize, chunk: usize) -> Result<Vec<(Phase, usize)>> {
        let mut buckets = Vec::new();
        for (phase, name, most) in
            [(Phase::Decode, "decode", slots), (Phase::Prefill, "prefill", chunk)]
        {
            let asked = |rows| self.rows.is_empty() || self.rows.contains(&(rows as u16));
            let all = (1..=most).filter(|&rows| asked(rows));
            let all = BTreeSet::from_iter(all.map(|rows| bucket(phase, rows).min(most)));
            if self.phase.as_ref().is_none_or(|only| only == name) {
                buckets.extend(all.into_iter().map(|rows| (phase, rows)));
            }
        }
        let none = "--rows names no batch within --slots and --prefill-chunk";
        if buckets.is_empty() { Err(Problem::bad_input(none)) } else { Ok(buckets) }
    }
}

/// A prefill batch is one prompt, and a decode batch has a sequence for each row.
fn batch(phase: Phase, count: usize, resident: &Resident, blocks: usize) -> Result<Batch> {
    let (sequences, length) = match phase {
        Phase::Prefill => (1, count),
        Phase::Decode => (count, (DECODE_BLOCKS * BLOCK_TOKENS).min(resident.context)),
    };
    let table_width = length.div_ceil(BLOCK_TOKENS);
    if sequences * table_width > blocks || length > resident.context {
        let tokens = sequences * table_width * BLOCK_TOKENS;
        let why = format!("tuning {count} rows needs --kv-tokens {tokens}, within the context");
        return Err(Problem::bad_input(why));
    }
    let row = |index: usize| {
        let (table, position) = if sequences == count { (index, length - 1) } else { (0, index) };
        let cache_row = (table * table_width * BLOCK_TOKENS + position) as u32;
        let token = (index % resident.model.config.shape.vocab) as u32;
        let position = position as u32;
        let table = table as u32;
        // At position 0 a recurrent state starts afresh, so that every run gives the same logits.
        let length = position + 1;
        let position = if sequences == count { 0 } else { position };
        Row { token, position, length, cache_row, table, slot: table, ..Row::PADDING }
    };
    let output = |row| Output::greedy(row as u32);
    Ok(Batch {
        phase,
        rows: (0..count).map(row).collect(),
        outputs: (count - sequences..count).map(output).collect(),
        tables: (0..(sequences * table_width) as u32).collect(),
        table_width,
    })
}

struct TimedPass<'a> {
    gpu: &'a mut Gpu,
    resident: &'a Resident,
    commands: Vec<Command>,
    graph: bool,
}

impl TimedPass<'_> {
    /// The median time in microseconds, with the picks, which depend on every logit.
    /// A pass that takes far longer than `best_us` is timed once.
    fn time(&mut self, best_us: f64) -> Result<(f64, Vec<Picked>)> {
        let gpu = &mut *self.gpu;
        let commands = &self.commands;
        gpu.prepare(commands)?;
        let graph = self.graph.then(|| gpu.capture(commands)).transpose()?;
        let submit = |gpu: &mut Gpu| match &graph {
            Some(graph) => gpu.launch(graph),
            None => gpu.run(commands),
        };
        let mut times = Vec::new();
        submit(gpu)?;
        while times.len() < SAMPLES && times.iter().all(|time| *time < best_us * 1.03) {
            times.push(gpu.elapsed(submit)?.as_secs_f64() * 1e6);
        }
        if let Some(graph) = graph {
            gpu.destroy(graph);
        }
        times.sort_by(f64::total_cmp);
        let mut picks = vec![Picked::default(); commands[commands.len() - 1].rows];
        gpu.download(self.resident.head.picks, bytemuck::cast_slice_mut(&mut picks))?;
        Ok((times[times.len() / 2], picks))
    }

    fn descend(mut self, rounds: u8) -> Result<Tuned> {
        let Command { phase, rows, .. } = self.commands[0];
        // The second product of a pair takes the tiling of the first.
        let leading = fusion::launches(&self.commands, &self.gpu.plan);
        let leading = Vec::from_iter(leading.into_iter().map(|(command, _)| command));
        let timed = if self.graph { &leading } else { &self.commands };
        let own = timed.iter().filter(|command| command.phase == phase);
        let products = BTreeSet::from_iter(own.filter_map(Product::of));
        let (before_us, picks) = self.time(f64::INFINITY)?;
        if picks.iter().any(|picked| picked.mass.is_nan()) {
            return Err(Problem::failed("the logits are not finite: check the weights for NaN"));
        }
        let mut best_us = before_us;
        let mut candidates = 0;
        for field in (0..rounds).flat_map(|_| 0..candidates::FIELDS) {
            let trials = self.compile(&products, field);
            // Compiling lets the device's clocks settle elsewhere.
            best_us = self.time(f64::INFINITY)?.0;
            for (product, tiling) in trials {
                let held = self.gpu.plan.tiling(product);
                self.gpu.plan.tilings.insert(product, tiling);
                let (time_us, found) = self.time(best_us)?;
                if found != picks {
                    let why = format!("{product}: {tiling} changes the logits, so it is not kept");
                    return Err(Problem::failed(why));
                }
                if time_us < best_us * (1.0 - LEAST_GAIN) {
                    best_us = time_us;
                } else {
                    self.gpu.plan.tilings.insert(product, held);
                }
                candidates += 1;
            }
        }
        let choices = products.iter().map(|&it| (it, self.gpu.plan.tiling(it))).collect();
        let architecture = self.gpu.plan.architecture.clone();
        Ok(Tuned {
            phase,
            rows,
            candidates,
            before_us,
            after_us: best_us,
            choices,
            architecture,
            processors: self.gpu.plan.processors,
        })
    }

    /// The candidates for one field, compiled side by side. One that does not compile is dropped.
    fn compile(&mut self, products: &BTreeSet<Product>, field: usize) -> Vec<(Product, Tiling)> {
        let architecture = &self.gpu.plan.architecture.clone();
        let mut trials = Vec::new();
        for &product in products {
            let held = self.gpu.plan.tiling(product);
            for tiling in candidates::neighbours(held, field, product, architecture) {
                self.gpu.plan.tilings.insert(product, tiling);
                let launches = fusion::launches_either_way(&self.commands, &self.gpu.plan);
                let kernels = BTreeSet::from_iter(launches.iter().map(|launch| launch.kernel));
                trials.push((product, tiling, kernels));
            }
            self.gpu.plan.tilings.insert(product, held);
        }
        let all = trials.iter().flat_map(|(.., kernels)| kernels).copied();
        // A failure shows again below, with its candidate.
        _ = self.gpu.load_kernels(all);
        trials.retain(|(.., kernels)| {
            let loaded = self.gpu.load_kernels(kernels.iter().copied());
            loaded.map_err(|why| eprintln!("passing over a candidate: {why}")).is_ok()
        });
        trials.into_iter().map(|(product, tiling, _)| (product, tiling)).collect()
    }
}
