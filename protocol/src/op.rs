//! One fused operation, run alone on seeded inputs.
//!
//! Tensors are logical `rows × width` matrices, whatever layout the back end keeps them in. The
//! RMS norm is split across operations: a producer writes `operand = round(residual × gain)` and
//! `squares`, the sum of squares of each group of [`SQUARE_GROUP`] residual columns, and the
//! consuming product scales its result by `1 / sqrt(sum(squares) / inputs + epsilon)`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Floats, Phase, Seeded};

/// Tokens in one page of the KV cache. Cache row `s` is token `s % 32` of block `s / 32`.
pub const BLOCK_TOKENS: usize = 32;
pub const SQUARE_GROUP: usize = 16;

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
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Heads {
    pub query: usize,
    pub kv: usize,
    pub size: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Product {
    pub inputs: usize,
    pub outputs: usize,
    pub operand: Seeded,
    /// `outputs × inputs`.
    pub weight: Seeded,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum Operation {
    /// Looks up each row's token. Writes `residual`, `operand` and `squares`.
    Embed { vocab: usize, width: usize, table: Seeded, gain: Seeded },
    /// The normed product. Writes `out`.
    Project { product: Product, squares: Seeded, epsilon: f32 },
    /// `silu(normed product) × normed product with up`. Writes `operand`.
    Gated { product: Product, up: Seeded, squares: Seeded, epsilon: f32 },
    /// Adds the product to `residual`. Writes `residual`, `operand` and `squares`.
    Residual { product: Product, residual: Seeded, gain: Seeded },
    /// Norms (with query and key gains) and rotates. Writes `queries`, `keys` and `values`.
    Rope { heads: Heads, qkv: Seeded, gains: Option<[Seeded; 2]>, theta: f32, epsilon: f32 },
    /// Cache rows that no row attends to hold NaN. Writes `operand`.
    Attend { heads: Heads, queries: Seeded, keys: Seeded, values: Seeded },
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
