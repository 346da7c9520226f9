//! The prefix cache against a model of the device, in which a cache row or a recurrent state holds a
//! digest of every row that went into it, with that row's phase.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use proptest::prelude::*;

use super::*;

#[derive(Default)]
struct Device {
    rows: BTreeMap<usize, u64>,
    states: BTreeMap<u32, u64>,
    snapshots: BTreeMap<usize, u64>,
}

fn rows_of(blocks: &[u32]) -> impl Iterator<Item = usize> {
    blocks.iter().flat_map(|block| (*block as usize * BLOCK_TOKENS..).take(BLOCK_TOKENS))
}

impl Swap for Device {
    fn resume(&mut self, slot: u32, place: usize) -> Result<()> {
        self.states.insert(slot, self.snapshots[&place]);
        Ok(())
    }

    fn save(&mut self, blocks: &[u32], slot: u32) -> Result<Vec<u8>> {
        let rows = rows_of(blocks).map(|row| self.rows.get(&row));
        let words = [self.states.get(&slot)].into_iter().chain(rows);
        Ok(words.flat_map(|word| word.unwrap_or(&0).to_le_bytes()).collect())
    }

    fn restore(&mut self, blocks: &[u32], slot: u32, saved: &[u8]) -> Result<()> {
        let mut words = saved.as_chunks().0.iter().map(|word| u64::from_le_bytes(*word));
        self.states.insert(slot, words.next().unwrap());
        self.rows.extend(rows_of(blocks).zip(words));
        Ok(())
    }
}

fn after(history: u64, token: u32, phase: Phase) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one((history, token, phase as u8))
}

/// Runs a pass, and checks each of its sequences. Every output token is 0, as are many of a prompt's.
fn step(scheduler: &mut Scheduler<(usize, usize)>, device: &mut Device, is_recurrent: bool) {
    scheduler.prepare(device).unwrap();
    let phase = scheduler.batch.phase;
    let mut written = BTreeSet::new();
    for (row, (sequence, position)) in scheduler.batch.rows.iter().zip(scheduler.rows()) {
        let mut history = 0;
        for (at, cache_row) in rows_of(&sequence.blocks).take(position).enumerate() {
            let own = if at < sequence.prompt_length { Phase::Prefill } else { Phase::Decode };
            history = after(history, sequence.tokens[at], own);
            assert_eq!(device.rows[&cache_row], history, "a row sees what it would see cold");
        }
        assert!(!is_recurrent || position == 0 || device.states[&row.slot] == history);
        device.rows.insert(row.cache_row as usize, after(history, row.token, phase));
        device.states.insert(row.slot, after(history, row.token, phase));
        if row.snapshot != NONE {
            assert!(
                written.insert(row.snapshot),
                "a device writes a pass's snapshots in any order"
            );
            device.snapshots.insert(row.snapshot as usize, device.states[&row.slot]);
        }
    }
    for index in scheduler.producers.clone().into_iter().rev() {
        let sequence = &mut scheduler.running[index];
        sequence.tokens.push(0);
        if sequence.generated() == sequence.payload.1 {
            scheduler.retire(index);
        }
    }
}

fn scheduler(slots: usize, blocks: usize, is_recurrent: bool) -> Scheduler<(usize, usize)> {
    Scheduler::new(Limits { slots, blocks, prefill_chunk: 48, prefix_cache: true }, is_recurrent)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, ..crate::seeded() })]

    #[test]
    fn no_sharing_eviction_preemption_or_cancellation_changes_what_a_row_sees(
        is_recurrent: bool,
        slots in 1..4usize,
        blocks in 5..10usize,
        arrivals in prop::collection::vec(
            (prop::collection::vec(0..2u32, 0..4), 1..20usize, 1..40usize, 0..9usize, 0..30usize),
            1..14,
        ),
    ) {
        let mut scheduler = scheduler(slots, blocks, is_recurrent);
        let mut device = Device::default();
        for (id, (parts, tail, output, steps, cancelled)) in arrivals.into_iter().enumerate() {
            let mut prompt = Vec::from_iter(parts.iter().flat_map(|token| [*token; BLOCK_TOKENS]));
            prompt.resize(prompt.len() + tail, 0);
            scheduler.submit(Sequence::new(prompt, output, Vec::new(), (id, output)));
            for _ in 0..steps {
                if scheduler.live() > 0 {
                    step(&mut scheduler, &mut device, is_recurrent);
                }
            }
            scheduler.cancel(|payload| payload.0 == cancelled);
        }
        while scheduler.live() > 0 {
            step(&mut scheduler, &mut device, is_recurrent);
        }
        prop_assert_eq!(scheduler.pool.available(), blocks);
    }
}

/// Returns how many tokens the cache gave, for each wave of prompts.
fn reuse(is_recurrent: bool, waves: &[&[&[(u32, usize)]]]) -> Vec<u64> {
    let mut scheduler = scheduler(3, 12, is_recurrent);
    let mut device = Device::default();
    let run = |wave: &&[&[(u32, usize)]]| {
        for parts in *wave {
            let prompt = parts.iter().flat_map(|&(token, count)| vec![token; count]).collect();
            scheduler.submit(Sequence::new(prompt, 1, Vec::new(), (0, 1)));
        }
        while scheduler.live() > 0 {
            step(&mut scheduler, &mut device, is_recurrent);
        }
        scheduler.take_counters()[0].1
    };
    waves.iter().map(run).collect()
}

#[test]
fn prompts_that_arrive_together_compute_their_prefix_once() {
    let prompt = &[(1, 97)][..];
    assert_eq!(reuse(false, &[&[prompt; 3]]), [2 * 96]);
}

#[test]
fn the_end_of_the_oldest_prompt_is_evicted_first() {
    let waves: &[&[&[_]]] = &[&[&[(1, 129)]], &[&[(2, 129)]], &[&[(3, 161)]], &[&[(1, 129)]]];
    assert_eq!(reuse(false, waves), [0, 0, 0, 64]);
}

#[test]
fn a_recurrent_model_resumes_at_a_prompts_end_and_where_two_prompts_parted() {
    let asking = |question| [(1, 64), (question, 50)];
    let next_turn = [(1, 64), (2, 47), (9, 40)];
    let waves: &[&[&[_]]] = &[&[&asking(2)], &[&next_turn], &[&asking(3)], &[&asking(4)]];
    assert_eq!(reuse(true, waves), [0, 96, 0, 64]);
}

#[test]
fn a_pass_goes_on_past_its_snapshots_and_writes_none_twice() {
    let limits = Limits { slots: 2, blocks: 16, prefill_chunk: 256, prefix_cache: true };
    let mut scheduler = Scheduler::new(limits, true);
    let mut device = Device::default();
    let mut snapshots_in_one_pass = |prompts: [[u32; 3]; 2]| {
        for blocks in prompts {
            let prompt = blocks.iter().flat_map(|token| [*token; BLOCK_TOKENS]).chain([0; 9]);
            scheduler.submit(Sequence::new(prompt.collect(), 1, Vec::new(), (0, 1)));
        }
        step(&mut scheduler, &mut device, true);
        assert_eq!(scheduler.live(), 0);
        scheduler.batch.rows.iter().filter(|row| row.snapshot != NONE).count()
    };
    assert_eq!(snapshots_in_one_pass([[1, 1, 1], [2, 2, 2]]), 2);
    // Each also leaves the known blocks, and two slots bring only three snapshots.
    assert_eq!(snapshots_in_one_pass([[1, 3, 3], [2, 4, 4]]), 3);
}
