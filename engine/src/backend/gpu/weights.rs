//! Brings a matrix to the device, in the arrangement that `weights.hip` reads.

use rayon::prelude::*;

use super::launch::{self, PackSource};
use super::{Gpu, STAGING_BYTES};
use crate::Result;
use crate::backend::packed::{STRIP_ROWS, Strip, TensorRow};
use crate::backend::{Backend, Element, Memory, Parts};
use crate::checkpoint::Tensor;
use crate::ops::{Buffer, Matrix};

/// A gated product's strip holds so many gate rows, and then their up rows.
const RUN: usize = STRIP_ROWS / 2;

pub fn load(gpu: &mut Gpu, parts: Parts) -> Result<Matrix> {
    let shape = parts.matrix(0);
    launch::check_width(shape.columns)?;
    if let Some(quant) = shape.quant {
        return load_packed(gpu, parts, Strip::new(quant, shape.columns));
    }
    let bytes = shape.rows.next_multiple_of(STRIP_ROWS) * shape.columns * 2;
    let matrix = parts.matrix(gpu.allocate(bytes)?.id);
    let staging = gpu.allocate(STAGING_BYTES)?;
    let mut first = 0;
    for (index, tensor) in parts.tensors().iter().enumerate() {
        let (target, stride) = match parts {
            Parts::Stacked(_) => (first, RUN),
            Parts::Gated(_) if index % 2 == 0 => (first, STRIP_ROWS),
            Parts::Gated(_) => (first - tensor.rows + RUN, STRIP_ROWS),
        };
        tile(gpu, matrix, tensor, [target, stride], staging)?;
        first += tensor.rows;
    }
    gpu.free(staging)?;
    Ok(matrix)
}

/// Every architecture then loads a lane's share of a plane in few, wide parts.
fn place(row: usize, word: usize, words: usize) -> usize {
    if words == 4 { row * words + word } else { (row % 8 * words + word) * 2 + row / 8 }
}

fn load_packed(gpu: &mut Gpu, parts: Parts, strip: Strip) -> Result<Matrix> {
    let mut rows = parts.rows();
    if let Parts::Gated([gate, ..]) = parts {
        rows.chunks_mut(2 * gate.rows).for_each(|pair| pair.sort_by_key(|(_, row)| row / RUN));
    }
    let strip_bytes = 4 * strip.words();
    let buffer = gpu.allocate(rows.len().div_ceil(STRIP_ROWS) * strip_bytes)?;
    let at_once = STAGING_BYTES.div_ceil(strip_bytes);
    let pack = |rows: &[TensorRow], words: &mut Vec<u32>| {
        words.resize(rows.len().div_ceil(STRIP_ROWS) * strip.words(), 0);
        let strips = words.par_chunks_mut(strip.words()).zip(rows.par_chunks(STRIP_ROWS));
        strips.for_each(|(out, rows)| strip.pack(rows, place, out));
    };
    // Each chunk is uploaded while the next is packed.
    let mut chunks = rows.chunks(at_once * STRIP_ROWS);
    let [mut packed, mut next] = [Vec::new(), Vec::new()];
    pack(chunks.next().unwrap_or_default(), &mut packed);
    let mut target = buffer;
    while !packed.is_empty() {
        rayon::in_place_scope(|scope| {
            scope.spawn(|_| pack(chunks.next().unwrap_or_default(), &mut next));
            gpu.upload(target, bytemuck::cast_slice(&packed))
        })?;
        target = target.at(size_of_val(&packed[..]));
        std::mem::swap(&mut packed, &mut next);
    }
    parts.tensors().iter().for_each(Tensor::release);
    Ok(parts.matrix(buffer.id))
}

/// Has the device write a tensor as BF16 tiles. Its rows pass through the `buffer`.
fn tile(
    gpu: &mut Gpu,
    matrix: Matrix,
    tensor: &Tensor,
    [target, stride]: [usize; 2],
    buffer: Buffer,
) -> Result<()> {
    let run = |gpu: &mut Gpu, rows, source| {
        let launch = launch::pack(matrix, rows, target, stride, source);
        gpu.load_kernels([launch.kernel].into_iter())?;
        gpu.submit(&launch, false)
    };
    if let Some(seeded) = tensor.seed() {
        return run(gpu, 0..tensor.rows, PackSource::Seeded(seeded));
    }
    let narrowed = |row| {
        let mut values = vec![0.0; tensor.columns];
        tensor.read_row(row, &mut values);
        values.into_iter().map(u16::from_f32)
    };
    let row_bytes = 2 * tensor.columns;
    for first in (0..tensor.rows).step_by(STAGING_BYTES / row_bytes) {
        let rows = first..tensor.rows.min(first + STAGING_BYTES / row_bytes);
        match tensor.mapped_bf16() {
            Some(bytes) => {
                gpu.upload(buffer, &bytes[rows.start * row_bytes..rows.end * row_bytes])?
            }
            None => {
                let values: Vec<u16> =
                    rows.clone().into_par_iter().flat_map_iter(narrowed).collect();
                gpu.upload(buffer, bytemuck::cast_slice(&values))?;
            }
        }
        run(gpu, rows, PackSource::Rows(buffer))?;
    }
    tensor.release();
    Ok(())
}
