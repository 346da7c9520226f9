//! Runs the model on a batch: one upload, the commands or their graph, and one readback.

mod cache;
pub mod footprint;
pub mod graph_policy;
mod graphs;
pub mod inspect;
pub mod kernel_times;
pub mod resident;
mod taps;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::ops::Range;

use proofmark_protocol::{Phase, counter};

use self::graphs::{Graphs, bucket};
use self::kernel_times::KernelTimes;
use self::resident::Resident;
use crate::backend::{Backend, SwitchUse};
use crate::batch::{Batch, Extent, Inputs, Output};
use crate::checkpoint::Checkpoint;
use crate::model::Scratch;
use crate::ops::{Command, Picked};
use crate::scheduler::Swap;
use crate::settings::{Limits, Sampler};
use crate::{Result, sampler};

/// Every job reports all of these, so that a zero is a fact and not an omission.
const COUNTERS: [&str; 12] = [
    counter::GRAPH_CAPTURES,
    counter::GRAPH_REPLAYS,
    counter::EAGER_STEPS,
    counter::PREFILL_PASSES,
    counter::PREEMPTIONS,
    counter::SCRATCH_GROWTHS,
    counter::CACHE_MOVES,
    counter::RELAUNCHES,
    counter::STEP_ALLOCATIONS,
    counter::PLANNED_PASSES,
    counter::OVERLAPPED_PASSES,
    counter::LOGIT_READBACKS,
];

/// How a pass was submitted.
#[derive(Clone, Copy)]
enum Dispatch {
    Eager,
    Graph(usize),
}

pub struct Runner {
    pub backend: Box<dyn Backend>,
    pub resident: Resident,
    use_graphs: bool,
    sampler: Sampler,
    /// The rows that were read back, each in its place.
    logits: Vec<f32>,
    graphs: Graphs,
    /// Scratch that was outgrown while graphs used it.
    outgrown: Vec<Scratch>,
    inputs: Inputs,
    commands: Vec<Command>,
    /// This is `None` once anything that the last pass used has gone.
    last_dispatch: Option<Dispatch>,
    /// The last pass had this extent, padding included.
    pub extent: Extent,
    pub live_rows: usize,
    /// There is a pick for each output of the last pass.
    pub picks: Vec<Picked>,
    /// If set, eager passes are timed into it.
    pub kernel_times: Option<KernelTimes>,
    counters: BTreeMap<&'static str, u64>,
}

impl Runner {
    pub fn new(
        mut backend: Box<dyn Backend>,
        checkpoint: &Checkpoint,
        limits: Limits,
        use_graphs: bool,
        sampler: Sampler,
    ) -> Result<Self> {
        backend.self_test(use_graphs)?;
        footprint::check(backend.as_ref(), checkpoint, limits)?;
        let resident = Resident::load(backend.as_mut(), checkpoint, limits)?;
        backend.prepare(&resident.commands_to_prepare(sampler == Sampler::Device))?;
        Ok(Self {
            backend,
            resident,
            use_graphs,
            sampler,
            logits: Vec::new(),
            graphs: Graphs::default(),
            outgrown: Vec::new(),
            inputs: Inputs::default(),
            commands: Vec::new(),
            last_dispatch: None,
            extent: Extent::default(),
            live_rows: 0,
            picks: Vec::new(),
            kernel_times: None,
            counters: COUNTERS.map(|name| (name, 0)).into(),
        })
    }

    pub fn run(&mut self, batch: &Batch) -> Result<()> {
        let allocations = self.backend.allocations();
        self.live_rows = batch.rows.len();
        if self.use_graphs && batch.phase == Phase::Decode {
            self.replay(batch)?
        } else {
            self.run_eagerly(batch)?
        }
        self.read_picks(batch)?;
        if batch.phase == Phase::Decode {
            (allocations..self.backend.allocations())
                .for_each(|_| self.count(counter::STEP_ALLOCATIONS));
        }
        Ok(())
    }

    fn read_picks(&mut self, batch: &Batch) -> Result<()> {
        self.picks.resize(batch.outputs.len(), Picked::default());
        self.backend
            .download(self.resident.head.picks, bytemuck::cast_slice_mut(&mut self.picks))?;
        if batch.extent().samples && self.sampler == Sampler::Host {
            self.read_for_sampling(0..batch.outputs.len())?;
            let read = batch.outputs.len() * self.resident.model.config.shape.vocab;
            sampler::sample(&batch.outputs, &self.logits[..read], &mut self.picks);
        }
        Ok(())
    }

    pub fn most_outputs(&self) -> usize {
        self.resident.largest.outputs
    }

    /// Runs the head again, on other rows of the last pass. That must have been of prompts.
    pub fn run_head(&mut self, outputs: &[Output]) -> Result<()> {
        let batch = Batch { outputs: outputs.into(), table_width: 1, ..Batch::default() };
        let extent = batch.extent();
        self.inputs.fill(&batch, extent);
        self.backend.upload(self.resident.inputs, self.inputs.bytes())?;
        let samples = extent.samples && self.sampler == Sampler::Device;
        let pass = self.resident.pass(Phase::Prefill, Extent { samples, ..extent });
        self.commands.clear();
        self.resident.model.push_head(&pass, &mut self.commands);
        self.backend.run(&self.commands)?;
        self.read_picks(&batch)
    }

    /// Returns each output's pick with its logits. Only the rows that were read back are sound.
    pub fn picks_with_logits(&mut self) -> impl Iterator<Item = (&mut Picked, &[f32])> {
        self.picks.iter_mut().zip(self.logits.chunks(self.resident.model.config.shape.vocab))
    }

    /// Returns the logits of an output of the last pass. They must have been read back first.
    pub fn logits(&self, output: usize) -> &[f32] {
        let vocab = self.resident.model.config.shape.vocab;
        &self.logits[output * vocab..][..vocab]
    }

    fn read_for_sampling(&mut self, rows: Range<usize>) -> Result<()> {
        self.count(counter::LOGIT_READBACKS);
        self.read_logits(rows)
    }

    pub fn read_logits(&mut self, rows: Range<usize>) -> Result<()> {
        let [start, end] =
            [rows.start, rows.end].map(|row| row * self.resident.model.config.shape.vocab);
        self.logits.resize(end.max(self.logits.len()), 0.0);
        let source = self.resident.head.logits;
        let target = &mut self.logits[start..end];
        self.backend.download(source.at(start * size_of::<f32>()), bytemuck::cast_slice_mut(target))
    }

    fn build(&mut self, phase: Phase) {
        let samples = self.extent.samples && self.sampler == Sampler::Device;
        self.resident.forward(phase, Extent { samples, ..self.extent }, &mut self.commands);
    }

    fn run_eagerly(&mut self, batch: &Batch) -> Result<()> {
        self.extent = batch.extent();
        if self.extent.rows > self.resident.scratch.rows {
            self.grow_scratch(self.extent.rows.next_power_of_two())?;
        }
        self.inputs.fill(batch, self.extent);
        self.backend.upload(self.resident.inputs, self.inputs.bytes())?;
        self.build(batch.phase);
        self.count(match batch.phase {
            Phase::Prefill => counter::PREFILL_PASSES,
            Phase::Decode => counter::EAGER_STEPS,
        });
        self.count_switch_use(self.backend.switch_use(&self.commands));
        let Some(times) = &mut self.kernel_times else { return self.submit(Dispatch::Eager) };
        for (command, elapsed) in self.commands.iter().zip(self.backend.time(&self.commands)?) {
            times.add(batch.phase, command, elapsed);
        }
        Ok(())
    }

    /// A failed capture is an error: falling back would change the speed and hide the cause.
    fn replay(&mut self, batch: &Batch) -> Result<()> {
        self.extent = bucket(batch);
        let index = match self.graphs.find(self.extent) {
            Some(index) => index,
            None => self.capture(batch)?,
        };
        self.graphs.refresh(self.backend.as_mut(), index, batch, self.resident.inputs)?;
        self.count(counter::GRAPH_REPLAYS);
        self.count_switch_use(self.graphs.switch_use(index));
        self.submit(Dispatch::Graph(index))
    }

    fn capture(&mut self, batch: &Batch) -> Result<usize> {
        self.build(Phase::Decode);
        self.count(counter::GRAPH_CAPTURES);
        let switch_use = self.backend.switch_use(&self.commands);
        Ok(self.graphs.insert(self.backend.capture(&self.commands)?, switch_use, batch))
    }

    fn submit(&mut self, dispatch: Dispatch) -> Result<()> {
        self.last_dispatch = Some(dispatch);
        match dispatch {
            Dispatch::Eager => self.backend.run(&self.commands),
            Dispatch::Graph(index) => self.graphs.launch(self.backend.as_mut(), index),
        }
    }

    pub fn relaunch(&mut self) -> Result<()> {
        let Some(dispatch) = self.last_dispatch else { return Ok(()) };
        self.count(counter::RELAUNCHES);
        // A cache row can be written twice, but a state would advance twice. So no row is live.
        if self.resident.cache.has_states() {
            self.inputs.fill(&Batch::default(), self.extent);
            self.backend.upload(self.resident.inputs, self.inputs.bytes())?;
        }
        self.submit(dispatch)
    }

    fn grow_scratch(&mut self, rows: usize) -> Result<()> {
        let larger = Scratch::new(self.backend.as_mut(), &self.resident.model, rows)?;
        self.outgrown.push(std::mem::replace(&mut self.resident.scratch, larger));
        self.count(counter::SCRATCH_GROWTHS);
        if self.graphs.is_empty() { self.free_outgrown() } else { Ok(()) }
    }

    fn free_outgrown(&mut self) -> Result<()> {
        self.outgrown
            .drain(..)
            .flat_map(Scratch::buffers)
            .try_for_each(|buffer| self.backend.free(buffer))
    }

    pub fn drop_graphs(&mut self) -> Result<()> {
        self.last_dispatch = None;
        self.graphs.clear(self.backend.as_mut());
        self.free_outgrown()
    }

    pub fn grow_cache(&mut self, blocks: usize) -> Result<()> {
        self.drop_graphs()?;
        self.count(counter::CACHE_MOVES);
        self.resident.cache.grow(self.backend.as_mut(), blocks)
    }

    fn count(&mut self, counter: &'static str) {
        *self.counters.entry(counter).or_default() += 1;
    }

    fn count_switch_use(&mut self, switch_use: SwitchUse) {
        switch_use
            .into_iter()
            .filter(|(_, used)| *used)
            .for_each(|(counter, _)| self.count(counter));
    }

    /// Returns one count since this was last called.
    pub fn take_counter(&mut self, name: &str) -> u64 {
        self.counters.get_mut(name).map_or(0, std::mem::take)
    }

    /// Returns the counts since this was last called.
    pub fn take_counters(&mut self) -> BTreeMap<String, u64> {
        self.counters.insert(counter::CACHE_BYTES, self.resident.cache.bytes() as u64);
        self.counters
            .iter_mut()
            .map(|(name, count)| (name.to_string(), std::mem::take(count)))
            .collect()
    }
}

impl Swap for Runner {
    fn resume(&mut self, slot: u32, place: usize) -> Result<()> {
        self.backend.run(&self.resident.cache.resume(slot, place))
    }

    fn save(&mut self, blocks: &[u32], slot: u32) -> Result<Vec<u8>> {
        self.count(counter::PREEMPTIONS);
        self.resident.cache.save(self.backend.as_mut(), blocks, slot)
    }

    fn restore(&mut self, blocks: &[u32], slot: u32, saved: &[u8]) -> Result<()> {
        self.resident.cache.restore(self.backend.as_mut(), blocks, slot, saved)
    }
}
