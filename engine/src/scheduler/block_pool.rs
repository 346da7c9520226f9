//! The blocks of the KV cache that no sequence holds.

/// A block is either here or in exactly one sequence's block table.
pub struct BlockPool {
    /// The last block is handed out first, so a small workload keeps to a small part of the cache.
    free: Vec<u32>,
    total: usize,
}

impl BlockPool {
    pub fn new(total: usize) -> Self {
        Self { free: (0..total as u32).rev().collect(), total }
    }

    pub fn available(&self) -> usize {
        self.free.len()
    }

    /// Appends `count` blocks to a block table. That many must be available.
    pub fn allocate(&mut self, count: usize, table: &mut Vec<u32>) {
        let keep = self.free.len() - count;
        table.extend(self.free.drain(keep..).rev());
    }

    /// Takes back every block of a table, and leaves the table empty.
    pub fn release(&mut self, table: &mut Vec<u32>) {
        self.free.append(table);
    }

    /// Adds the blocks that the cache has gained at its end.
    pub fn grow(&mut self, count: usize) {
        self.free.extend((self.total as u32..).take(count));
        self.total += count;
    }

    #[cfg(test)]
    pub fn free_blocks(&self) -> &[u32] {
        &self.free
    }
}
