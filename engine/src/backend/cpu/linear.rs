//! Matrix products, and what is fused onto their results.

use std::ops::Range;

use proofmark_protocol::op::SQUARE_GROUP;
use rayon::prelude::*;

use super::State;
use super::panel::{Outputs, PANEL};
use super::simd::silu;
use super::stream::{finish_rows, store_operand};
use crate::ops::{Finish, Linear, Norm, Segment};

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
    let precision = state.precision;
    let simd = state.simd;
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
            let mut out = state.arena.write::<f32>(out);
            let out = &mut out[first * width..][..count * width];
            out.par_chunks_mut(width).enumerate().for_each(|(row, out)| {
                simd.run(
                    #[inline(always)]
                    || {
                        let scale = scales[row];
                        for (panel, out) in out.as_chunks_mut::<PANEL>().0.iter_mut().enumerate() {
                            let gates = product(row, panel);
                            let ups = product(row, width / PANEL + panel);
                            store_operand(
                                out,
                                precision,
                                #[inline(always)]
                                |i| {
                                    let gate = gates[i] * scale;
                                    silu(gate) * (ups[i] * scale)
                                },
                            );
                        }
                    },
                )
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
