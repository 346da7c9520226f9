//! Products of quantised strips. A weight is unpacked in a register, to the BF16 value that `unpack.rs` gives it.

use bytemuck::cast;

use super::{AHEAD_LINES, Panels, Tile, multiply, prefetch};
use crate::backend::cpu::panel::{Outputs, PANEL, place};
use crate::backend::cpu::unpack::PackedTile;
use crate::backend::cpu::vectors::Vectors;
use crate::backend::packed::Strip;
use crate::checkpoint::quant::GROUP;

/// As [`super::bf16`].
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
        let ahead = strips[P - 1].as_ptr().wrapping_add(AHEAD_LINES * PANEL);
        let tile_words = P * strip.words() / strip.tiles;
        for index in 0..strip.tiles {
            let ahead = ahead.wrapping_add(index * tile_words);
            (0..P * (LOW + HIGH + 1)).for_each(|line| prefetch(ahead.wrapping_add(line * PANEL)));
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
