//! A matrix in host memory, as panels. One that is not in F32 is unpacked as it is multiplied.

use memmap2::{Advice, MmapMut};
use proofmark_protocol::quant::GROUP;
use rayon::prelude::*;

use super::arena::map_anonymous;
use super::compressed::{self, Compressed};
use super::panel::{self, Outputs, PANEL, place};
use super::simd::Simd;
use super::unpack::{self, Tile};
use super::with_thread_buffer;
use crate::Result;
use crate::backend::packed::{Strip, TensorRow};
use crate::backend::{Element, Parts};
use crate::checkpoint::Tensor;
use crate::settings::Dtype;

/// Panels that are copied before the checkpoint's own pages are let go.
const LOAD_PANELS: usize = 256;
/// Panels that are unpacked at once: enough to keep the adders busy, and few enough for the cache.
const UNPACKED_PANELS: usize = 2;

/// Tensors, one above the other. The last panel is padded with zeros.
pub struct Weights {
    storage: Storage,
    /// That of the operand, and that to which quantised weights are unpacked.
    precision: Dtype,
    columns: usize,
}

enum Storage {
    F32(MmapMut),
    Bf16(Compressed),
    Quantized(Strip, MmapMut),
}

impl Weights {
    pub fn load(parts: Parts, precision: Dtype) -> Result<Self> {
        let shape = parts.matrix(0);
        let columns = shape.columns;
        let rows = parts.rows();
        let storage = if let Some(quant) = shape.quant {
            let strip = Strip::new(quant, columns);
            let place = |row, word, _| word * PANEL + place(row);
            let pack = |rows: &[TensorRow], words: &mut [u32]| strip.pack(rows, place, words);
            Storage::Quantized(strip, load_panels(&rows, strip.words(), pack)?)
        } else if precision == Dtype::Bf16 || parts.tensors().iter().all(Tensor::fits_bf16) {
            Storage::Bf16(load_compressed(&rows, columns)?)
        } else {
            Storage::F32(load_panels(&rows, columns, pack_f32)?)
        };
        Ok(Self { storage, precision, columns })
    }

    /// A row's values from column `PANEL * part` on.
    pub fn values(&self, row: usize, part: usize) -> Outputs {
        let index = row / PANEL;
        let column = part * PANEL;
        match &self.storage {
            Storage::F32(map) => row_of::<f32>(&panels(map, index, 1, self.columns)[column..], row),
            Storage::Bf16(matrix) => {
                let mut columns = [[0; PANEL]; PANEL];
                matrix.panel(index).decompress(column, &mut columns);
                row_of(&columns, row)
            }
            Storage::Quantized(strip, map) => {
                let mut tile: Tile<f32> = bytemuck::Zeroable::zeroed();
                unpack::tile(
                    *strip,
                    panels(map, index, 1, strip.words()),
                    column / GROUP,
                    &mut tile,
                );
                let exact = row_of(&tile[column % GROUP..], row);
                let rounded = exact.map(|value| u16::from_f32(value).to_f32());
                if self.precision == Dtype::Bf16 { rounded } else { exact }
            }
        }
    }

    /// `out[p * rows + r]` becomes panel `first + p` times operand row `r`.
    pub fn multiply(&self, simd: Simd, first: usize, operand: &[f32], out: &mut [Outputs]) {
        let Self { precision, columns, .. } = *self;
        let count = out.len() / (operand.len() / columns);
        let exact = |panels: &[f32], out: &mut _| panel::portable(panels, operand, columns, out);
        match &self.storage {
            Storage::F32(map) => exact(panels(map, first, count, PANEL * columns), out),
            Storage::Bf16(matrix) => {
                panel::compressed(simd, (matrix, first), (operand, precision), columns, out)
            }
            Storage::Quantized(strip, map) => {
                let words = panels(map, first, count, strip.words());
                if precision != Dtype::Bf16 {
                    unpack_and_multiply(simd, *strip, words, out, exact);
                } else if !panel::packed(simd, *strip, words, operand, out) {
                    unpack_and_multiply(simd, *strip, words, out, |panels, out| {
                        panel::bf16(simd, panels, operand, columns, out)
                    });
                }
            }
        }
    }
}

/// `count` panels from the `first`, each of `size` elements.
fn panels<W: bytemuck::Pod>(map: &MmapMut, first: usize, count: usize, size: usize) -> &[W] {
    &bytemuck::cast_slice(map)[first * size..][..count * size]
}

fn row_of<W: Element>(columns: &[[W; PANEL]], row: usize) -> Outputs {
    std::array::from_fn(|column| columns[column][place(row % PANEL)].to_f32())
}

fn unpack_and_multiply<W: Element>(
    simd: Simd,
    strip: Strip,
    words: &[u32],
    out: &mut [Outputs],
    multiply: impl Fn(&[W], &mut [Outputs]),
) {
    let size = PANEL * strip.columns();
    let rows = out.len() / (words.len() / strip.words());
    with_thread_buffer(UNPACKED_PANELS * size, |space| {
        let few = words.chunks(UNPACKED_PANELS * strip.words());
        for (words, out) in few.zip(out.chunks_mut(UNPACKED_PANELS * rows)) {
            let panels = &mut bytemuck::cast_slice_mut(space)[..out.len() / rows * size];
            unpack_all(simd, strip, words, bytemuck::cast_slice_mut::<W, Tile<W>>(panels));
            multiply(panels, out);
        }
    });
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

fn map_panels(rows: &[TensorRow], panel_bytes: usize) -> Result<MmapMut> {
    let map = map_anonymous(rows.len().div_ceil(PANEL) * panel_bytes)?;
    // Only the speed depends on whether the system has huge pages.
    _ = map.advise(Advice::HugePage);
    Ok(map)
}

fn release(rows: &[TensorRow]) {
    rows.chunk_by(|a, b| std::ptr::eq(a.0, b.0)).for_each(|own| own[0].0.release());
}

/// Each panel has `size` elements.
fn load_panels<W: bytemuck::Pod + Send>(
    rows: &[TensorRow],
    size: usize,
    pack: impl Fn(&[TensorRow], &mut [W]) + Sync,
) -> Result<MmapMut> {
    let mut map = map_panels(rows, size * size_of::<W>())?;
    let batches = bytemuck::cast_slice_mut(&mut map).chunks_mut(LOAD_PANELS * size);
    for (panels, rows) in batches.zip(rows.chunks(LOAD_PANELS * PANEL)) {
        let each = rows.par_chunks(PANEL).zip(panels.par_chunks_mut(size));
        each.for_each(|(rows, panel)| pack(rows, panel));
        release(rows);
    }
    Ok(map)
}

fn load_compressed(rows: &[TensorRow], columns: usize) -> Result<Compressed> {
    let map = map_panels(rows, compressed::most_panel_bytes(columns))?;
    let mut matrix = Compressed::within(map, columns);
    for rows in rows.chunks(LOAD_PANELS * PANEL) {
        let panels = rows.par_chunks(PANEL).map(|rows| compressed::compress(&read(rows), columns));
        panels.collect::<Vec<_>>().iter().for_each(|panel| matrix.push(panel));
        release(rows);
    }
    Ok(matrix)
}

fn pack_f32(rows: &[TensorRow], panel: &mut [[f32; PANEL]]) {
    for (index, values) in read(rows).chunks(panel.len()).enumerate() {
        panel.iter_mut().zip(values).for_each(|(column, value)| column[place(index)] = *value);
    }
}

/// Returns the rows' values, one row after the other.
fn read(rows: &[TensorRow]) -> Vec<f32> {
    let columns = rows[0].0.columns;
    let mut values = vec![0.0; rows.len() * columns];
    let each = rows.iter().zip(values.chunks_mut(columns));
    each.for_each(|((tensor, row), values)| tensor.read_row(*row, values));
    values
}
