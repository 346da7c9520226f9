//! The device storage of the paged KV cache, and of the recurrent states. The scheduler decides who
//! owns each block and each slot.

use proofmark_protocol::Phase;
use proofmark_protocol::op::BLOCK_TOKENS;

use crate::Result;
use crate::backend::{Backend, Layout, Memory, POISON};
use crate::checkpoint::Config;
use crate::ops::{Buffer, Command, Kv, Op, Tap};
use crate::settings::Limits;

pub struct Cache {
    /// Each attention layer has its own keys and values.
    pub layers: Vec<Kv>,
    blocks: usize,
    /// In every back end's layout, a block is contiguous.
    block_bytes: usize,
    /// Each Gated DeltaNet layer has a buffer, with a recurrent state for each slot.
    pub states: Vec<Buffer>,
    /// Each also has one with the snapshots of the prefix cache, if that is on.
    pub snapshots: Vec<Buffer>,
    slots: usize,
    state_heads: usize,
    state_bytes: usize,
}

impl Cache {
    pub fn new(memory: &mut dyn Memory, config: &Config, limits: Limits) -> Result<Self> {
        let Limits { blocks, slots, .. } = limits;
        let layout = Layout::Keys(config.heads());
        let dtype = memory.element(layout);
        let block_bytes = BLOCK_TOKENS * layout.width() * dtype.bytes();
        let mut layers = Vec::new();
        let mut states = Vec::new();
        let mut snapshots = Vec::new();
        let mut state_heads = 0;
        let mut state_bytes = 0;
        for delta in &config.deltas {
            if let Some(heads) = delta {
                state_bytes = heads.value * heads.record() * size_of::<f32>();
                state_heads = heads.value;
                states.push(memory.allocate(slots * state_bytes)?);
                if limits.prefix_cache {
                    snapshots.push(memory.allocate(limits.snapshots() * state_bytes)?);
                }
            } else {
                let mut buffer = || memory.allocate(blocks * block_bytes);
                layers.push(Kv { keys: buffer()?, values: buffer()?, dtype });
            }
        }
        Ok(Self { layers, blocks, block_bytes, states, snapshots, slots, state_heads, state_bytes })
    }

    /// Returns the size of the keys and values, without the recurrent states.
    pub fn bytes(&self) -> usize {
        self.buffers().count() * self.blocks * self.block_bytes
    }

    pub fn has_states(&self) -> bool {
        !self.states.is_empty()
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

    fn states_of(&self, slot: u32) -> Vec<Buffer> {
        self.states.iter().map(|buffer| buffer.at(slot as usize * self.state_bytes)).collect()
    }

    /// Returns the commands that copy a snapshot to a slot's states.
    pub fn resume(&self, slot: u32, place: usize) -> Vec<Command> {
        let copy = |(out, snapshots): (Buffer, &Buffer)| {
            let from = snapshots.at(place * self.state_bytes);
            let width = self.state_bytes / self.state_heads / size_of::<f32>();
            let op = Op::Tap(Tap { residual: from, multiplier: 1.0, width, out, stride: width });
            Command { phase: Phase::Prefill, rows: self.state_heads, op }
        };
        self.states_of(slot).into_iter().zip(&self.snapshots).map(copy).collect()
    }

    pub fn save(&self, backend: &mut dyn Backend, blocks: &[u32], slot: u32) -> Result<Vec<u8>> {
        let mut saved = download(backend, &self.states_of(slot), self.state_bytes)?;
        saved.append(&mut download(backend, &self.pages(blocks), self.block_bytes)?);
        Ok(saved)
    }

    pub fn restore(
        &self,
        backend: &mut dyn Backend,
        blocks: &[u32],
        slot: u32,
        saved: &[u8],
    ) -> Result<()> {
        let (states, pages) = saved.split_at(self.states.len() * self.state_bytes);
        upload(backend, &self.pages(blocks), pages, self.block_bytes)?;
        upload(backend, &self.states_of(slot), states, self.state_bytes)
    }

    pub fn contents(&self, backend: &mut dyn Backend) -> Result<Vec<u8>> {
        let mut all =
            download(backend, &Vec::from_iter(self.buffers()), self.blocks * self.block_bytes)?;
        all.append(&mut download(backend, &self.states, self.slots * self.state_bytes)?);
        Ok(all)
    }

    pub fn fill(&self, backend: &mut dyn Backend, byte: u8) -> Result<()> {
        let bytes = vec![byte; self.blocks * self.block_bytes];
        self.buffers().try_for_each(|buffer| backend.upload(buffer, &bytes))?;
        let bytes = vec![byte; self.slots * self.state_bytes];
        self.states.iter().try_for_each(|buffer| backend.upload(*buffer, &bytes))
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
    for (source, bytes) in sources.iter().zip(all.chunks_mut(bytes_each.max(1))) {
        backend.download(*source, bytes)?;
    }
    Ok(all)
}

fn upload(
    backend: &mut dyn Backend,
    targets: &[Buffer],
    all: &[u8],
    bytes_each: usize,
) -> Result<()> {
    let mut parts = targets.iter().zip(all.chunks(bytes_each.max(1)));
    parts.try_for_each(|(target, bytes)| backend.upload(*target, bytes))
}
