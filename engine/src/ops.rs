//! The fused operations that a model is written in, and that every back end implements.
//!
//! `proofmark_protocol::op` defines what those of a dense model compute. Commands hold only handles and sizes:
//! whatever changes from step to step is read from device buffers, so a list can be replayed.

use bytemuck::{Pod, Zeroable};
use proofmark_protocol::Phase;
use proofmark_protocol::op::{DeltaHeads, Heads};

use crate::checkpoint::quant::BlockType;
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
    pub quant: Option<&'static BlockType>,
}

/// The residual stream with the first half of its norm applied.
#[derive(Clone, Copy, Debug)]
pub struct Stream {
    pub residual: Buffer,
    pub operand: Buffer,
    pub squares: Buffer,
}

/// The second half of the norm: a scale for each row of a product.
#[derive(Clone, Copy, Debug, PartialEq)]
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
    /// As `Gated`, with `gates` that an earlier product has projected.
    Up {
        norm: Norm,
        gates: Buffer,
        out: Buffer,
    },
    Residual {
        gain: Buffer,
        stream: Stream,
    },
    /// The product alone, row by row.
    Plain {
        out: Buffer,
    },
}

#[derive(Clone, Copy, Debug)]
pub struct Embed {
    pub rows: Buffer,
    pub table: Matrix,
    pub multiplier: f32,
    pub gain: Buffer,
    pub stream: Stream,
}

#[derive(Clone, Copy, Debug)]
pub struct Linear {
    pub operand: Buffer,
    pub weight: Matrix,
    pub finish: Finish,
    /// With this, the rows are in segments, and each of those takes its own expert's part of `weight`.
    pub routing: Option<Routing>,
}

impl Linear {
    /// The rows of `weight` that each row of the operand meets.
    pub fn outputs(&self) -> usize {
        self.weight.rows / self.routing.map_or(1, |routing| routing.experts)
    }
}

/// Where the rows of a pass go in one mixture of experts. The rows that chose an expert are copied
/// side by side, into segments of one length. No row's result depends on its place there.
#[derive(Clone, Copy, Debug)]
pub struct Routing {
    pub experts: usize,
    pub chosen: usize,
    pub segment_rows: usize,
    /// This has `chosen` of [`Choice`] for each row, from its highest logit down.
    pub choices: Buffer,
    /// This has a [`Segment`] for each of [`Self::segments`].
    pub segments: Buffer,
}

impl Routing {
    pub const MOST_SEGMENT_ROWS: usize = 128;

    /// The most that so many rows can fill.
    pub fn segments(self, rows: usize) -> usize {
        most_segments(rows * self.chosen, self.experts, self.segment_rows)
    }
}

pub fn most_segments(choices: usize, experts: usize, segment_rows: usize) -> usize {
    choices.min(experts + choices.saturating_sub(experts) / segment_rows)
}

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Choice {
    /// A padding row has none.
    pub expert: u32,
    /// The row of the segments that holds the copy.
    pub place: u32,
    pub weight: f32,
}

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Segment {
    pub expert: u32,
    /// A segment that is not needed has none.
    pub rows: u32,
}

/// A router's logits: one for each expert, and then the gate of any shared expert.
#[derive(Clone, Copy, Debug)]
pub struct Logits {
    pub buffer: Buffer,
    pub width: usize,
}

/// Chooses each row's experts, and weighs them by a softmax.
#[derive(Clone, Copy, Debug)]
pub struct Route {
    pub rows: Buffer,
    pub logits: Logits,
    /// Whether the softmax is over the chosen experts, and not over all.
    pub renormalises: bool,
    pub routing: Routing,
}

/// Gives each choice its place, lists the segments, and copies the rows into them.
#[derive(Clone, Copy, Debug)]
pub struct Dispatch {
    pub routing: Routing,
    pub width: usize,
    pub from: Stream,
    pub operand: Buffer,
    pub squares: Buffer,
}

/// Adds each row's weighted `results` to the stream, in the order of its choices.
#[derive(Clone, Copy, Debug)]
pub struct Combine {
    pub routing: Routing,
    pub width: usize,
    pub results: Buffer,
    /// The shared expert's result, which comes last, times the sigmoid of its gate.
    pub shared: Option<Buffer>,
    pub logits: Logits,
    pub gain: Buffer,
    pub stream: Stream,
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
    /// These are added to each row of `qkv` first.
    pub biases: Option<Buffer>,
    pub query_multiplier: f32,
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
    /// This holds one for each snapshot of the prefix cache, if that is on.
    pub snapshots: Option<Buffer>,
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

/// Copies rows aside: the residual stream for the verifier, or a recurrent state for the prefix cache.
#[derive(Clone, Copy, Debug)]
pub struct Tap {
    pub residual: Buffer,
    pub multiplier: f32,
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
    Route(Route),
    Dispatch(Dispatch),
    Combine(Combine),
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
                    Finish::Up { .. } => "up",
                    Finish::Residual { .. } => "residual",
                    Finish::Plain { .. } => "plain",
                };
                let quant = weight.quant.map(|quant| format!(" {quant:?}")).unwrap_or_default();
                format!("{finish} {}x{}{quant}", weight.rows, weight.columns)
            }
            Self::Embed(_) => "embed".into(),
            Self::Rope(_) => "rope".into(),
            Self::Attend(_) => "attend".into(),
            Self::Delta(_) => "delta".into(),
            Self::Route(_) => "route".into(),
            Self::Dispatch(_) => "dispatch".into(),
            Self::Combine(_) => "combine".into(),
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
