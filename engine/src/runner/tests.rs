//! The cache and the graphs, on the CPU back end.

use clap::Parser;

use super::*;
use crate::backend::POISON;
use crate::batch::{Output, Row};
use crate::settings::Options;

/// Two layers, each with keys and values.
const BUFFERS: usize = 4;
const BLOCKS: usize = 3;
const BLOCK_BYTES: usize = 32 * 2 * 32 * 2;

fn runner(use_graphs: bool) -> Runner {
    #[derive(Parser)]
    struct Flags {
        #[command(flatten)]
        options: Options,
    }
    let model = concat!(env!("CARGO_MANIFEST_DIR"), "/../specs/fixtures/models/qwen3-micro");
    let options = Flags::parse_from([
        "",
        "--backend=cpu",
        "--threads=1",
        "--slots=4",
        "--kv-tokens=96",
        "--model",
        model,
    ])
    .options;
    let checkpoint = Checkpoint::open(model, "").unwrap();
    let mut runner = Runner::new(
        crate::backend::open(&options).unwrap(),
        &checkpoint,
        options.limits(""),
        use_graphs,
        options.sampler,
    )
    .unwrap();
    runner.resident.cache.fill(runner.backend.as_mut(), POISON).unwrap();
    runner
}

/// The first position of a sequence for each token, in a block of its own.
fn decode(runner: &mut Runner, tokens: &[u32]) -> Vec<u32> {
    let mut batch = Batch { phase: Phase::Decode, table_width: 4, ..Batch::default() };
    for (row, &token) in (0..).zip(tokens) {
        batch.rows.push(Row {
            token,
            position: 0,
            length: 1,
            cache_row: 32 * row,
            table: row,
            slot: row,
            ..Row::PADDING
        });
        batch.outputs.push(Output::greedy(row));
        batch.tables.extend([row, 0, 0, 0]);
    }
    runner.run(&batch).unwrap();
    bytemuck::cast_slice(&runner.picks).to_vec()
}

fn contents(runner: &mut Runner) -> Vec<u8> {
    runner.resident.cache.contents(runner.backend.as_mut()).unwrap()
}

#[test]
fn a_bucket_says_whether_it_samples_and_the_cache_says_its_size() {
    let request = proofmark_protocol::Request { temperature: Some(1.0), ..Default::default() };
    let draw = sampler::Sampling::of(&request).unwrap().at(0);
    let mut batch = Batch { outputs: vec![Output::greedy(0)], table_width: 4, ..Batch::default() };
    assert!(!bucket(&batch).samples);
    batch.outputs.push(Output { draw, ..Output::greedy(1) });
    assert!(bucket(&batch).samples);
    assert_eq!(runner(false).resident.cache.bytes(), BUFFERS * BLOCKS * BLOCK_BYTES);
}

#[test]
fn each_bucket_is_captured_once_and_replays_as_eager() {
    let mut eager = runner(false);
    let mut graphs = runner(true);
    assert!(graphs.graphs.is_empty());
    for (tokens, padded) in
        [(&[1][..], 1), (&[2, 3, 4], 4), (&[5], 1), (&[6, 7], 2), (&[8, 9, 1], 4)]
    {
        assert_eq!(decode(&mut graphs, tokens), decode(&mut eager, tokens));
        assert_eq!((graphs.extent.rows, contents(&mut graphs)), (padded, contents(&mut eager)));
    }
    assert_eq!(graphs.take_counters()[counter::GRAPH_CAPTURES], 3);
    let inputs = graphs.resident.inputs;
    assert!(!graphs.graphs.is_empty() && graphs.backend.free(inputs).is_err());
    let younger = graphs.backend.allocate(64).unwrap();
    assert!(graphs.backend.free(younger).is_ok());
    graphs.drop_graphs().unwrap();
    assert!(graphs.graphs.is_empty() && graphs.backend.free(inputs).is_ok());
}

#[test]
fn saved_blocks_come_back_in_their_new_places() {
    let mut runner = runner(false);
    assert_eq!(contents(&mut runner), vec![POISON; BUFFERS * BLOCKS * BLOCK_BYTES]);
    decode(&mut runner, &[1, 2, 3]);
    let before = contents(&mut runner);
    let saved = runner.save(&[2, 0], 0).unwrap();
    runner.restore(&[0, 1], 0, &saved).unwrap();
    let moved = before
        .chunks(BLOCKS * BLOCK_BYTES)
        .flat_map(|buffer| [2, 0, 2].map(|block| &buffer[block * BLOCK_BYTES..][..BLOCK_BYTES]));
    assert_eq!(contents(&mut runner), Vec::from_iter(moved).concat());
    assert_ne!(contents(&mut runner), before);
}

#[test]
fn a_grown_cache_keeps_its_blocks() {
    let mut runner = runner(true);
    decode(&mut runner, &[1, 2, 3]);
    let before = contents(&mut runner);
    runner.grow_cache(2).unwrap();
    let grown = before
        .chunks(BLOCKS * BLOCK_BYTES)
        .map(|buffer| [buffer, &[POISON; 2 * BLOCK_BYTES]].concat());
    assert_eq!(contents(&mut runner), Vec::from_iter(grown).concat());
}

#[test]
fn only_a_tapped_pass_has_taps_and_its_graph_makes_them() {
    let taps = |runner: &Runner| runner.commands.iter().filter(|it| it.op.name() == "tap").count();
    let mut eager = runner(false);
    let mut graphs = runner(true);
    let plain = decode(&mut graphs, &[1, 2, 3]);
    let launches = graphs.commands.len();
    assert_eq!(taps(&graphs), 0);
    for runner in [&mut eager, &mut graphs] {
        runner.start_taps().unwrap();
        decode(runner, &[4, 5, 6]);
        assert_eq!(decode(runner, &[1, 2, 3]), plain);
        assert_eq!((taps(runner), runner.commands.len()), (5, launches + 5));
    }
    assert_eq!(graphs.read_taps(2).unwrap(), eager.read_taps(2).unwrap());
    assert_ne!(graphs.read_taps(2).unwrap(), graphs.read_taps(1).unwrap());
    graphs.stop_taps().unwrap();
    assert_eq!(decode(&mut graphs, &[1, 2, 3]), plain);
    assert_eq!((taps(&graphs), graphs.commands.len()), (0, launches));
}
