//! Products of weight panels with operand rows.
//!
//! A panel holds 16 weight rows, column by column. Each output is one sum over the columns in
//! order, so how many panels and rows share a pass changes the speed only.

use super::compressed::{Compressed, Panel};
#[cfg(target_arch = "x86_64")]
use super::products;
use super::simd::Simd;
use super::with_thread_buffer;
use crate::backend::Element;
use crate::backend::packed::Strip;
use crate::settings::Dtype;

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
    match simd {
        #[cfg(target_arch = "x86_64")]
        Simd::Avx2(vectors) => products::bf16(vectors, panels, operand, columns, out),
        #[cfg(target_arch = "x86_64")]
        Simd::Avx512(_, vectors, _) => products::bf16(vectors, panels, operand, columns, out),
        Simd::Portable => portable(panels, operand, columns, out),
    }
}

/// As [`bf16`], for the compressed panels from the `first`. The operand has the `precision`.
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
pub fn compressed(
    simd: Simd,
    panels @ (matrix, first): (&Compressed, usize),
    (operand, precision): (&[f32], Dtype),
    columns: usize,
    out: &mut [Outputs],
) {
    let expand_and_multiply = |expand: &dyn Fn(Panel, &mut [[u16; PANEL]]), out: &mut [Outputs]| {
        with_thread_buffer(PANEL * columns / 2, |plain| {
            for (index, out) in (first..).zip(out.chunks_mut(operand.len() / columns)) {
                expand(matrix.panel(index), bytemuck::cast_slice_mut(plain));
                bf16(simd, bytemuck::cast_slice(plain), operand, columns, out);
            }
        })
    };
    match simd {
        #[cfg(target_arch = "x86_64")]
        Simd::Avx2(vectors) if operand.len() <= 4 * columns => {
            products::compressed(vectors, panels, operand, columns, out)
        }
        // Its registers cannot hold the sums of more rows beside a group's bytes.
        #[cfg(target_arch = "x86_64")]
        Simd::Avx2(vectors) => {
            expand_and_multiply(&|panel, plain| products::expand(vectors, panel, plain), out)
        }
        #[cfg(target_arch = "x86_64")]
        Simd::Avx512(.., Some(vectors)) if precision == Dtype::Bf16 => {
            products::compressed_in_pairs(vectors, panels, operand, columns, out)
        }
        #[cfg(target_arch = "x86_64")]
        Simd::Avx512(vectors, ..) => products::compressed(vectors, panels, operand, columns, out),
        Simd::Portable => expand_and_multiply(&|panel, plain| panel.decompress(0, plain), out),
    }
}

/// As [`bf16`], for quantised strips. It returns false, and does nothing, if it would be quicker to
/// unpack them once for all the rows.
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
pub fn packed(
    simd: Simd,
    strip: Strip,
    words: &[u32],
    operand: &[f32],
    out: &mut [Outputs],
) -> bool {
    match simd {
        #[cfg(target_arch = "x86_64")]
        Simd::Avx2(vectors) if operand.len() <= 12 * strip.columns() => {
            products::packed(vectors, strip, words, operand, out)
        }
        #[cfg(target_arch = "x86_64")]
        Simd::Avx512(vectors, ..) => products::packed(vectors, strip, words, operand, out),
        _ => return false,
    }
    true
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
