//! The prefix cache: a prompt skips the whole blocks that an earlier prompt has computed.
//!
//! A prompt row's bits depend on the tokens before it alone, and not on where a pass began. A
//! generated row sums in another order, so only the blocks of prompts get keys.
//!
//! A recurrent model can resume only where its state has a snapshot. One is taken near the end of
//! each prompt, for its next turn, and where a prompt leaves the known blocks, for the next that does.

use proofmark_protocol::op::BLOCK_TOKENS;
use sha2::{Digest, Sha256};

use super::block_pool::BlockPool;
use super::{Sequence, Swap};
use crate::Result;

/// A digest of every token up to the end of a block.
pub type Key = [u8; 32];

/// The next turn may lack a prompt's last few tokens, such as the tag that opens the thinking.
const UNSTEADY_TOKENS: usize = 8;

/// A sequence's part in the prefix cache.
#[derive(Default)]
pub struct Prefix {
    /// There is one for each whole block of the prompt, or none if the cache is off.
    keys: Vec<Key>,
    /// Only prompts with the same salt share blocks.
    pub salt: String,
    /// Whether every row of the prompt must be computed.
    pub is_never_reused: bool,
    pub cached_tokens: usize,
    /// The position at which the prompt left the known blocks.
    branch: usize,
}

pub struct PrefixCache {
    is_on: bool,
    /// Each place of a snapshot has its key, and when it was last used.
    snapshots: Vec<(Key, u64)>,
    /// This is 0 for a model without recurrent states.
    most_snapshots: usize,
    uses: u64,
    uses_before_pass: u64,
    pub cached_tokens: u64,
}

impl PrefixCache {
    pub fn new(is_on: bool, most_snapshots: usize) -> Self {
        Self {
            is_on,
            snapshots: Vec::new(),
            most_snapshots,
            uses: 0,
            uses_before_pass: 0,
            cached_tokens: 0,
        }
    }

    pub fn forget_snapshots(&mut self) {
        self.snapshots.clear();
    }

    pub fn add_keys<T>(&self, sequence: &mut Sequence<T>) {
        if !self.is_on {
            return;
        }
        let mut earlier: Key = Sha256::digest(&sequence.prefix.salt).into();
        for block in sequence.tokens[..sequence.prompt_length].chunks_exact(BLOCK_TOKENS) {
            let tokens = bytemuck::cast_slice::<u32, u8>(block);
            earlier = Sha256::new_with_prefix(earlier).chain_update(tokens).finalize().into();
            sequence.prefix.keys.push(earlier);
        }
    }

    fn snapshot_of(&self, key: &Key) -> Option<usize> {
        self.snapshots.iter().position(|(own, _)| own == key)
    }

    fn mark_used(&mut self, place: usize) {
        self.uses += 1;
        self.snapshots[place].1 = self.uses;
    }

    /// Returns the known blocks from where the sequence stands, and how many of them it can skip.
    /// A prompt's last row is always computed, since its logits are wanted.
    fn find<T>(&self, sequence: &Sequence<T>, pool: &BlockPool) -> (Vec<u32>, usize) {
        let Prefix { keys, is_never_reused, .. } = &sequence.prefix;
        let range = sequence.cached / BLOCK_TOKENS..(sequence.prompt_length - 1) / BLOCK_TOKENS;
        let may_reuse = !is_never_reused && sequence.saved.is_none();
        let keys = keys.get(range).filter(|_| may_reuse).unwrap_or_default();
        let known = Vec::from_iter(keys.iter().map_while(|key| pool.find(key)));
        let can_resume = |key| self.most_snapshots == 0 || self.snapshot_of(key).is_some();
        let usable = keys[..known.len()].iter().rposition(can_resume).map_or(0, |last| last + 1);
        (known, usable)
    }

    /// Returns how many available blocks a waiting sequence would take.
    pub fn blocks_needed<T>(&self, sequence: &Sequence<T>, pool: &BlockPool) -> usize {
        let (known, usable) = self.find(sequence, pool);
        sequence.missing_blocks() - known[..usable].iter().filter(|it| pool.is_held(**it)).count()
    }

    /// Moves a sequence that has a slot past the known blocks, which replace any of its own.
    pub fn reuse<T>(
        &mut self,
        sequence: &mut Sequence<T>,
        pool: &mut BlockPool,
        swap: &mut impl Swap,
    ) -> Result<()> {
        let (known, usable) = self.find(sequence, pool);
        let first = sequence.cached / BLOCK_TOKENS;
        if known.len() > usable {
            sequence.prefix.branch = (first + known.len()) * BLOCK_TOKENS;
        }
        if usable == 0 {
            return Ok(());
        }
        let end = first + usable;
        known[..usable].iter().for_each(|block| pool.share(*block));
        let own = first..end.min(sequence.blocks.len());
        pool.release(sequence.blocks.splice(own, known[..usable].iter().copied()));
        let skipped = end * BLOCK_TOKENS - sequence.cached;
        sequence.cached += skipped;
        sequence.prefix.cached_tokens += skipped;
        self.cached_tokens += skipped as u64;
        if let Some(place) = self.snapshot_of(&sequence.prefix.keys[end - 1]) {
            self.mark_used(place);
            swap.resume(sequence.slot, place)?;
        }
        Ok(())
    }

    /// Gives their keys to the blocks that the sequence's next `rows` complete.
    pub fn publish<T>(sequence: &Sequence<T>, rows: usize, pool: &mut BlockPool) {
        let range = sequence.cached / BLOCK_TOKENS..(sequence.cached + rows) / BLOCK_TOKENS;
        let keys = sequence.prefix.keys.get(range.clone()).unwrap_or_default();
        keys.iter()
            .zip(&sequence.blocks[range])
            .for_each(|(key, block)| pool.publish(*key, *block));
    }

    pub fn start_pass(&mut self) {
        self.uses_before_pass = self.uses;
    }

    /// Returns the place for a snapshot, if the state after `length` tokens should have one. The one
    /// that was used longest ago makes room, unless this pass writes that too.
    pub fn snapshot<T>(&mut self, sequence: &Sequence<T>, length: usize) -> Option<u32> {
        let steady = sequence.prompt_length.saturating_sub(UNSTEADY_TOKENS);
        let stops = [sequence.prefix.branch, steady / BLOCK_TOKENS * BLOCK_TOKENS];
        if self.most_snapshots == 0 || !stops.contains(&length) {
            return None;
        }
        let key = sequence.prefix.keys[length / BLOCK_TOKENS - 1];
        if self.snapshot_of(&key).is_some() {
            return None;
        }
        let is_full = self.snapshots.len() == self.most_snapshots;
        if !is_full {
            self.snapshots.push((key, 0));
        }
        let last_use = |place: &usize| self.snapshots[*place].1;
        let place = (0..self.snapshots.len()).min_by_key(last_use);
        let place = place.filter(|place| last_use(place) <= self.uses_before_pass)?;
        self.snapshots[place].0 = key;
        self.mark_used(place);
        Some(place as u32)
    }
}
