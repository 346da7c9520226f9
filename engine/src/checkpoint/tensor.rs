//! A tensor on the host: a range of a mapped file, or a seeded function.

use std::sync::Arc;

use half::{bf16, f16};
use memmap2::{Mmap, UncheckedAdvice};
use proofmark_protocol::Seeded;
use proofmark_protocol::quant::Quant;
use rayon::prelude::*;

use super::quant::{BlockType, GROUP, Group};

#[derive(Clone)]
pub struct Tensor {
    pub rows: usize,
    pub columns: usize,
    stored: Stored,
    data: Data,
    /// The size of a head, if the file has the rows of its two halves in turn.
    interleaved: Option<usize>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Stored {
    Bf16,
    F16,
    F32,
    Quantized(&'static BlockType),
}

#[derive(Clone)]
enum Data {
    Mapped { map: Arc<Mmap>, start: usize },
    Seeded(Seeded, Option<Quant>),
}

impl Stored {
    pub fn row_bytes(self, columns: usize) -> usize {
        match self {
            Self::Bf16 | Self::F16 => 2 * columns,
            Self::F32 => 4 * columns,
            Self::Quantized(quant) => columns / quant.block() * quant.bytes,
        }
    }
}

impl Tensor {
    pub fn seeded(seeded: Seeded, quant: Option<Quant>, rows: usize, columns: usize) -> Self {
        let stored = quant.map(BlockType::of).map_or(Stored::Bf16, Stored::Quantized);
        Self { rows, columns, stored, data: Data::Seeded(seeded, quant), interleaved: None }
    }

    pub(super) fn mapped(map: Arc<Mmap>, start: usize, stored: Stored, shape: &[usize]) -> Self {
        let (&columns, outer) = shape.split_last().unwrap_or((&1, &[]));
        let rows = outer.iter().fold(1usize, |rows, size| rows.saturating_mul(*size));
        Self { rows, columns, stored, data: Data::Mapped { map, start }, interleaved: None }
    }

    pub(super) fn interleaved(self, head_size: usize) -> Self {
        Self { interleaved: Some(head_size), ..self }
    }

    /// Cuts a mapped tensor into so many parts of equal height.
    pub(super) fn split(&self, parts: usize) -> Vec<Self> {
        let Data::Mapped { map, start } = &self.data else { unreachable!("it is from a file") };
        let rows = self.rows / parts;
        let bytes = rows * self.stored.row_bytes(self.columns);
        let data = |part| Data::Mapped { map: map.clone(), start: start + part * bytes };
        (0..parts).map(|part| Self { rows, data: data(part), ..self.clone() }).collect()
    }

    pub fn quant(&self) -> Option<&'static BlockType> {
        if let Stored::Quantized(quant) = self.stored { Some(quant) } else { None }
    }

    /// Returns the bytes from the row to the end of the file.
    fn bytes<'a>(&self, file: &'a [u8], row: usize) -> &'a [u8] {
        let stored = |size| row - row % size + row % (size / 2) * 2 + row % size / (size / 2);
        &file[self.interleaved.map_or(row, stored) * self.stored.row_bytes(self.columns)..]
    }

    /// Returns what reads each group of a row. The tensor must have the type `quant`.
    pub fn groups(&self, quant: &BlockType, row: usize) -> impl Fn(usize) -> Group {
        let bytes = match &self.data {
            Data::Seeded(..) => &[],
            Data::Mapped { map, start } => self.bytes(&map[*start..], row),
        };
        move |index| match &self.data {
            Data::Seeded(seeded, own) => {
                own.expect("it is quantised").seeded(*seeded, row * self.columns / GROUP + index)
            }
            Data::Mapped { .. } => quant.group(bytes, index),
        }
    }

    pub fn read_row(&self, row: usize, out: &mut [f32]) {
        fn widen<const N: usize>(out: &mut [f32], bytes: &[u8], value: impl Fn([u8; N]) -> f32) {
            out.iter_mut().zip(bytes.as_chunks().0).for_each(|(out, bytes)| *out = value(*bytes));
        }
        match (&self.data, self.stored) {
            (_, Stored::Quantized(quant)) => {
                let group_at = self.groups(quant, row);
                for (index, out) in out.as_chunks_mut().0.iter_mut().enumerate() {
                    *out = quant.values(&group_at(index));
                }
            }
            (Data::Seeded(seeded, _), _) => {
                (row * self.columns..).zip(out).for_each(|(index, out)| *out = seeded.value(index))
            }
            (Data::Mapped { map, start }, stored) => {
                let bytes = self.bytes(&map[*start..], row);
                match stored {
                    Stored::Bf16 => widen(out, bytes, |bytes| bf16::from_le_bytes(bytes).to_f32()),
                    Stored::F16 => widen(out, bytes, |bytes| f16::from_le_bytes(bytes).to_f32()),
                    _ => widen(out, bytes, f32::from_le_bytes),
                }
            }
        }
    }

    pub fn values(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.rows * self.columns];
        (0..).zip(values.chunks_mut(self.columns)).for_each(|(row, out)| self.read_row(row, out));
        values
    }

    pub fn same_values(&self, other: &Self) -> bool {
        let same_row = |[ours, theirs]: &mut [Vec<f32>; 2], row| {
            self.read_row(row, ours);
            other.read_row(row, theirs);
            ours == theirs
        };
        let space = || [(); 2].map(|()| vec![0.0; self.columns]);
        let same = (self.rows, self.columns) == (other.rows, other.columns)
            && (self.columns == 0
                || (0..self.rows).into_par_iter().map_init(space, same_row).all(|same| same));
        other.release();
        same
    }

    /// Takes its pages out of this process's memory. They come back if they are read again.
    pub fn release(&self) {
        if let Data::Mapped { map, start } = &self.data {
            let bytes = self.rows * self.stored.row_bytes(self.columns);
            // SAFETY: the mapping is a read-only one of a file, so no byte of it changes.
            _ = unsafe { map.unchecked_advise_range(UncheckedAdvice::DontNeed, *start, bytes) };
        }
    }

    /// Returns the seed, if a device can compute the values from it.
    pub fn seed(&self) -> Option<Seeded> {
        match self.data {
            Data::Seeded(seeded, None) => Some(seeded),
            _ => None,
        }
    }

    /// Whether storing it as BF16 loses nothing.
    pub fn fits_bf16(&self) -> bool {
        self.stored == Stored::Bf16
    }

    /// Returns the bytes from its start to the end of its file, if it is BF16 in row order.
    pub fn mapped_bf16(&self) -> Option<&[u8]> {
        match &self.data {
            Data::Mapped { map, start } if self.fits_bf16() && self.interleaved.is_none() => {
                Some(&map[*start..])
            }
            _ => None,
        }
    }
}
