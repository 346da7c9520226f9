//! One fused operation, run alone on seeded inputs.
//!
//! Tensors are logical `rows × width` matrices, whatever layout the back end keeps them in. The
//! RMS norm is split across operations: a producer writes `operand = round(residual × gain)` and
//! `squares`, the sum of squares of each group of [`SQUARE_GROUP`] residual columns, and the
//! consuming product scales its result by `1 / sqrt(sum(squares) / inputs + epsilon)`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::quant::Quant;
use crate::{Floats, Phase, Seeded};

/// Tokens in one page of the KV cache. Cache row `s` is token `s % 32` of block `s / 32`.
pub const BLOCK_TOKENS: usize = 32;
pub const SQUARE_GROUP: usize = 16;
/// Added to the squared length of a delta rule's query or key.
pub const DELTA_EPSILON: f32 = 1e-6;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Call {
    pub phase: Phase,
    pub rows: Vec<Row>,
    /// The block table of each sequence.
    pub tables: Vec<Vec<u32>>,
    pub operation: Operation,
}

/// A row attends to positions `0..length` of its sequence. Padding has length 0 and no slot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Row {
    pub token: u32,
    pub position: u32,
    pub length: u32,
    pub slot: Option<u32>,
    pub table: u32,
    /// The slot of its sequence's recurrent state.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub state: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Heads {
    pub query: usize,
    pub kv: usize,
    pub size: usize,
}

/// What a Qwen3.5 has beyond a Qwen3. Its attention is also gated.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hybrid {
    pub delta: DeltaHeads,
    /// How many dimensions of an attention head are rotated.
    pub rotated: usize,
}

/// The heads of a Gated DeltaNet layer.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DeltaHeads {
    pub key: usize,
    pub value: usize,
    pub key_size: usize,
    pub value_size: usize,
    /// The length of the convolution.
    pub taps: usize,
    /// Whether value heads take the key heads in turn. If not, neighbours share one.
    pub tiled: bool,
}

impl DeltaHeads {
    pub fn outputs(self) -> usize {
        self.value * self.value_size
    }

    /// All queries, keys and values, which are convolved.
    pub fn channels(self) -> usize {
        2 * self.key * self.key_size + self.outputs()
    }

    /// The channels, the output gates, each value head's write strength, and each one's time step.
    pub fn inputs(self) -> usize {
        self.channels() + self.outputs() + 2 * self.value
    }

    /// One value head's query, key and value.
    pub fn head_channels(self) -> usize {
        2 * self.key_size + self.value_size
    }

    /// What a value head keeps for a sequence: its `key_size × value_size` state, and then the
    /// last `taps - 1` inputs of its channels, oldest first.
    pub fn record(self) -> usize {
        self.key_size * self.value_size + (self.taps - 1) * self.head_channels()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Product {
    pub inputs: usize,
    pub outputs: usize,
    pub operand: Seeded,
    /// `outputs × inputs`.
    pub weight: Seeded,
    /// Weights are then [`Quant::seeded`]. In BF16 precision, each is rounded to the nearest BF16.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub quant: Option<Quant>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Operation {
    /// Looks up each row's token. Writes `residual`, `operand` and `squares`.
    Embed {
        vocab: usize,
        width: usize,
        table: Seeded,
        gain: Seeded,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        quant: Option<Quant>,
    },
    /// The normed product. Writes `out`.
    Project { product: Product, squares: Seeded, epsilon: f32 },
    /// `silu(normed product) × normed product with up`. Writes `operand`.
    Gated { product: Product, up: Seeded, squares: Seeded, epsilon: f32 },
    /// `silu(gates) × normed product`. Only an engine whose tilings list it is asked. Writes `operand`.
    Up { product: Product, gates: Seeded, squares: Seeded, epsilon: f32 },
    /// Adds the product to `residual`. Writes `residual`, `operand` and `squares`.
    Residual { product: Product, residual: Seeded, gain: Seeded },
    /// Norms (with query and key gains) and rotates. Writes `queries`, `keys` and `values`.
    Rope {
        heads: Heads,
        qkv: Seeded,
        gains: Option<[Seeded; 2]>,
        theta: f32,
        epsilon: f32,
        /// Only so many dimensions turn, and in `qkv` each query head is followed by its gate.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        hybrid: Option<usize>,
    },
    /// Cache rows that no row attends to hold NaN. Writes `operand`.
    Attend {
        heads: Heads,
        queries: Seeded,
        keys: Seeded,
        values: Seeded,
        /// A hybrid `Rope`'s `qkv`. The result is multiplied by the sigmoid of its gates.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        gates: Option<Seeded>,
    },
    /// Convolves, applies the gated delta rule row by row, and norms and gates the result. Writes
    /// `operand`, and `states` with a row for each slot and value head. A sequence at position 0
    /// starts from zeros, and its slot holds NaN.
    Delta {
        heads: DeltaHeads,
        inputs: Seeded,
        /// `channels × taps` weights; each value head's rate, and bias; the norm's gains.
        constants: [Seeded; 4],
        states: Seeded,
        epsilon: f32,
    },
    /// Copies row `sources[i]` to row `i`. Writes `operand` and `squares`.
    Gather { width: usize, operand: Seeded, squares: Seeded, sources: Vec<u32> },
    /// Writes `picks`: the first top token, its log-probability, and that of the row's token.
    Pick { vocab: usize, logits: Seeded },
}

pub type Outputs = BTreeMap<String, Output>;

/// An output buffer, which was filled with NaN before the operation ran.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Output {
    /// Every row in which anything changed.
    pub rows: BTreeMap<usize, Floats>,
    /// Bytes that changed in the guards before and after the buffer.
    pub guard_damage: usize,
}
