//! The Gated DeltaNet: a short convolution, and then the delta rule on a state for each value head.

use proofmark_protocol::op::{DELTA_EPSILON, DeltaHeads};
use rayon::prelude::*;

use super::State;
use super::linear::inverse_rms;
use super::simd::{self, exp, silu};
use super::stream::store_operand;
use crate::batch::{NONE, Row};
use crate::checkpoint::MAX_HEAD_SIZE;
use crate::ops::Delta;

pub fn delta(state: &State, op: &Delta, count: usize) {
    let heads = op.heads;
    let precision = state.precision;
    let simd = state.simd;
    let rows = state.arena.read::<Row>(op.rows);
    let inputs = state.arena.read::<f32>(op.inputs);
    let constants: &[f32] = &state.arena.read(op.constants);
    let mut states = state.arena.write::<f32>(op.states);
    let mut out = state.arena.write::<f32>(op.out);
    let slot_size = heads.value * heads.record();
    let slot_of = |row: &Row| (row.slot != NONE).then_some(row.slot as usize);
    let each = inputs.chunks(heads.inputs()).zip(out.chunks_mut(heads.outputs()));
    for (row, (inputs, out)) in rows[..count].iter().zip(each) {
        let Some(slot) = slot_of(row) else {
            out.fill(0.0);
            continue;
        };
        let head_states = states[slot * slot_size..][..slot_size].par_chunks_mut(heads.record());
        let all = head_states.zip(out.par_chunks_mut(heads.value_size)).enumerate();
        all.for_each(|(head, (head_state, out))| {
            if row.position == 0 {
                head_state.fill(0.0);
            }
            simd.run(
                #[inline(always)]
                || {
                    let result = step(op, head, inputs, constants, head_state);
                    store_operand(out, precision, |column| result[column]);
                },
            )
        });
        if let Some(snapshots) = op.snapshots.filter(|_| row.snapshot != NONE) {
            let copy =
                &mut state.arena.write::<f32>(snapshots)[row.snapshot as usize * slot_size..];
            copy[..slot_size].copy_from_slice(&states[slot * slot_size..][..slot_size]);
        }
    }
}

#[inline(always)]
fn step(
    op: &Delta,
    head: usize,
    inputs: &[f32],
    constants: &[f32],
    head_state: &mut [f32],
) -> [f32; MAX_HEAD_SIZE] {
    let heads = op.heads;
    let DeltaHeads { key_size, value_size, .. } = op.heads;
    let (taps, constants) = constants.split_at(heads.channels() * heads.taps);
    let rate = constants[head];
    let bias = constants[heads.value + head];
    let gains = &constants[2 * heads.value..];
    let (gates, scalars) = inputs[heads.channels()..].split_at(heads.outputs());
    let strength = 1.0 / (1.0 + exp(-scalars[head]));
    let time = scalars[heads.value + head] + bias;
    let softplus = if time > 20.0 { time } else { exp(time).ln_1p() };

    let (matrix, window) = head_state.split_at_mut(key_size * value_size);
    let mut convolved = convolve(heads, head, inputs, taps, window);
    let (query, rest) = convolved.split_at_mut(key_size);
    let (key, value) = rest.split_at_mut(key_size);
    normalise(query, 1.0 / (key_size as f32).sqrt());
    normalise(key, 1.0);

    let decay = exp(rate * softplus);
    let mut result = [0.0; MAX_HEAD_SIZE];
    for (part, result) in result[..value_size].as_chunks_mut::<16>().0.iter_mut().enumerate() {
        let mut recalled = [0.0; 16];
        for (row, key) in matrix.chunks_exact(value_size).zip(&*key) {
            let row = &row.as_chunks::<16>().0[part];
            (0..16).for_each(|i| recalled[i] += row[i] * key);
        }
        let change: [f32; 16] =
            std::array::from_fn(|i| (value[part * 16 + i] - recalled[i] * decay) * strength);
        for (row, (key, query)) in matrix.chunks_exact_mut(value_size).zip(key.iter().zip(&*query))
        {
            let row = &mut row.as_chunks_mut::<16>().0[part];
            for i in 0..16 {
                row[i] = row[i] * decay + key * change[i];
                result[i] += row[i] * query;
            }
        }
    }
    let scale = inverse_rms(simd::sum(&result[..value_size], |x| x * x), value_size, op.epsilon);
    let factors = gains.iter().zip(&gates[head * value_size..][..value_size]);
    result
        .iter_mut()
        .zip(factors)
        .for_each(|(x, (gain, gate))| *x = *x * scale * gain * silu(*gate));
    result
}

/// Returns one head's query, key and value, and moves its window on by a row.
#[inline(always)]
fn convolve(
    heads: DeltaHeads,
    head: usize,
    inputs: &[f32],
    taps: &[f32],
    window: &mut [f32],
) -> [f32; 3 * MAX_HEAD_SIZE] {
    let channels = heads.head_channels();
    let keys = heads.key * heads.key_size;
    let key_head = if heads.tiled { head % heads.key } else { head / (heads.value / heads.key) };
    let first_key = key_head * heads.key_size;
    let first_value = 2 * keys + head * heads.value_size;
    let sources = (first_key..first_key + heads.key_size)
        .chain(keys + first_key..keys + first_key + heads.key_size)
        .chain(first_value..first_value + heads.value_size);
    let mut out = [0.0; 3 * MAX_HEAD_SIZE];
    for (own, source) in sources.clone().enumerate() {
        let history = window[own..].iter().step_by(channels).chain([&inputs[source]]);
        out[own] = history.zip(&taps[source * heads.taps..]).map(|(input, tap)| input * tap).sum();
    }
    window.copy_within(channels.., 0);
    let newest = &mut window[(heads.taps - 2) * channels..];
    newest.iter_mut().zip(sources).for_each(|(held, source)| *held = inputs[source]);
    out[..channels].iter_mut().for_each(|x| *x = silu(*x));
    out
}

#[inline(always)]
fn normalise(vector: &mut [f32], length: f32) {
    let square = simd::sum(vector, |x| x * x);
    let scale = length / (square + DELTA_EPSILON).sqrt();
    vector.iter_mut().for_each(|x| *x *= scale);
}
