//! A matrix in host memory, as panels. A quantised one is unpacked as it is multiplied.

use memmap2::{Advice, MmapMut};
use proofmark_protocol::quant::GROUP;
use rayon::prelude::*;

use super::arena::map_anonymous;
use super::panel::{self, Outputs, PANEL, place};
use super::simd::Simd;
use super::unpack::{self, Tile};
use super::with_thread_buffer;
use crate::Result;
use crate::backend::packed::{Strip, TensorRow};
use crate::backend::{Element, Parts};
use crate::checkpoint::Tensor;
use crate::settings::Dtype;

const MOST_TASK_PANELS: usize = 16;
/// Panels that are copied before the checkpoint's own pages are let go.
const LOAD_PANELS: usize = 256;
/// Panels that are unpacked at once: enough to keep the adders busy, and few enough for the cache.
const UNPACKED_PANELS: usize = 2;

/// Tensors, one above the other. The last panel is padded with zeros.
pub struct Weights {
    map: MmapMut,
    /// What a panel holds, or is unpacked to.
    dtype: Dtype,
    strip: Option<Strip>,
    columns: usize,
}

impl Weights {
    pub fn load(parts: Parts, precision: Dtype) -> Result<Self> {
        let tensors = parts.tensors();
        let shape = parts.matrix(0);
        let rows = parts.rows();
        let dtype = if tensors.iter().all(Tensor::fits_bf16) { Dtype::Bf16 } else { precision };
        let columns = shape.columns;
        let strip = shape.quant.map(|it| Strip::new(it, shape.columns));
        let size = strip.map_or(PANEL * columns * dtype.bytes(), |strip| 4 * strip.words());
        let mut map = map_anonymous(rows.len().div_ceil(PANEL) * size)?;
        // Only the speed depends on whether the system has huge pages.
        _ = map.advise(Advice::HugePage);
        let pack = |(panel, rows): (&mut [u8], &[TensorRow])| match (strip, dtype) {
            (Some(strip), _) => strip.pack(
                rows,
                |row, word, _| word * PANEL + place(row),
                bytemuck::cast_slice_mut(panel),
            ),
            (None, Dtype::Bf16) => pack::<u16>(rows, bytemuck::cast_slice_mut(panel)),
            (None, _) => pack::<f32>(rows, bytemuck::cast_slice_mut(panel)),
        };
        for (panels, rows) in
            map.chunks_mut(LOAD_PANELS * size).zip(rows.chunks(LOAD_PANELS * PANEL))
        {
            panels.par_chunks_mut(size).zip(rows.par_chunks(PANEL)).for_each(pack);
            rows.chunk_by(|a, b| std::ptr::eq(a.0, b.0)).for_each(|own| own[0].0.release());
        }
        Ok(Self { map, dtype, strip, columns })
    }

    /// `count` panels from the `first`, each of `size` elements.
    fn panels<W: bytemuck::Pod>(&self, first: usize, count: usize, size: usize) -> &[W] {
        &bytemuck::cast_slice(&self.map)[first * size..][..count * size]
    }

    /// A row's values from column `PANEL * part` on.
    pub fn values(&self, row: usize, part: usize) -> Outputs {
        match self.dtype {
            Dtype::Bf16 => self.values_as::<u16>(row, part * PANEL),
            _ => self.values_as::<f32>(row, part * PANEL),
        }
    }

    fn values_as<W: Element>(&self, row: usize, column: usize) -> Outputs {
        let mut tile: Tile<W> = bytemuck::Zeroable::zeroed();
        let columns: &[[W; PANEL]] = match self.strip {
            Some(strip) => {
                let words = self.panels(row / PANEL, 1, strip.words());
                unpack::tile(strip, words, column / GROUP, &mut tile);
                &tile[column % GROUP..]
            }
            None => &self.panels(row / PANEL, 1, self.columns)[column..],
        };
        std::array::from_fn(|i| columns[i][place(row % PANEL)].to_f32())
    }

    /// `out[p * rows + r]` becomes panel `first + p` times operand row `r`.
    pub fn multiply(&self, simd: Simd, first: usize, operand: &[f32], out: &mut [Outputs]) {
        let columns = self.columns;
        match self.dtype {
            Dtype::Bf16 => self.share(simd, first, operand, out, |panels, out| {
                panel::bf16(simd, panels, operand, columns, out)
            }),
            _ => self.share(simd, first, operand, out, |panels, out| {
                panel::portable::<f32>(panels, operand, columns, out)
            }),
        }
    }

    /// Shares the panels out among the threads.
    fn share<W: Element>(
        &self,
        simd: Simd,
        first: usize,
        operand: &[f32],
        out: &mut [Outputs],
        multiply: impl Fn(&[W], &mut [Outputs]) + Sync,
    ) {
        let size = PANEL * self.columns;
        let rows = operand.len() / self.columns;
        // Each thread gets as many tasks, since a small product ends before any can be stolen.
        let panels = out.len() / rows;
        let tasks =
            panels.div_ceil(MOST_TASK_PANELS).next_multiple_of(rayon::current_num_threads());
        let each = panels.div_ceil(tasks);
        out.par_chunks_mut(each * rows).enumerate().for_each(|(task, out)| {
            let first = first + task * each;
            let count = out.len() / rows;
            let Some(strip) = self.strip else {
                return multiply(self.panels(first, count, size), out);
            };
            let packed = self.panels::<u32>(first, count, strip.words());
            if self.dtype == Dtype::Bf16 && panel::packed(simd, strip, packed, operand, out) {
                return;
            }
            with_thread_buffer(UNPACKED_PANELS * size, |space| {
                let few = packed.chunks(UNPACKED_PANELS * strip.words());
                for (packed, out) in few.zip(out.chunks_mut(UNPACKED_PANELS * rows)) {
                    let panels = &mut bytemuck::cast_slice_mut(space)[..out.len() / rows * size];
                    unpack_all(simd, strip, packed, bytemuck::cast_slice_mut::<W, Tile<W>>(panels));
                    multiply(panels, out);
                }
            });
        });
    }
}

fn unpack_all<W: Element>(simd: Simd, strip: Strip, packed: &[u32], tiles: &mut [Tile<W>]) {
    simd.run(
        #[inline(always)]
        || {
            for (words, tiles) in packed.chunks(strip.words()).zip(tiles.chunks_mut(strip.tiles)) {
                for (index, tile) in tiles.iter_mut().enumerate() {
                    unpack::tile(strip, words, index, tile);
                }
            }
        },
    )
}

fn pack<W: Element>(rows: &[TensorRow], panel: &mut [[W; PANEL]]) {
    let mut values = vec![0.0; panel.len()];
    for (index, (tensor, row)) in rows.iter().enumerate() {
        tensor.read_row(*row, &mut values);
        for (column, value) in panel.iter_mut().zip(&values) {
            column[place(index)] = W::from_f32(*value);
        }
    }
}
