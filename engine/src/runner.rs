//! Runs the model on a batch: one upload, the commands, one readback.

use std::collections::BTreeMap;

use proofmark_protocol::op::BLOCK_TOKENS;
use proofmark_protocol::{Phase, counter};

use crate::Result;
use crate::backend::{Backend, Memory};
use crate::batch::{Batch, Extent, Inputs};
use crate::cache::Cache;
use crate::checkpoint::Checkpoint;
use crate::graphs::{self, Graphs};
use crate::model::{HeadBuffers, Model, Pass, Scratch};
use crate::ops::{Buffer, Command, Picked};
use crate::scheduler::{Swap, table_width};
use crate::settings::Limits;

/// A model and all of its buffers, in one back end's memory.
pub struct Resident {
    pub model: Model,
    /// The longest sequence: the model's own limit, or what the cache holds.
    pub context: usize,
    cache: Cache,
    scratch: Scratch,
    head: HeadBuffers,
    inputs: Buffer,
    largest: Extent,
}

impl Resident {
    pub fn load(memory: &mut dyn Memory, checkpoint: &Checkpoint, limits: Limits) -> Result<Self> {
        let config = &checkpoint.config;
        let context = config.context.min(limits.kv_tokens());
        let slots = limits.slots.next_power_of_two();
        let largest = Extent {
            rows: limits.prefill_chunk.max(slots),
            ..Extent::decode(slots, table_width(context.div_ceil(BLOCK_TOKENS)))
        };
        Ok(Self {
            model: Model::load(memory, checkpoint, context)?,
            context,
            cache: Cache::new(memory, config, limits.blocks)?,
            scratch: Scratch::new(memory, config, largest.rows)?,
            head: HeadBuffers::new(memory, config, slots)?,
            inputs: memory.allocate(largest.bytes())?,
            largest,
        })
    }

    fn forward(&self, phase: Phase, extent: Extent, commands: &mut Vec<Command>) {
        let (scratch, head, cache) = (self.scratch, self.head, &self.cache.layers[..]);
        let inputs = extent.buffers(self.inputs);
        self.model.forward(&Pass { phase, extent, inputs, scratch, head, cache }, commands);
    }

    /// Commands that between them need every kernel that any batch could.
    pub fn repertoire(&self) -> Vec<Command> {
        let (mut all, mut commands) = (Vec::new(), Vec::new());
        for (phase, most) in
            [(Phase::Prefill, self.largest.rows), (Phase::Decode, self.largest.outputs)]
        {
            for rows in (0..=most.next_power_of_two().ilog2()).map(|power| most.min(1 << power)) {
                let outputs = rows.min(self.largest.outputs);
                self.forward(phase, Extent { rows, outputs, ..self.largest }, &mut commands);
                all.append(&mut commands);
            }
        }
        all
    }
}

pub struct Runner {
    pub backend: Box<dyn Backend>,
    pub resident: Resident,
    /// `None` if decode steps run eagerly.
    graphs: Option<Graphs>,
    inputs: Inputs,
    commands: Vec<Command>,
    /// One for each output of the last batch.
    pub picks: Vec<Picked>,
    /// Rows in the last pass, padding included.
    pub padded_rows: usize,
    pub counters: BTreeMap<&'static str, u64>,
}

impl Runner {
    pub fn new(
        mut backend: Box<dyn Backend>,
        checkpoint: &Checkpoint,
        limits: Limits,
        use_graphs: bool,
    ) -> Result<Self> {
        let resident = Resident::load(backend.as_mut(), checkpoint, limits)?;
        backend.prepare(&resident.repertoire())?;
        Ok(Self {
            backend,
            resident,
            graphs: use_graphs.then(Graphs::default),
            inputs: Inputs::default(),
            commands: Vec::new(),
            picks: Vec::new(),
            padded_rows: 0,
            counters: BTreeMap::new(),
        })
    }

    pub fn run(&mut self, batch: &Batch) -> Result<()> {
        match self.graphs.as_mut().filter(|_| batch.phase == Phase::Decode) {
            None => self.run_eagerly(batch)?,
            Some(graphs) => {
                let extent = graphs::bucket(batch);
                let index = match graphs.find(extent) {
                    Some(index) => index,
                    None => {
                        self.resident.forward(Phase::Decode, extent, &mut self.commands);
                        *self.counters.entry(counter::GRAPH_CAPTURES).or_default() += 1;
                        graphs.insert(self.backend.capture(&self.commands)?, batch)
                    }
                };
                graphs.replay(self.backend.as_mut(), index, batch, self.resident.inputs)?;
                self.padded_rows = extent.rows;
                self.count(counter::GRAPH_REPLAYS);
            }
        }
        self.picks.resize(batch.outputs.len(), Picked::default());
        self.backend.download(self.resident.head.picks, bytemuck::cast_slice_mut(&mut self.picks))
    }

    fn run_eagerly(&mut self, batch: &Batch) -> Result<()> {
        let extent = batch.extent();
        self.inputs.fill(batch, extent);
        self.backend.upload(self.resident.inputs, self.inputs.bytes())?;
        self.resident.forward(batch.phase, extent, &mut self.commands);
        self.backend.run(&self.commands)?;
        self.padded_rows = extent.rows;
        self.count(match batch.phase {
            Phase::Prefill => counter::PREFILL_PASSES,
            Phase::Decode => counter::EAGER_STEPS,
        });
        Ok(())
    }

    fn count(&mut self, counter: &'static str) {
        *self.counters.entry(counter).or_default() += 1;
    }

    /// The logits behind one output of the last batch.
    pub fn logits(&mut self, output: usize) -> Result<Vec<f32>> {
        let mut logits = vec![0.0; self.resident.model.config.shape.vocab];
        let row = self.resident.head.logits.at(output * size_of_val(&logits[..]));
        self.backend.download(row, bytemuck::cast_slice_mut(&mut logits))?;
        Ok(logits)
    }
}

impl Swap for Runner {
    fn save(&mut self, blocks: &[u32]) -> Result<Vec<u8>> {
        self.resident.cache.save(self.backend.as_mut(), blocks)
    }

    fn restore(&mut self, blocks: &[u32], saved: &[u8]) -> Result<()> {
        self.resident.cache.restore(self.backend.as_mut(), blocks, saved)
    }
}
