//! A tensor on the host: a range of a mapped file, or a seeded function.

use std::sync::Arc;

use half::{bf16, f16};
use memmap2::{Mmap, UncheckedAdvice};
use proofmark_protocol::Seeded;

#[derive(Clone)]
pub struct Tensor {
    pub rows: usize,
    pub columns: usize,
    data: Data,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Stored {
    Bf16,
    F16,
    F32,
}

#[derive(Clone)]
enum Data {
    Mapped { map: Arc<Mmap>, start: usize, stored: Stored },
    Seeded(Seeded),
}

impl Tensor {
    pub fn seeded(seeded: Seeded, rows: usize, columns: usize) -> Self {
        Self { rows, columns, data: Data::Seeded(seeded) }
    }

    pub(super) fn mapped(map: Arc<Mmap>, start: usize, stored: Stored, shape: &[usize]) -> Self {
        let columns = shape[shape.len() - 1];
        let rows = shape.iter().product::<usize>() / columns;
        Self { rows, columns, data: Data::Mapped { map, start, stored } }
    }

    pub fn value(&self, index: usize) -> f32 {
        match &self.data {
            Data::Seeded(seeded) => seeded.value(index),
            Data::Mapped { map, start, stored } => {
                let bytes = &map[*start..];
                match stored {
                    Stored::Bf16 => bf16::from_le_bytes(bytes.as_chunks().0[index]).to_f32(),
                    Stored::F16 => f16::from_le_bytes(bytes.as_chunks().0[index]).to_f32(),
                    Stored::F32 => f32::from_le_bytes(bytes.as_chunks().0[index]),
                }
            }
        }
    }

    /// Takes the file's pages out of this process's memory. They come back if they are read again.
    pub fn release(&self) {
        if let Data::Mapped { map, .. } = &self.data {
            // SAFETY: the mapping is a read-only one of a file, so no byte of it changes.
            _ = unsafe { map.unchecked_advise(UncheckedAdvice::DontNeed) };
        }
    }

    pub fn seed(&self) -> Option<Seeded> {
        match self.data {
            Data::Seeded(seeded) => Some(seeded),
            Data::Mapped { .. } => None,
        }
    }

    /// Whether storing it as BF16 loses nothing.
    pub fn fits_bf16(&self) -> bool {
        matches!(self.data, Data::Seeded(_) | Data::Mapped { stored: Stored::Bf16, .. })
    }

    /// The mapping and offset of BF16 data that is aligned for use in place.
    pub fn mapped_bf16(&self) -> Option<(&Arc<Mmap>, usize)> {
        match &self.data {
            Data::Mapped { map, start, stored: Stored::Bf16 } if start % 2 == 0 => {
                Some((map, *start))
            }
            _ => None,
        }
    }
}
