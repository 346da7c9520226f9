//! Matrix products, and what is fused onto their results.

use std::ops::Range;

use proofmark_protocol::op::SQUARE_GROUP;
use rayon::prelude::*;

use super::State;
use super::panel::{Outputs, PANEL};
use super::simd::silu;
use super::stream::{finish_rows, store_operand};
use crate::ops::{Buffer, Finish, Linear, Norm, Segment};

/// Operand rows in one pass over the weights: few enough to stay in the L2 cache.
const PASS_ROWS: usize = 36;

pub fn linear(state: &mut State, op: &Linear, rows: usize) {
    let Some(routing) = op.routing else { return take(state, op, 0, 0..rows) };
    for index in 0..routing.segments(rows) {
        let Segment { expert, rows } = state.arena.read(routing.segments)[index];
        let first = index * routing.segment_rows;
        take(state, op, expert as usize, first..first + rows as usize);
    }
}

fn take(state: &mut State, op: &Linear, expert: usize, rows: Range<usize>) {
    for first in rows.clone().step_by(PASS_ROWS) {
        let count = PASS_ROWS.min(rows.end - first);
        multiply(state, op, expert, first, count);
        finish(state, op, first, count);
    }
}

/// Leaves `state.products` as `[panel][operand row]`.
fn multiply(state: &mut State, op: &Linear, expert: usize, first: usize, count: usize) {
    let operand = state.arena.read::<f32>(op.operand);
    let operand = &operand[first * op.weight.columns..][..count * op.weight.columns];
    let panels = op.outputs().div_ceil(PANEL);
    let length = panels * count;
    if state.products.len() < length {
        state.products.resize(length, [0.0; PANEL]);
    }
    state.matrices[op.weight.id].multiply(
        state.simd,
        expert * panels,
        operand,
        &mut state.products[..length],
    );
}

fn finish(state: &State, op: &Linear, first: usize, count: usize) {
    let inputs = op.weight.columns;
    let outputs = op.outputs();
    let products = &state.products[..];
    let product = |row: usize, panel: usize| -> &Outputs { &products[panel * count + row] };
    let project = |out, stride: usize, scales: [f32; PASS_ROWS]| {
        let mut out = state.arena.write::<f32>(out);
        let out = &mut out[first * stride..][..(count - 1) * stride + outputs];
        out.par_chunks_mut(stride).enumerate().for_each(|(row, out)| {
            for (panel, out) in out[..outputs].chunks_mut(PANEL).enumerate() {
                let sums = product(row, panel);
                out.iter_mut().zip(sums).for_each(|(out, sum)| *out = sum * scales[row]);
            }
        });
    };
    match op.finish {
        Finish::Project { norm, out, stride } => {
            project(out, stride, row_scales(state, norm, inputs, first, count))
        }
        Finish::Plain { out } => project(out, outputs, [1.0; PASS_ROWS]),
        Finish::Gated { norm, out } => {
            let scales = row_scales(state, norm, inputs, first, count);
            let width = outputs / 2;
            activate(state, out, first..first + count, width, |row, panel| {
                [panel, width / PANEL + panel].map(|at| scaled(product(row, at), scales[row]))
            });
        }
        Finish::Up { norm, gates, out } => {
            let scales = row_scales(state, norm, inputs, first, count);
            let gates: &[f32] = &state.arena.read(gates);
            activate(state, out, first..first + count, outputs, |row, panel| {
                let own = gates[(first + row) * outputs..].as_chunks().0[panel];
                [own, scaled(product(row, panel), scales[row])]
            });
        }
        Finish::Residual { gain, stream } => {
            finish_rows(
                state,
                stream,
                gain,
                outputs,
                first..first + count,
                |row, panel, residual| {
                    let sums = product(row, panel);
                    std::array::from_fn(|i| residual[i] + sums[i])
                },
            );
        }
    }
}

#[inline(always)]
fn scaled(sums: &Outputs, scale: f32) -> Outputs {
    std::array::from_fn(|i| sums[i] * scale)
}

/// `halves` gives the gates and the ups of one panel of a row, which is counted from the first of `rows`.
fn activate(
    state: &State,
    out: Buffer,
    rows: Range<usize>,
    width: usize,
    halves: impl Fn(usize, usize) -> [Outputs; 2] + Sync,
) {
    let precision = state.precision;
    let simd = state.simd;
    let mut out = state.arena.write::<f32>(out);
    let out = &mut out[rows.start * width..rows.end * width];
    out.par_chunks_mut(width).enumerate().for_each(|(row, out)| {
        simd.run(
            #[inline(always)]
            || {
                for (panel, out) in out.as_chunks_mut::<PANEL>().0.iter_mut().enumerate() {
                    let [gates, ups] = halves(row, panel);
                    store_operand(
                        out,
                        precision,
                        #[inline(always)]
                        |i| silu(gates[i]) * ups[i],
                    );
                }
            },
        )
    });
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
