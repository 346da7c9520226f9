//! The activations of a forward pass.

use proofmark_protocol::op::SQUARE_GROUP;

use crate::Result;
use crate::backend::{Layout, Memory};
use crate::checkpoint::Config;
use crate::ops::{Buffer, Picked, Stream, qkv_width};

/// These are the activations of the layers.
#[derive(Clone, Copy)]
pub struct Scratch {
    pub rows: usize,
    pub(super) stream: Stream,
    pub(super) projected: Buffer,
    pub(super) queries: Buffer,
    pub(super) mixed: Buffer,
    pub(super) activated: Buffer,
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
    pub fn new(memory: &mut dyn Memory, config: &Config, rows: usize) -> Result<Self> {
        let shape = config.shape;
        let delta = config.shape.hybrid.map(|hybrid| hybrid.delta);
        let queries = shape.heads * shape.head_size;
        let qkv = qkv_width(config.heads(), delta.is_some());
        let (inputs, outputs) = delta.map_or((0, 0), |heads| (heads.inputs(), heads.outputs()));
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
            activated: buffer(Layout::Operand(shape.mlp))?,
        })
    }

    pub fn buffers(self) -> [Buffer; 7] {
        let Stream { residual, operand, squares } = self.stream;
        [residual, operand, squares, self.projected, self.queries, self.mixed, self.activated]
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
