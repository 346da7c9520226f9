//! The quantised types of GGUF files, in one form: groups of 32 codes with their scales.

use half::f16;
use serde::{Deserialize, Serialize};

use crate::Seeded;

/// Adjacent weights of one row.
pub const GROUP: usize = 32;
/// The groups in one block of a K type.
pub const BLOCK_GROUPS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Quant {
    Q4K,
    Q5K,
    Q6K,
    Q5_0,
    Q8_0,
}

#[derive(Clone, Copy, Debug)]
pub struct Group {
    pub codes: [u8; GROUP],
    /// Q4_K and Q5_K: the factors of the step and of the minimum. Q6_K: the signed factor of each
    /// half's step. The others: the step, as F16.
    pub own: [u8; 2],
    /// What those factors multiply. The groups of a block have the same.
    pub shared: [f16; 2],
}

impl Quant {
    pub const ALL: [Self; 5] = [Self::Q4K, Self::Q5K, Self::Q6K, Self::Q5_0, Self::Q8_0];

    pub fn bits(self) -> usize {
        match self {
            Self::Q4K => 4,
            Self::Q5K | Self::Q5_0 => 5,
            Self::Q6K => 6,
            Self::Q8_0 => 8,
        }
    }

    pub fn is_k(self) -> bool {
        !matches!(self, Self::Q5_0 | Self::Q8_0)
    }

    /// The length of a row is a multiple of this.
    pub fn block(self) -> usize {
        if self.is_k() { BLOCK_GROUPS * GROUP } else { GROUP }
    }

    /// Every product here is exact in F32, so only the subtraction rounds.
    pub fn values(self, group: &Group) -> [f32; GROUP] {
        let [step, least] = group.shared.map(f16::to_f32);
        let own = group.own;
        std::array::from_fn(|column| {
            let code = f32::from(group.codes[column]);
            let centred = code - (1 << (self.bits() - 1)) as f32;
            match self {
                Self::Q4K | Self::Q5K => step * own[0] as f32 * code - least * own[1] as f32,
                Self::Q6K => step * f32::from(own[column / 16] as i8) * centred,
                Self::Q5_0 | Self::Q8_0 => f16::from_le_bytes(own).to_f32() * centred,
            }
        })
    }

    /// Group `index` of a tensor whose values spread about as a centred `seeded` does.
    pub fn seeded(self, seeded: Seeded, index: usize) -> Group {
        let mut codes = [0; GROUP];
        let mask = (0xff >> (8 - self.bits())) * 0x0101_0101;
        for (word, codes) in codes.as_chunks_mut().0.iter_mut().enumerate() {
            *codes = (seeded.hash(index * 16 + word) & mask).to_le_bytes();
        }
        let [low, high, ..] = seeded.hash(index * 16 + 8).to_le_bytes();
        let jitter = 78 + (seeded.hash(index / BLOCK_GROUPS * 128 + 9) & 15);
        let half = (1 << (self.bits() - 1)) as f32;
        let unit = seeded.scale * jitter as f32 / half;
        let signed = |byte: u8| (64 + (byte & 63) as i8) * (1 - (byte >> 5 & 2) as i8);
        let (own, shared) = match self {
            Self::Q4K | Self::Q5K => {
                let factor = 32 + (low & 31);
                let step = unit / 4096.0;
                ([factor, factor ^ (high & 3)], [step, step * (half - 0.5)])
            }
            Self::Q6K => ([low, high].map(|byte| signed(byte) as u8), [unit / 8192.0, 0.0]),
            Self::Q5_0 | Self::Q8_0 => {
                (f16::from_f32(unit / 8192.0 * f32::from(signed(low))).to_le_bytes(), [0.0; 2])
            }
        };
        Group { codes, own, shared: shared.map(f16::from_f32) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn seeded_groups_are_centred_and_spread_as_asked() {
        for quant in Quant::ALL {
            let group = |index| quant.values(&quant.seeded(Seeded::centred(1, "w", 0.02), index));
            let values = || (0..4000).flat_map(group).map(f64::from);
            let mean = values().sum::<f64>();
            let square = values().map(|v| v * v).sum::<f64>();
            assert!((mean / 128e3).abs() < 2e-4, "{quant:?}");
            assert!(((square / 128e3).sqrt() - 0.02).abs() < 1e-3, "{quant:?}");
        }
    }
}
