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
        if rows.len() < STRIP_ROWS {
            out.fill(0);
        }
        // With widths that are constants, a large model loads several times as fast.
        match self.plane_bits() {
            [2, 0] => self.pack_planes::<2, 0>(rows, place, out),
            [2, 1] => self.pack_planes::<2, 1>(rows, place, out),
            [4, 0] => self.pack_planes::<4, 0>(rows, place, out),
            [4, 1] => self.pack_planes::<4, 1>(rows, place, out),
            [4, 2] => self.pack_planes::<4, 2>(rows, place, out),
            [4, 4] => self.pack_planes::<4, 4>(rows, place, out),
            bits => unreachable!("no type has planes of {bits:?} bits"),
        }
    }

    fn pack_planes<const LOW_BITS: usize, const HIGH_BITS: usize>(
        self,
        rows: &[TensorRow],
        place: impl Fn(usize, usize, usize) -> usize,
        out: &mut [u32],
    ) {
        let (tiles, blocks) = out.split_at_mut(self.tiles * self.tile_words());
        for (row, (tensor, source)) in rows.iter().enumerate() {
            let group_at = tensor.groups(self.quant, *source);
            let at = place(row, 0, 1);
            for (index, tile) in tiles.chunks_exact_mut(self.tile_words()).enumerate() {
                let (low, rest) = tile.split_at_mut(STRIP_ROWS * LOW_BITS);
                let (high, own) = rest.split_at_mut(STRIP_ROWS * HIGH_BITS);
                let group = group_at(index);
                for (word, bits) in plane::<LOW_BITS>(&group.codes, 0).into_iter().enumerate() {
                    low[place(row, word, LOW_BITS)] = bits;
                }
                let high_plane = plane::<HIGH_BITS>(&group.codes, LOW_BITS);
                for (word, bits) in high_plane.into_iter().enumerate() {
                    high[place(row, word, HIGH_BITS)] = bits;
                }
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

/// Returns the words that hold `BITS` of each code, from its bit `first`.
fn plane<const BITS: usize>(codes: &[u8; GROUP], first: usize) -> [u32; BITS] {
    let mask = ((1 << BITS) - 1) * 0x0101_0101;
    let mut words = [0; BITS];
    for (quad, codes) in codes.as_chunks().0.iter().enumerate() {
        let bit = quad * BITS;
        if let Some(word) = words.get_mut(bit / 8) {
            *word |= (u32::from_le_bytes(*codes) >> first & mask) << (bit % 8);
        }
    }
    words
}
