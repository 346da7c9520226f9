//! Sixteen lanes of 32 bits, in AVX2 or AVX-512. Both give the same bits.

use std::arch::x86_64::*;
use std::mem::transmute;

use bytemuck::{Pod, cast};

use super::panel::PANEL;

/// A set of instructions. Holding a value proves that the processor has them.
pub trait Vectors: Copy {
    /// Floats or words, whichever an operation takes.
    type Lanes: Pod;
    /// How many sums fit in the registers, beside what a product needs.
    const SUMS: usize;

    /// Compiles whatever `work` inlines for these instructions, as a function of its own.
    fn run<T>(self, work: impl FnOnce() -> T) -> T;
    fn splat(self, word: u32) -> Self::Lanes;
    /// A column of a BF16 panel, in the order of its rows.
    fn widen(self, column: &[u16; PANEL]) -> Self::Lanes;
    fn add(self, a: Self::Lanes, b: Self::Lanes) -> Self::Lanes;
    fn subtract(self, a: Self::Lanes, b: Self::Lanes) -> Self::Lanes;
    /// `a` where it is above `b`, and `b` elsewhere.
    fn larger(self, a: Self::Lanes, b: Self::Lanes) -> Self::Lanes;
    fn multiply(self, a: Self::Lanes, b: Self::Lanes) -> Self::Lanes;
    /// `a * b + c`, rounded once.
    fn multiply_add(self, a: Self::Lanes, b: Self::Lanes, c: Self::Lanes) -> Self::Lanes;
    fn and(self, a: Self::Lanes, b: Self::Lanes) -> Self::Lanes;
    fn or(self, a: Self::Lanes, b: Self::Lanes) -> Self::Lanes;
    /// To the right, or to the left if `bits` is negative.
    fn shift(self, words: Self::Lanes, bits: i32) -> Self::Lanes;
    /// One byte of each word, as a float.
    fn byte(self, words: Self::Lanes, byte: usize) -> Self::Lanes;
    /// Replaces each byte, which is below 16, with that entry of a table that stands four times over.
    fn look_up(self, table: Self::Lanes, bytes: Self::Lanes) -> Self::Lanes;
    /// Joins bytes into BF16 values: the first eight of each sixteen, and then the others.
    fn interleave(self, lows: Self::Lanes, highs: Self::Lanes) -> [Self::Lanes; 2];

    /// The upper and the lower BF16 of each word, as floats.
    #[inline(always)]
    fn halves(self, words: Self::Lanes) -> [Self::Lanes; 2] {
        [self.and(words, self.splat(0xffff_0000)), self.shift(words, -16)]
    }

    /// A `multiply_add` of the upper BF16 values, and then one of the lower. Subnormals count as zero.
    fn multiply_add_pairs(self, _: Self::Lanes, _: Self::Lanes, _: Self::Lanes) -> Self::Lanes {
        unreachable!("only `Avx512Bf16` is given pairs")
    }
}

/// The selectors of a byte shuffle that leaves only that byte of each of four words.
#[inline(always)]
fn byte_selectors(byte: usize) -> __m128i {
    let first = 0x8080_8000 + byte as u32;
    cast([first, first + 4, first + 8, first + 12])
}

#[derive(Clone, Copy)]
pub struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        (is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma")).then_some(Self(()))
    }
}

/// Applies an instruction to both halves of its operands.
macro_rules! halves {
    ($instruction:ident($($operand:expr),*)) => {
        // SAFETY: the caller holds an `Avx2`.
        unsafe { [cast($instruction($(cast($operand[0])),*)), cast($instruction($(cast($operand[1])),*))] }
    };
}

impl Vectors for Avx2 {
    type Lanes = [__m256; 2];
    const SUMS: usize = 6;

    #[inline(always)]
    fn run<T>(self, work: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx2,fma")]
        #[inline(never)]
        fn wide<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: `self` is the proof.
        unsafe { wide(work) }
    }

    #[inline(always)]
    fn splat(self, word: u32) -> Self::Lanes {
        halves!(_mm256_set1_ps([word; 2]))
    }

    #[inline(always)]
    fn widen(self, column: &[u16; PANEL]) -> Self::Lanes {
        let raw = [cast(*column); 2];
        [self.shift(raw, -16)[0], self.and(raw, self.splat(0xffff_0000))[0]]
    }

    #[inline(always)]
    fn add(self, a: Self::Lanes, b: Self::Lanes) -> Self::Lanes {
        halves!(_mm256_add_ps(a, b))
    }

    #[inline(always)]
    fn subtract(self, a: Self::Lanes, b: Self::Lanes) -> Self::Lanes {
        halves!(_mm256_sub_ps(a, b))
    }

    #[inline(always)]
    fn larger(self, a: Self::Lanes, b: Self::Lanes) -> Self::Lanes {
        halves!(_mm256_max_ps(a, b))
    }

    #[inline(always)]
    fn multiply(self, a: Self::Lanes, b: Self::Lanes) -> Self::Lanes {
        halves!(_mm256_mul_ps(a, b))
    }

    #[inline(always)]
    fn multiply_add(self, a: Self::Lanes, b: Self::Lanes, c: Self::Lanes) -> Self::Lanes {
        halves!(_mm256_fmadd_ps(a, b, c))
    }

    #[inline(always)]
    fn and(self, a: Self::Lanes, b: Self::Lanes) -> Self::Lanes {
        halves!(_mm256_and_si256(a, b))
    }

    #[inline(always)]
    fn or(self, a: Self::Lanes, b: Self::Lanes) -> Self::Lanes {
        halves!(_mm256_or_si256(a, b))
    }

    #[inline(always)]
    fn shift(self, words: Self::Lanes, bits: i32) -> Self::Lanes {
        let count = self.splat(bits.unsigned_abs());
        match bits {
            0.. => halves!(_mm256_srlv_epi32(words, count)),
            _ => halves!(_mm256_sllv_epi32(words, count)),
        }
    }

    #[inline(always)]
    fn byte(self, words: Self::Lanes, byte: usize) -> Self::Lanes {
        let selectors = [[byte_selectors(byte); 2]; 2];
        let bytes: Self::Lanes = halves!(_mm256_shuffle_epi8(words, selectors));
        halves!(_mm256_cvtepi32_ps(bytes))
    }

    #[inline(always)]
    fn look_up(self, table: Self::Lanes, bytes: Self::Lanes) -> Self::Lanes {
        halves!(_mm256_shuffle_epi8(table, bytes))
    }

    #[inline(always)]
    fn interleave(self, lows: Self::Lanes, highs: Self::Lanes) -> [Self::Lanes; 2] {
        [halves!(_mm256_unpacklo_epi8(lows, highs)), halves!(_mm256_unpackhi_epi8(lows, highs))]
    }
}

#[derive(Clone, Copy)]
pub struct Avx512<const BF16: bool = false>(());

/// AVX-512 with its products of BF16 pairs.
pub type Avx512Bf16 = Avx512<true>;

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bw");
        present.then_some(Self(()))
    }

    pub fn with_bf16(self) -> Option<Avx512Bf16> {
        is_x86_feature_detected!("avx512bf16").then_some(Avx512(()))
    }
}

macro_rules! whole {
    ($instruction:ident($($operand:expr),*)) => {
        // SAFETY: the caller holds an `Avx512`.
        unsafe { cast($instruction($(cast($operand)),*)) }
    };
}

impl<const BF16: bool> Vectors for Avx512<BF16> {
    type Lanes = __m512;
    const SUMS: usize = 24;

    #[inline(always)]
    fn run<T>(self, work: impl FnOnce() -> T) -> T {
        #[target_feature(enable = "avx512f,avx512bw")]
        #[inline(never)]
        fn wide<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        #[target_feature(enable = "avx512f,avx512bw,avx512bf16")]
        #[inline(never)]
        fn wide_with_bf16<T>(work: impl FnOnce() -> T) -> T {
            work()
        }
        // SAFETY: `self` is the proof.
        unsafe { if const { BF16 } { wide_with_bf16(work) } else { wide(work) } }
    }

    #[inline(always)]
    fn splat(self, word: u32) -> Self::Lanes {
        whole!(_mm512_set1_ps(word))
    }

    #[inline(always)]
    fn widen(self, column: &[u16; PANEL]) -> Self::Lanes {
        const LOW: [u32; 4] = [0x0100_8080, 0x0504_8080, 0x0908_8080, 0x0d0c_8080];
        const HIGH: [u32; 4] = [0x0302_8080, 0x0706_8080, 0x0b0a_8080, 0x0f0e_8080];
        let twice: Self::Lanes = whole!(_mm512_broadcast_i64x4(*column));
        whole!(_mm512_shuffle_epi8(twice, [LOW, LOW, HIGH, HIGH]))
    }

    #[inline(always)]
    fn add(self, a: Self::Lanes, b: Self::Lanes) -> Self::Lanes {
        whole!(_mm512_add_ps(a, b))
    }

    #[inline(always)]
    fn subtract(self, a: Self::Lanes, b: Self::Lanes) -> Self::Lanes {
        whole!(_mm512_sub_ps(a, b))
    }

    #[inline(always)]
    fn larger(self, a: Self::Lanes, b: Self::Lanes) -> Self::Lanes {
        whole!(_mm512_max_ps(a, b))
    }

    #[inline(always)]
    fn multiply(self, a: Self::Lanes, b: Self::Lanes) -> Self::Lanes {
        whole!(_mm512_mul_ps(a, b))
    }

    #[inline(always)]
    fn multiply_add(self, a: Self::Lanes, b: Self::Lanes, c: Self::Lanes) -> Self::Lanes {
        whole!(_mm512_fmadd_ps(a, b, c))
    }

    #[inline(always)]
    fn and(self, a: Self::Lanes, b: Self::Lanes) -> Self::Lanes {
        whole!(_mm512_and_si512(a, b))
    }

    #[inline(always)]
    fn or(self, a: Self::Lanes, b: Self::Lanes) -> Self::Lanes {
        whole!(_mm512_or_si512(a, b))
    }

    #[inline(always)]
    fn shift(self, words: Self::Lanes, bits: i32) -> Self::Lanes {
        let count = self.splat(bits.unsigned_abs());
        match bits {
            0.. => whole!(_mm512_srlv_epi32(words, count)),
            _ => whole!(_mm512_sllv_epi32(words, count)),
        }
    }

    #[inline(always)]
    fn byte(self, words: Self::Lanes, byte: usize) -> Self::Lanes {
        let bytes: Self::Lanes = whole!(_mm512_shuffle_epi8(words, [byte_selectors(byte); 4]));
        whole!(_mm512_cvtepi32_ps(bytes))
    }

    #[inline(always)]
    fn look_up(self, table: Self::Lanes, bytes: Self::Lanes) -> Self::Lanes {
        whole!(_mm512_shuffle_epi8(table, bytes))
    }

    #[inline(always)]
    fn interleave(self, lows: Self::Lanes, highs: Self::Lanes) -> [Self::Lanes; 2] {
        [whole!(_mm512_unpacklo_epi8(lows, highs)), whole!(_mm512_unpackhi_epi8(lows, highs))]
    }

    #[inline(always)]
    fn multiply_add_pairs(self, a: Self::Lanes, b: Self::Lanes, c: Self::Lanes) -> Self::Lanes {
        assert!(BF16);
        // SAFETY: `self` is the proof, and these types are all 64 bytes of plain data.
        unsafe {
            _mm512_dpbf16_ps(c, transmute::<__m512, __m512bh>(a), transmute::<__m512, __m512bh>(b))
        }
    }
}
