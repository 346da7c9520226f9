//! Operations that write or copy the residual stream.

use proofmark_protocol::op::SQUARE_GROUP;
use rayon::prelude::*;

use super::State;
use super::panel::Outputs;
use super::simd;
use crate::backend::Element;
use crate::batch::{Output, Row};
use crate::ops::{Buffer, Embed, Gather, Stream, Tap};
use crate::settings::Dtype;

#[inline(always)]
pub fn store_operand(out: &mut [f32], precision: Dtype, value: impl Fn(usize) -> f32) {
    for (column, out) in out.iter_mut().enumerate() {
        *out = value(column);
    }
    if precision == Dtype::Bf16 {
        out.iter_mut().for_each(|value| *value = u16::from_f32(*value).to_f32());
    }
}

/// Applies the first half of the norm to some columns of a row of the residual.
#[inline(always)]
pub fn derive_operand(
    residual: &[f32],
    gain: &[f32],
    precision: Dtype,
    operand: &mut [f32],
    squares: &mut [f32],
) {
    store_operand(operand, precision, |column| residual[column] * gain[column]);
    for (group, sum) in residual.as_chunks::<SQUARE_GROUP>().0.iter().zip(squares) {
        *sum = simd::sum(group, |value| value * value);
    }
}

/// Updates rows of the residual a panel at a time, and derives their operands and their squares.
pub fn finish_rows(
    state: &State,
    stream: Stream,
    gain: Buffer,
    width: usize,
    rows: usize,
    update: impl Fn(usize, usize, Outputs) -> Outputs + Sync,
) {
    let simd = state.simd;
    let precision = state.precision;
    let groups = width / SQUARE_GROUP;
    let gain = &state.arena.read::<f32>(gain)[..width];
    let mut buffers =
        [stream.residual, stream.operand, stream.squares].map(|it| state.arena.write::<f32>(it));
    let [residual, operand, squares] = &mut buffers;
    let each = residual[..rows * width]
        .par_chunks_mut(width)
        .zip(operand.par_chunks_mut(width))
        .zip(squares.par_chunks_mut(groups));
    each.enumerate().for_each(|(row, ((residual, operand), squares))| {
        simd.run(
            #[inline(always)]
            || {
                for (panel, values) in residual.as_chunks_mut().0.iter_mut().enumerate() {
                    *values = update(row, panel, *values);
                }
                derive_operand(residual, gain, precision, operand, squares);
            },
        )
    });
}

pub fn embed(state: &State, op: &Embed, rows: usize) {
    let table = &state.matrices[op.table.id];
    let tokens: &[Row] = &state.arena.read(op.rows);
    finish_rows(state, op.stream, op.gain, op.table.columns, rows, |row, panel, _| {
        table.values(tokens[row].token as usize, panel).map(|value| value * op.multiplier)
    });
}

pub fn gather(state: &State, op: &Gather, rows: usize) {
    let outputs = state.arena.read::<Output>(op.outputs);
    let copies = [
        (op.from.operand, op.operand, op.width),
        (op.from.squares, op.squares, op.width / SQUARE_GROUP),
    ];
    for (source, target, width) in copies {
        let source = state.arena.read::<f32>(source);
        let mut target = state.arena.write(target);
        for (output, target) in outputs[..rows].iter().zip(target.chunks_mut(width)) {
            target.copy_from_slice(&source[output.row as usize * width..][..width]);
        }
    }
}

pub fn tap(state: &State, op: &Tap, rows: usize) {
    let mut out = state.arena.write::<f32>(op.out);
    for row in 0..rows {
        let from = op.residual.at(row * op.width * size_of::<f32>());
        let out = &mut out[row * op.stride..][..op.width];
        out.iter_mut()
            .zip(&*state.arena.read::<f32>(from))
            .for_each(|(out, value)| *out = value * op.multiplier);
    }
}
