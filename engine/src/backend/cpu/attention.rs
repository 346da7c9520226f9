//! Attention over the paged cache, one block at a time with a running softmax. A block is widened
//! once for all the queries that share its KV head, and rows of one prompt take it as a tile.

use proofmark_protocol::op::BLOCK_TOKENS;
use rayon::prelude::*;

use super::simd::{self, Simd, exp, prefetch};
use super::stream::store_operand;
use super::{State, cache_index, with_thread_buffer};
use crate::backend::Element;
use crate::batch::Row;
use crate::ops::{Attend, qkv_width};
use crate::settings::Dtype;

pub const TILE_ROWS: usize = 16;

pub fn attend<K: Element>(state: &State, op: &Attend, count: usize) {
    let gates = op.gates.map(|gates| state.arena.read::<f32>(gates));
    let attention = Attention::<K> {
        op,
        simd: state.simd,
        precision: state.precision,
        rows: &state.arena.read(op.rows)[..count],
        tables: &state.arena.read(op.tables),
        queries: &state.arena.read(op.queries),
        keys: &state.arena.read(op.kv.keys),
        values: &state.arena.read(op.kv.values),
        gates: gates.as_deref(),
    };
    let width = op.heads.query * op.heads.size;
    let out = &mut state.arena.write::<f32>(op.out)[..count * width];
    let tiles = out.par_chunks_mut(TILE_ROWS * width).enumerate();
    tiles.for_each(|(tile, out)| attention.take_rows(tile * TILE_ROWS, out));
}

/// A *group* is one row's queries of one KV head. Groups are numbered row by row.
pub struct Attention<'a, K> {
    pub op: &'a Attend,
    pub simd: Simd,
    precision: Dtype,
    pub rows: &'a [Row],
    tables: &'a [u32],
    pub queries: &'a [f32],
    pub keys: &'a [K],
    pub values: &'a [K],
    gates: Option<&'a [f32]>,
}

impl<K: Element> Attention<'_, K> {
    /// Takes the rows of `out`, from the `first`.
    fn take_rows(&self, first: usize, out: &mut [f32]) {
        #[cfg(target_arch = "x86_64")]
        if self.take_as_tile(first, out) {
            return;
        }
        let heads = self.op.heads;
        let size = heads.size;
        let group = heads.query / heads.kv;
        let page = BLOCK_TOKENS * size;
        out.par_chunks_mut(group * size).enumerate().for_each(|(at, out)| {
            with_thread_buffer(2 * page + group * (size + 2), |space| {
                let (wide, partials) = space.split_at_mut(2 * page);
                start_partials(partials, size, [0.0, f32::NEG_INFINITY]);
                self.finish_group(first * heads.kv + at, 0, wide, partials, out);
            })
        });
    }

    /// Returns where each block that a group sees starts in the cache.
    pub fn pages(&self, index: usize) -> impl Iterator<Item = usize> + Clone {
        let Attend { heads, table_width, .. } = *self.op;
        let row = self.rows[index / heads.kv];
        let kv_head = index % heads.kv;
        let table = &self.tables[row.table as usize * table_width..][..table_width];
        let blocks = table.iter().take((row.length as usize).div_ceil(BLOCK_TOKENS));
        blocks.map(move |block| cache_index(heads, *block as usize * BLOCK_TOKENS, kv_head))
    }

    /// Takes a group's blocks after the first `taken`, and stores its results.
    pub fn finish_group(
        &self,
        index: usize,
        taken: usize,
        wide: &mut [f32],
        partials: &mut [f32],
        out: &mut [f32],
    ) {
        let Self { keys, values, gates, precision, .. } = *self;
        let heads = self.op.heads;
        let size = heads.size;
        let group = heads.query / heads.kv;
        let row = index / heads.kv;
        let queries = &self.queries[index * group * size..][..group * size];
        let length = self.rows[row].length as usize;
        simd::prefetch_to_write(out);
        let pages = self.pages(index);
        let has_next = index + 1 < self.rows.len() * heads.kv;
        let next_groups = has_next.then(|| self.pages(index + 1).next()).flatten();
        self.simd.run(
            #[inline(always)]
            || {
                let mut ahead = pages.clone().skip(taken + 1).chain(next_groups);
                for (at, start) in pages.zip((0..).step_by(BLOCK_TOKENS)).skip(taken) {
                    let used = BLOCK_TOKENS.min(length - start) * size;
                    let (wide_keys, wide_values) = wide[..2 * used].split_at_mut(used);
                    widen(wide_keys, &keys[at..]);
                    widen(wide_values, &values[at..]);
                    let next = ahead.next();
                    let each = queries.chunks_exact(size).zip(partials.chunks_exact_mut(size + 2));
                    for (turn, (query, partial)) in each.enumerate() {
                        if let Some((next, cache)) = next.zip([keys, values].get(turn)) {
                            prefetch(&cache[next..][..BLOCK_TOKENS * size]);
                        }
                        take_block(query, wide_keys, wide_values, partial);
                    }
                }
                let each = out.chunks_exact_mut(size).zip(partials.chunks_exact_mut(size + 2));
                for (head, (out, partial)) in (index * group - row * heads.query..).zip(each) {
                    let mass = partial[size + 1];
                    let mixed = &mut partial[..size];
                    if let Some(gates) = gates {
                        let at = row * qkv_width(heads, true) + (2 * head + 1) * size;
                        let gates = mixed.iter_mut().zip(&gates[at..]);
                        gates.for_each(|(mixed, gate)| *mixed /= 1.0 + exp(-gate));
                    }
                    let result = |i: usize| if length == 0 { 0.0 } else { mixed[i] / mass };
                    store_operand(out, precision, result);
                }
            },
        )
    }
}

/// A *partial* is one query's mixed values so far, then its peak and its mass.
pub fn start_partials<T: Copy>(partials: &mut [T], size: usize, [zero, lowest]: [T; 2]) {
    for partial in partials.chunks_exact_mut(size + 2) {
        partial.fill(zero);
        partial[size] = lowest;
    }
}

#[inline(always)]
pub fn widen<K: Element>(target: &mut [f32], source: &[K]) {
    target.iter_mut().zip(source).for_each(|(target, source)| *target = source.to_f32());
}

#[inline(always)]
pub fn softmax_scale(size: usize) -> f32 {
    1.0 / (size as f32).sqrt()
}

#[inline(always)]
fn take_block(query: &[f32], keys: &[f32], values: &[f32], partial: &mut [f32]) {
    let size = query.len();
    let (mixed, [peak, mass]) = partial.split_last_chunk_mut().expect("it has both");
    let scale = softmax_scale(size);
    let count = keys.len() / size;
    let mut lanes = [[0.0; 8]; BLOCK_TOKENS];
    for (lanes, key) in lanes.iter_mut().zip(keys.chunks_exact(size)) {
        *lanes =
            if size.is_multiple_of(64) { dot::<64>(query, key) } else { dot::<16>(query, key) };
    }
    let mut scores = simd::sum_each(&lanes);
    for (token, score) in scores.iter_mut().enumerate() {
        *score = if token < count { *score * scale } else { f32::NEG_INFINITY };
    }
    // As `Vectors::larger` does. `f32::max` may choose either of two zeros.
    let higher = |peak: f32, score: &f32| if *score > peak { *score } else { peak };
    let new_peak = scores.iter().fold(*peak, higher);
    let decay = exp(*peak - new_peak);
    scores.iter_mut().for_each(|score| *score = exp(*score - new_peak));
    (*peak, *mass) = (new_peak, *mass * decay + simd::sum(&scores, |weight| weight));
    match size % 64 {
        0 => mix::<64>(mixed, decay, &scores, values),
        _ => mix::<16>(mixed, decay, &scores, values),
    }
}

/// Adds the weighted values, `N` dimensions at a time so that their sums stay in registers.
#[inline(always)]
fn mix<const N: usize>(mixed: &mut [f32], decay: f32, weights: &[f32], values: &[f32]) {
    let size = mixed.len();
    for (part, mixed) in mixed.as_chunks_mut::<N>().0.iter_mut().enumerate() {
        let mut sums = *mixed;
        sums.iter_mut().for_each(|sum| *sum *= decay);
        for (weight, value) in weights.iter().zip(values.chunks_exact(size)) {
            let value = &value.as_chunks::<N>().0[part];
            for i in 0..N {
                sums[i] += weight * value[i];
            }
        }
        *mixed = sums;
    }
}

/// Eight partial sums, from `N` dimensions at a time.
#[inline(always)]
fn dot<const N: usize>(query: &[f32], key: &[f32]) -> [f32; 8] {
    let mut lanes = [0.0; 16];
    for (q, k) in query.as_chunks::<N>().0.iter().zip(key.as_chunks::<N>().0) {
        for (q, k) in q.as_chunks::<16>().0.iter().zip(k.as_chunks::<16>().0) {
            (0..16).for_each(|lane| lanes[lane] += q[lane] * k[lane]);
        }
    }
    std::array::from_fn(|lane| lanes[lane] + lanes[8 + lane])
}
