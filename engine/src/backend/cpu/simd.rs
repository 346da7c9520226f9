//! The choice of vector instructions, and arithmetic that the compiler can vectorise.

use proofmark_protocol::Problem;

#[cfg(target_arch = "x86_64")]
use super::vectors::{Avx2, Avx512, Avx512Bf16, Vectors};
use crate::Result;
use crate::settings::CpuKernels;

#[derive(Clone, Copy)]
pub enum Simd {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    /// It has the narrower instructions too, and perhaps the BF16 products.
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512, Avx2, Option<Avx512Bf16>),
}

impl Simd {
    pub fn choose(choice: CpuKernels) -> Result<Self> {
        #[cfg(target_arch = "x86_64")]
        let avx512 = Avx512::detect().zip(Avx2::detect());
        // The best comes first.
        let present = [
            // Intel's BF16 products are slower than its multiply-adds. Only AMD has SSE4a.
            #[cfg(target_arch = "x86_64")]
            avx512
                .filter(|_| choice != CpuKernels::Auto || is_x86_feature_detected!("sse4a"))
                .map(|(wide, narrow)| Self::Avx512(wide, narrow, wide.with_bf16())),
            #[cfg(target_arch = "x86_64")]
            avx512.map(|(wide, narrow)| Self::Avx512(wide, narrow, None)),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().map(Self::Avx2),
            Some(Self::Portable),
        ];
        let is_chosen = |simd: &Self| choice == CpuKernels::Auto || choice == simd.kind();
        present.into_iter().flatten().find(is_chosen).ok_or_else(|| {
            let needs = match choice {
                CpuKernels::Avx2 => "AVX2 or FMA",
                CpuKernels::Avx512Bf16 => "AVX-512 with BF16",
                _ => "AVX-512",
            };
            Problem::absent(format!("this processor lacks {needs}: use --cpu-kernels auto"))
        })
    }

    pub fn kind(self) -> CpuKernels {
        match self {
            Self::Portable => CpuKernels::Portable,
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => CpuKernels::Avx2,
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(.., None) => CpuKernels::Avx512,
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(..) => CpuKernels::Avx512Bf16,
        }
    }

    /// Compiles whatever `work` inlines for the chosen instructions. That changes no bit.
    #[inline(always)]
    pub fn run<T>(self, work: impl FnOnce() -> T) -> T {
        match self {
            Self::Portable => work(),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(vectors) => vectors.run(work),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(vectors, ..) => vectors.run(work),
        }
    }
}

#[inline(always)]
pub fn silu(x: f32) -> f32 {
    x / (1.0 + exp(-x))
}

/// Has no call and no branch, so it vectorises. It gives 0 below -87, and `exp(88)` above 88.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    // Adding this leaves the nearest integer in the low bits.
    const ROUND: f32 = 1.5 * (1 << 23) as f32;
    // The first part has so few bits that its multiples are exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
    let bounded = x.clamp(-87.0, 88.0);
    let shifted = bounded * std::f32::consts::LOG2_E + ROUND;
    let whole = shifted - ROUND;
    let rest = bounded - whole * LN_2[0] - whole * LN_2[1];
    let factorials = [720.0, 120.0, 24.0, 6.0, 2.0, 1.0, 1.0];
    let series =
        factorials.iter().fold(1.0 / 5040.0, |sum, factorial| sum * rest + 1.0 / factorial);
    let power = f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    if x < -87.0 { 0.0 } else { series * power }
}

/// Lane `l` takes items `l, l + 8, ...`, and the lanes are then summed pairwise.
#[inline(always)]
pub fn sum(values: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    let mut lanes = [0.0; 8];
    let (groups, rest) = values.as_chunks::<8>();
    for group in groups {
        (0..8).for_each(|lane| lanes[lane] += term(group[lane]));
    }
    lanes.iter_mut().zip(rest).for_each(|(lane, value)| *lane += term(*value));
    sum_each(&[lanes])[0]
}

/// The pairwise sum of each set of lanes.
#[inline(always)]
pub fn sum_each<const N: usize>(lanes: &[[f32; 8]; N]) -> [f32; N] {
    let mut sums = [0.0; N];
    // Seeing this tree, the compiler would keep the loop that fills the lanes two wide.
    for (sum, l) in sums.iter_mut().zip(std::hint::black_box(lanes)) {
        *sum = ((l[0] + l[4]) + (l[2] + l[6])) + ((l[1] + l[5]) + (l[3] + l[7]));
    }
    sums
}

/// Asks for these values to be brought into the cache.
#[inline(always)]
pub fn prefetch<T>(values: &[T]) {
    #[cfg(target_arch = "x86_64")]
    for line in values.chunks(64 / size_of::<T>()) {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        // SAFETY: every x86-64 processor has SSE.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(line.as_ptr().cast()) };
    }
}

/// As [`prefetch`], for values that are about to be written. Another core has often read them since the
/// last time, and stores would wait for its copies one by one.
#[inline(always)]
pub fn prefetch_to_write<T>(values: &[T]) {
    #[cfg(target_arch = "x86_64")]
    for line in values.chunks(64 / size_of::<T>()) {
        // SAFETY: it is a hint, which every x86-64 processor follows or ignores.
        unsafe {
            std::arch::asm!("prefetchw [{}]", in(reg) line.as_ptr(), options(nostack, readonly, preserves_flags))
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_is_within_two_units_in_the_last_place() {
        for x in (-870_000..=880_000).map(|step| step as f32 / 1e4) {
            let error = f64::from(exp(x)) / f64::from(x).exp() - 1.0;
            assert!(error.abs() < f64::from(f32::EPSILON), "{x}: {error}");
        }
        assert_eq!([exp(0.0), exp(f32::NEG_INFINITY)], [1.0, 0.0]);
        assert!(exp(f32::NAN).is_nan());
    }
}
