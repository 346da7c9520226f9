//! Unpacks quantised tiles into columns of a panel, 16 rows to a vector.

use std::convert::identity;

use super::panel::PANEL;
use crate::backend::Element;
use crate::backend::packed::Strip;
use crate::checkpoint::quant::{BLOCK_GROUPS, BlockType, GROUP, Scales};

pub type Tile<W> = [[W; PANEL]; GROUP];

/// One tile of a strip, as it is stored.
pub struct PackedTile<'a> {
    quant: &'static BlockType,
    pub planes: &'a [[u32; PANEL]],
    own: &'a [u32],
    shared: &'a [u32],
}

impl<'a> PackedTile<'a> {
    #[inline(always)]
    pub fn of(strip: Strip, words: &'a [u32], index: usize) -> Self {
        let tile = &words[index * strip.tile_words()..][..strip.tile_words()];
        let (planes, own) = tile.split_at(PANEL * strip.quant.bits);
        let shared = &words[strip.tiles * strip.tile_words()
            + index / BLOCK_GROUPS * PANEL * usize::from(strip.quant.is_k())..];
        Self { quant: strip.quant, planes: planes.as_chunks().0, own, shared }
    }

    #[inline(always)]
    pub fn scales(&self, half: usize) -> [[f32; PANEL]; 2] {
        let Self { quant, own, shared, .. } = *self;
        scales(quant, own, shared, half)
    }
}

#[inline(always)]
pub fn tile<W: Element>(strip: Strip, words: &[u32], index: usize, out: &mut Tile<W>) {
    let packed = PackedTile::of(strip, words, index);
    let planes = packed.planes;
    for (half, out) in out.chunks_exact_mut(GROUP / 2).enumerate() {
        let first = half * GROUP / 2;
        let scales = packed.scales(half);
        match (strip.quant.bits, strip.quant.level_bytes()) {
            (_, Some(levels)) => {
                let level = |code: u32| levels[code as usize % 16].into();
                columns::<W, 4, 0>(planes, scales, first, level, out)
            }
            (2, _) => columns::<W, 2, 0>(planes, scales, first, identity, out),
            (3, _) => columns::<W, 2, 1>(planes, scales, first, identity, out),
            (4, _) => columns::<W, 4, 0>(planes, scales, first, identity, out),
            (5, _) => columns::<W, 4, 1>(planes, scales, first, identity, out),
            (6, _) => columns::<W, 4, 2>(planes, scales, first, identity, out),
            _ => columns::<W, 4, 4>(planes, scales, first, identity, out),
        }
    }
}

/// Each row's step and minimum, in one half of a tile.
#[inline(always)]
fn scales(quant: &BlockType, own: &[u32], shared: &[u32], half: usize) -> [[f32; PANEL]; 2] {
    #[inline(always)]
    fn each_row(scales: impl Fn(usize) -> (f32, f32)) -> [[f32; PANEL]; 2] {
        let mut steps = [0.0; PANEL];
        let mut minimums = [0.0; PANEL];
        for row in 0..PANEL {
            (steps[row], minimums[row]) = scales(row);
        }
        [steps, minimums]
    }
    let zero = f32::from(quant.zero());
    let unit = 1.0 / f32::from(quant.divisor);
    let centred = |step: f32| (step * unit, step * (unit * zero));
    let narrow = &bytemuck::cast_slice::<_, u16>(own)[..PANEL];
    let shared = if quant.is_k() { &shared[..PANEL] } else { &[0; PANEL] };
    match quant.scales {
        Scales::Step => each_row(
            #[inline(always)]
            |row| centred(widen(narrow[row].into())),
        ),
        Scales::WideStep => each_row(
            #[inline(always)]
            |row| centred(narrow[row].to_f32()),
        ),
        Scales::StepAndMinimum => {
            let own = &own[..PANEL];
            each_row(
                #[inline(always)]
                |row| (widen(own[row]), widen(own[row] >> 16)),
            )
        }
        Scales::Factors | Scales::NarrowFactors => {
            let (first, bits) = if quant.has_halves() { (8 * half, 4) } else { (0, 8) };
            let mask = (1 << bits) - 1;
            each_row(
                #[inline(always)]
                |row| {
                    let own = i32::from(narrow[row]) >> first;
                    let step = widen(shared[row]) * (own & mask) as f32;
                    (step, widen(shared[row] >> 16) * (own >> bits & mask) as f32)
                },
            )
        }
        Scales::SignedFactors => each_row(
            #[inline(always)]
            |row| centred(widen(shared[row]) * f32::from((narrow[row] >> (8 * half)) as i8)),
        ),
    }
}

#[inline(always)]
fn columns<W: Element, const LOW: usize, const HIGH: usize>(
    planes: &[[u32; PANEL]],
    [steps, minimums]: [[f32; PANEL]; 2],
    first: usize,
    level: impl Fn(u32) -> u32,
    out: &mut [[W; PANEL]],
) {
    for (column, out) in (first..).zip(out) {
        let byte = column % 4 * 8;
        let low_bit = column / 4 * LOW;
        let high_bit = column / 4 * HIGH;
        let low = planes[low_bit / 8];
        let high = planes[if HIGH == 0 { 0 } else { LOW + high_bit / 8 }];
        for row in 0..PANEL {
            let low = low[row] >> (byte + low_bit % 8) & ((1 << LOW) - 1);
            let high = high[row] >> (byte + high_bit % 8) & ((1 << HIGH) - 1);
            let code = level(low | high << LOW) as i32 as f32;
            let step = steps[row];
            let least = minimums[row];
            out[row] = W::from_f32(code * step - least);
        }
    }
}

/// The F16 in the low bits, in a form that vectorises. An infinity becomes NaN.
#[inline(always)]
fn widen(bits: u32) -> f32 {
    let low = bits & 0x7fff;
    let magnitude = match low {
        ..0x400 => low as i32 as f32 / (1 << 24) as f32,
        0x7c00.. => f32::NAN,
        _ => f32::from_bits((low << 13) + (112 << 23)),
    };
    f32::from_bits(magnitude.to_bits() | (bits & 0x8000) << 16)
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_finite_half_widens_exactly() {
        for half in (0..=u16::MAX).map(half::f16::from_bits) {
            let wide = super::widen(half.to_bits().into());
            assert!(if half.is_finite() {
                wide.to_bits() == half.to_f32().to_bits()
            } else {
                wide.is_nan()
            });
        }
    }
}
