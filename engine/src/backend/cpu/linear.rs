//! Matrix products, and what is fused onto their results.

use std::sync::Arc;

use memmap2::Mmap;
use proofmark_protocol::op::SQUARE_GROUP;
use rayon::prelude::*;

use super::State;
use super::arena::map_anonymous;
use super::dot::{self, Dot};
use super::stream::{finish_row, store_operand};
use crate::Result;
use crate::backend::Element;
use crate::checkpoint::Tensor;
use crate::ops::{Finish, Linear, Norm};
use crate::settings::Dtype;

/// Weight rows in one task.
const TASK_ROWS: usize = 64;
/// Operand rows in one pass over the weights: few enough to stay in the L2 cache.
const PASS_ROWS: usize = 32;

/// Row-major tensors, one above the other.
pub struct Weights(Vec<Part>);

/// A checkpoint's own mapping where its bytes serve as they are, and a converted copy otherwise.
struct Part {
    map: Arc<Mmap>,
    start: usize,
    dtype: Dtype,
    rows: usize,
    columns: usize,
}

impl Part {
    fn load(tensor: &Tensor, precision: Dtype) -> Result<Self> {
        let (rows, columns) = (tensor.rows, tensor.columns);
        if let Some((map, start)) = tensor.mapped_bf16() {
            return Ok(Self { map: map.clone(), start, dtype: Dtype::Bf16, rows, columns });
        }
        let dtype = if tensor.fits_bf16() { Dtype::Bf16 } else { precision };
        let mut copy = map_anonymous(rows * columns * dtype.bytes())?;
        match dtype {
            Dtype::Bf16 => convert::<u16>(tensor, &mut copy),
            Dtype::F32 => convert::<f32>(tensor, &mut copy),
        }
        let map = copy.make_read_only().map_err(|error| {
            proofmark_protocol::Problem::failed(format!("cannot protect the weights: {error}"))
        })?;
        Ok(Self { map: Arc::new(map), start: 0, dtype, rows, columns })
    }

    fn rows<W: Element>(&self, first: usize, count: usize) -> &[W] {
        let row_bytes = self.columns * size_of::<W>();
        bytemuck::cast_slice(&self.map[self.start + first * row_bytes..][..count * row_bytes])
    }

    fn multiply(&self, dot: Dot, operand: &[f32], out: &mut [f32]) {
        let rows = operand.len() / self.columns;
        out.par_chunks_mut(TASK_ROWS * rows).enumerate().for_each(|(task, out)| {
            let (first, count) = (task * TASK_ROWS, out.len() / rows);
            match self.dtype {
                Dtype::Bf16 => dot.bf16(self.rows(first, count), operand, self.columns, out),
                Dtype::F32 => {
                    dot::portable::<f32>(self.rows(first, count), operand, self.columns, out);
                }
            }
        });
    }
}

fn convert<W: Element>(tensor: &Tensor, target: &mut [u8]) {
    let target: &mut [W] = bytemuck::cast_slice_mut(target);
    target.par_iter_mut().enumerate().for_each(|(i, out)| *out = W::from_f32(tensor.value(i)));
}

impl Weights {
    pub fn load(tensors: &[Tensor], precision: Dtype) -> Result<Self> {
        tensors.iter().map(|tensor| Part::load(tensor, precision)).collect::<Result<_>>().map(Self)
    }

    /// An element of the first tensor.
    pub fn value(&self, row: usize, column: usize) -> f32 {
        let part = &self.0[0];
        match part.dtype {
            Dtype::Bf16 => part.rows::<u16>(row, 1)[column].to_f32(),
            Dtype::F32 => part.rows::<f32>(row, 1)[column],
        }
    }
}

pub fn linear(state: &mut State, op: &Linear, rows: usize) {
    for first in (0..rows).step_by(PASS_ROWS) {
        let count = PASS_ROWS.min(rows - first);
        multiply(state, op, first, count);
        finish(state, op, first, count);
    }
}

/// Leaves `state.products` as `[weight row][operand row]`.
fn multiply(state: &mut State, op: &Linear, first: usize, count: usize) {
    let operand = state.arena.read::<f32>(op.operand);
    let operand = &operand[first * op.weight.columns..][..count * op.weight.columns];
    if state.products.len() < op.weight.rows * count {
        state.products.resize(op.weight.rows * count, 0.0);
    }
    let mut rest = &mut state.products[..];
    for part in &state.matrices[op.weight.id].0 {
        let out;
        (out, rest) = rest.split_at_mut(part.rows * count);
        part.multiply(state.dot, operand, out);
    }
}

fn finish(state: &State, op: &Linear, first: usize, count: usize) {
    let (inputs, outputs) = (op.weight.columns, op.weight.rows);
    let (products, precision) = (&state.products[..], state.precision);
    let product = |row: usize, column: usize| products[column * count + row];
    match op.finish {
        Finish::Project { norm, out } => {
            let scales = row_scales(state, norm, inputs, first, count);
            let mut out = state.arena.write::<f32>(out);
            let out = &mut out[first * outputs..][..count * outputs];
            out.par_chunks_mut(outputs).enumerate().for_each(|(row, out)| {
                for (column, out) in out.iter_mut().enumerate() {
                    *out = product(row, column) * scales[row];
                }
            });
        }
        Finish::Gated { norm, out } => {
            let (scales, width) = (row_scales(state, norm, inputs, first, count), outputs / 2);
            let mut out = state.arena.write::<f32>(out);
            let out = &mut out[first * width..][..count * width];
            out.par_chunks_mut(width).enumerate().for_each(|(row, out)| {
                store_operand(out, precision, |column| {
                    let gate = product(row, column) * scales[row];
                    gate / (1.0 + (-gate).exp()) * (product(row, width + column) * scales[row])
                });
            });
        }
        Finish::Residual { gain, stream } => {
            for row in 0..count {
                finish_row(state, stream, gain, outputs, first + row, |column, residual| {
                    residual + product(row, column)
                });
            }
        }
    }
}

fn row_scales(
    state: &State,
    norm: Norm,
    width: usize,
    first: usize,
    count: usize,
) -> [f32; PASS_ROWS] {
    let squares = state.arena.read::<f32>(norm.squares);
    let mut scales = [0.0; PASS_ROWS];
    for (scale, row) in
        scales.iter_mut().zip(squares.chunks(width / SQUARE_GROUP).skip(first).take(count))
    {
        *scale = inverse_rms(row.iter().sum(), width, norm.epsilon);
    }
    scales
}

pub fn inverse_rms(sum_of_squares: f32, count: usize, epsilon: f32) -> f32 {
    1.0 / (sum_of_squares / count as f32 + epsilon).sqrt()
}
