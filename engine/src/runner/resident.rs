//! A model and all of its buffers, in one back end's memory.

use proofmark_protocol::Phase;
use proofmark_protocol::op::BLOCK_TOKENS;

use super::cache::Cache;
use crate::Result;
use crate::backend::{Memory, ROW_ALIGNMENT};
use crate::batch::{Extent, table_width};
use crate::checkpoint::Checkpoint;
use crate::model::{HeadBuffers, Model, Pass, Scratch};
use crate::ops::{Buffer, Command};
use crate::settings::Limits;

pub struct Resident {
    pub model: Model,
    /// The longest sequence: the model's own limit, or what the cache holds.
    pub context: usize,
    pub cache: Cache,
    /// Holds any decode step from the start, and grows with the prompts.
    pub scratch: Scratch,
    pub head: HeadBuffers,
    pub inputs: Buffer,
    /// This exists only during a tapped job, and has a row for each of the largest pass.
    pub taps: Option<Buffer>,
    pub(super) largest: Extent,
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
        let model = Model::load(memory, checkpoint, context)?;
        Ok(Self {
            context,
            cache: Cache::new(memory, config, limits)?,
            scratch: Scratch::new(memory, &model, slots.max(ROW_ALIGNMENT))?,
            head: HeadBuffers::new(memory, config, slots)?,
            inputs: memory.allocate(largest.bytes())?,
            taps: None,
            model,
            largest,
        })
    }

    pub fn forward(&self, phase: Phase, extent: Extent, commands: &mut Vec<Command>) {
        self.model.forward(&self.pass(phase, extent), commands);
    }

    pub fn pass(&self, phase: Phase, extent: Extent) -> Pass<'_> {
        Pass {
            phase,
            extent,
            inputs: extent.buffers(self.inputs),
            scratch: self.scratch,
            head: self.head,
            kv: &self.cache.layers,
            states: &self.cache.states,
            snapshots: &self.cache.snapshots,
            taps: self.taps,
        }
    }

    /// Returns commands that between them need every kernel that any batch could. Never run them.
    pub fn commands_to_prepare(&self, samples: bool) -> Vec<Command> {
        let mut all = self.cache.resume(0, 0);
        let mut commands = Vec::new();
        for (phase, most) in
            [(Phase::Prefill, self.largest.rows), (Phase::Decode, self.largest.outputs)]
        {
            for rows in (0..=most.next_power_of_two().ilog2()).map(|power| most.min(1 << power)) {
                let outputs = rows.min(self.largest.outputs);
                for tables in [1, self.largest.tables] {
                    let extent = Extent { rows, outputs, tables, samples, ..self.largest };
                    self.forward(phase, extent, &mut commands);
                    all.append(&mut commands);
                }
            }
        }
        all
    }
}
