//! The model's own products, under each tiling that the engine lists.
//!
//! The engine runs a product whole, and reports any row that it left unfinished. The reference
//! works out an excerpt: a value in every place of a tile, and in every tile of a thread block.

use std::collections::{BTreeMap, BTreeSet};

use proofmark_protocol::op::{Operation, Product, SQUARE_GROUP};
use proofmark_protocol::tiling::{Excerpt, Finish, Tiled};
use proofmark_protocol::{Phase, Seeded, Shape};

use super::cases::{EPSILON, MOST_WIDTH, is_size};

/// The side of a tile, and how many neighbouring tiles an excerpt has along each side.
const TILE: usize = SQUARE_GROUP;
/// A tiling that serves a long range of row counts gets this many more than the least.
const EXTRA_ROWS: usize = 130;

/// Returns the case for the listing at `index`, unless its sizes make no sense.
pub fn tiling_case(listed: &Tiled, index: usize) -> Option<Excerpt> {
    let Tiled { phase, finish, inputs, outputs, quant, least_rows, most_rows, .. } = *listed;
    let is_sound = is_size(inputs, quant.map_or(SQUARE_GROUP, |quant| quant.block()), MOST_WIDTH)
        && is_size(outputs, 1, MOST_WIDTH)
        && is_size(most_rows, 1, MOST_WIDTH)
        && is_size(least_rows, 1, most_rows);
    if !is_sound {
        return None;
    }
    let centred = |name, deviation| Seeded::centred(index as u64, name, deviation);
    let positive = |name, mean| Seeded::positive(index as u64, name, mean);
    let weight = |name| centred(name, 1.0 / (inputs as f64).sqrt());
    let operand = centred("operand", 1.0);
    let product = Product { inputs, outputs, operand, weight: weight("weight"), quant };
    let squares = positive("squares", 16.0);
    let operation = match finish {
        Finish::Project if listed.takes_gates => {
            Operation::Up { product, gates: centred("gates", 1.0), squares, epsilon: EPSILON }
        }
        Finish::Project => Operation::Project { product, squares, epsilon: EPSILON },
        Finish::Gated => Operation::Gated { product, up: weight("up"), squares, epsilon: EPSILON },
        Finish::Residual => {
            let residual = centred("residual", 1.0);
            Operation::Residual { product, residual, gain: positive("gain", 1.0) }
        }
    };
    let rows = most_rows.min(least_rows + EXTRA_ROWS);
    // A last tile that is not full has an edge to get wrong.
    let rows = if rows.is_multiple_of(TILE) { least_rows.max(rows - 1) } else { rows };
    let tiles = rows.div_ceil(TILE);
    let spread = (0..TILE).map(|place| (index + place) % tiles * TILE + place);
    let spread = spread.map(|row| if row < rows { row } else { row % TILE });
    let groups = outputs.div_ceil(SQUARE_GROUP);
    let neighbours = (0..TILE).map(|place| (index * TILE + place) % groups);
    Some(Excerpt {
        phase,
        rows,
        operation,
        kept_rows: with_ends(spread, rows),
        kept_groups: with_ends(neighbours, groups),
    })
}

fn with_ends(places: impl Iterator<Item = usize>, count: usize) -> Vec<usize> {
    let places = places.filter(|place| *place < count).chain([0, count - 1]);
    Vec::from_iter(BTreeSet::from_iter(places))
}

/// Says what a list leaves out: a row count below a product's largest, or a product that every
/// model has.
pub fn omission(list: &[&Tiled], shape: &Shape) -> Option<String> {
    let mut covered = BTreeMap::new();
    for it in list {
        let product = (it.phase, it.finish, it.takes_gates, it.inputs, it.outputs, it.quant);
        let next = covered.insert(product, it.most_rows).unwrap_or(0).saturating_add(1);
        if it.least_rows != next {
            return Some(format!("{} x {} at {next} rows", it.outputs, it.inputs));
        }
    }
    let has_mlp = |phase| list.iter().any(|it| (it.phase, it.inputs) == (phase, shape.mlp));
    let wanted = [
        ("the MLP in prefill", has_mlp(Phase::Prefill)),
        ("the MLP in decode", has_mlp(Phase::Decode)),
        ("the logits", list.iter().any(|it| it.outputs == shape.vocab)),
    ];
    wanted.into_iter().find(|(_, is_listed)| !is_listed).map(|(what, _)| what.into())
}
