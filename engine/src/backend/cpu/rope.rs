//! The head norms, the rotary embedding and the write to the KV cache.

use super::linear::inverse_rms;
use super::{State, cache_index};
use crate::backend::Element;
use crate::batch::{NONE, Row};
use crate::ops::{Command, Rope};

pub fn rope<K: Element>(state: &State, op: &Rope, command: &Command) {
    let (heads, size) = (op.heads, op.heads.size);
    let rows = state.arena.read::<Row>(op.rows);
    let qkv = state.arena.read::<f32>(op.qkv);
    let angles = state.arena.read::<f32>(op.angles);
    let gains = op.gains.map(|gains| state.arena.read::<f32>(gains));
    let gain = |which: usize| gains.as_ref().map(|gains| &gains[which * size..][..size]);
    let mut queries = state.arena.write::<f32>(op.queries);
    let mut keys = state.arena.write::<K>(op.kv.keys);
    let mut values = state.arena.write::<K>(op.kv.values);

    for (index, row) in rows[..command.rows].iter().enumerate() {
        let position = row.position as usize;
        let angles = &angles[position * size..][..size];
        let source = |head| &qkv[(index * (heads.query + 2 * heads.kv) + head) * size..][..size];
        for head in 0..heads.query {
            let out = &mut queries[(index * heads.query + head) * size..][..size];
            rotate(source(head), gain(0), op.epsilon, angles, out);
        }
        if row.slot == NONE {
            continue;
        }
        for head in 0..heads.kv {
            let at = cache_index(heads, row.slot as usize, head);
            rotate(
                source(heads.query + head),
                gain(1),
                op.epsilon,
                angles,
                &mut keys[at..][..size],
            );
            for (out, value) in values[at..].iter_mut().zip(source(heads.query + heads.kv + head)) {
                *out = K::from_f32(*value);
            }
        }
    }
}

/// Dimension `i` pairs with `i + size / 2`, as in transformers.
fn rotate<O: Element>(
    x: &[f32],
    gain: Option<&[f32]>,
    epsilon: f32,
    angles: &[f32],
    out: &mut [O],
) {
    let half = x.len() / 2;
    let scale = inverse_rms(x.iter().map(|value| value * value).sum(), x.len(), epsilon);
    let normed = |i: usize| gain.map_or(x[i], |gain| x[i] * scale * gain[i]);
    for i in 0..half {
        let (a, b, cos, sin) = (normed(i), normed(half + i), angles[i], angles[half + i]);
        out[i] = O::from_f32(a * cos - b * sin);
        out[half + i] = O::from_f32(b * cos + a * sin);
    }
}
