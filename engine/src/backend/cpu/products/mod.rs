//! Products of panels with operand rows, with every sum in a register.
//!
//! Each sum takes its columns in order. So neither the instructions, nor the shape of a tile, nor the
//! form in which the weights are stored changes a bit.

mod compressed;
mod quantized;
#[cfg(test)]
mod tests;

use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
use std::array::from_fn;
use std::hint::black_box;

use bytemuck::cast;

pub use self::compressed::{compressed, compressed_in_pairs, expand};
pub use self::quantized::packed;
use super::panel::{Outputs, PANEL};
use super::vectors::Vectors;

/// A tile prefetches one stream, in the order of memory, from so many cache lines into its last panel. That
/// reaches the next tile's panels before they start.
const AHEAD_LINES: usize = 96;
/// The panels that meet every operand row before the next ones do. The cache holds them.
const BATCH: usize = 4;

/// `out[p * rows + r]` becomes panel `p` times operand row `r`.
pub fn bf16<V: Vectors>(
    vectors: V,
    panels: &[u16],
    operand: &[f32],
    columns: usize,
    out: &mut [Outputs],
) {
    multiply(vectors, Bf16(panels.as_chunks().0), operand, columns, out);
}

trait Panels: Copy {
    /// Whether a weight takes few instructions. A few rows are then bound by memory, and take one panel
    /// at a time, since that reads it in order.
    const IS_CHEAP: bool;

    /// Adds every column of these panels, in order, to the sums.
    fn add<V: Vectors, const P: usize, const R: usize>(
        self,
        panels: [usize; P],
        tile: &mut Tile<V, P, R>,
    );

    /// The lane that has a row's sum.
    fn lane(row: usize) -> usize;
}

/// The sums of `P` panels with `R` operand rows.
struct Tile<V: Vectors, const P: usize, const R: usize> {
    vectors: V,
    columns: usize,
    /// Each is the start of `columns` values.
    rows: [*const f32; R],
    sums: [[V::Lanes; R]; P],
}

impl<V: Vectors, const P: usize, const R: usize> Tile<V, P, R> {
    /// # Safety
    /// The column must be one of `columns`.
    #[inline(always)]
    unsafe fn add(&mut self, column: usize, weights: [V::Lanes; P]) {
        // SAFETY: the caller vouches for the column.
        unsafe { self.add_by::<false>(column, weights) }
    }

    /// With `PAIRED`, the column and each weight are two BF16 values.
    ///
    /// # Safety
    /// As for `add`.
    #[inline(always)]
    unsafe fn add_by<const PAIRED: bool>(&mut self, column: usize, weights: [V::Lanes; P]) {
        for row in 0..R {
            // SAFETY: the caller vouches for the column.
            let value = self.vectors.splat(unsafe { *self.rows[row].add(column) }.to_bits());
            for (sums, weights) in self.sums.iter_mut().zip(weights) {
                sums[row] = match PAIRED {
                    true => self.vectors.multiply_add_pairs(weights, value, sums[row]),
                    false => self.vectors.multiply_add(weights, value, sums[row]),
                };
            }
        }
    }
}

fn multiply<V: Vectors, W: Panels>(
    vectors: V,
    weights: W,
    operand: &[f32],
    columns: usize,
    out: &mut [Outputs],
) {
    let rows = operand.len() / columns;
    for (batch, out) in out.chunks_mut(BATCH * rows).enumerate() {
        let mut pass =
            Pass { vectors, weights, operand, columns, first_panel: batch * BATCH, row: 0, out };
        // Only the arms that these instructions can take are compiled.
        while pass.row < rows {
            match rows - pass.row {
                12.. if const { V::SUMS >= 24 && W::IS_CHEAP } => pass.take::<2, 12>(),
                12.. if const { V::SUMS >= 24 && !W::IS_CHEAP } => pass.take::<1, 12>(),
                8.. if const { V::SUMS >= 24 && W::IS_CHEAP } => pass.take::<2, 8>(),
                4.. if const { V::SUMS >= 24 && !W::IS_CHEAP } => pass.take::<2, 4>(),
                6.. if const { V::SUMS < 24 && W::IS_CHEAP } => pass.take::<1, 6>(),
                4.. if const { V::SUMS < 24 || W::IS_CHEAP } => pass.take::<1, 4>(),
                3 if const { W::IS_CHEAP } => pass.take::<1, 3>(),
                2.. if const { V::SUMS >= 24 && !W::IS_CHEAP } => pass.take::<2, 2>(),
                2.. => pass.take::<1, 2>(),
                _ if const { V::SUMS >= 24 && !W::IS_CHEAP } => pass.take::<2, 1>(),
                _ => pass.take::<1, 1>(),
            }
        }
    }
}

/// A batch of panels, on its way through the operand's rows.
struct Pass<'a, V, W> {
    vectors: V,
    weights: W,
    operand: &'a [f32],
    columns: usize,
    first_panel: usize,
    row: usize,
    out: &'a mut [Outputs],
}

impl<V: Vectors, W: Panels> Pass<'_, V, W> {
    /// Takes the next `R` rows, with `P` panels at a time. One past the end stands for the last.
    fn take<const P: usize, const R: usize>(&mut self) {
        let Self { vectors, weights, operand, columns, first_panel, row, .. } = *self;
        let rows = operand.len() / columns;
        let starts = from_fn(|at| operand[(row + at) * columns..][..columns].as_ptr());
        for (group, out) in self.out.chunks_mut(P * rows).enumerate() {
            let panels = from_fn(|at| first_panel + group * P + at.min(out.len() / rows - 1));
            let sums = vectors.run(
                #[inline(always)]
                || {
                    // The rows are hidden from the compiler, or it would work each address out at each load.
                    let sums = [[vectors.splat(0); R]; P];
                    let mut tile = Tile { vectors, columns, rows: black_box(starts), sums };
                    weights.add::<V, P, R>(panels, &mut tile);
                    tile.sums
                },
            );
            for (out, sums) in out.chunks_mut(rows).zip(sums) {
                for (out, sums) in out[row..].iter_mut().zip(sums) {
                    let lanes: Outputs = cast(sums);
                    *out = from_fn(|row| lanes[W::lane(row)]);
                }
            }
        }
        self.row += R;
    }
}

#[inline(always)]
fn prefetch<T>(place: *const T) {
    // SAFETY: every x86-64 processor has SSE, and a prefetch takes any address.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(place.cast()) };
}

#[derive(Clone, Copy)]
struct Bf16<'a>(&'a [[u16; PANEL]]);

impl Panels for Bf16<'_> {
    const IS_CHEAP: bool = true;

    #[inline(always)]
    fn add<V: Vectors, const P: usize, const R: usize>(
        self,
        panels: [usize; P],
        tile: &mut Tile<V, P, R>,
    ) {
        let Tile { vectors, columns, .. } = *tile;
        let starts = panels.map(|panel| self.0[panel * columns..][..columns].as_ptr());
        let mut weights = [vectors.splat(0); P];
        for column in 0..columns {
            // SAFETY: the column is one of `columns`, which each panel has.
            unsafe {
                for (weights, start) in weights.iter_mut().zip(starts) {
                    *weights = vectors.widen(&*start.add(column));
                }
                tile.add(column, weights);
            }
        }
    }

    fn lane(row: usize) -> usize {
        row
    }
}
