//! The rows of one forward pass, and their image in device memory.

use bytemuck::{Pod, Zeroable};
use proofmark_protocol::Phase;

use crate::ops::Buffer;

/// Stands for "no cache row", "no slot", "no snapshot" and "no forced token".
pub const NONE: u32 = u32::MAX;
/// Tables are a power of two wide, and at least this, so that their width rarely changes.
const MIN_TABLE_WIDTH: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Row {
    pub token: u32,
    pub position: u32,
    /// The row attends to positions `0..length`.
    pub length: u32,
    /// The cache row that receives its key and value.
    pub cache_row: u32,
    /// Which block table its sequence has.
    pub table: u32,
    /// The slot of its sequence, which holds the recurrent state.
    pub slot: u32,
    /// The snapshot that receives that state after this row. Only the last row of a block has one.
    pub snapshot: u32,
}

impl Row {
    pub const PADDING: Self = Self {
        token: 0,
        position: 0,
        length: 0,
        cache_row: NONE,
        table: 0,
        slot: NONE,
        snapshot: NONE,
    };
}

/// All that decides one token, besides the logits. The default is greedy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Draw {
    pub inverse_temperature: f32,
    /// 0 keeps every token.
    pub top_k: u32,
    /// Fractions of 2^32. `NONE` keeps every token.
    pub top_p: u32,
    pub uniform: u32,
}

impl Draw {
    pub fn is_greedy(self) -> bool {
        self.inverse_temperature == 0.0
    }
}

/// A row whose logits are wanted.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Output {
    pub row: u32,
    pub forced: u32,
    pub draw: Draw,
}

impl Output {
    pub fn greedy(row: u32) -> Self {
        Self { row, forced: NONE, draw: Draw::default() }
    }
}

#[derive(Debug, Default)]
pub struct Batch {
    pub phase: Phase,
    pub rows: Vec<Row>,
    pub outputs: Vec<Output>,
    /// `table_width` block numbers for each sequence.
    pub tables: Vec<u32>,
    pub table_width: usize,
}

impl Batch {
    /// The extent that holds this batch with no padding.
    pub fn extent(&self) -> Extent {
        Extent {
            rows: self.rows.len(),
            outputs: self.outputs.len(),
            tables: self.tables.len() / self.table_width,
            table_width: self.table_width,
            samples: self.outputs.iter().any(|output| !output.draw.is_greedy()),
        }
    }
}

pub fn table_width(blocks: usize) -> usize {
    blocks.next_power_of_two().max(MIN_TABLE_WIDTH)
}

/// The sizes that a command list is built for.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Extent {
    pub rows: usize,
    pub outputs: usize,
    pub tables: usize,
    pub table_width: usize,
    /// Whether any output is drawn. A greedy pass pays nothing for sampling.
    pub samples: bool,
}

/// Where the parts of [`Inputs`] lie once uploaded.
#[derive(Clone, Copy, Debug)]
pub struct InputBuffers {
    pub rows: Buffer,
    pub outputs: Buffer,
    pub tables: Buffer,
}

impl Extent {
    pub fn decode(rows: usize, table_width: usize) -> Self {
        Self { rows, outputs: rows, tables: rows, table_width, samples: false }
    }

    fn outputs_start(&self) -> usize {
        self.rows * size_of::<Row>()
    }

    fn tables_start(&self) -> usize {
        self.outputs_start() + self.outputs * size_of::<Output>()
    }

    pub fn bytes(&self) -> usize {
        self.tables_start() + self.tables * self.table_width * size_of::<u32>()
    }

    pub fn buffers(&self, start: Buffer) -> InputBuffers {
        InputBuffers {
            rows: start,
            outputs: start.at(self.outputs_start()),
            tables: start.at(self.tables_start()),
        }
    }
}

/// Everything that changes between passes, contiguous so that it takes one upload.
#[derive(Clone, Debug, Default)]
pub struct Inputs {
    extent: Extent,
    words: Vec<u32>,
}

pub struct InputParts<'a> {
    pub rows: &'a mut [Row],
    pub outputs: &'a mut [Output],
    pub tables: &'a mut [u32],
}

impl Inputs {
    pub fn zeroed(extent: Extent) -> Self {
        Self { extent, words: vec![0; extent.bytes() / 4] }
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        bytemuck::cast_slice_mut(&mut self.words)
    }
    pub fn parts(&mut self) -> InputParts<'_> {
        let (head, tables) = self.words.split_at_mut(self.extent.tables_start() / 4);
        let (rows, outputs) = head.split_at_mut(self.extent.outputs_start() / 4);
        InputParts {
            rows: bytemuck::cast_slice_mut(rows),
            outputs: bytemuck::cast_slice_mut(outputs),
            tables,
        }
    }

    /// Copies `batch` in, and pads it to `extent`.
    pub fn fill(&mut self, batch: &Batch, extent: Extent) {
        self.extent = extent;
        self.words.resize(extent.bytes() / 4, 0);
        let parts = self.parts();
        copy_padded(parts.rows, &batch.rows, Row::PADDING);
        copy_padded(parts.outputs, &batch.outputs, Output::greedy(0));
        copy_padded(parts.tables, &batch.tables, 0);
    }

    pub fn bytes(&self) -> &[u8] {
        bytemuck::cast_slice(&self.words)
    }
}

fn copy_padded<T: Copy>(target: &mut [T], source: &[T], padding: T) {
    let (live, spare) = target.split_at_mut(source.len());
    live.copy_from_slice(source);
    spare.fill(padding);
}
