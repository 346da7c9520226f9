//! Products of BF16 or quantised panels with operand rows, with every sum in a register.
//!
//! A quantised weight is unpacked in a register, to the BF16 value that `unpack.rs` gives it. So
//! neither the instructions nor the shape of a tile changes a bit.

use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
use std::array::from_fn;
use std::hint::black_box;

use bytemuck::cast;

use super::panel::{Outputs, PANEL, place};
use super::unpack::PackedTile;
use super::vectors::Vectors;
use crate::backend::packed::Strip;
use crate::checkpoint::quant::GROUP;

/// How far ahead of the loads to prefetch, over all the panels of a tile.
const AHEAD_BYTES: usize = 2048;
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

/// As [`bf16`].
pub fn packed<V: Vectors>(
    vectors: V,
    strip: Strip,
    words: &[u32],
    operand: &[f32],
    out: &mut [Outputs],
) {
    let columns = strip.columns();
    match strip.quant.bits {
        2 => multiply(vectors, Packed::<2, 0>(strip, words), operand, columns, out),
        3 => multiply(vectors, Packed::<2, 1>(strip, words), operand, columns, out),
        4 => multiply(vectors, Packed::<4, 0>(strip, words), operand, columns, out),
        5 => multiply(vectors, Packed::<4, 1>(strip, words), operand, columns, out),
        6 => multiply(vectors, Packed::<4, 2>(strip, words), operand, columns, out),
        _ => multiply(vectors, Packed::<4, 4>(strip, words), operand, columns, out),
    }
}

trait Panels: Copy {
    /// Whether a tile gains by having several panels. Unpacking keeps the adders busy with one or two.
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
        for row in 0..R {
            // SAFETY: the caller vouches for the column.
            let value = self.vectors.splat(unsafe { *self.rows[row].add(column) }.to_bits());
            for (sums, weights) in self.sums.iter_mut().zip(weights) {
                sums[row] = self.vectors.multiply_add(weights, value, sums[row]);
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
                4.. if const { V::SUMS >= 24 } => pass.take::<2, 4>(),
                6.. if const { V::SUMS < 24 && W::IS_CHEAP } => pass.take::<1, 6>(),
                4.. if const { V::SUMS < 24 } => pass.take::<1, 4>(),
                3 if const { W::IS_CHEAP } => pass.take::<1, 3>(),
                2.. if const { V::SUMS >= 24 || W::IS_CHEAP } => pass.take::<2, 2>(),
                2.. => pass.take::<1, 2>(),
                _ if const { W::IS_CHEAP } => pass.take::<4, 1>(),
                _ if const { V::SUMS >= 24 } => pass.take::<2, 1>(),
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
fn prefetch<T, const P: usize>(place: *const T) {
    // SAFETY: every x86-64 processor has SSE, and a prefetch takes any address.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(place.wrapping_byte_add(AHEAD_BYTES / P).cast()) };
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
        assert!(columns.is_multiple_of(2));
        let starts = panels.map(|panel| self.0[panel * columns..][..columns].as_ptr());
        let mut weights = [vectors.splat(0); P];
        for pair in 0..columns / 2 {
            starts.iter().for_each(|start| prefetch::<_, P>(start.wrapping_add(2 * pair)));
            for column in [2 * pair, 2 * pair + 1] {
                // SAFETY: the column is one of `columns`, which each panel has.
                unsafe {
                    for (weights, start) in weights.iter_mut().zip(starts) {
                        *weights = vectors.widen(&*start.add(column));
                    }
                    tile.add(column, weights);
                }
            }
        }
    }

    fn lane(row: usize) -> usize {
        row
    }
}

/// Strips whose codes have so many bits in each plane.
#[derive(Clone, Copy)]
struct Packed<'a, const LOW: usize, const HIGH: usize>(Strip, &'a [u32]);

impl<const LOW: usize, const HIGH: usize> Panels for Packed<'_, LOW, HIGH> {
    const IS_CHEAP: bool = false;

    #[inline(always)]
    fn add<V: Vectors, const P: usize, const R: usize>(
        self,
        panels: [usize; P],
        tile: &mut Tile<V, P, R>,
    ) {
        let Self(strip, words) = self;
        let vectors = tile.vectors;
        assert!(tile.columns == strip.columns() && [LOW, HIGH] == strip.plane_bits());
        let strips = panels.map(|panel| &words[panel * strip.words()..][..strip.words()]);
        let mut unpacker = Unpacker::<V, P, LOW, HIGH> {
            planes: [&[]; P],
            steps: [vectors.splat(0); P],
            offsets: [vectors.splat(0); P],
            levels: strip.quant.level_bytes().map(|levels| cast([levels; 4])),
        };
        for index in 0..strip.tiles {
            let first = index * GROUP;
            unpacker.start_half(vectors, strip, strips, index, 0);
            // SAFETY: the strip's tiles make up `columns`.
            unsafe {
                unpacker.add_word::<0, R>(tile, first);
                unpacker.add_word::<1, R>(tile, first);
                if strip.quant.has_halves() {
                    unpacker.start_half(vectors, strip, strips, index, 1);
                }
                unpacker.add_word::<2, R>(tile, first);
                unpacker.add_word::<3, R>(tile, first);
            }
        }
    }

    fn lane(row: usize) -> usize {
        place(row)
    }
}

/// One tile of each of `P` strips.
struct Unpacker<'a, V: Vectors, const P: usize, const LOW: usize, const HIGH: usize> {
    planes: [&'a [[u32; PANEL]]; P],
    steps: [V::Lanes; P],
    offsets: [V::Lanes; P],
    levels: Option<V::Lanes>,
}

impl<'a, V: Vectors, const P: usize, const LOW: usize, const HIGH: usize>
    Unpacker<'a, V, P, LOW, HIGH>
{
    #[inline(always)]
    fn start_half(
        &mut self,
        vectors: V,
        strip: Strip,
        strips: [&'a [u32]; P],
        index: usize,
        half: usize,
    ) {
        for (p, words) in strips.into_iter().enumerate() {
            let packed = PackedTile::of(strip, words, index);
            let [steps, minimums] = packed.scales(half);
            self.planes[p] = &packed.planes[..LOW + HIGH];
            self.steps[p] = cast(steps);
            self.offsets[p] = vectors.multiply(cast(minimums), vectors.splat((-1f32).to_bits()));
            for line in 0..(1 - half) * (LOW + HIGH + 1) {
                prefetch::<_, P>(packed.planes.as_ptr().wrapping_add(line));
            }
        }
    }

    /// Adds the tile's `WORD`th eight columns. The tile starts at column `first`.
    ///
    /// # Safety
    /// The tile's columns must be among those of `tile`.
    #[inline(always)]
    unsafe fn add_word<const WORD: usize, const R: usize>(
        &self,
        tile: &mut Tile<V, P, R>,
        first: usize,
    ) {
        // SAFETY: the caller vouches for the columns.
        unsafe {
            self.add_quad(tile, first, 2 * WORD);
            self.add_quad(tile, first, 2 * WORD + 1);
        }
    }

    /// # Safety
    /// As for `add_word`.
    #[inline(always)]
    unsafe fn add_quad<const R: usize>(&self, tile: &mut Tile<V, P, R>, first: usize, quad: usize) {
        let vectors = tile.vectors;
        let mut codes = self.steps;
        for (codes, planes) in codes.iter_mut().zip(self.planes) {
            *codes = quad_codes::<V, LOW, HIGH>(vectors, planes, quad);
            if let (4, 0, Some(levels)) = (LOW, HIGH, self.levels) {
                *codes = vectors.look_up(levels, *codes);
            }
        }
        for byte in 0..4 {
            let mut weights = codes;
            for (p, weights) in weights.iter_mut().enumerate() {
                let code = vectors.byte(codes[p], byte);
                *weights =
                    to_bf16(vectors, vectors.multiply_add(code, self.steps[p], self.offsets[p]));
            }
            // SAFETY: the caller vouches for the column.
            unsafe { tile.add(first + 4 * quad + byte, weights) };
        }
    }
}

/// The codes of four adjacent columns, a byte each.
#[inline(always)]
fn quad_codes<V: Vectors, const LOW: usize, const HIGH: usize>(
    vectors: V,
    planes: &[[u32; PANEL]],
    quad: usize,
) -> V::Lanes {
    let bit = quad * LOW;
    let low = vectors.shift(cast(planes[bit / 8]), bit as i32 % 8);
    let low = vectors.and(low, vectors.splat(((1 << LOW) - 1) * 0x0101_0101));
    if HIGH == 0 {
        return low;
    }
    let bit = quad * HIGH;
    let high = vectors.shift(cast(planes[LOW + bit / 8]), bit as i32 % 8 - LOW as i32);
    vectors.or(low, vectors.and(high, vectors.splat(((1 << HIGH) - 1) * (0x0101_0101 << LOW))))
}

/// To the nearest BF16, ties to even. The product with 65,535 has room for only eight bits of the
/// value, so the difference is the value rounded.
#[inline(always)]
fn to_bf16<V: Vectors>(vectors: V, value: V::Lanes) -> V::Lanes {
    let product = vectors.multiply(value, vectors.splat((-65535f32).to_bits()));
    vectors.multiply_add(value, vectors.splat(65536f32.to_bits()), product)
}

#[cfg(test)]
mod tests {
    use proofmark_protocol::Seeded;

    use super::super::unpack::{self, Tile};
    use super::super::vectors::{Avx2, Avx512};
    use super::*;
    use crate::backend::Element;
    use crate::checkpoint::quant::TYPES;

    const COLUMNS: usize = 512;
    const PANELS: usize = 7;

    fn check(vectors: impl Vectors) {
        let seeded = Seeded::centred(1, "dot", 1.0);
        let operand = Vec::from_iter((0..25 * COLUMNS).map(|at| seeded.value(at)));
        for quant in &TYPES {
            let strip = Strip::new(quant, COLUMNS);
            // Every F16 among these words is finite, and no BF16 is near the subnormal ones.
            let floor = if quant.name == "MXFP4" { 0x2000_2000 } else { 0 };
            let word = |at: usize| {
                (at as u32).wrapping_mul(0x9e37_79b9).rotate_left(at as u32) & 0xbfff_bfff | floor
            };
            let words = Vec::from_iter((0..PANELS * strip.words()).map(word));
            let mut tiles: Vec<Tile<u16>> = vec![[[0; PANEL]; GROUP]; PANELS * strip.tiles];
            for (at, tile) in tiles.iter_mut().enumerate() {
                unpack::tile(
                    strip,
                    &words[at / strip.tiles * strip.words()..],
                    at % strip.tiles,
                    tile,
                );
            }
            let unpacked = tiles.as_flattened();
            let sum = |panel: usize, row: usize, output: usize| {
                let terms =
                    unpacked[panel * COLUMNS..][..COLUMNS].iter().zip(&operand[row * COLUMNS..]);
                terms
                    .fold(0.0, |sum, (weights, x)| weights[place(output)].to_f32().mul_add(*x, sum))
            };
            for rows in [1, 2, 3, 5, 6, 11, 25] {
                let expected = (0..PANELS * rows)
                    .map(|at| from_fn(|output| sum(at / rows, at % rows, output)));
                let expected: Vec<Outputs> = expected.collect();
                let mut found = vec![[0.0; PANEL]; PANELS * rows];
                bf16(
                    vectors,
                    unpacked.as_flattened(),
                    &operand[..rows * COLUMNS],
                    COLUMNS,
                    &mut found,
                );
                assert!(found == expected, "{rows} rows of BF16");
                found.fill([0.0; PANEL]);
                packed(vectors, strip, &words, &operand[..rows * COLUMNS], &mut found);
                assert!(found == expected, "{rows} rows of {quant:?}");
            }
        }
    }

    #[test]
    fn every_tile_shape_gives_the_bits_of_one_sum_in_order() {
        check(Avx2::detect().expect("these tests need AVX2"));
        Avx512::detect().into_iter().for_each(check);
    }
}
