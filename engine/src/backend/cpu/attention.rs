//! Attention over the paged cache, one block at a time with a running softmax.

use proofmark_protocol::op::BLOCK_TOKENS;
use rayon::prelude::*;

use super::dot::sum_lanes;
use super::stream::store_operand;
use super::{State, cache_index};
use crate::backend::Element;
use crate::batch::Row;
use crate::checkpoint::MAX_HEAD_SIZE;
use crate::ops::Attend;

pub fn attend<K: Element>(state: &State, op: &Attend, count: usize) {
    let (heads, size, precision) = (op.heads, op.heads.size, state.precision);
    let rows: &[Row] = &state.arena.read(op.rows);
    let tables: &[u32] = &state.arena.read(op.tables);
    let queries: &[f32] = &state.arena.read(op.queries);
    let keys: &[K] = &state.arena.read(op.kv.keys);
    let values: &[K] = &state.arena.read(op.kv.values);
    let out = &mut state.arena.write::<f32>(op.out)[..count * heads.query * size];
    let scale = 1.0 / (size as f32).sqrt();

    out.par_chunks_mut(size).enumerate().for_each(|(index, out)| {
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
            let decay = (peak - new_peak).exp();
            mixed.iter_mut().for_each(|sum| *sum *= decay);
            (peak, mass) = (new_peak, mass * decay);
            for (score, value) in scores.iter().zip(values[at..].chunks(size)) {
                let weight = (score - peak).exp();
                mass += weight;
                mixed.iter_mut().zip(value).for_each(|(sum, v)| *sum += weight * v.to_f32());
            }
        }
        store_operand(out, precision, |i| if length == 0 { 0.0 } else { mixed[i] / mass });
    });
}

fn dot<K: Element>(query: &[f32], key: &[K]) -> f32 {
    let mut lanes = [0.0; 8];
    for (q, k) in query.as_chunks::<8>().0.iter().zip(key.as_chunks::<8>().0) {
        for (lane, sum) in lanes.iter_mut().enumerate() {
            *sum += q[lane] * k[lane].to_f32();
        }
    }
    sum_lanes(lanes)
}
