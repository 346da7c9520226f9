//! Seeded random numbers.

use crate::Digest;

/// Each label has numbers of its own, so changing one part of a case leaves the others as they were.
pub struct Dice {
    key: String,
    rolls: u64,
}

impl Dice {
    pub fn new(seed: u64, label: &str) -> Self {
        Self { key: format!("{seed}:{label}"), rolls: 0 }
    }

    /// Returns 48 bits, which JSON and TOML both hold exactly.
    pub fn roll(&mut self) -> u64 {
        self.rolls += 1;
        let digest = Digest::of(format!("{}:{}", self.key, self.rolls));
        u64::from_str_radix(&digest.short()[..12], 16).expect("a digest is hexadecimal")
    }

    /// Both ends are included.
    pub fn between(&mut self, least: usize, most: usize) -> usize {
        least + self.roll() as usize % (most - least + 1)
    }

    pub fn pick<T: Copy>(&mut self, values: &[T]) -> T {
        values[self.between(0, values.len() - 1)]
    }

    pub fn flip(&mut self) -> bool {
        self.pick(&[false, true])
    }
}
