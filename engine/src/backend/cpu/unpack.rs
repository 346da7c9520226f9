//! Unpacks quantised tiles into columns of a panel, 16 rows to a vector.

use proofmark_protocol::quant::{BLOCK_GROUPS, GROUP, Quant};

use super::panel::PANEL;
use crate::backend::Element;
use crate::backend::packed::{LOW_WORDS, Strip};

pub type Tile<W> = [[W; PANEL]; GROUP];

/// One tile of a strip, as it is stored.
pub struct PackedTile<'a> {
    quant: Quant,
    pub planes: &'a [[u32; PANEL]],
    own: &'a [u16],
    shared: &'a [u32],
}

impl<'a> PackedTile<'a> {
    #[inline(always)]
    pub fn of(strip: Strip, words: &'a [u32], index: usize) -> Self {
        let tile = &words[index * strip.tile_words()..][..strip.tile_words()];
        let (planes, own) = tile.split_at(PANEL * strip.quant.bits());
        let own = &bytemuck::cast_slice::<_, u16>(own)[..PANEL];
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
        match strip.quant.bits() {
            4 => columns::<W, 0>(planes, scales, first, out),
            5 => columns::<W, 1>(planes, scales, first, out),
            6 => columns::<W, 2>(planes, scales, first, out),
            _ => columns::<W, 4>(planes, scales, first, out),
        }
    }
}

/// Each row's step and minimum, in one half of a tile.
#[inline(always)]
fn scales(quant: Quant, own: &[u16], shared: &[u32], half: usize) -> [[f32; PANEL]; 2] {
    let mut steps = [0.0; PANEL];
    let mut minimums = [0.0; PANEL];
    let zero = (1 << (quant.bits() - 1)) as f32;
    let shared = if quant.is_k() { &shared[..PANEL] } else { &[0; PANEL] };
    for row in 0..PANEL {
        let own = own[row];
        let both = shared[row];
        let centred = |step| (step, step * zero);
        (steps[row], minimums[row]) = match quant {
            Quant::Q4K | Quant::Q5K => {
                (widen(both) * f32::from(own & 255), widen(both >> 16) * f32::from(own >> 8))
            }
            Quant::Q6K => centred(widen(both) * f32::from((own >> (8 * half)) as i8)),
            Quant::Q5_0 | Quant::Q8_0 => centred(widen(own.into())),
        };
    }
    [steps, minimums]
}

#[inline(always)]
fn columns<W: Element, const HIGH: usize>(
    planes: &[[u32; PANEL]],
    [steps, minimums]: [[f32; PANEL]; 2],
    first: usize,
    out: &mut [[W; PANEL]],
) {
    for (column, out) in (first..).zip(out) {
        let byte = column % 4 * 8;
        let bit = column / 4 * HIGH;
        let low = planes[column / 8];
        let high = planes[if HIGH == 0 { 0 } else { LOW_WORDS + bit / 8 }];
        for row in 0..PANEL {
            let low = low[row] >> (byte + column / 4 % 2 * 4) & 15;
            let high = high[row] >> (byte + bit % 8) & ((1 << HIGH) - 1);
            let code = (low | high << 4) as i32 as f32;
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
