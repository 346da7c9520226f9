//! Operations that write the residual stream.

use proofmark_protocol::op::SQUARE_GROUP;

use super::State;
use super::panel::Outputs;
use super::simd;
use crate::backend::Element;
use crate::batch::{Output, Row};
use crate::ops::{Buffer, Embed, Gather, Stream};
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

/// Updates one row of the residual a panel at a time, and derives its operand and its squares.
pub fn finish_row(
    state: &State,
    stream: Stream,
    gain: Buffer,
    width: usize,
    row: usize,
    update: impl Fn(usize, Outputs) -> Outputs,
) {
    let mut residual = state.arena.write::<f32>(stream.residual);
    let residual = &mut residual[row * width..][..width];
    for (panel, values) in residual.as_chunks_mut().0.iter_mut().enumerate() {
        *values = update(panel, *values);
    }
    let gain = &state.arena.read::<f32>(gain)[..width];
    let mut operand = state.arena.write::<f32>(stream.operand);
    let operand = &mut operand[row * width..][..width];
    store_operand(operand, state.precision, |column| residual[column] * gain[column]);
    let mut squares = state.arena.write::<f32>(stream.squares);
    let squares = &mut squares[row * width / SQUARE_GROUP..];
    for (group, sum) in residual.chunks(SQUARE_GROUP).zip(squares) {
        *sum = simd::sum(group, |value| value * value);
    }
}

pub fn embed(state: &State, op: &Embed, rows: usize) {
    let table = &state.matrices[op.table.id];
    for (index, row) in state.arena.read::<Row>(op.rows)[..rows].iter().enumerate() {
        finish_row(state, op.stream, op.gain, op.table.columns, index, |panel, _| {
            table.values(row.token as usize, panel)
        });
    }
}

pub fn gather(state: &State, op: &Gather, rows: usize) {
    let outputs = state.arena.read::<Output>(op.outputs);
    let copies = [
        (op.from.operand, op.operand, op.width),
        (op.from.squares, op.squares, op.width / SQUARE_GROUP),
    ];
    for (source, target, width) in copies {
        let (source, mut target) = (state.arena.read::<f32>(source), state.arena.write(target));
        for (output, target) in outputs[..rows].iter().zip(target.chunks_mut(width)) {
            target.copy_from_slice(&source[output.row as usize * width..][..width]);
        }
    }
}
