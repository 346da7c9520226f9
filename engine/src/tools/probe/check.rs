//! Refuses a call that no model could make. The kernels check nothing, so this is what keeps
//! their accesses inside their buffers.

use std::collections::HashSet;

use proofmark_protocol::op::{BLOCK_TOKENS, Call, DeltaHeads, Heads, Row, SQUARE_GROUP};
use proofmark_protocol::{Phase, Problem};

use crate::Result;
use crate::checkpoint::{MAX_DIMENSION, MAX_HEAD_SIZE, MAX_HEADS};

/// These bounds lie at or above what the flags allow, and keep every size from overflowing.
pub const MOST_ROWS: usize = 1 << 16;
const MOST_SLOTS: usize = 1 << 16;
const MOST_POSITIONS: usize = 1 << 24;
const MOST_BLOCKS: usize = MOST_POSITIONS / BLOCK_TOKENS;

pub fn malformed(why: impl std::fmt::Display) -> Problem {
    Problem::bad_input(format!("the `op` is malformed: {why}"))
}

pub fn size(name: &str, value: usize, step: usize, most: usize) -> Result<()> {
    if value > 0 && value <= most && value.is_multiple_of(step) {
        return Ok(());
    }
    let multiple = if step > 1 { format!("a multiple of {step} ") } else { String::new() };
    Err(malformed(format!("{name} is {value}, and must be {multiple}from {step} to {most}")))
}

/// A row of the residual stream, or of an operand, is made of whole groups of squares.
pub fn width(name: &str, value: usize) -> Result<()> {
    size(name, value, SQUARE_GROUP, MAX_DIMENSION)
}

pub fn epsilon(value: f32) -> Result<()> {
    let sound = value.is_finite() && value >= 0.0;
    if sound { Ok(()) } else { Err(malformed("`epsilon` must be a finite number from 0 up")) }
}

/// Names the first row that has the fault.
fn no_row(call: &Call, fault: &str, has_it: impl FnMut(&Row) -> bool) -> Result<()> {
    match call.rows.iter().position(has_it) {
        Some(index) => Err(malformed(format!("row {index} {fault}"))),
        None => Ok(()),
    }
}

/// Names the first row that has the fault, given the row before it.
fn no_pair(call: &Call, fault: &str, mut has_it: impl FnMut(Row, Row) -> bool) -> Result<()> {
    let mut before = None;
    no_row(call, fault, |row| before.replace(*row).is_some_and(|before| has_it(before, *row)))
}

/// Checks what every operation uploads, whether or not it reads it.
pub fn batch(call: &Call) -> Result<()> {
    size("the number of `rows`", call.rows.len(), 1, MOST_ROWS)?;
    size("the number of `tables`", call.tables.len(), 1, MOST_ROWS)?;
    let too_large = |table: &Vec<u32>| {
        table.len() > MOST_BLOCKS || table.iter().any(|block| *block as usize >= MOST_BLOCKS)
    };
    match call.tables.iter().position(too_large) {
        Some(index) => Err(malformed(format!(
            "table {index} reaches past the {MOST_BLOCKS} blocks that a cache can have"
        ))),
        None => Ok(()),
    }
}

pub fn tokens(call: &Call, vocab: usize) -> Result<()> {
    size("`vocab`", vocab, 1, MAX_DIMENSION)?;
    let fault = format!("has a `token` outside the vocabulary of {vocab}");
    no_row(call, &fault, |row| row.token as usize >= vocab)
}

pub fn sources(call: &Call, sources: &[u32]) -> Result<()> {
    size("the number of `sources`", sources.len(), 1, MOST_ROWS)?;
    match sources.iter().find(|source| **source as usize >= call.rows.len()) {
        Some(source) => Err(malformed(format!("`sources` names row {source}, which is not there"))),
        None => Ok(()),
    }
}

fn heads(heads: Heads) -> Result<()> {
    size("`heads.kv`", heads.kv, 1, MAX_HEADS)?;
    size("`heads.query`", heads.query, heads.kv, MAX_HEADS)?;
    size("`heads.size`", heads.size, 16, MAX_HEAD_SIZE)
}

fn tables_exist(call: &Call) -> Result<()> {
    no_row(call, "has a `table` that is not there", |row| row.table as usize >= call.tables.len())
}

pub fn rope(call: &Call, own: Heads, theta: f32, rotated: usize, cache_rows: usize) -> Result<()> {
    heads(own)?;
    size("`hybrid`", rotated, 2, own.size)?;
    if !(theta.is_finite() && theta > 0.0) {
        return Err(malformed("`theta` must be a finite number above 0"));
    }
    let fault = format!("has a `position` of {MOST_POSITIONS} or more");
    no_row(call, &fault, |row| row.position as usize >= MOST_POSITIONS)?;
    let fault = format!("has a `slot` outside the {cache_rows} cache rows that the tables reach");
    no_row(call, &fault, |row| row.slot.is_some_and(|at| at as usize >= cache_rows))?;
    let mut written = HashSet::new();
    no_row(call, "has the `slot` of an earlier row", |row| {
        row.slot.is_some_and(|at| !written.insert(at))
    })
}

pub fn attend(call: &Call, own: Heads) -> Result<()> {
    heads(own)?;
    tables_exist(call)?;
    no_row(call, "has a `length` that its block table does not hold", |row| {
        row.length as usize > call.tables[row.table as usize].len() * BLOCK_TOKENS
    })?;
    if call.phase == Phase::Decode {
        return Ok(());
    }
    // A GPU takes adjacent prompt rows together, as far as the last of them sees.
    no_row(call, "has a `length` of 0, and only decode has padding", |row| row.length == 0)?;
    no_pair(call, "has a lower `length` than the row of its prompt before it", |before, row| {
        row.table == before.table && row.length < before.length
    })
}

pub fn delta(call: &Call, heads: DeltaHeads) -> Result<()> {
    size("`heads.key`", heads.key, 1, MAX_HEADS)?;
    size("`heads.value`", heads.value, heads.key, MAX_HEADS)?;
    size("`heads.key_size`", heads.key_size, 32, MAX_HEAD_SIZE)?;
    size("`heads.value_size`", heads.value_size, 16, MAX_HEAD_SIZE)?;
    if !(2..=8).contains(&heads.taps) {
        return Err(malformed(format!("`heads.taps` is {}, and must be from 2 to 8", heads.taps)));
    }
    tables_exist(call)?;
    let fault = format!("has a `state` of {MOST_SLOTS} or more");
    no_row(call, &fault, |row| row.state.is_some_and(|slot| slot as usize >= MOST_SLOTS))?;

    // A GPU gives each table's sequence to its own threads, which have to find its rows.
    let is_prefill = call.phase == Phase::Prefill;
    if is_prefill {
        no_pair(call, "has a lower `table` than the row before it", |before, row| {
            row.table < before.table
        })?;
        let fault = "does not go on from the `position` and `state` of the row before it";
        no_pair(call, fault, |before, row| {
            let follows = before.position.checked_add(1) == Some(row.position);
            row.table == before.table && !(follows && row.state == before.state)
        })?;
    } else if call.tables.len() != call.rows.len() {
        return Err(malformed("in decode, `delta` needs as many `tables` as `rows`"));
    }
    let mut used = HashSet::<u32>::from_iter(call.rows[0].state);
    no_pair(call, "has the `state` of another sequence", |before, row| {
        let goes_on = is_prefill && row.table == before.table;
        !goes_on && row.state.is_some_and(|slot| !used.insert(slot))
    })
}
