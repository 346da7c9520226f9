//! Products of weight panels with operand rows.
//!
//! A panel holds 16 weight rows, column by column. Each output is one sum over the columns in
//! order, so how many panels and rows share a pass changes the speed only.

use super::simd::Simd;
use crate::backend::Element;
use crate::settings::CpuKernels;

pub const PANEL: usize = 16;
/// What one panel gives for one operand row.
pub type Outputs = [f32; PANEL];

/// Where a column keeps its `row`th weight. Sixteen BF16 weights then widen with one shift and one
/// mask, and need no shuffle.
pub fn place(row: usize) -> usize {
    row % 8 * 2 + row / 8
}

/// `out[p * rows + r]` becomes panel `p` times operand row `r`.
pub fn bf16(simd: Simd, panels: &[u16], operand: &[f32], columns: usize, out: &mut [Outputs]) {
    #[cfg(target_arch = "x86_64")]
    if simd.kind() == CpuKernels::Avx2 {
        // SAFETY: `simd` proves that there are AVX2 and FMA.
        return unsafe { avx2::products(panels, operand, columns, out) };
    }
    portable(panels, operand, columns, out);
}

pub fn portable<W: Element>(panels: &[W], operand: &[f32], columns: usize, out: &mut [Outputs]) {
    let rows = operand.len() / columns;
    for (panel, out) in panels.chunks_exact(PANEL * columns).zip(out.chunks_exact_mut(rows)) {
        for (row, out) in operand.chunks_exact(columns).zip(out) {
            let mut sums = [0.0; PANEL];
            for (weights, x) in panel.as_chunks::<PANEL>().0.iter().zip(row) {
                (0..PANEL).for_each(|lane| sums[lane] += weights[lane].to_f32() * x);
            }
            *out = std::array::from_fn(|row| sums[place(row)]);
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::*;
    use std::hint::black_box;

    use super::{Outputs, PANEL};

    /// How far ahead of the loads to prefetch, in weights.
    const AHEAD: usize = 1024;

    #[target_feature(enable = "avx2,fma")]
    pub fn products(panels: &[u16], operand: &[f32], columns: usize, out: &mut [Outputs]) {
        let rows = operand.len() / columns;
        let size = PANEL * columns;
        // With few rows, several panels at once keep the adders and the memory busy.
        let together = if rows <= 2 { 4 / rows } else { 1 };
        for (panels, out) in panels.chunks(together * size).zip(out.chunks_mut(together * rows)) {
            match (panels.len() / size, rows) {
                (4, 1) => tile::<4, 1>(panels, operand, out),
                (3, 1) => tile::<3, 1>(panels, operand, out),
                (2, 1) => tile::<2, 1>(panels, operand, out),
                (2, 2) => tile::<2, 2>(panels, operand, out),
                _ => (panels.chunks(size).zip(out.chunks_mut(rows)))
                    .for_each(|(panel, out)| one_panel(panel, operand, out)),
            }
        }
    }

    /// The rows go in groups that are as even as can be.
    #[target_feature(enable = "avx2,fma")]
    fn one_panel(panel: &[u16], operand: &[f32], out: &mut [Outputs]) {
        let rows = out.len();
        let columns = panel.len() / PANEL;
        let groups = out.len().div_ceil(6);
        for group in 0..groups {
            let first = rows * group / groups;
            let end = rows * (group + 1) / groups;
            let x = &operand[first * columns..end * columns];
            let out = &mut out[first..end];
            match end - first {
                1 => tile::<1, 1>(panel, x, out),
                2 => tile::<1, 2>(panel, x, out),
                3 => tile::<1, 3>(panel, x, out),
                4 => tile::<1, 4>(panel, x, out),
                5 => tile::<1, 5>(panel, x, out),
                _ => tile::<1, 6>(panel, x, out),
            }
        }
    }

    /// `P` panels against `R` operand rows, with every accumulator in a register.
    #[target_feature(enable = "avx2,fma")]
    fn tile<const P: usize, const R: usize>(panels: &[u16], operand: &[f32], out: &mut [Outputs]) {
        let columns = operand.len() / R;
        assert!(columns.is_multiple_of(2) && panels.len() == P * PANEL * columns);
        // These are hidden from the compiler, or it would work each address out at each load.
        let rows: [_; R] = black_box(std::array::from_fn(|r| operand[r * columns..].as_ptr()));
        let high = _mm256_set1_epi32(0xffff_0000u32 as i32);
        let mut sums = [[[_mm256_setzero_ps(); 2]; R]; P];
        for pair in (0..columns).step_by(2) {
            for (p, sums) in sums.iter_mut().enumerate() {
                let at = |column| panels.as_ptr().wrapping_add((p * columns + column) * PANEL);
                _mm_prefetch::<_MM_HINT_T0>(at(pair).wrapping_add(AHEAD / P).cast());
                for column in [pair, pair + 1] {
                    // SAFETY: there are `P` panels of `columns` columns.
                    let raw = unsafe { _mm256_loadu_si256(at(column).cast()) };
                    let halves = [_mm256_slli_epi32::<16>(raw), _mm256_and_si256(raw, high)];
                    for (r, sums) in sums.iter_mut().enumerate() {
                        // SAFETY: the operand has `R` rows of `columns` columns.
                        let x = unsafe { *rows[r].add(column) };
                        for (sum, half) in sums.iter_mut().zip(halves) {
                            *sum =
                                _mm256_fmadd_ps(_mm256_castsi256_ps(half), _mm256_set1_ps(x), *sum);
                        }
                    }
                }
            }
        }
        for (out, sums) in out.iter_mut().zip(sums.as_flattened()) {
            *out = bytemuck::cast(*sums);
        }
    }
}

#[cfg(test)]
mod tests {
    use proofmark_protocol::Seeded;

    use super::*;

    #[test]
    fn a_product_has_the_same_bits_in_every_tile_shape() {
        let simd = Simd::choose(CpuKernels::Auto).unwrap();
        let seeded = Seeded::centred(1, "dot", 1.0);
        let size = PANEL * 48;
        let panels: Vec<u16> = (0..7 * size).map(|i| seeded.bf16(i).to_bits()).collect();
        let operand: Vec<f32> = (0..13 * 48).map(|i| seeded.value(9999 + i) / 3.0).collect();
        for rows in 1..=13 {
            let mut together = vec![[0.0; PANEL]; 7 * rows];
            bf16(simd, &panels, &operand[..rows * 48], 48, &mut together);
            for (index, expected) in together.iter().enumerate() {
                let p = index / rows;
                let r = index % rows;
                let mut alone = [[0.0; PANEL]];
                bf16(simd, &panels[p * size..][..size], &operand[r * 48..][..48], 48, &mut alone);
                assert_eq!(alone[0].map(f32::to_bits), expected.map(f32::to_bits));
            }
        }
    }
}
