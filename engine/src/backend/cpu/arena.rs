//! Host memory behind [`Buffer`] handles.

use std::cell::{Ref, RefCell, RefMut};

use bytemuck::Pod;
use memmap2::MmapMut;
use proofmark_protocol::Problem;

use crate::Result;
use crate::backend::SHRINK;
use crate::ops::Buffer;

/// Anonymous mappings are page-aligned, and an unused part of the KV cache costs no memory.
#[derive(Default)]
pub struct Arena {
    allocations: Vec<Option<RefCell<MmapMut>>>,
}

pub fn map_anonymous(bytes: usize) -> Result<MmapMut> {
    MmapMut::map_anon(bytes).map_err(|error| {
        Problem::failed(format!("cannot allocate {bytes} bytes: {error}; {SHRINK}"))
    })
}

impl Arena {
    pub fn allocate(&mut self, bytes: usize) -> Result<Buffer> {
        self.allocations.push(Some(RefCell::new(map_anonymous(bytes)?)));
        Ok(Buffer { id: self.allocations.len() - 1, offset_bytes: 0 })
    }

    pub fn count(&self) -> usize {
        self.allocations.len()
    }

    pub fn free(&mut self, buffer: Buffer) {
        self.allocations[buffer.id] = None;
    }

    fn allocation(&self, buffer: Buffer) -> &RefCell<MmapMut> {
        self.allocations[buffer.id].as_ref().expect("a buffer is not used after it is freed")
    }

    /// Borrows the values from the buffer to the end of its allocation.
    pub fn read<T: Pod>(&self, buffer: Buffer) -> Ref<'_, [T]> {
        Ref::map(self.allocation(buffer).borrow(), |bytes| {
            let bytes = &bytes[buffer.offset_bytes..];
            bytemuck::cast_slice(&bytes[..whole::<T>(bytes.len())])
        })
    }

    pub fn write<T: Pod>(&self, buffer: Buffer) -> RefMut<'_, [T]> {
        RefMut::map(self.allocation(buffer).borrow_mut(), |bytes| {
            let bytes = &mut bytes[buffer.offset_bytes..];
            let length = whole::<T>(bytes.len());
            bytemuck::cast_slice_mut(&mut bytes[..length])
        })
    }
}

fn whole<T>(bytes: usize) -> usize {
    bytes - bytes % size_of::<T>()
}
