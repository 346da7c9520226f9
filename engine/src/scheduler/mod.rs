//! Continuous batching over a paged cache. There is no device code here.
//!
//! A pass is all prompt rows or all generated rows, and the two kinds alternate while both have
//! work. Prompts break at multiples of the chunk size, wherever else the batch stands. When blocks
//! run out the youngest sequence is swapped to the host: recomputing it would change its bits.
//!
//! Prompts go from the oldest. After a pass that left one out, shorter prompts go first for one
//! pass. So a short request waits for at most two passes of a long one, and nobody starves.

mod block_pool;
mod prefix;
#[cfg(test)]
mod prefix_tests;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;

use proofmark_protocol::op::BLOCK_TOKENS;
use proofmark_protocol::{Phase, counter};

use self::block_pool::BlockPool;
use self::prefix::{Prefix, PrefixCache};
use crate::Result;
use crate::batch::{Batch, NONE, Output, Row, table_width};
use crate::sampler::Sampling;
use crate::settings::Limits;

/// Moves a sequence's cache blocks and recurrent state aside and back.
pub trait Swap {
    /// Copies a snapshot, which is on the device, to a slot's recurrent state.
    fn resume(&mut self, slot: u32, place: usize) -> Result<()>;
    /// Copies the blocks and the state to the host.
    fn save(&mut self, blocks: &[u32], slot: u32) -> Result<Vec<u8>>;
    fn restore(&mut self, blocks: &[u32], slot: u32, saved: &[u8]) -> Result<()>;
}

pub struct Sequence<T> {
    /// The prompt, then the output so far.
    pub tokens: Vec<u32>,
    pub prompt_length: usize,
    pub forced: Vec<u32>,
    pub sampling: Sampling,
    pub payload: T,
    /// Whether its prompt may go before an older and longer one.
    pub may_overtake: bool,
    pub prefix: Prefix,
    /// Tokens whose keys and values are in the cache, or in the pass being run.
    cached: usize,
    blocks: Vec<u32>,
    /// The sequence has this slot while it is running.
    slot: u32,
    saved: Option<Vec<u8>>,
}

impl<T> Sequence<T> {
    pub fn new(mut prompt: Vec<u32>, max_tokens: usize, forced: Vec<u32>, payload: T) -> Self {
        let prompt_length = prompt.len();
        prompt.reserve(max_tokens);
        let blocks = Vec::with_capacity((prompt_length + max_tokens).div_ceil(BLOCK_TOKENS));
        Self {
            tokens: prompt,
            prompt_length,
            forced,
            sampling: Sampling::default(),
            payload,
            may_overtake: true,
            prefix: Prefix::default(),
            cached: 0,
            blocks,
            slot: NONE,
            saved: None,
        }
    }

    pub fn generated(&self) -> usize {
        self.tokens.len() - self.prompt_length
    }

    fn phase(&self) -> Phase {
        if self.cached < self.prompt_length { Phase::Prefill } else { Phase::Decode }
    }

    fn rows_left(&self) -> usize {
        self.tokens.len() - self.cached
    }

    fn missing_blocks(&self) -> usize {
        self.tokens.len().div_ceil(BLOCK_TOKENS) - self.blocks.len()
    }

    fn grow(&mut self, pool: &mut BlockPool) {
        pool.allocate(self.missing_blocks(), &mut self.blocks);
    }
}

pub struct Scheduler<T> {
    slots: usize,
    prefill_chunk: usize,
    /// Preempted sequences are at the front.
    waiting: VecDeque<Sequence<T>>,
    /// The oldest sequence is first.
    pub running: Vec<Sequence<T>>,
    pool: BlockPool,
    prefixes: PrefixCache,
    vacant_slots: Vec<u32>,
    /// The running sequences in the batch, with how many rows each has.
    members: Vec<(usize, usize)>,
    /// Whether the next pass of prompts takes the shortest first.
    shortest_first: bool,
    /// For each output of the batch, its index in `running`.
    pub producers: Vec<usize>,
    pub batch: Batch,
}

impl<T> Scheduler<T> {
    pub fn new(limits: Limits, is_recurrent: bool) -> Self {
        let snapshots = if is_recurrent { limits.snapshots() } else { 0 };
        Self {
            slots: limits.slots,
            prefill_chunk: limits.prefill_chunk,
            waiting: VecDeque::new(),
            running: Vec::new(),
            pool: BlockPool::new(limits.blocks),
            prefixes: PrefixCache::new(limits.prefix_cache, snapshots),
            vacant_slots: (0..limits.slots as u32).rev().collect(),
            members: Vec::new(),
            shortest_first: false,
            producers: Vec::new(),
            batch: Batch { phase: Phase::Decode, ..Batch::default() },
        }
    }

    /// The sequence must fit in the cache alone, with all of its output.
    pub fn submit(&mut self, mut sequence: Sequence<T>) {
        self.prefixes.add_keys(&mut sequence);
        self.waiting.push_back(sequence);
    }

    pub fn live(&self) -> usize {
        self.waiting.len() + self.running.len()
    }

    pub fn retire(&mut self, index: usize) -> Sequence<T> {
        let mut sequence = self.running.remove(index);
        self.pool.release(sequence.blocks.drain(..));
        self.vacant_slots.push(sequence.slot);
        sequence
    }

    /// Takes a sequence out, whether it is running, swapped out or still waiting.
    pub fn cancel(&mut self, is_it: impl Fn(&T) -> bool) -> Option<Sequence<T>> {
        if let Some(index) = self.running.iter().position(|sequence| is_it(&sequence.payload)) {
            return Some(self.retire(index));
        }
        self.waiting.remove(self.waiting.iter().position(|sequence| is_it(&sequence.payload))?)
    }

    pub fn add_blocks(&mut self, count: usize) {
        self.pool.grow(count);
    }

    pub fn forget_prefixes(&mut self) {
        self.pool.forget_keys();
        self.prefixes.forget_snapshots();
    }

    pub fn cache_usage(&self) -> f64 {
        self.pool.usage()
    }

    /// Returns the counts since this was last called.
    pub fn take_counters(&mut self) -> [(&'static str, u64); 2] {
        [
            (counter::CACHED_TOKENS, std::mem::take(&mut self.prefixes.cached_tokens)),
            (counter::EVICTIONS, std::mem::take(&mut self.pool.evictions)),
        ]
    }

    /// Fills `batch` with the next pass. There must be a live sequence.
    pub fn prepare(&mut self, swap: &mut impl Swap) -> Result<()> {
        self.make_room(swap)?;
        // The last pass may have computed what a running prompt still lacks.
        for sequence in self.running.iter_mut().filter(|it| it.phase() == Phase::Prefill) {
            self.prefixes.reuse(sequence, &mut self.pool, swap)?;
        }
        self.admit(swap)?;
        let has = |phase| self.running.iter().any(|sequence| sequence.phase() == phase);
        let decode_is_due = self.batch.phase == Phase::Prefill && has(Phase::Decode);
        let phase =
            if has(Phase::Prefill) && !decode_is_due { Phase::Prefill } else { Phase::Decode };
        self.choose_members(phase);
        self.fill_batch(phase);
        Ok(())
    }

    /// Returns the sequence and the position of each row of the batch. Ask before any is retired.
    pub fn rows(&self) -> impl Iterator<Item = (&Sequence<T>, usize)> {
        self.members.iter().flat_map(|&(index, rows)| {
            let sequence = &self.running[index];
            (sequence.cached - rows..sequence.cached).map(move |position| (sequence, position))
        })
    }

    /// Gives every running sequence a block for its newest token.
    fn make_room(&mut self, swap: &mut impl Swap) -> Result<()> {
        while self.running.iter().map(Sequence::missing_blocks).sum::<usize>()
            > self.pool.available()
        {
            let youngest = self.running.len() - 1;
            let victim = &mut self.running[youngest];
            let written = &victim.blocks[..victim.cached.div_ceil(BLOCK_TOKENS)];
            victim.saved = Some(swap.save(written, victim.slot)?);
            let victim = self.retire(youngest);
            self.waiting.push_front(victim);
        }
        self.running.iter_mut().for_each(|sequence| sequence.grow(&mut self.pool));
        Ok(())
    }

    fn admit(&mut self, swap: &mut impl Swap) -> Result<()> {
        while !self.vacant_slots.is_empty()
            && let Some(next) = self.waiting.front()
            && self.prefixes.blocks_needed(next, &self.pool) <= self.pool.available()
            && let Some(slot) = self.vacant_slots.pop()
            && let Some(mut sequence) = self.waiting.pop_front()
        {
            sequence.slot = slot;
            self.prefixes.reuse(&mut sequence, &mut self.pool, swap)?;
            sequence.grow(&mut self.pool);
            if let Some(saved) = sequence.saved.take() {
                swap.restore(&sequence.blocks, slot, &saved)?;
            }
            self.running.push(sequence);
        }
        Ok(())
    }

    fn choose_members(&mut self, phase: Phase) {
        let chunk = self.prefill_chunk;
        let mut room = if phase == Phase::Prefill { chunk } else { self.slots };
        let Self { members, running, .. } = self;
        let next_rows = |sequence: &Sequence<T>| {
            (sequence.cached + 1).next_multiple_of(chunk).min(sequence.tokens.len())
                - sequence.cached
        };
        let ready = running.iter().enumerate().filter(|(_, sequence)| sequence.phase() == phase);
        members.clear();
        members.extend(ready.map(|(index, sequence)| (index, next_rows(sequence))));
        let ready = members.len();
        let shortest_first = phase == Phase::Prefill && self.shortest_first;
        if shortest_first {
            let oldest = running[members[0].0].rows_left();
            members.sort_unstable_by_key(|&(index, _)| {
                let sequence = &running[index];
                (
                    if sequence.may_overtake { sequence.rows_left().min(oldest) } else { oldest },
                    index,
                )
            });
        }
        members.retain(|&(_, rows)| {
            let fits = rows <= room;
            room -= if fits { rows } else { 0 };
            fits
        });
        members.sort_unstable();
        if phase == Phase::Prefill {
            self.shortest_first = !shortest_first && members.len() < ready;
        }
    }

    fn fill_batch(&mut self, phase: Phase) {
        let batch = &mut self.batch;
        let widths = self.members.iter().map(|&(index, _)| self.running[index].blocks.len());
        batch.phase = phase;
        batch.table_width = table_width(widths.max().unwrap_or(0));
        batch.rows.clear();
        batch.outputs.clear();
        batch.tables.clear();
        self.producers.clear();
        self.prefixes.start_pass();
        for (table, &(index, rows)) in self.members.iter().enumerate() {
            let sequence = &mut self.running[index];
            for position in sequence.cached..sequence.cached + rows {
                let block = sequence.blocks[position / BLOCK_TOKENS] as usize;
                batch.rows.push(Row {
                    token: sequence.tokens[position],
                    position: position as u32,
                    length: position as u32 + 1,
                    cache_row: (block * BLOCK_TOKENS + position % BLOCK_TOKENS) as u32,
                    table: table as u32,
                    slot: sequence.slot,
                    snapshot: self.prefixes.snapshot(sequence, position + 1).unwrap_or(NONE),
                });
            }
            batch.tables.extend(&sequence.blocks);
            batch.tables.resize((table + 1) * batch.table_width, 0);
            if phase == Phase::Prefill {
                PrefixCache::publish(sequence, rows, &mut self.pool);
            }
            sequence.cached += rows;
            if sequence.cached == sequence.tokens.len() {
                let forced = sequence.forced.get(sequence.generated()).copied().unwrap_or(NONE);
                let draw = sequence.sampling.at(sequence.generated());
                batch.outputs.push(Output { row: batch.rows.len() as u32 - 1, forced, draw });
                self.producers.push(index);
            }
        }
    }
}
