//! A matrix in host memory, as panels.

use memmap2::{Advice, MmapMut};
use rayon::prelude::*;

use super::arena::map_anonymous;
use super::panel::{self, Outputs, PANEL, place};
use super::simd::Simd;
use crate::Result;
use crate::backend::Element;
use crate::checkpoint::Tensor;
use crate::settings::Dtype;

const MOST_TASK_PANELS: usize = 16;
/// Panels that are copied before the checkpoint's own pages are let go.
const LOAD_PANELS: usize = 256;

/// Tensors, one above the other. The last panel is padded with zeros.
pub struct Weights {
    map: MmapMut,
    dtype: Dtype,
    columns: usize,
}

impl Weights {
    pub fn load(tensors: &[Tensor], precision: Dtype) -> Result<Self> {
        let dtype = if tensors.iter().all(Tensor::fits_bf16) { Dtype::Bf16 } else { precision };
        let rows: usize = tensors.iter().map(|tensor| tensor.rows).sum();
        let columns = tensors[0].columns;
        let mut map = map_anonymous(rows.next_multiple_of(PANEL) * columns * dtype.bytes())?;
        // Only the speed depends on whether the system has huge pages.
        _ = map.advise(Advice::HugePage);
        match dtype {
            Dtype::Bf16 => pack::<u16>(tensors, bytemuck::cast_slice_mut(&mut map)),
            _ => pack::<f32>(tensors, bytemuck::cast_slice_mut(&mut map)),
        }
        Ok(Self { map, dtype, columns })
    }

    fn elements<W: Element>(&self) -> &[W] {
        bytemuck::cast_slice(&self.map)
    }

    pub fn value(&self, row: usize, column: usize) -> f32 {
        let index = (row / PANEL * self.columns + column) * PANEL + place(row % PANEL);
        match self.dtype {
            Dtype::Bf16 => self.elements::<u16>()[index].to_f32(),
            _ => self.elements::<f32>()[index],
        }
    }

    /// `out[p * rows + r]` becomes panel `p` times operand row `r`.
    pub fn multiply(&self, simd: Simd, operand: &[f32], out: &mut [Outputs]) {
        let (columns, rows) = (self.columns, operand.len() / self.columns);
        // As many tasks for each thread, since a small product is over before any can be stolen.
        let panels = out.len() / rows;
        let tasks =
            panels.div_ceil(MOST_TASK_PANELS).next_multiple_of(rayon::current_num_threads());
        let each = panels.div_ceil(tasks);
        out.par_chunks_mut(each * rows).enumerate().for_each(|(task, out)| {
            let [first, count] = [task * each, out.len() / rows].map(|n| n * PANEL * columns);
            let own = first..first + count;
            match self.dtype {
                Dtype::Bf16 => panel::bf16(simd, &self.elements()[own], operand, columns, out),
                _ => panel::portable::<f32>(&self.elements()[own], operand, columns, out),
            }
        });
    }
}

fn pack<W: Element>(tensors: &[Tensor], target: &mut [W]) {
    let size = PANEL * tensors[0].columns;
    let rows = tensors.iter().flat_map(|tensor| (0..tensor.rows).map(move |row| (tensor, row)));
    let rows = Vec::from_iter(rows);
    for (target, rows) in
        target.chunks_mut(LOAD_PANELS * size).zip(rows.chunks(LOAD_PANELS * PANEL))
    {
        target.par_chunks_mut(size).zip(rows.par_chunks(PANEL)).for_each(|(panel, rows)| {
            for (index, (tensor, row)) in rows.iter().enumerate() {
                for (column, out) in panel.chunks_exact_mut(PANEL).enumerate() {
                    out[place(index)] = W::from_f32(tensor.value(row * tensor.columns + column));
                }
            }
        });
        tensors.iter().for_each(Tensor::release);
    }
}
