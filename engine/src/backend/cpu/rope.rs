//! The head norms, the rotary embedding and the write to the KV cache.

use rayon::prelude::*;

use super::linear::inverse_rms;
use super::{State, cache_index, simd};
use crate::backend::Element;
use crate::batch::{NONE, Row};
use crate::checkpoint::MAX_HEAD_SIZE;
use crate::ops::{Command, Rope, qkv_width};

pub fn rope<K: Element>(state: &State, op: &Rope, command: &Command) {
    let heads = op.heads;
    let size = op.heads.size;
    let spacing = 1 + usize::from(op.gated);
    let rows = state.arena.read::<Row>(op.rows);
    let mut qkv = state.arena.write::<f32>(op.qkv);
    if let Some(biases) = op.biases.map(|biases| state.arena.read::<f32>(biases)) {
        for row in qkv.chunks_mut(qkv_width(heads, op.gated)).take(command.rows) {
            row.iter_mut().zip(&*biases).for_each(|(value, bias)| *value += bias);
        }
    }
    let angles = state.arena.read::<f32>(op.angles);
    let gains = op.gains.map(|gains| state.arena.read::<f32>(gains));
    let gain = |which: usize| gains.as_ref().map(|gains| &gains[which * size..][..size]);
    let mut queries = state.arena.write::<f32>(op.queries);
    let mut keys = state.arena.write::<K>(op.kv.keys);
    let mut values = state.arena.write::<K>(op.kv.values);

    let rows = &rows[..command.rows];
    for row in rows.iter().filter(|row| row.cache_row != NONE) {
        for at in (0..heads.kv).map(|head| cache_index(heads, row.cache_row as usize, head)) {
            [&keys, &values].iter().for_each(|cache| simd::prefetch_to_write(&cache[at..][..size]));
        }
    }
    let simd = state.simd;
    let qkv = &qkv[..];
    let angles = &angles[..];
    let [query_gain, key_gain] = [gain(0), gain(1)];
    let source = |index: usize, head: usize| {
        &qkv[index * qkv_width(heads, op.gated) + head * size..][..size]
    };
    let angles_of = |row: &Row| {
        let position = row.position as usize;
        &angles[position * op.rotated..][..op.rotated]
    };
    let each = rows.par_iter().zip(queries.par_chunks_mut(heads.query * size)).enumerate();
    each.for_each(|(index, (row, queries))| {
        simd.run(
            #[inline(always)]
            || {
                for (head, out) in queries.chunks_mut(size).enumerate() {
                    rotate(
                        source(index, spacing * head),
                        query_gain,
                        op.epsilon,
                        angles_of(row),
                        out,
                    );
                    out.iter_mut().for_each(|value| *value *= op.query_multiplier);
                }
            },
        )
    });
    simd.run(
        #[inline(always)]
        || {
            for (index, row) in rows.iter().enumerate() {
                if row.cache_row == NONE {
                    continue;
                }
                for head in 0..heads.kv {
                    let at = cache_index(heads, row.cache_row as usize, head);
                    let key = source(index, spacing * heads.query + head);
                    rotate(key, key_gain, op.epsilon, angles_of(row), &mut keys[at..][..size]);
                    let value = source(index, spacing * heads.query + heads.kv + head);
                    values[at..]
                        .iter_mut()
                        .zip(value)
                        .for_each(|(out, value)| *out = K::from_f32(*value));
                }
            }
        },
    );
}

/// Dimension `i` pairs with `i + angles.len() / 2`, as in transformers.
#[inline(always)]
fn rotate<O: Element>(
    x: &[f32],
    gain: Option<&[f32]>,
    epsilon: f32,
    angles: &[f32],
    out: &mut [O],
) {
    let half = angles.len() / 2;
    let mut normed = None;
    let x = gain.map_or(x, |gain| {
        let normed = normed.insert([0.0; MAX_HEAD_SIZE]);
        let scale = inverse_rms(simd::sum(x, |value| value * value), x.len(), epsilon);
        for (normed, (x, gain)) in normed.iter_mut().zip(x.iter().zip(gain)) {
            *normed = x * scale * gain;
        }
        normed
    });
    let [a, b] = [&x[..half], &x[half..][..half]];
    let [cos, sin] = [&angles[..half], &angles[half..][..half]];
    let (first, second) = out[..2 * half].split_at_mut(half);
    for i in 0..half {
        first[i] = O::from_f32(a[i] * cos[i] - b[i] * sin[i]);
        second[i] = O::from_f32(b[i] * cos[i] + a[i] * sin[i]);
    }
    out.iter_mut().zip(x).skip(2 * half).for_each(|(out, x)| *out = O::from_f32(*x));
}
