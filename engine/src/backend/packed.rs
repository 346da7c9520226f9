//! Quantised weights as the back ends keep them: in strips of 16 rows.
//!
//! A strip has a tile for each group of 32 columns, and then, for a K type, each block's shared
//! scales. A tile has three planes: the low four or two bits of the codes, their other bits, and the
//! groups' own scales. Within a word, each byte serves every fourth column.

use crate::checkpoint::Tensor;
use crate::checkpoint::quant::{BLOCK_GROUPS, BlockType, GROUP, Scales};

pub const STRIP_ROWS: usize = 16;

pub type TensorRow<'a> = (&'a Tensor, usize);

#[derive(Clone, Copy)]
pub struct Strip {
    pub quant: &'static BlockType,
    pub tiles: usize,
}

impl Strip {
    pub fn new(quant: &'static BlockType, columns: usize) -> Self {
        Self { quant, tiles: columns / GROUP }
    }

    pub fn columns(self) -> usize {
        self.tiles * GROUP
    }

    /// The bits of a code in the first two planes. A row has as many words there.
    pub fn plane_bits(self) -> [usize; 2] {
        let low = if self.quant.bits < 4 { 2 } else { 4 };
        [low, self.quant.bits - low]
    }

    pub fn tile_words(self) -> usize {
        let own_bytes = if self.quant.scales == Scales::StepAndMinimum { 4 } else { 2 };
        STRIP_ROWS * self.quant.bits + STRIP_ROWS * own_bytes / 4
    }

    pub fn words(self) -> usize {
        let blocks = if self.quant.is_k() { self.tiles / BLOCK_GROUPS } else { 0 };
        self.tiles * self.tile_words() + blocks * STRIP_ROWS
    }

    /// `place(row, word, words)` is where a row's word lies in a plane with so many for each row.
    pub fn pack(
        self,
        rows: &[TensorRow],
        place: impl Fn(usize, usize, usize) -> usize,
        out: &mut [u32],
    ) {
        out.fill(0);
        let (tiles, blocks) = out.split_at_mut(self.tiles * self.tile_words());
        let [low_bits, high_bits] = self.plane_bits();
        let mask = |bits: usize| ((1 << bits) - 1) * 0x0101_0101;
        for (index, tile) in tiles.chunks_exact_mut(self.tile_words()).enumerate() {
            let (low, rest) = tile.split_at_mut(STRIP_ROWS * low_bits);
            let (high, own) = rest.split_at_mut(STRIP_ROWS * high_bits);
            for (row, (tensor, source)) in rows.iter().enumerate() {
                let group = tensor.group(self.quant, *source, index);
                for (quad, codes) in group.codes.as_chunks().0.iter().enumerate() {
                    let codes = u32::from_le_bytes(*codes);
                    let bit = quad * low_bits;
                    low[place(row, bit / 8, low_bits)] |= (codes & mask(low_bits)) << (bit % 8);
                    let bit = quad * high_bits;
                    if high_bits > 0 {
                        high[place(row, bit / 8, high_bits)] |=
                            (codes >> low_bits & mask(high_bits)) << (bit % 8);
                    }
                }
                let at = place(row, 0, 1);
                let shared = bytemuck::cast(group.shared.map(|scale| scale.to_bits()));
                match self.quant.scales {
                    Scales::StepAndMinimum => own[at] = shared,
                    _ => bytemuck::cast_slice_mut(own)[at] = group.own,
                }
                if self.quant.is_k() {
                    blocks[index / BLOCK_GROUPS * STRIP_ROWS + at] = shared;
                }
            }
        }
    }
}
