//! The buffers of a probed operation. Outputs start as NaN and lie between guards, so a missing
//! write and a stray one both show.

use proofmark_protocol::op::{Call, Output, Outputs};
use proofmark_protocol::{Floats, Seeded};

use crate::Result;
use crate::backend::{Backend, Element, Layout, POISON, ROW_ALIGNMENT};
use crate::ops::Buffer;
use crate::settings::Dtype;

/// Inputs lie in another NaN, so that a result computed from it differs from an untouched output.
pub const INPUT_POISON: [u8; 2] = [0xff, 0x7f];
const GUARD_BYTES: usize = 4096;

pub struct Harness<'a> {
    pub backend: &'a mut dyn Backend,
    pub call: &'a Call,
    allocations: Vec<Buffer>,
    watched: Vec<(&'static str, Guarded)>,
}

/// A buffer between its guards.
#[derive(Clone, Copy)]
pub struct Guarded {
    start: Buffer,
    layout: Layout,
    rows: usize,
}

impl Guarded {
    pub fn buffer(self) -> Buffer {
        self.start.at(GUARD_BYTES)
    }
}

impl<'a> Harness<'a> {
    pub fn new(backend: &'a mut dyn Backend, call: &'a Call) -> Self {
        Self { backend, call, allocations: Vec::new(), watched: Vec::new() }
    }

    pub fn free(self) -> Result<()> {
        self.allocations.into_iter().try_for_each(|buffer| self.backend.free(buffer))
    }

    pub fn upload(&mut self, bytes: &[u8]) -> Result<Buffer> {
        let buffer = self.backend.allocate(bytes.len())?;
        self.allocations.push(buffer);
        self.backend.upload(buffer, bytes)?;
        Ok(buffer)
    }

    /// A poisoned buffer, with seeded values in the rows that `filled` yields.
    pub fn guarded_buffer(
        &mut self,
        layout: Layout,
        rows: usize,
        poison: [u8; 2],
        filled: impl IntoIterator<Item = (usize, Seeded)>,
    ) -> Result<Guarded> {
        let mut image = poison.repeat(self.backend.bytes(layout, rows) / 2 + GUARD_BYTES);
        let body = &mut image[GUARD_BYTES..];
        for (row, seeded) in filled {
            for column in 0..layout.width() {
                let index = self.backend.index(layout, row, column);
                let value = seeded.value(row * layout.width() + column);
                match self.backend.element(layout) {
                    Dtype::Fp8 => body[index] = u8::from_f32(value),
                    Dtype::F32 => body.as_chunks_mut().0[index] = value.to_le_bytes(),
                    Dtype::Bf16 => {
                        body.as_chunks_mut().0[index] = u16::from_f32(value).to_le_bytes()
                    }
                }
            }
        }
        Ok(Guarded { start: self.upload(&image)?, layout, rows })
    }

    pub fn input(&mut self, layout: Layout, rows: usize, seeded: Seeded) -> Result<Buffer> {
        Ok(self
            .guarded_buffer(layout, rows, INPUT_POISON, (0..rows).map(|row| (row, seeded)))?
            .buffer())
    }

    pub fn watch(&mut self, name: &'static str, guarded: Guarded) -> Buffer {
        self.watched.push((name, guarded));
        guarded.buffer()
    }

    pub fn output(&mut self, name: &'static str, layout: Layout, rows: usize) -> Result<Buffer> {
        let guarded = self.guarded_buffer(layout, rows, [POISON; 2], [])?;
        Ok(self.watch(name, guarded))
    }

    pub fn read_outputs(&mut self) -> Result<Outputs> {
        let mut outputs = Outputs::new();
        for &(name, Guarded { start, layout, rows }) in &self.watched {
            let mut image = vec![0; self.backend.bytes(layout, rows) + 2 * GUARD_BYTES];
            self.backend.download(start, &mut image)?;
            let (before, rest) = image.split_at(GUARD_BYTES);
            let (body, after) = rest.split_at(rest.len() - GUARD_BYTES);
            let guard_damage = before.iter().chain(after).filter(|byte| **byte != POISON).count();
            let mut output = Output { guard_damage, ..Output::default() };
            let dtype = self.backend.element(layout);
            for row in 0..rows.next_multiple_of(ROW_ALIGNMENT) {
                let elements = (0..layout.width()).map(|column| {
                    &body[self.backend.index(layout, row, column) * dtype.bytes()..]
                        [..dtype.bytes()]
                });
                if elements.clone().flatten().any(|byte| *byte != POISON) {
                    let values = elements.map(|bytes| match dtype {
                        Dtype::Fp8 => bytes[0].to_f32(),
                        Dtype::F32 => bytemuck::pod_read_unaligned(bytes),
                        Dtype::Bf16 => bytemuck::pod_read_unaligned::<u16>(bytes).to_f32(),
                    });
                    output.rows.insert(row, Floats(values.collect()));
                }
            }
            outputs.insert(name.into(), output);
        }
        Ok(outputs)
    }
}
