//! Matrix products, and what is fused onto their results.

use std::ops::Range;

use proofmark_protocol::op::SQUARE_GROUP;

use super::State;
use super::panel::{Outputs, PANEL};
use super::simd::{Simd, silu};
use super::stream::{derive_operand, store_operand};
use super::tasks::{Columns, PASS_ROWS, share, with_sums};
use super::weights::Weights;
use crate::ops::{Finish, Linear, Norm, Segment};
use crate::settings::Dtype;

pub fn linear(state: &State, op: &Linear, rows: usize) {
    let Some(routing) = op.routing else { return take(state, op, 0, 0..rows) };
    for index in 0..routing.segments(rows) {
        let Segment { expert, rows } = state.arena.read(routing.segments)[index];
        let first = index * routing.segment_rows;
        take(state, op, expert as usize, first..first + rows as usize);
    }
}

fn take(state: &State, op: &Linear, expert: usize, rows: Range<usize>) {
    for first in rows.clone().step_by(PASS_ROWS) {
        take_pass(state, op, expert, first..rows.end.min(first + PASS_ROWS));
    }
}

fn take_pass(state: &State, op: &Linear, expert: usize, rows: Range<usize>) {
    let inputs = op.weight.columns;
    let outputs = op.outputs();
    let operand = state.arena.read::<f32>(op.operand);
    let product = Product {
        weights: &state.matrices[op.weight.id],
        first_panel: expert * outputs.div_ceil(PANEL),
        operand: &operand[rows.start * inputs..rows.end * inputs],
        rows: rows.len(),
        simd: state.simd,
        precision: state.precision,
    };
    let scales = |norm| row_scales(state, norm, inputs, rows.start, rows.len());
    let write = |buffer| state.arena.write::<f32>(buffer);
    match op.finish {
        Finish::Project { norm, out, stride } => product.project(
            Columns::of(&mut write(out), rows.clone(), [stride, outputs], PANEL),
            scales(norm),
        ),
        Finish::Plain { out } => product
            .project(Columns::of(&mut write(out), rows, [outputs; 2], PANEL), [1.0; PASS_ROWS]),
        Finish::Gated { norm, out } => product.activate(
            Columns::of(&mut write(out), rows.clone(), [outputs / 2; 2], PANEL),
            None,
            scales(norm),
        ),
        Finish::Up { norm, gates, out } => {
            let gates = &state.arena.read(gates)[rows.start * outputs..];
            product.activate(
                Columns::of(&mut write(out), rows.clone(), [outputs; 2], PANEL),
                Some(gates),
                scales(norm),
            )
        }
        Finish::Residual { gain, stream } => product.add_to_stream(
            [
                Columns::of(&mut write(stream.residual), rows.clone(), [outputs; 2], PANEL),
                Columns::of(&mut write(stream.operand), rows.clone(), [outputs; 2], PANEL),
                Columns::of(
                    &mut write(stream.squares),
                    rows,
                    [outputs / SQUARE_GROUP; 2],
                    PANEL / SQUARE_GROUP,
                ),
            ],
            &state.arena.read(gain),
        ),
    }
}

/// A few rows of the operand, on their way over one matrix or one expert's part of it.
struct Product<'a> {
    weights: &'a Weights,
    first_panel: usize,
    operand: &'a [f32],
    rows: usize,
    simd: Simd,
    precision: Dtype,
}

impl Product<'_> {
    /// Multiplies `count` panels from each of `starts`. `finish` then gets their sums, as `[start][panel][row]`.
    #[inline(always)]
    fn multiply(&self, starts: &[usize], count: usize, finish: impl FnOnce(&[Outputs])) {
        with_sums(starts.len() * count * self.rows, |sums| {
            for (start, sums) in starts.iter().zip(sums.chunks_mut(count * self.rows)) {
                self.weights.multiply(self.simd, self.first_panel + start, self.operand, sums);
            }
            self.simd.run(
                #[inline(always)]
                || finish(sums),
            )
        })
    }

    fn project(&self, out: Columns, scales: [f32; PASS_ROWS]) {
        share(out.rows[0].len().div_ceil(PANEL), [out], |panels, [out]| {
            self.multiply(
                &[panels.start],
                panels.len(),
                #[inline(always)]
                |sums| {
                    for (row, out) in out.rows.into_iter().enumerate() {
                        for (panel, out) in out.chunks_mut(PANEL).enumerate() {
                            let sums = &sums[panel * self.rows + row];
                            out.iter_mut()
                                .zip(sums)
                                .for_each(|(out, sum)| *out = sum * scales[row]);
                        }
                    }
                },
            )
        });
    }

    /// Without `gates` from an earlier product, the first half of the matrix gives them.
    fn activate(&self, out: Columns, gates: Option<&[f32]>, scales: [f32; PASS_ROWS]) {
        let width = out.rows[0].len() / PANEL;
        share(width, [out], |panels, [out]| {
            let starts = [panels.start, width + panels.start];
            self.multiply(
                &starts[..if gates.is_some() { 1 } else { 2 }],
                panels.len(),
                #[inline(always)]
                |sums| {
                    let ups = &sums[sums.len() - panels.len() * self.rows..];
                    for (row, out) in out.rows.into_iter().enumerate() {
                        for (panel, out) in out.as_chunks_mut::<PANEL>().0.iter_mut().enumerate() {
                            let at = panel * self.rows + row;
                            let own = match gates {
                                Some(gates) => {
                                    gates.as_chunks().0[row * width + panels.start + panel]
                                }
                                None => scaled(&sums[at], scales[row]),
                            };
                            let ups = scaled(&ups[at], scales[row]);
                            store_operand(
                                out,
                                self.precision,
                                #[inline(always)]
                                |i| silu(own[i]) * ups[i],
                            );
                        }
                    }
                },
            )
        });
    }

    /// The stream is its residual, its operand and its squares.
    fn add_to_stream(&self, stream: [Columns; 3], gain: &[f32]) {
        share(stream[0].rows[0].len() / PANEL, stream, |panels, [residual, operand, squares]| {
            self.multiply(
                &[panels.start],
                panels.len(),
                #[inline(always)]
                |sums| {
                    let each = residual.rows.into_iter().zip(operand.rows).zip(squares.rows);
                    for (row, ((residual, operand), squares)) in each.take(self.rows).enumerate() {
                        for (panel, values) in
                            residual.as_chunks_mut::<PANEL>().0.iter_mut().enumerate()
                        {
                            values
                                .iter_mut()
                                .zip(sums[panel * self.rows + row])
                                .for_each(|(value, sum)| *value += sum);
                        }
                        derive_operand(
                            residual,
                            &gain[panels.start * PANEL..],
                            self.precision,
                            operand,
                            squares,
                        );
                    }
                },
            )
        });
    }
}

#[inline(always)]
fn scaled(sums: &Outputs, scale: f32) -> Outputs {
    std::array::from_fn(|i| sums[i] * scale)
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
