//! The device storage of the paged KV cache. The scheduler decides who owns each block.

use proofmark_protocol::op::BLOCK_TOKENS;

use crate::Result;
use crate::backend::{Backend, Layout, Memory};
use crate::checkpoint::Config;
use crate::ops::{Buffer, Kv};

pub struct Cache {
    pub layers: Vec<Kv>,
    /// In every back end's layout, a block is contiguous.
    block_bytes: usize,
}

impl Cache {
    pub fn new(memory: &mut dyn Memory, config: &Config, blocks: usize) -> Result<Self> {
        let layout = Layout::Keys(config.heads());
        let block_bytes = BLOCK_TOKENS * layout.width() * memory.element(layout).bytes();
        let mut buffer = || memory.allocate(blocks * block_bytes);
        let layers = (0..config.shape.layers)
            .map(|_| Ok(Kv { keys: buffer()?, values: buffer()? }))
            .collect::<Result<_>>()?;
        Ok(Self { layers, block_bytes })
    }

    fn pages<'a>(&'a self, blocks: &'a [u32]) -> impl Iterator<Item = Buffer> + 'a {
        blocks.iter().flat_map(move |&block| {
            let buffers = self.layers.iter().flat_map(|kv| [kv.keys, kv.values]);
            buffers.map(move |buffer| buffer.at(block as usize * self.block_bytes))
        })
    }

    pub fn save(&self, backend: &mut dyn Backend, blocks: &[u32]) -> Result<Vec<u8>> {
        let mut saved = vec![0; blocks.len() * self.layers.len() * 2 * self.block_bytes];
        for (page, bytes) in self.pages(blocks).zip(saved.chunks_mut(self.block_bytes)) {
            backend.download(page, bytes)?;
        }
        Ok(saved)
    }

    pub fn restore(&self, backend: &mut dyn Backend, blocks: &[u32], saved: &[u8]) -> Result<()> {
        for (page, bytes) in self.pages(blocks).zip(saved.chunks(self.block_bytes)) {
            backend.upload(page, bytes)?;
        }
        Ok(())
    }
}
