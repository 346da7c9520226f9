//! Quantised weights as the back ends keep them: in strips of 16 rows, at most 3% larger than in a
//! file.
//!
//! A strip has a tile for each group of 32 columns, and then, for a K type, each block's shared
//! scales. A tile has three planes: the low four bits of the codes, their other bits, and the
//! groups' own scales. Within a word, each byte serves every fourth column.

use proofmark_protocol::quant::{BLOCK_GROUPS, GROUP, Quant};

use crate::checkpoint::Tensor;

pub const STRIP_ROWS: usize = 16;
/// The words of low bits that one row has in a tile.
pub const LOW_WORDS: usize = 4;

pub type TensorRow<'a> = (&'a Tensor, usize);

#[derive(Clone, Copy)]
pub struct Strip {
    pub quant: Quant,
    pub tiles: usize,
}

impl Strip {
    pub fn new(quant: Quant, columns: usize) -> Self {
        Self { quant, tiles: columns / GROUP }
    }

    pub fn columns(self) -> usize {
        self.tiles * GROUP
    }

    pub fn tile_words(self) -> usize {
        STRIP_ROWS * self.quant.bits() + STRIP_ROWS / 2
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
        let high_bits = self.quant.bits() - 4;
        for (index, tile) in tiles.chunks_exact_mut(self.tile_words()).enumerate() {
            let (low, rest) = tile.split_at_mut(STRIP_ROWS * LOW_WORDS);
            let (high, own) = rest.split_at_mut(STRIP_ROWS * high_bits);
            let own: &mut [[u8; 2]] = bytemuck::cast_slice_mut(own);
            for (row, (tensor, source)) in rows.iter().enumerate() {
                let group = tensor.group(self.quant, *source, index);
                for (quad, codes) in group.codes.as_chunks().0.iter().enumerate() {
                    let codes = u32::from_le_bytes(*codes);
                    let bit = quad * high_bits;
                    low[place(row, quad / 2, LOW_WORDS)] |= (codes & 0x0f0f_0f0f) << (quad % 2 * 4);
                    if high_bits > 0 {
                        high[place(row, bit / 8, high_bits)] |=
                            (codes >> 4 & 0x0f0f_0f0f) << (bit % 8);
                    }
                }
                own[place(row, 0, 1)] = group.own;
                if self.quant.is_k() {
                    let shared = bytemuck::cast(group.shared.map(|scale| scale.to_bits()));
                    blocks[index / BLOCK_GROUPS * STRIP_ROWS + place(row, 0, 1)] = shared;
                }
            }
        }
    }
}
