//! The fused operations that a model is written in, and that every back end implements.
//!
//! `proofmark_protocol::op` defines what each computes. Commands hold only handles and sizes:
//! whatever changes from step to step is read from device buffers, so a list can be replayed.

use bytemuck::{Pod, Zeroable};
use proofmark_protocol::Phase;
use proofmark_protocol::op::{DeltaHeads, Heads};
use proofmark_protocol::quant::Quant;

use crate::settings::Dtype;

/// A place in one of the back end's allocations.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Buffer {
    pub id: usize,
    pub offset_bytes: usize,
}

impl Buffer {
    pub fn at(self, bytes: usize) -> Self {
        Self { offset_bytes: self.offset_bytes + bytes, ..self }
    }
}

/// Weights, in whatever arrangement the back end reads fastest.
#[derive(Clone, Copy, Debug)]
pub struct Matrix {
    pub id: usize,
    pub rows: usize,
    pub columns: usize,
    pub quant: Option<Quant>,
}

/// The residual stream with the first half of its norm applied.
#[derive(Clone, Copy, Debug)]
pub struct Stream {
    pub residual: Buffer,
    pub operand: Buffer,
    pub squares: Buffer,
}

/// The second half of the norm: a scale for each row of a product.
#[derive(Clone, Copy, Debug)]
pub struct Norm {
    pub squares: Buffer,
    pub epsilon: f32,
}

#[derive(Clone, Copy, Debug)]
pub struct Kv {
    pub keys: Buffer,
    pub values: Buffer,
    pub dtype: Dtype,
}

/// What happens to the result of a product.
#[derive(Clone, Copy, Debug)]
pub enum Finish {
    /// Rows of `out` lie `stride` values apart.
    Project {
        norm: Norm,
        out: Buffer,
        stride: usize,
    },
    Gated {
        norm: Norm,
        out: Buffer,
    },
    Residual {
        gain: Buffer,
        stream: Stream,
    },
}

#[derive(Clone, Copy, Debug)]
pub struct Embed {
    pub rows: Buffer,
    pub table: Matrix,
    pub gain: Buffer,
    pub stream: Stream,
}

#[derive(Clone, Copy, Debug)]
pub struct Linear {
    pub operand: Buffer,
    pub weight: Matrix,
    pub finish: Finish,
}

#[derive(Clone, Copy, Debug)]
pub struct Rope {
    pub rows: Buffer,
    pub heads: Heads,
    pub qkv: Buffer,
    /// Whether each query head in `qkv` is followed by its gate.
    pub gated: bool,
    /// The query gains, then the key gains.
    pub gains: Option<Buffer>,
    pub epsilon: f32,
    /// Each position has its cosines and then its sines.
    pub angles: Buffer,
    /// The dimensions of a head that turn, from the first.
    pub rotated: usize,
    pub queries: Buffer,
    pub kv: Kv,
}

#[derive(Clone, Copy, Debug)]
pub struct Attend {
    pub rows: Buffer,
    pub tables: Buffer,
    pub table_width: usize,
    pub heads: Heads,
    pub queries: Buffer,
    /// The `qkv` of a gated [`Rope`].
    pub gates: Option<Buffer>,
    pub kv: Kv,
    pub out: Buffer,
}

pub fn qkv_width(heads: Heads, gated: bool) -> usize {
    ((1 + usize::from(gated)) * heads.query + 2 * heads.kv) * heads.size
}

#[derive(Clone, Copy, Debug)]
pub struct Delta {
    /// The rows of a sequence are adjacent, and sequences are in the order of their tables.
    pub rows: Buffer,
    pub sequences: usize,
    pub heads: DeltaHeads,
    pub inputs: Buffer,
    /// The convolution's weights, the rates, the biases and the norm's gains.
    pub constants: Buffer,
    pub epsilon: f32,
    /// This holds a recurrent state for each slot and value head.
    pub states: Buffer,
    pub out: Buffer,
}

#[derive(Clone, Copy, Debug)]
pub struct Gather {
    pub outputs: Buffer,
    pub width: usize,
    pub from: Stream,
    pub operand: Buffer,
    pub squares: Buffer,
}

/// Copies the residual stream aside for the verifier. It computes nothing, and no pass reads `out`.
#[derive(Clone, Copy, Debug)]
pub struct Tap {
    pub residual: Buffer,
    pub width: usize,
    /// Its rows lie `stride` values apart.
    pub out: Buffer,
    pub stride: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Pick {
    pub outputs: Buffer,
    pub vocab: usize,
    pub logits: Buffer,
    pub picks: Buffer,
}

#[derive(Clone, Copy, Debug)]
pub enum Op {
    Embed(Embed),
    Linear(Linear),
    Rope(Rope),
    Attend(Attend),
    Delta(Delta),
    Gather(Gather),
    Tap(Tap),
    Pick(Pick),
    /// Follows `Pick`, and replaces its choice in the rows that sample.
    Sample(Pick),
}

impl Op {
    /// Returns what `profile` calls it.
    pub fn name(&self) -> String {
        match self {
            Self::Linear(Linear { weight, finish, .. }) => {
                let finish = match finish {
                    Finish::Project { .. } => "project",
                    Finish::Gated { .. } => "gated",
                    Finish::Residual { .. } => "residual",
                };
                let quant = weight.quant.map(|quant| format!(" {quant:?}")).unwrap_or_default();
                format!("{finish} {}x{}{quant}", weight.rows, weight.columns)
            }
            Self::Embed(_) => "embed".into(),
            Self::Rope(_) => "rope".into(),
            Self::Attend(_) => "attend".into(),
            Self::Delta(_) => "delta".into(),
            Self::Gather(_) => "gather".into(),
            Self::Tap(_) => "tap".into(),
            Self::Pick(_) => "pick".into(),
            Self::Sample(_) => "sample".into(),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Command {
    /// Chooses the kernels, and so the order of every sum. The number of rows never does.
    pub phase: Phase,
    pub rows: usize,
    pub op: Op,
}

/// What [`Pick`] writes for each row.
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Picked {
    /// The likeliest token, or the one that was drawn.
    pub top: u32,
    pub top_logit: f32,
    /// The sum of `exp(logit - top_logit)`.
    pub mass: f32,
    /// This is the logit of the forced token, or of `top` if none is forced.
    pub forced_logit: f32,
}

impl Picked {
    pub fn logprob(&self, logit: f32) -> f32 {
        (logit - self.top_logit) - self.mass.ln()
    }
}
