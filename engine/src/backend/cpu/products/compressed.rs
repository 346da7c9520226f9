//! Products of compressed BF16 panels, which are expanded in registers.

use std::array::from_fn;

use bytemuck::{cast, cast_slice_mut};

use super::{AHEAD_LINES, Panels, Tile, multiply, prefetch};
use crate::backend::cpu::compressed::{Compressed, GROUP_COLUMNS, Line, Panel};
use crate::backend::cpu::panel::{Outputs, PANEL};
use crate::backend::cpu::vectors::{Avx2, Avx512Bf16, Vectors};
use crate::backend::cpu::with_thread_buffer;

/// As [`super::bf16`], for the panels from the `first`.
pub fn compressed<V: Vectors>(
    vectors: V,
    (matrix, first): (&Compressed, usize),
    operand: &[f32],
    columns: usize,
    out: &mut [Outputs],
) {
    multiply(vectors, Stored::<false>(matrix, first), operand, columns, out);
}

/// As [`compressed`], two columns to an instruction. Every value of the operand must be a BF16.
pub fn compressed_in_pairs(
    vectors: Avx512Bf16,
    (matrix, first): (&Compressed, usize),
    operand: &[f32],
    columns: usize,
    out: &mut [Outputs],
) {
    with_thread_buffer(operand.len() / 2, |pairs| {
        vectors.run(
            #[inline(always)]
            || {
                let words = cast_slice_mut::<_, u32>(pairs);
                for (word, [earlier, later]) in words.iter_mut().zip(operand.as_chunks().0) {
                    *word = earlier.to_bits() + (later.to_bits() >> 16);
                }
            },
        );
        multiply(vectors, Stored::<true>(matrix, first), pairs, columns / 2, out);
    });
}

/// Writes a panel's plain columns.
pub fn expand(vectors: Avx2, panel: Panel, out: &mut [[u16; PANEL]]) {
    vectors.run(
        #[inline(always)]
        || {
            let mut reader = Reader::of(panel);
            for (group, out) in cast_slice_mut::<_, [[[u32; 8]; 2]; 4]>(out).iter_mut().enumerate()
            {
                (0..3).for_each(|line| prefetch(reader.next.wrapping_add(AHEAD_LINES + line)));
                // SAFETY: the groups come in order.
                let [first, second] = unsafe { reader.take(vectors, group) };
                let pairs = [
                    vectors.interleave(first[0], first[1]),
                    vectors.interleave(second[0], second[1]),
                ];
                for (out, [top, bottom]) in out.iter_mut().zip(cast::<_, [[[u32; 8]; 2]; 4]>(pairs))
                {
                    out[0] = from_fn(|row| (top[row] >> 16) + (bottom[row] & 0xffff_0000));
                    out[1] = from_fn(|row| (top[row] & 0xffff) + (bottom[row] << 16));
                }
            }
        },
    )
}

/// The compiler keeps a branch that calls this out of the way.
#[cold]
#[inline(always)]
fn mark_as_rare() {}

/// Goes through a panel's groups.
struct Reader<'a> {
    panel: Panel<'a>,
    next: *const Line,
}

impl<'a> Reader<'a> {
    #[inline(always)]
    fn of(panel: Panel<'a>) -> Self {
        Self { next: panel.lines.as_ptr(), panel }
    }

    /// Returns the low and the high bytes of the group's first four columns, and then of its others.
    ///
    /// # Safety
    /// Each earlier group must have been taken once, and no other.
    #[inline(always)]
    unsafe fn take<V: Vectors>(&mut self, vectors: V, group: usize) -> [[V::Lanes; 2]; 2] {
        let start = self.next;
        // SAFETY: a panel has three lines for each group, and one more for each raw one.
        let line = |index| -> V::Lanes { cast(unsafe { *start.add(index) }) };
        let highs = if self.panel.raw[group] == 0 {
            self.next = start.wrapping_add(3);
            let table = cast([self.panel.table; 4]);
            let nibbles = vectors.splat(0x0f0f_0f0f);
            [
                vectors.look_up(table, vectors.and(line(2), nibbles)),
                vectors.look_up(table, vectors.and(vectors.shift(line(2), 4), nibbles)),
            ]
        } else {
            mark_as_rare();
            self.next = start.wrapping_add(4);
            [line(2), line(3)]
        };
        [[line(0), highs[0]], [line(1), highs[1]]]
    }
}

/// With `PAIRED`, each column of the operand is two BF16 values.
#[derive(Clone, Copy)]
struct Stored<'a, const PAIRED: bool>(&'a Compressed, usize);

impl<const PAIRED: bool> Panels for Stored<'_, PAIRED> {
    const IS_CHEAP: bool = true;

    #[inline(always)]
    fn add<V: Vectors, const P: usize, const R: usize>(
        self,
        panels: [usize; P],
        tile: &mut Tile<V, P, R>,
    ) {
        let Self(matrix, first) = self;
        let vectors = tile.vectors;
        let groups = tile.columns / if PAIRED { GROUP_COLUMNS / 2 } else { GROUP_COLUMNS };
        let mut readers = panels.map(|panel| Reader::of(matrix.panel(first + panel)));
        assert!(readers.iter().all(|reader| reader.panel.raw.len() == groups));
        let ahead = readers[P - 1].next.wrapping_add(AHEAD_LINES);
        for group in 0..groups {
            (0..3 * P).for_each(|line| prefetch(ahead.wrapping_add(3 * P * group + line)));
            let mut quads = [[[vectors.splat(0); 2]; P]; 2];
            // SAFETY: the groups come in order, and make up `columns`.
            unsafe {
                for (p, reader) in readers.iter_mut().enumerate() {
                    [quads[0][p], quads[1][p]] = reader.take(vectors, group);
                }
                add_quad::<V, P, R, PAIRED>(tile, 2 * group, quads[0]);
                add_quad::<V, P, R, PAIRED>(tile, 2 * group + 1, quads[1]);
            }
        }
    }

    fn lane(row: usize) -> usize {
        row
    }
}

/// Adds four columns, from each panel's low and high bytes.
///
/// # Safety
/// They must be among the columns of `tile`.
#[inline(always)]
unsafe fn add_quad<V: Vectors, const P: usize, const R: usize, const PAIRED: bool>(
    tile: &mut Tile<V, P, R>,
    quad: usize,
    bytes: [[V::Lanes; 2]; P],
) {
    let mut pairs = [[tile.vectors.splat(0); P]; 2];
    for (p, [lows, highs]) in bytes.into_iter().enumerate() {
        [pairs[0][p], pairs[1][p]] = tile.vectors.interleave(lows, highs);
    }
    // SAFETY: the caller vouches for the columns.
    unsafe {
        add_pair::<V, P, R, PAIRED>(tile, 2 * quad, pairs[0]);
        add_pair::<V, P, R, PAIRED>(tile, 2 * quad + 1, pairs[1]);
    }
}

/// # Safety
/// As for `add_quad`.
#[inline(always)]
unsafe fn add_pair<V: Vectors, const P: usize, const R: usize, const PAIRED: bool>(
    tile: &mut Tile<V, P, R>,
    pair: usize,
    weights: [V::Lanes; P],
) {
    let vectors = tile.vectors;
    // SAFETY: the caller vouches for the columns.
    unsafe {
        if PAIRED {
            return tile.add_by::<true>(pair, weights);
        }
        let mut columns = [weights; 2];
        for (p, weights) in weights.into_iter().enumerate() {
            [columns[0][p], columns[1][p]] = vectors.halves(weights);
        }
        tile.add(2 * pair, columns[0]);
        tile.add(2 * pair + 1, columns[1]);
    }
}
