//! The device storage of the paged KV cache. The scheduler decides who owns each block.

use proofmark_protocol::op::BLOCK_TOKENS;

use crate::Result;
use crate::backend::{Backend, Layout, Memory, POISON};
use crate::checkpoint::Config;
use crate::ops::{Buffer, Kv};

pub struct Cache {
    pub layers: Vec<Kv>,
    blocks: usize,
    /// In every back end's layout, a block is contiguous.
    block_bytes: usize,
}

impl Cache {
    pub fn new(memory: &mut dyn Memory, config: &Config, blocks: usize) -> Result<Self> {
        let layout = Layout::Keys(config.heads());
        let dtype = memory.element(layout);
        let block_bytes = BLOCK_TOKENS * layout.width() * dtype.bytes();
        let mut buffer = || memory.allocate(blocks * block_bytes);
        let layers = (0..config.shape.layers)
            .map(|_| Ok(Kv { keys: buffer()?, values: buffer()?, dtype }))
            .collect::<Result<_>>()?;
        Ok(Self { layers, blocks, block_bytes })
    }

    pub fn bytes(&self) -> usize {
        self.buffers().count() * self.blocks * self.block_bytes
    }

    fn buffers(&self) -> impl Iterator<Item = Buffer> {
        self.layers.iter().flat_map(|kv| [kv.keys, kv.values])
    }

    fn pages(&self, blocks: &[u32]) -> Vec<Buffer> {
        let page = |&block: &u32| {
            self.buffers().map(move |buffer| buffer.at(block as usize * self.block_bytes))
        };
        blocks.iter().flat_map(page).collect()
    }

    pub fn save(&self, backend: &mut dyn Backend, blocks: &[u32]) -> Result<Vec<u8>> {
        download(backend, &self.pages(blocks), self.block_bytes)
    }

    pub fn restore(&self, backend: &mut dyn Backend, blocks: &[u32], saved: &[u8]) -> Result<()> {
        let mut pages = self.pages(blocks).into_iter().zip(saved.chunks(self.block_bytes));
        pages.try_for_each(|(page, bytes)| backend.upload(page, bytes))
    }

    pub fn contents(&self, backend: &mut dyn Backend) -> Result<Vec<u8>> {
        download(backend, &Vec::from_iter(self.buffers()), self.blocks * self.block_bytes)
    }

    pub fn fill(&self, backend: &mut dyn Backend, byte: u8) -> Result<()> {
        let bytes = vec![byte; self.blocks * self.block_bytes];
        self.buffers().try_for_each(|buffer| backend.upload(buffer, &bytes))
    }

    /// Moves one buffer at a time through the host, so the device never holds the cache twice.
    pub fn grow(&mut self, backend: &mut dyn Backend, blocks: usize) -> Result<()> {
        for buffer in self.layers.iter_mut().flat_map(|kv| [&mut kv.keys, &mut kv.values]) {
            let mut bytes = download(backend, &[*buffer], self.blocks * self.block_bytes)?;
            bytes.resize((self.blocks + blocks) * self.block_bytes, POISON);
            let old = std::mem::replace(buffer, backend.allocate(bytes.len())?);
            backend.upload(*buffer, &bytes)?;
            backend.free(old)?;
        }
        self.blocks += blocks;
        Ok(())
    }
}

fn download(backend: &mut dyn Backend, sources: &[Buffer], bytes_each: usize) -> Result<Vec<u8>> {
    let mut all = vec![0; sources.len() * bytes_each];
    for (source, bytes) in sources.iter().zip(all.chunks_mut(bytes_each)) {
        backend.download(*source, bytes)?;
    }
    Ok(all)
}
