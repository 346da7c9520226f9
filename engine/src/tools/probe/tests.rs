//! Damaged calls, on the CPU back end. A debug build also stops at any arithmetic that overflows.

use std::cell::Cell;

use clap::Parser;
use proofmark_protocol::ProblemKind;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use serde_json::Value;

use super::*;
use crate::settings::Options;

/// Each line is a sound call. The end-to-end tests damage the same ones.
const CALLS: &str = include_str!("../../../../tests/ops/calls.jsonl");
/// Small sizes on both sides of each alignment, and sizes that no machine could hold.
const NUMBERS: [u64; 16] = [
    0,
    1,
    2,
    3,
    7,
    16,
    17,
    32,
    48,
    64,
    257,
    (1 << 24) + 32,
    1 << 31,
    (1 << 32) - 1,
    1 << 32,
    1 << 63,
];

/// Lists the JSON pointer of every number and every list.
fn places(value: &Value, path: String, found: &mut Vec<String>) {
    match value {
        // Any seed is sound.
        Value::Object(fields) if fields.contains_key("scale") => {}
        Value::Object(fields) => {
            fields.iter().for_each(|(name, it)| places(it, format!("{path}/{name}"), found));
        }
        Value::Array(items) => {
            items.iter().enumerate().for_each(|(at, it)| places(it, format!("{path}/{at}"), found));
            found.push(path);
        }
        Value::Number(_) => found.push(path),
        _ => {}
    }
}

fn damage(call: &mut Value, place: Index, number: u64) {
    let mut found = Vec::new();
    places(call, String::new(), &mut found);
    match call.pointer_mut(place.get::<String>(&found)).unwrap() {
        Value::Array(items) if number % 2 == 1 => items.extend(items.first().cloned()),
        Value::Array(items) => items.truncate(number as usize % 3),
        other => *other = number.into(),
    }
}

fn probe(call: &Call) -> Result<Outputs> {
    #[derive(Parser)]
    struct Flags {
        #[command(flatten)]
        options: Options,
    }
    let flags = Flags::parse_from(["", "--backend=cpu", "--threads=1", "--model=none"]);
    run(crate::backend::open(&flags.options)?.as_mut(), call)
}

#[test]
fn a_damaged_call_is_refused_or_stays_within_its_buffers() {
    for line in CALLS.lines() {
        assert_eq!(probe(&serde_json::from_str(line).unwrap()).err(), None, "{line}");
    }
    let ran = Cell::new(0);
    let refused = Cell::new(0);
    let edits = prop::collection::vec((any::<Index>(), select(&NUMBERS)), 1..3);
    let config = ProptestConfig { cases: 1000, ..crate::seeded() };
    proptest!(config, |(line in select(Vec::from_iter(CALLS.lines())), edits in edits)| {
        let mut call: Value = serde_json::from_str(line).unwrap();
        edits.into_iter().for_each(|(place, number)| damage(&mut call, place, number));
        let Ok(call) = serde_json::from_value(call) else { return Ok(()) };
        match probe(&call) {
            Ok(outputs) => {
                prop_assert!(outputs.values().all(|output| output.guard_damage == 0));
                ran.set(ran.get() + 1);
            }
            Err(problem) => {
                prop_assert_eq!(problem.kind, ProblemKind::BadInput);
                refused.set(refused.get() + 1);
            }
        }
    });
    assert!(ran.get() > 200 && refused.get() > 200, "{ran:?} ran, {refused:?} were refused");
}
