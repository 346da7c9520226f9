//! The blocks of the KV cache: who holds each, and which prefix it can be found by.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use super::prefix::Key;

/// Orders the blocks that nobody holds: by when they were released, and then from a table's end.
type Age = (u64, Reverse<usize>);

#[derive(Clone, Default)]
struct Block {
    /// How many block tables list it.
    holders: usize,
    /// A block that has a key is full, and is never written again.
    key: Option<Key>,
    age: Age,
}

/// A block that no sequence holds is free if it has no key, and otherwise evictable.
pub struct BlockPool {
    blocks: Vec<Block>,
    /// The last block is handed out first, so a small workload keeps to a small part of the cache.
    free: Vec<u32>,
    evictable: BTreeMap<Age, u32>,
    by_key: HashMap<Key, u32>,
    releases: u64,
    pub evictions: u64,
}

impl BlockPool {
    pub fn new(total: usize) -> Self {
        Self {
            blocks: vec![Block::default(); total],
            free: (0..total as u32).rev().collect(),
            evictable: BTreeMap::new(),
            by_key: HashMap::new(),
            releases: 0,
            evictions: 0,
        }
    }

    pub fn available(&self) -> usize {
        self.free.len() + self.evictable.len()
    }

    /// Returns the share of the blocks that sequences hold.
    pub fn usage(&self) -> f64 {
        1.0 - self.available() as f64 / self.blocks.len() as f64
    }

    /// Appends `count` blocks to a block table. That many must be available.
    pub fn allocate(&mut self, count: usize, table: &mut Vec<u32>) {
        for _ in 0..count {
            let block = self.free.pop().unwrap_or_else(|| self.evict());
            self.blocks[block as usize].holders = 1;
            table.push(block);
        }
    }

    fn evict(&mut self) -> u32 {
        let (_, block) = self.evictable.pop_first().expect("a block is available");
        let key = self.blocks[block as usize].key.take().expect("it is not free");
        self.by_key.remove(&key);
        self.evictions += 1;
        block
    }

    /// Lets go of each of these blocks once.
    pub fn release(&mut self, table: impl Iterator<Item = u32>) {
        self.releases += 1;
        for (index, number) in table.enumerate() {
            let block = &mut self.blocks[number as usize];
            block.holders -= 1;
            if block.holders > 0 {
                continue;
            } else if block.key.is_some() {
                block.age = (self.releases, Reverse(index));
                self.evictable.insert(block.age, number);
            } else {
                self.free.push(number);
            }
        }
    }

    /// Lets a held block be found by `key`, unless another block already is.
    pub fn publish(&mut self, key: Key, block: u32) {
        if *self.by_key.entry(key).or_insert(block) == block {
            self.blocks[block as usize].key = Some(key);
        }
    }

    pub fn find(&self, key: &Key) -> Option<u32> {
        self.by_key.get(key).copied()
    }

    pub fn is_held(&self, block: u32) -> bool {
        self.blocks[block as usize].holders > 0
    }

    /// Gives a block that was found one more holder.
    pub fn share(&mut self, number: u32) {
        let block = &mut self.blocks[number as usize];
        if block.holders == 0 {
            self.evictable.remove(&block.age);
        }
        block.holders += 1;
    }

    pub fn forget_keys(&mut self) {
        self.by_key.drain().for_each(|(_, block)| self.blocks[block as usize].key = None);
        self.free.extend(std::mem::take(&mut self.evictable).into_values());
    }

    /// Adds the blocks that the cache has gained at its end.
    pub fn grow(&mut self, count: usize) {
        let total = self.blocks.len();
        self.free.extend((total as u32..).take(count));
        self.blocks.resize(total + count, Block::default());
    }

    #[cfg(test)]
    pub fn available_blocks(&self) -> impl Iterator<Item = &u32> {
        self.free.iter().chain(self.evictable.values())
    }
}
