//! Attention over the paged cache, one block at a time with a running softmax.

use proofmark_protocol::op::BLOCK_TOKENS;
use rayon::prelude::*;

use super::simd::{self, exp, sum_lanes};
use super::stream::store_operand;
use super::{State, cache_index};
use crate::backend::Element;
use crate::batch::Row;
use crate::checkpoint::MAX_HEAD_SIZE;
use crate::ops::{Attend, qkv_width};

pub fn attend<K: Element>(state: &State, op: &Attend, count: usize) {
    let (heads, size, precision) = (op.heads, op.heads.size, state.precision);
    let rows: &[Row] = &state.arena.read(op.rows);
    let tables: &[u32] = &state.arena.read(op.tables);
    let queries: &[f32] = &state.arena.read(op.queries);
    let keys: &[K] = &state.arena.read(op.kv.keys);
    let values: &[K] = &state.arena.read(op.kv.values);
    let gates = op.gates.map(|gates| state.arena.read::<f32>(gates));
    let gates = gates.as_deref();
    let out = &mut state.arena.write::<f32>(op.out)[..count * heads.query * size];
    let scale = 1.0 / (size as f32).sqrt();

    let simd = state.simd;
    out.par_chunks_mut(size).enumerate().for_each(|(index, out)| {
        simd.run(
            #[inline(always)]
            || {
                let row = rows[index / heads.query];
                let kv_head = index % heads.query / (heads.query / heads.kv);
                let table = &tables[row.table as usize * op.table_width..][..op.table_width];
                let query = &queries[index * size..][..size];
                let length = row.length as usize;

                let mut mixed = [0.0f32; MAX_HEAD_SIZE];
                let (mixed, mut peak, mut mass) = (&mut mixed[..size], f32::NEG_INFINITY, 0.0);
                for (start, block) in (0..length).step_by(BLOCK_TOKENS).zip(table) {
                    let at = cache_index(heads, *block as usize * BLOCK_TOKENS, kv_head);
                    let mut scores = [0.0f32; BLOCK_TOKENS];
                    let scores = &mut scores[..BLOCK_TOKENS.min(length - start)];
                    for (score, key) in scores.iter_mut().zip(keys[at..].chunks(size)) {
                        *score = dot(query, key) * scale;
                    }
                    let new_peak = scores.iter().fold(peak, |peak, score| peak.max(*score));
                    let decay = exp(peak - new_peak);
                    for score in scores.iter_mut() {
                        *score = exp(*score - new_peak);
                    }
                    (peak, mass) = (new_peak, mass * decay + simd::sum(scores, |weight| weight));
                    let values = &values[at..][..scores.len() * size];
                    match size % 64 {
                        0 => mix::<K, 64>(mixed, decay, scores, values),
                        _ => mix::<K, 16>(mixed, decay, scores, values),
                    }
                }
                if let Some(gates) = gates {
                    let at = index / heads.query * qkv_width(heads, true)
                        + (index % heads.query * 2 + 1) * size;
                    mixed
                        .iter_mut()
                        .zip(&gates[at..])
                        .for_each(|(mixed, gate)| *mixed /= 1.0 + exp(-gate));
                }
                store_operand(out, precision, |i| if length == 0 { 0.0 } else { mixed[i] / mass });
            },
        )
    });
}

/// Adds the weighted values, `N` dimensions at a time so that their sums stay in registers.
#[inline(always)]
fn mix<K: Element, const N: usize>(mixed: &mut [f32], decay: f32, weights: &[f32], values: &[K]) {
    let size = mixed.len();
    for (part, mixed) in mixed.as_chunks_mut::<N>().0.iter_mut().enumerate() {
        let mut sums = *mixed;
        sums.iter_mut().for_each(|sum| *sum *= decay);
        for (weight, value) in weights.iter().zip(values.chunks_exact(size)) {
            let value = &value.as_chunks::<N>().0[part];
            for i in 0..N {
                sums[i] += weight * value[i].to_f32();
            }
        }
        *mixed = sums;
    }
}

#[inline(always)]
fn dot<K: Element>(query: &[f32], key: &[K]) -> f32 {
    let mut lanes = [0.0; 16];
    for (q, k) in query.as_chunks::<16>().0.iter().zip(key.as_chunks::<16>().0) {
        for lane in 0..16 {
            lanes[lane] += q[lane] * k[lane].to_f32();
        }
    }
    sum_lanes(std::array::from_fn(|lane| lanes[lane] + lanes[8 + lane]))
}
