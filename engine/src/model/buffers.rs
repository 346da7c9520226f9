//! The activations of a forward pass.

use proofmark_protocol::op::SQUARE_GROUP;

use super::Model;
use crate::Result;
use crate::backend::{Layout, Memory};
use crate::checkpoint::{Config, Mixture};
use crate::ops::{Buffer, Choice, Picked, Routing, Segment, Stream, most_segments, qkv_width};

/// These are the activations of the layers.
#[derive(Clone, Copy)]
pub struct Scratch {
    pub rows: usize,
    pub(super) stream: Stream,
    pub(super) projected: Buffer,
    pub(super) queries: Buffer,
    pub(super) mixed: Buffer,
    /// This serves the experts too. It is all but empty, unless some gate has a product of its own.
    pub(super) gates: Buffer,
    pub(super) activated: Buffer,
    pub experts: Option<ExpertScratch>,
}

#[derive(Clone, Copy)]
pub struct ExpertScratch {
    pub(super) logits: Buffer,
    pub choices: Buffer,
    pub(super) segments: Buffer,
    pub(super) shared: Buffer,
    /// These four have the rows of the segments.
    pub(super) operand: Buffer,
    pub(super) squares: Buffer,
    pub(super) activated: Buffer,
    pub(super) results: Buffer,
}

/// These are the activations behind the last layer. They have a row for each output.
#[derive(Clone, Copy)]
pub struct HeadBuffers {
    pub(super) operand: Buffer,
    pub(super) squares: Buffer,
    pub logits: Buffer,
    pub picks: Buffer,
}

impl Scratch {
    pub fn new(memory: &mut dyn Memory, model: &Model, rows: usize) -> Result<Self> {
        let config = &model.config;
        let shape = config.shape;
        let delta = config.shape.hybrid.map(|hybrid| hybrid.delta);
        let queries = shape.heads * shape.head_size;
        let qkv = qkv_width(config.heads(), delta.is_some());
        let (inputs, outputs) = delta.map_or((0, 0), |heads| (heads.inputs(), heads.outputs()));
        let experts =
            config.mixture.as_ref().map(|it| ExpertScratch::new(memory, it, shape.hidden, rows));
        let routed_gates = config.mixture.as_ref().map_or(0, |it| placed_rows(it, rows) * it.width);
        let has_gates = model.layers.iter().any(|layer| layer.mlp.has_gates_apart());
        let gates = if has_gates { routed_gates.max(rows * shape.mlp) } else { 1 };
        let gates = memory.allocate(gates * size_of::<f32>())?;
        let mut buffer = |layout| memory.allocate_rows(layout, rows);
        Ok(Self {
            rows,
            stream: Stream {
                residual: buffer(Layout::Plain(shape.hidden))?,
                operand: buffer(Layout::Operand(shape.hidden))?,
                squares: buffer(Layout::Plain(shape.hidden / SQUARE_GROUP))?,
            },
            projected: buffer(Layout::Plain(qkv.max(inputs)))?,
            queries: buffer(Layout::Plain(queries))?,
            mixed: buffer(Layout::Operand(queries.max(outputs)))?,
            gates,
            activated: buffer(Layout::Operand(shape.mlp))?,
            experts: experts.transpose()?,
        })
    }

    pub fn buffers(self) -> impl Iterator<Item = Buffer> {
        let Stream { residual, operand, squares } = self.stream;
        let Self { projected, queries, mixed, gates, activated, .. } = self;
        let own = [residual, operand, squares, projected, queries, mixed, gates, activated];
        own.into_iter().chain(self.experts.into_iter().flat_map(ExpertScratch::buffers))
    }
}

/// Returns the most rows that the segments of a pass can have.
fn placed_rows(mixture: &Mixture, rows: usize) -> usize {
    let longest = Routing::MOST_SEGMENT_ROWS;
    most_segments(rows * mixture.chosen, mixture.experts, longest) * longest
}

impl ExpertScratch {
    fn new(memory: &mut dyn Memory, mixture: &Mixture, hidden: usize, rows: usize) -> Result<Self> {
        let choices = rows * mixture.chosen;
        let placed = placed_rows(mixture, rows);
        Ok(Self {
            logits: memory.allocate_rows(Layout::Plain(mixture.logits()), rows)?,
            choices: memory.allocate(choices * size_of::<Choice>())?,
            segments: memory.allocate(choices * size_of::<Segment>())?,
            shared: memory
                .allocate_rows(Layout::Plain(hidden), mixture.shared_width.map_or(1, |_| rows))?,
            operand: memory.allocate_rows(Layout::Operand(hidden), placed)?,
            squares: memory.allocate_rows(Layout::Plain(hidden / SQUARE_GROUP), placed)?,
            activated: memory.allocate_rows(Layout::Operand(mixture.width), placed)?,
            results: memory.allocate_rows(Layout::Plain(hidden), placed)?,
        })
    }

    fn buffers(self) -> [Buffer; 8] {
        let Self { logits, choices, segments, shared, operand, squares, activated, results } = self;
        [logits, choices, segments, shared, operand, squares, activated, results]
    }
}

impl HeadBuffers {
    pub fn new(memory: &mut dyn Memory, config: &Config, outputs: usize) -> Result<Self> {
        let shape = config.shape;
        Ok(Self {
            operand: memory.allocate_rows(Layout::Operand(shape.hidden), outputs)?,
            squares: memory.allocate_rows(Layout::Plain(shape.hidden / SQUARE_GROUP), outputs)?,
            logits: memory.allocate(outputs * shape.vocab * size_of::<f32>())?,
            picks: memory.allocate(outputs * size_of::<Picked>())?,
        })
    }
}
