//! Dot products of weight rows with operand rows.
//!
//! Each product has eight accumulators. Lane `l` takes columns `2l` and `2l + 1` of every group of
//! 16, in order, and the lanes are then summed pairwise. How many products share a pass over the
//! weights changes the speed only.

use proofmark_protocol::Problem;

use crate::Result;
use crate::backend::Element;
use crate::settings::CpuKernels;

pub const GROUP: usize = 16;

/// An operand keeps each group's even columns before its odd ones. Sixteen BF16 weights then
/// widen with one shift and one mask, and need no shuffle.
pub fn operand_index(column: usize) -> usize {
    column / GROUP * GROUP + column % 2 * (GROUP / 2) + column % GROUP / 2
}

/// Holding an AVX2 value proves that the processor has AVX2 and FMA.
#[derive(Clone, Copy)]
pub struct Dot {
    avx2: bool,
}

impl Dot {
    pub fn choose(choice: CpuKernels) -> Result<Self> {
        #[cfg(target_arch = "x86_64")]
        let present = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma");
        #[cfg(not(target_arch = "x86_64"))]
        let present = false;
        if choice == CpuKernels::Avx2 && !present {
            return Err(Problem::absent(
                "this processor lacks AVX2 or FMA: use --cpu-kernels auto",
            ));
        }
        Ok(Self { avx2: present && choice != CpuKernels::Portable })
    }

    pub fn kind(self) -> CpuKernels {
        if self.avx2 { CpuKernels::Avx2 } else { CpuKernels::Portable }
    }

    /// `out[w * rows + r]` becomes weight row `w` times operand row `r`.
    pub fn bf16(self, weights: &[u16], operand: &[f32], columns: usize, out: &mut [f32]) {
        #[cfg(target_arch = "x86_64")]
        if self.avx2 {
            // SAFETY: `choose` saw AVX2 and FMA.
            return unsafe { avx2::products(weights, operand, columns, out) };
        }
        portable(weights, operand, columns, out);
    }
}

pub fn portable<W: Element>(weights: &[W], operand: &[f32], columns: usize, out: &mut [f32]) {
    let rows = operand.len() / columns;
    for (weight, out) in weights.chunks_exact(columns).zip(out.chunks_exact_mut(rows)) {
        for (row, out) in operand.chunks_exact(columns).zip(out) {
            let mut lanes = [0.0; 8];
            for (w, x) in weight.as_chunks::<GROUP>().0.iter().zip(row.as_chunks::<GROUP>().0) {
                for (lane, sum) in lanes.iter_mut().enumerate() {
                    *sum += w[2 * lane].to_f32() * x[lane];
                    *sum += w[2 * lane + 1].to_f32() * x[8 + lane];
                }
            }
            *out = sum_lanes(lanes);
        }
    }
}

pub fn sum_lanes(l: [f32; 8]) -> f32 {
    ((l[0] + l[4]) + (l[2] + l[6])) + ((l[1] + l[5]) + (l[3] + l[7]))
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::*;

    use super::{GROUP, sum_lanes};

    /// How far ahead of the loads to prefetch, in weights.
    const AHEAD: usize = 2048;

    #[target_feature(enable = "avx2,fma")]
    pub fn products(weights: &[u16], operand: &[f32], columns: usize, out: &mut [f32]) {
        let rows = operand.len() / columns;
        for (weights, out) in weights.chunks(4 * columns).zip(out.chunks_mut(4 * rows)) {
            for (group, x) in operand.chunks(4 * columns).enumerate() {
                let out = &mut out[4 * group..];
                match (weights.len() / columns, x.len() / columns) {
                    (4, 1) => tile::<4, 1>(weights, x, out, rows),
                    (4, 2) => tile::<4, 2>(weights, x, out, rows),
                    (4, 3) => tile::<4, 3>(weights, x, out, rows),
                    (4, 4) => {
                        let (upper, lower) = weights.split_at(2 * columns);
                        tile::<2, 4>(upper, x, out, rows);
                        tile::<2, 4>(lower, x, &mut out[2 * rows..], rows);
                    }
                    _ => {
                        for (w, weight) in weights.chunks(columns).enumerate() {
                            for (r, row) in x.chunks(columns).enumerate() {
                                tile::<1, 1>(weight, row, &mut out[w * rows + r..], rows);
                            }
                        }
                    }
                }
            }
        }
    }

    /// `W` weight rows against `R` operand rows, with every accumulator in a register.
    #[target_feature(enable = "avx2,fma")]
    fn tile<const W: usize, const R: usize>(
        weights: &[u16],
        operand: &[f32],
        out: &mut [f32],
        stride: usize,
    ) {
        let columns = weights.len() / W;
        assert!(columns.is_multiple_of(GROUP) && operand.len() == R * columns);
        let high = _mm256_set1_epi32(0xffff_0000u32 as i32);
        let mut sums = [[_mm256_setzero_ps(); R]; W];
        for start in (0..columns).step_by(GROUP) {
            // The next tile's weights follow this one's, so one linear stream covers them.
            for line in (0..W * GROUP).step_by(32) {
                let ahead = W * columns + AHEAD + W * start + line;
                _mm_prefetch::<_MM_HINT_T1>(weights.as_ptr().wrapping_add(ahead).cast());
            }
            for odd in [false, true] {
                let x: [__m256; R] = std::array::from_fn(|r| {
                    let at = r * columns + start + 8 * usize::from(odd);
                    // SAFETY: `start + 16 <= columns`, and the operand has `R` such rows.
                    unsafe { _mm256_loadu_ps(operand.as_ptr().add(at)) }
                });
                for (w, sums) in sums.iter_mut().enumerate() {
                    let at = w * columns + start;
                    // SAFETY: `start + 16 <= columns`, and the weights have `W` such rows.
                    let raw = unsafe { _mm256_loadu_si256(weights.as_ptr().add(at).cast()) };
                    let bits = if odd {
                        _mm256_and_si256(raw, high)
                    } else {
                        _mm256_slli_epi32::<16>(raw)
                    };
                    for (sum, x) in sums.iter_mut().zip(x) {
                        *sum = _mm256_fmadd_ps(_mm256_castsi256_ps(bits), x, *sum);
                    }
                }
            }
        }
        for (w, sums) in sums.into_iter().enumerate() {
            for (r, sum) in sums.into_iter().enumerate() {
                out[w * stride + r] = sum_lanes(bytemuck::cast(sum));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proofmark_protocol::Seeded;

    use super::*;

    #[test]
    fn a_product_has_the_same_bits_in_every_tile_shape() {
        let dot = Dot::choose(CpuKernels::Auto).unwrap();
        let seeded = Seeded::centred(1, "dot", 1.0);
        let weights: Vec<u16> = (0..7 * 48).map(|i| seeded.bf16(i).to_bits()).collect();
        let operand: Vec<f32> = (0..9 * 48).map(|i| seeded.value(999 + i) / 3.0).collect();
        for rows in 1..=9 {
            let mut together = vec![0.0; 7 * rows];
            dot.bf16(&weights, &operand[..rows * 48], 48, &mut together);
            for (index, expected) in together.iter().enumerate() {
                let (w, r, mut alone) = (index / rows, index % rows, [0.0]);
                dot.bf16(&weights[w * 48..][..48], &operand[r * 48..][..48], 48, &mut alone);
                assert_eq!(alone[0].to_bits(), expected.to_bits());
            }
        }
    }
}
