//! Quantised weights in one form, whatever their type: groups of 32 codes with their scales.
//!
//! A weight is `step × level − minimum`. A [`BlockType`] says how a code gives the level, and how
//! the scales give the other two. The back ends read that description, and know no type by name.

mod grids;
mod types;

use std::cmp::Ordering;
use std::fmt;
use std::hash::{Hash, Hasher};

use half::{bf16, f16};
use proofmark_protocol::quant::Quant;
pub use proofmark_protocol::quant::{BLOCK_GROUPS, GROUP, Group};

pub use self::types::TYPES;

pub struct BlockType {
    /// As GGUF spells it.
    pub name: &'static str,
    /// The size of a block in a file.
    pub bytes: usize,
    /// Of a code in memory: 2, 3, 4, 5, 6 or 8.
    pub bits: usize,
    pub scales: Scales,
    /// The level of each 4-bit code. Without these a code is its own level, less [`Self::zero`].
    pub levels: Option<[i8; 16]>,
    /// Every step is divided by this power of two.
    pub divisor: u8,
    /// Reads one group of a block.
    read: fn(&[u8], usize) -> Group,
}

/// What a group's `own` and `shared` scales hold. `weights.hip` has the same numbers.
#[derive(Clone, Copy, PartialEq)]
pub enum Scales {
    /// `own` is the step, as F16.
    Step = 0,
    /// `own` is the step, as BF16.
    WideStep = 1,
    /// `shared` is the step and the minimum of this group alone.
    StepAndMinimum = 2,
    /// The bytes of `own` multiply the block's step and its minimum.
    Factors = 3,
    /// Each half has a byte of `own`, whose low and high four bits multiply those two.
    NarrowFactors = 4,
    /// Each half has a signed byte of `own`, which multiplies the block's step.
    SignedFactors = 5,
}

impl BlockType {
    pub fn named(name: &str) -> Option<&'static Self> {
        TYPES.iter().find(|it| it.name.eq_ignore_ascii_case(name))
    }

    pub fn of(quant: Quant) -> &'static Self {
        TYPES.iter().find(|it| it.in_protocol() == Some(quant)).expect("the table has each")
    }

    /// Returns the type's name in an `op`, if it has one.
    pub fn in_protocol(&self) -> Option<Quant> {
        serde_json::from_value(self.name.to_lowercase().into()).ok()
    }

    /// Whether eight groups share their scales.
    pub fn is_k(&self) -> bool {
        matches!(self.scales, Scales::Factors | Scales::NarrowFactors | Scales::SignedFactors)
    }

    /// Whether the halves of a group have scales of their own.
    pub fn has_halves(&self) -> bool {
        matches!(self.scales, Scales::NarrowFactors | Scales::SignedFactors)
    }

    /// The weights in a block. The length of a row is a multiple of this.
    pub fn block(&self) -> usize {
        if self.is_k() { BLOCK_GROUPS * GROUP } else { GROUP }
    }

    /// In a type with no minimum, this code stands for zero. Levels count from it too.
    pub fn zero(&self) -> u8 {
        if self.levels.is_some() { 128 } else { 1 << (self.bits - 1) }
    }

    /// Returns the levels as bytes that count from [`Self::zero`].
    pub fn level_bytes(&self) -> Option<[u8; 16]> {
        self.levels.map(|levels| levels.map(|level| level as u8 ^ 0x80))
    }

    pub fn group(&self, row: &[u8], index: usize) -> Group {
        let (block, at) =
            if self.is_k() { (index / BLOCK_GROUPS, index % BLOCK_GROUPS) } else { (index, 0) };
        (self.read)(&row[block * self.bytes..][..self.bytes], at)
    }

    /// Every product here is exact in F32, so only the subtraction rounds.
    pub fn values(&self, group: &Group) -> [f32; GROUP] {
        let [step, minimum] = group.shared.map(f16::to_f32);
        std::array::from_fn(|column| {
            let code = group.codes[column];
            let own = group.own[column / 16];
            let with_minimum = |[of_step, of_minimum]: [u8; 2]| {
                step * f32::from(of_step) * f32::from(code) - minimum * f32::from(of_minimum)
            };
            let step = match self.scales {
                Scales::StepAndMinimum => return with_minimum([1, 1]),
                Scales::Factors => return with_minimum(group.own),
                Scales::NarrowFactors => return with_minimum([own & 15, own >> 4]),
                Scales::Step => f16::from_le_bytes(group.own).to_f32(),
                Scales::WideStep => bf16::from_le_bytes(group.own).to_f32(),
                Scales::SignedFactors => step * f32::from(own as i8),
            };
            let centred = code.wrapping_sub(self.zero()) as i8;
            let level = self.levels.map_or(centred, |levels| levels[usize::from(code)]);
            step / f32::from(self.divisor) * f32::from(level)
        })
    }
}

impl fmt::Debug for BlockType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name.replace("_K", "K"))
    }
}

impl Hash for BlockType {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

impl PartialEq for BlockType {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for BlockType {}

impl PartialOrd for BlockType {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for BlockType {
    fn cmp(&self, other: &Self) -> Ordering {
        self.name.cmp(other.name)
    }
}
