//! The scheduler against a model of the cache, in which each cache row holds whose token it is.

use std::collections::BTreeSet;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;

const CHUNK: usize = 24;

fn limits(slots: usize, blocks: usize) -> Limits {
    Limits { slots, blocks, prefill_chunk: CHUNK, prefix_cache: false }
}

/// A token is `1000 × its sequence + its position`, so a cache row shows what was written to it.
/// The second field counts the saves.
struct Cache(Vec<u32>, usize);

impl Swap for Cache {
    fn resume(&mut self, _slot: u32, _place: usize) -> Result<()> {
        unreachable!("there is no recurrent state")
    }

    fn save(&mut self, blocks: &[u32], _slot: u32) -> Result<Vec<u8>> {
        self.1 += 1;
        let page = |block: &u32| &self.0[*block as usize * BLOCK_TOKENS..][..BLOCK_TOKENS];
        Ok(blocks.iter().flat_map(page).flat_map(|token| token.to_le_bytes()).collect())
    }

    fn restore(&mut self, blocks: &[u32], _slot: u32, saved: &[u8]) -> Result<()> {
        for (index, word) in saved.as_chunks().0.iter().enumerate() {
            self.0[blocks[index / BLOCK_TOKENS] as usize * BLOCK_TOKENS + index % BLOCK_TOKENS] =
                u32::from_le_bytes(*word);
        }
        Ok(())
    }
}

#[derive(Clone, Debug)]
enum Move {
    Submit { prompt: u32, output: usize },
    Steps(usize),
    Cancel(u32),
    AddBlock,
}

/// The payload is the sequence's number, and the output that it wants.
struct World {
    scheduler: Scheduler<(u32, usize)>,
    cache: Cache,
    slots: usize,
    submitted: u32,
    unfinished: BTreeSet<u32>,
}

impl World {
    fn apply(&mut self, next: Move) {
        match next {
            Move::Submit { prompt, output } => {
                let id = self.submitted;
                let prompt = (0..prompt).map(|position| 1000 * id + position).collect();
                self.scheduler.submit(Sequence::new(prompt, output, vec![7, 8], (id, output)));
                self.unfinished.insert(id);
                self.submitted += 1;
            }
            Move::Steps(count) => (0..count).for_each(|_| self.step()),
            Move::Cancel(id) => {
                let cancelled = self.scheduler.cancel(|payload| payload.0 == id);
                assert_eq!(cancelled.map(|sequence| sequence.payload.0), self.unfinished.take(&id));
            }
            Move::AddBlock => {
                self.scheduler.add_blocks(1);
                self.cache.0.extend([NONE; BLOCK_TOKENS]);
            }
        }
        let held = self.scheduler.running.iter().flat_map(|sequence| &sequence.blocks);
        let mut blocks: Vec<u32> =
            held.chain(self.scheduler.pool.available_blocks()).copied().collect();
        blocks.sort_unstable();
        assert_eq!(
            blocks,
            Vec::from_iter(0..(self.cache.0.len() / BLOCK_TOKENS) as u32),
            "each block has one owner"
        );
        let held = self.scheduler.running.iter().map(|sequence| &sequence.slot);
        let mut slots: Vec<u32> = held.chain(&self.scheduler.vacant_slots).copied().collect();
        slots.sort_unstable();
        assert_eq!(slots, Vec::from_iter(0..self.slots as u32), "each slot has one owner");
        assert_eq!(self.scheduler.live(), self.unfinished.len());
    }

    fn step(&mut self) {
        if self.unfinished.is_empty() {
            return;
        }
        let decoded_last = self.scheduler.batch.phase == Phase::Decode;
        let needed = |sequence: &Sequence<_>| sequence.tokens.len().div_ceil(BLOCK_TOKENS);
        let all_fit = self.scheduler.running.iter().map(needed).sum::<usize>() * BLOCK_TOKENS
            <= self.cache.0.len();
        let saves = self.cache.1;
        self.scheduler.prepare(&mut self.cache).unwrap();
        assert_eq!(self.cache.1 == saves, all_fit, "nobody is preempted without need");
        assert!(
            self.scheduler.running.iter().all(|sequence| sequence.blocks.len() == needed(sequence))
        );
        let Scheduler { batch, running, waiting, pool, producers, .. } = &self.scheduler;
        let ids: Vec<u32> =
            running.iter().chain(waiting).map(|sequence| sequence.payload.0).collect();
        assert!(ids.is_sorted(), "nobody overtakes");
        let room = waiting.front().is_some_and(|next| next.missing_blocks() <= pool.available());
        assert!(
            running.len() == self.slots || (running.len() < self.slots && !room),
            "whoever fits is admitted"
        );
        let idle = |phase| running.iter().any(|s| s.phase() == phase && s.cached < s.tokens.len());
        match batch.phase {
            Phase::Decode => {
                assert!(!(idle(Phase::Decode) || decoded_last && idle(Phase::Prefill)))
            }
            Phase::Prefill => {
                assert!(batch.rows.len() <= CHUNK && (decoded_last || !idle(Phase::Decode)))
            }
        }
        assert!(!batch.rows.is_empty());

        batch.rows.iter().for_each(|row| self.cache.0[row.cache_row as usize] = row.token);
        for rows in batch.rows.chunk_by(|a, b| a.table == b.table) {
            let first = rows[0];
            let last = rows[rows.len() - 1];
            let sequence =
                running.iter().find(|sequence| sequence.payload.0 == first.token / 1000).unwrap();
            let start = first.position as usize;
            let end = last.length as usize;
            let expected_end = match batch.phase {
                Phase::Prefill => {
                    (start.is_multiple_of(CHUNK)).then(|| sequence.prompt_length.min(start + CHUNK))
                }
                Phase::Decode => (start >= sequence.prompt_length).then_some(start + 1),
            };
            assert_eq!(Some(end), expected_end, "rows break where their own request says");
            let table =
                &batch.tables[first.table as usize * batch.table_width..][..batch.table_width];
            let seen = (0..end).map(|at| {
                self.cache.0[table[at / BLOCK_TOKENS] as usize * BLOCK_TOKENS + at % BLOCK_TOKENS]
            });
            assert_eq!(Vec::from_iter(seen), sequence.tokens[..end], "a row sees its own history");
        }
        for (output, index) in batch.outputs.clone().into_iter().zip(producers.clone()).rev() {
            let token = self.scheduler.batch.rows[output.row as usize].token;
            let sequence = &mut self.scheduler.running[index];
            assert_eq!(Some(&token), sequence.tokens.last());
            assert_eq!(output.forced, *[7, 8].get(sequence.generated()).unwrap_or(&NONE));
            sequence.tokens.push(token + 1);
            if sequence.generated() == sequence.payload.1 {
                assert!(self.unfinished.remove(&self.scheduler.retire(index).payload.0));
            }
        }
    }
}

fn moves() -> impl Strategy<Value = Move> {
    prop_oneof![
        6 => (1..90u32, 1..70usize).prop_map(|(prompt, output)| Move::Submit { prompt, output }),
        4 => (1..40usize).prop_map(Move::Steps),
        2 => (0..8u32).prop_map(Move::Cancel),
        1 => Just(Move::AddBlock),
    ]
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::with_cases(96) })]

    #[test]
    fn every_sequence_sees_its_own_history_and_finishes(
        slots in 1..6usize,
        blocks in 5..12usize,
        moves in prop::collection::vec(moves(), 1..24),
    ) {
        let scheduler = Scheduler::new(limits(slots, blocks), false);
        let cache = Cache(vec![NONE; blocks * BLOCK_TOKENS], 0);
        let mut world = World { scheduler, cache, slots, submitted: 0, unfinished: BTreeSet::new() };
        moves.into_iter().for_each(|next| world.apply(next));
        world.apply(Move::Steps(75 * world.unfinished.len()));
        prop_assert!(world.unfinished.is_empty());
    }
}

#[test]
fn short_prompts_wait_two_passes_at_most_and_a_long_one_still_gets_every_other() {
    let mut scheduler = Scheduler::new(limits(4, 64), false);
    let mut cache = Cache(Vec::new(), 0);
    scheduler.submit(Sequence::new(vec![0; 20 * CHUNK], 1, Vec::new(), ()));
    let mut passes = String::new();
    for _ in 0..8 {
        if scheduler.live() == 1 {
            scheduler.submit(Sequence::new(vec![1; 5], 1, Vec::new(), ()));
        }
        scheduler.prepare(&mut cache).unwrap();
        passes.push(if scheduler.batch.rows[0].token == 0 { 'L' } else { 's' });
        scheduler.producers.clone().into_iter().for_each(|index| _ = scheduler.retire(index));
    }
    assert_eq!(passes, "LsLsLsLs");
}
