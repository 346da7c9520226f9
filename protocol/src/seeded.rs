//! Tensors that are a pure function of a seed, a name and an index.
//!
//! The oracle's capture script and the `pack` kernel compute the same function.

use half::bf16;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// Element `i` is `(offset + u) * scale` rounded to BF16, with `u` uniform in [-1, 1).
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Seeded {
    pub key: u32,
    pub offset: f32,
    pub scale: f32,
}

impl Seeded {
    /// Values around zero with the given standard deviation.
    pub fn centred(seed: u64, name: &str, deviation: f64) -> Self {
        Self { key: key(seed, name), offset: 0.0, scale: (deviation * 3f64.sqrt()) as f32 }
    }

    /// Values from half to one and a half times `mean`.
    pub fn positive(seed: u64, name: &str, mean: f64) -> Self {
        Self { key: key(seed, name), offset: 2.0, scale: (mean / 2.0) as f32 }
    }

    pub(crate) fn hash(&self, index: usize) -> u32 {
        mix(mix(index as u32).wrapping_add(self.key))
    }

    pub fn bf16(&self, index: usize) -> bf16 {
        let uniform = (self.hash(index) >> 8) as f32 / (1 << 23) as f32 - 1.0;
        bf16::from_f32((self.offset + uniform) * self.scale)
    }

    pub fn value(&self, index: usize) -> f32 {
        self.bf16(index).to_f32()
    }
}

fn key(seed: u64, name: &str) -> u32 {
    let hash = Sha256::digest(format!("{seed}:{name}"));
    u32::from_le_bytes([hash[0], hash[1], hash[2], hash[3]])
}

/// The multipliers are below 2^31, so that a port can compute this in signed 64-bit integers.
fn mix(mut x: u32) -> u32 {
    x = (x ^ (x >> 16)).wrapping_mul(0x21f0_aaad);
    x = (x ^ (x >> 15)).wrapping_mul(0x735a_2d97);
    x ^ (x >> 15)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn centred_values_have_the_deviation_asked_for() {
        let tensor = Seeded::centred(1, "w", 0.25);
        let values = || (0..100_000).map(|index| f64::from(tensor.value(index)));
        assert!((values().sum::<f64>() / 1e5).abs() < 0.003);
        assert!(((values().map(|v| v * v).sum::<f64>() / 1e5).sqrt() - 0.25).abs() < 0.002);
    }

    #[test]
    fn positive_values_stay_in_their_range() {
        let tensor = Seeded::positive(1, "w", 1.0);
        assert!((0..10_000).all(|index| (0.5..=1.5).contains(&tensor.value(index))));
    }
}
