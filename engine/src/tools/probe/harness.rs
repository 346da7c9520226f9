//! The buffers of a probed operation. Outputs start as NaN and lie between guards, so a missing
//! write and a stray one both show.

use proofmark_protocol::op::{Call, Output, Outputs};
use proofmark_protocol::{Floats, Problem, Seeded};

use super::check;
use crate::Result;
use crate::backend::{Backend, Element, Layout, POISON, ROW_ALIGNMENT, host};
use crate::ops::Buffer;
use crate::settings::Dtype;

/// Inputs lie in another NaN, so that a result computed from it differs from an untouched output.
pub const INPUT_POISON: [u8; 2] = [0xff, 0x7f];
const GUARD_BYTES: usize = 4096;
/// The kernels and the seeded tensors count the values of a buffer in 32 bits.
const MOST_VALUES: usize = 1 << 31;

pub struct Harness<'a> {
    pub backend: &'a mut dyn Backend,
    pub call: &'a Call,
    /// The call may still take this much of the host's memory.
    room_bytes: usize,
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
        // A limit on memory also covers what the process holds already, so half is left alone.
        let room_bytes = host::free_bytes().map_or(usize::MAX, |free| free / 2);
        Self { backend, call, room_bytes, allocations: Vec::new(), watched: Vec::new() }
    }

    /// Accounts for `copies` of so many 32-bit values, before they are allocated. A host that is
    /// short of memory would otherwise abort or kill the process.
    pub fn reserve(&mut self, values: usize, copies: usize) -> Result<()> {
        if values > MOST_VALUES {
            let why =
                format!("it needs a buffer of {values} values, and the most is {MOST_VALUES}");
            return Err(check::malformed(why));
        }
        let left = self.room_bytes.checked_sub(values * copies * size_of::<f32>());
        let short = "there is too little free memory for this `op`: give it smaller sizes";
        self.room_bytes = left.ok_or_else(|| Problem::failed(short))?;
        Ok(())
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

    /// Makes a poisoned buffer, with seeded values in the rows that `filled` yields.
    pub fn guarded_buffer(
        &mut self,
        layout: Layout,
        rows: usize,
        poison: [u8; 2],
        filled: impl IntoIterator<Item = (usize, Seeded)>,
    ) -> Result<Guarded> {
        self.backend.check_layout(layout)?;
        // There is a copy on the host and one in the back end.
        self.reserve(rows.next_multiple_of(ROW_ALIGNMENT) * layout.width(), 2)?;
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
        let filled = (0..rows).map(|row| (row, seeded));
        self.guarded_buffer(layout, rows, INPUT_POISON, filled).map(Guarded::buffer)
    }

    pub fn watch(&mut self, name: &'static str, guarded: Guarded) -> Result<Buffer> {
        // What is read back is held as numbers and as text.
        self.reserve(guarded.rows * guarded.layout.width(), 3)?;
        self.watched.push((name, guarded));
        Ok(guarded.buffer())
    }

    pub fn output(&mut self, name: &'static str, layout: Layout, rows: usize) -> Result<Buffer> {
        let guarded = self.guarded_buffer(layout, rows, [POISON; 2], [])?;
        self.watch(name, guarded)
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
