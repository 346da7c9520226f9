//! Attention for sixteen rows of one prompt at once, over the blocks that all of them see whole.
//!
//! Each row has a lane, so nothing is summed across lanes. Every sum keeps the order that it has in
//! `attention.rs`, so a row gets the same bits in a tile as it does alone.

use bytemuck::{cast, cast_slice_mut};
use proofmark_protocol::op::BLOCK_TOKENS;

use super::attention::{Attention, TILE_ROWS, softmax_scale, start_partials, widen};
use super::simd::{Simd, exp};
use super::vectors::Vectors;
use super::with_thread_buffer;
use crate::backend::Element;

/// One value of each row.
type Lanes = [f32; TILE_ROWS];

impl<K: Element> Attention<'_, K> {
    /// Takes the rows of `out`, from the `first`. It returns false, and does nothing, unless they
    /// share a block.
    pub fn take_as_tile(&self, first: usize, out: &mut [f32]) -> bool {
        let heads = self.op.heads;
        let rows = &self.rows[first..][..out.len() / (heads.query * heads.size)];
        let is_one_prompt =
            rows.len() == TILE_ROWS && rows.iter().all(|row| row.table == rows[0].table);
        let blocks = rows.iter().map(|row| row.length as usize / BLOCK_TOKENS).min().unwrap_or(0);
        match self.simd {
            _ if !is_one_prompt || blocks == 0 => return false,
            Simd::Portable => return false,
            Simd::Avx2(vectors) => self.take_tile::<_, 2, 4>(vectors, first, blocks, out),
            Simd::Avx512(vectors, ..) => self.take_tile::<_, 4, 8>(vectors, first, blocks, out),
        }
        true
    }

    /// The registers hold the scores of `TOKENS` tokens, or the sums of `DIMENSIONS` dimensions.
    fn take_tile<V: Vectors, const TOKENS: usize, const DIMENSIONS: usize>(
        &self,
        vectors: V,
        first: usize,
        blocks: usize,
        out: &mut [f32],
    ) {
        let heads = self.op.heads;
        let size = heads.size;
        let group = heads.query / heads.kv;
        let page = BLOCK_TOKENS * size;
        let partials_length = group * (size + 2);
        let lanes_length = TILE_ROWS * (partials_length + group * size);
        with_thread_buffer(lanes_length + 2 * page + partials_length, |space| {
            let (lanes, space) = space.split_at_mut(lanes_length);
            let (wide, own_partials) = space.split_at_mut(2 * page);
            let (partials, queries) =
                cast_slice_mut::<_, Lanes>(lanes).split_at_mut(partials_length);
            for kv_head in 0..heads.kv {
                let index = |row: usize| (first + row) * heads.kv + kv_head;
                for row in 0..TILE_ROWS {
                    let own = &self.queries[index(row) * group * size..];
                    queries.iter_mut().zip(own).for_each(|(lanes, own)| lanes[row] = *own);
                }
                start_partials(partials, size, [[0.0; TILE_ROWS], [f32::NEG_INFINITY; TILE_ROWS]]);
                vectors.run(
                    #[inline(always)]
                    || {
                        let (keys, values) = wide.split_at_mut(page);
                        for at in self.pages(index(0)).take(blocks) {
                            widen(keys, &self.keys[at..]);
                            widen(values, &self.values[at..]);
                            let partials = partials.chunks_exact_mut(size + 2);
                            for (query, partial) in queries.chunks_exact(size).zip(partials) {
                                let scores = scores::<V, TOKENS>(vectors, query, keys);
                                mix::<V, DIMENSIONS>(vectors, scores, values, partial);
                            }
                        }
                    },
                );
                for row in 0..TILE_ROWS {
                    own_partials.iter_mut().zip(&*partials).for_each(|(own, all)| *own = all[row]);
                    let out = &mut out[(row * heads.kv + kv_head) * group * size..][..group * size];
                    self.finish_group(index(row), blocks, wide, own_partials, out);
                }
            }
        });
    }
}

#[inline(always)]
fn scores<V: Vectors, const TOKENS: usize>(
    vectors: V,
    query: &[Lanes],
    keys: &[f32],
) -> [V::Lanes; BLOCK_TOKENS] {
    let zero = vectors.splat(0);
    let scale = vectors.splat(softmax_scale(query.len()).to_bits());
    let query = query.as_chunks::<16>().0;
    let keys = keys.as_chunks::<16>().0.chunks_exact(TOKENS * query.len());
    let mut scores = [zero; BLOCK_TOKENS];
    for (scores, keys) in scores.as_chunks_mut::<TOKENS>().0.iter_mut().zip(keys) {
        let mut parts = [[zero; 8]; TOKENS];
        for part in 0..8 {
            let mut sums = [[zero; 2]; TOKENS];
            for (chunk, dimensions) in query.iter().enumerate() {
                for (token, sums) in sums.iter_mut().enumerate() {
                    let key = &keys[token * query.len() + chunk];
                    for (half, sum) in sums.iter_mut().enumerate() {
                        let at = 8 * half + part;
                        let key = vectors.splat(key[at].to_bits());
                        *sum = vectors.add(*sum, vectors.multiply(cast(dimensions[at]), key));
                    }
                }
            }
            for (parts, [low, high]) in parts.iter_mut().zip(sums) {
                parts[part] = vectors.add(low, high);
            }
        }
        for (score, parts) in scores.iter_mut().zip(&parts) {
            *score = vectors.multiply(sum_pairwise(vectors, parts), scale);
        }
    }
    scores
}

/// Adds a block's values to one partial of each row, by these scores.
#[inline(always)]
fn mix<V: Vectors, const DIMENSIONS: usize>(
    vectors: V,
    scores: [V::Lanes; BLOCK_TOKENS],
    values: &[f32],
    partial: &mut [Lanes],
) {
    let (mixed, [peak, mass]) = partial.split_last_chunk_mut().expect("it has both");
    let mut new_peak = cast(*peak);
    for score in scores {
        new_peak = vectors.larger(score, new_peak);
    }
    // The last is for the decay of what came before.
    let mut powers = [cast(*peak); BLOCK_TOKENS + 1];
    powers[..BLOCK_TOKENS].copy_from_slice(&scores);
    for power in &mut powers {
        *power = vectors.subtract(*power, new_peak);
    }
    for power in cast_slice_mut::<_, f32>(&mut powers) {
        *power = exp(*power);
    }
    let [weights @ .., decay] = powers;
    let mut masses = [vectors.splat(0); 8];
    for (token, weight) in weights.iter().enumerate() {
        masses[token % 8] = vectors.add(masses[token % 8], *weight);
    }
    *mass = cast(vectors.add(vectors.multiply(cast(*mass), decay), sum_pairwise(vectors, &masses)));
    *peak = cast(new_peak);

    let size = mixed.len();
    for (part, mixed) in mixed.as_chunks_mut::<DIMENSIONS>().0.iter_mut().enumerate() {
        let mut sums = [decay; DIMENSIONS];
        for (sum, before) in sums.iter_mut().zip(*mixed) {
            *sum = vectors.multiply(cast(before), decay);
        }
        for (weight, value) in weights.iter().zip(values.chunks_exact(size)) {
            for (sum, value) in sums.iter_mut().zip(&value.as_chunks::<DIMENSIONS>().0[part]) {
                *sum = vectors.add(*sum, vectors.multiply(*weight, vectors.splat(value.to_bits())));
            }
        }
        mixed.iter_mut().zip(sums).for_each(|(mixed, sum)| *mixed = cast(sum));
    }
}

/// In the order of `simd::sum_each`.
#[inline(always)]
fn sum_pairwise<V: Vectors>(vectors: V, parts: &[V::Lanes; 8]) -> V::Lanes {
    let even = vectors.add(vectors.add(parts[0], parts[4]), vectors.add(parts[2], parts[6]));
    let odd = vectors.add(vectors.add(parts[1], parts[5]), vectors.add(parts[3], parts[7]));
    vectors.add(even, odd)
}
