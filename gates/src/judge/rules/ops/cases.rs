//! The operations that the ops rule runs.
//!
//! Most sets have a small shape, where bounds are tight, and row counts on both sides of every tile
//! size. The others have the model's own inner dimensions, which choose its kernels. Those of `drawn`
//! have sizes that nobody chose.

use proofmark_protocol::op::{
    BLOCK_TOKENS, Call, DeltaHeads, Heads, Hybrid, Operation, Product, Row, SQUARE_GROUP,
};
use proofmark_protocol::quant::Quant;
use proofmark_protocol::{Phase, Seeded, Shape};

mod drawn;
#[cfg(test)]
mod tests;

pub const SMALL: Shape = Shape {
    layers: 1,
    hidden: 96,
    mlp: 64,
    heads: 6,
    kv_heads: 2,
    head_size: 32,
    vocab: 9001,
    hybrid: None,
    quantized: false,
};
/// Heads that fill a whole wave, and share no KV head.
const WIDE_HEADS: Shape = Shape { heads: 3, kv_heads: 3, head_size: 128, ..SMALL };
pub const EPSILON: f32 = 1e-6;
/// The widest layer or vocabulary. F32 holds every token id up to here.
pub const MOST_WIDTH: usize = 1 << 24;
/// The most heads, and the widest one.
const MOST_HEADS: usize = 4096;
/// Wider than any one block of a kernel, and a multiple of none.
const OUTPUTS: usize = 160;
/// Around the edges of blocks and of KV splits. Zero is a padding row.
const DECODE_LENGTHS: [u32; 10] = [289, 33, 0, 1, 32, 31, 256, 257, 64, 600];

/// A sequence's length, and how many of its last positions are rows.
type Span = (u32, u32);

pub fn kind(operation: &Operation) -> &'static str {
    match operation {
        Operation::Embed { .. } => "embed",
        Operation::Project { .. } => "project",
        Operation::Gated { .. } => "gated",
        Operation::Up { .. } => "up",
        Operation::Residual { .. } => "residual",
        Operation::Rope { .. } => "rope",
        Operation::Attend { .. } => "attend",
        Operation::Delta { .. } => "delta",
        Operation::Gather { .. } => "gather",
        Operation::Pick { .. } => "pick",
    }
}

/// Says which size of a shape no model can have. Cases of such a shape would check nothing.
fn check_shape(shape: &Shape) -> Result<(), String> {
    let Shape { hidden, mlp, heads, kv_heads, head_size, vocab, .. } = *shape;
    // Each with what it must be a multiple of, and the most that it may be.
    let mut sizes = vec![
        ("hidden", hidden, SQUARE_GROUP, MOST_WIDTH),
        ("mlp", mlp, SQUARE_GROUP, MOST_WIDTH),
        ("kv_heads", kv_heads, 1, MOST_HEADS),
        ("heads", heads, kv_heads, MOST_HEADS),
        ("head_size", head_size, 2, MOST_HEADS),
        ("vocab", vocab, 1, MOST_WIDTH),
    ];
    if let Some(Hybrid { delta, rotated }) = shape.hybrid {
        sizes.extend([
            ("rotated", rotated, 2, head_size),
            ("key_size", delta.key_size, 1, MOST_HEADS),
            ("value_size", delta.value_size, 1, MOST_HEADS),
            ("taps", delta.taps, 1, MOST_HEADS),
        ]);
    }
    match sizes.into_iter().find(|&(_, size, step, most)| !is_size(size, step, most)) {
        Some((name, size, step, most)) => Err(format!(
            "`{name}` is {size}, and must be a multiple of {step}, from {step} to {most}"
        )),
        None => Ok(()),
    }
}

pub fn is_size(size: usize, step: usize, most: usize) -> bool {
    (1..=most).contains(&size) && size.is_multiple_of(step)
}

/// Returns the cases for a model, or what is wrong with its shape.
pub fn op_cases(model: &Shape) -> Result<Vec<Call>, String> {
    check_shape(model)?;
    let sets = [
        (&SMALL, Phase::Decode, 1),
        (&SMALL, Phase::Decode, 11),
        (&SMALL, Phase::Decode, 37),
        (&SMALL, Phase::Prefill, 3),
        (&SMALL, Phase::Prefill, 139),
        (model, Phase::Decode, 3),
        (model, Phase::Decode, 17),
        (model, Phase::Prefill, 21),
        (&WIDE_HEADS, Phase::Decode, 2),
        (&WIDE_HEADS, Phase::Prefill, 3),
        // So many rows that one thread block takes several KV splits.
        (&SMALL, Phase::Decode, 130),
    ];
    let calls = sets.into_iter().zip(0..).flat_map(|((shape, phase, count), seed)| {
        let operations = operations(shape, phase, count, seed).into_iter();
        operations.map(move |operation| call(phase, count, operation))
    });
    // Errors in the rotary table grow with the position.
    let far = of_kind(&SMALL, Phase::Decode, 2, 1, "rope").map(|operation| {
        let mut far = call(Phase::Decode, 2, operation);
        far.rows[0].position = 4095;
        far.rows[1].position = 32_767;
        far
    });
    let attending = |spans: &[Span]| placed(spans, one(&SMALL, Phase::Decode, 1, "attend"));
    // More KV splits than decode attention merges at once.
    let long = [attending(&[(5300, 1)])];
    // So many rows beside it that even a large GPU has fewer thread blocks for it than it has splits.
    let crowded = [attending(&[&[(5300, 1)][..], &[(2, 1); 129]].concat())];
    // Heads that a GPU takes in two slices.
    let widest = Shape { heads: 2, kv_heads: 1, head_size: 256, hybrid: model.hybrid, ..SMALL };
    let widest = [Phase::Decode, Phase::Prefill].map(|phase| one(&widest, phase, 3, "attend"));
    let hybrid = model.hybrid.into_iter().flat_map(hybrid_cases);
    let types = Quant::ALL.into_iter().filter(|_| model.quantized);
    let quantized = types.flat_map(|quant| quantized_cases(model, quant));
    // It has more rows than a small model has prepared for. Any later, attention would have left it a workspace.
    let first = [one(&SMALL, Phase::Decode, 37, "pick")];
    let calls = first
        .into_iter()
        .chain(calls)
        .chain(far)
        .chain(long)
        .chain(widest)
        .chain(hybrid)
        .chain(quantized);
    let chosen = calls.chain(extreme_cases(model)).chain(crowded).chain(edge_cases(model));
    Ok(chosen.chain(drawn::cases(model)).collect())
}

/// Sizes at which a kernel's loops take another turn, or its tiles another shape, whatever the model's are.
fn edge_cases(model: &Shape) -> Vec<Call> {
    let mut calls = Vec::new();
    // Query heads to a KV head: one more than a power of two, and the most that a GPU takes.
    for (heads, head_size) in [(5, 32), (9, 32), (16, 128)] {
        let shape = Shape { heads, kv_heads: 1, head_size, ..SMALL };
        calls.extend([Phase::Decode, Phase::Prefill].map(|phase| one(&shape, phase, 3, "attend")));
    }
    // The second sequence goes on from the position at which the first ends.
    calls.push(placed(&[(5, 5), (9, 4)], one(&SMALL, Phase::Prefill, 3, "attend")));
    // The second sequence's block lies so far into the cache that no one copy reaches it.
    calls.push(placed(&[(12_000, 1), (2, 1)], one(&WIDE_HEADS, Phase::Decode, 2, "rope")));
    // More squares than a norm loads at once.
    let wide = Shape { hidden: 10_272, ..SMALL };
    for (phase, count) in [(Phase::Decode, 1), (Phase::Prefill, 9)] {
        let mut call = one(&wide, phase, count, "project");
        if let Operation::Project { product, .. } = &mut call.operation {
            make_positive(product);
        }
        calls.push(call);
    }
    // Each wave takes several tiles of an embedding at once, with none left over and with some.
    for blocks in [3, 11].into_iter().filter(|_| model.quantized) {
        let shape = Shape { hidden: blocks * Quant::Q4K.block(), ..SMALL };
        calls.push(quantized(one(&shape, Phase::Decode, 2, "embed"), Quant::Q4K));
    }
    calls
}

/// Terms of one sign keep the bound of a long sum tight.
fn make_positive(product: &mut Product) {
    product.operand = Seeded::positive(0, "operand", 1.0);
    product.weight = Seeded::positive(0, "weight", 1.0 / product.inputs as f64);
}

fn of_kind(
    shape: &Shape,
    phase: Phase,
    count: u32,
    seed: u64,
    wanted: &'static str,
) -> impl Iterator<Item = Operation> + use<> {
    operations(shape, phase, count, seed).into_iter().filter(move |it| kind(it) == wanted)
}

/// Returns the first case of a kind.
fn one(shape: &Shape, phase: Phase, count: u32, wanted: &'static str) -> Call {
    let operation = of_kind(shape, phase, count, 1, wanted).next();
    call(phase, count, operation.expect("every kind has a case"))
}

/// Returns the case with other rows.
fn placed(spans: &[Span], call: Call) -> Call {
    let (rows, tables) = place(spans);
    Call { rows, tables, ..call }
}

fn quantized(mut call: Call, quant: Quant) -> Call {
    match &mut call.operation {
        Operation::Embed { quant: own, .. } => *own = Some(quant),
        Operation::Project { product, .. }
        | Operation::Gated { product, .. }
        | Operation::Residual { product, .. } => product.quant = Some(quant),
        _ => {}
    }
    call
}

/// Values that trained models reach and seeded ones do not.
fn extreme_cases(model: &Shape) -> impl Iterator<Item = Call> {
    let centred = |name, deviation| Seeded::centred(0, name, deviation);
    let positive = |name, mean| Seeded::positive(0, name, mean);
    // The rotated keys come near the largest number of FP8, and the position needs 17 bits.
    let heads = Heads { query: SMALL.heads, kv: SMALL.kv_heads, size: SMALL.head_size };
    let qkv = centred("qkv", 175.0);
    let rope =
        Operation::Rope { heads, qkv, gains: None, theta: 1e6, epsilon: EPSILON, hybrid: None };
    let mut rope = call(Phase::Decode, 2, rope);
    rope.rows[0].position = 70_001;
    // The time steps lie where softplus is linear. No two counts of heads are equal.
    let delta = model.hybrid.map(|Hybrid { delta, .. }| {
        let constants = [
            centred("taps", 0.5),
            positive("rates", -0.03),
            positive("biases", 30.0),
            positive("gains", 1.0),
        ];
        let heads = DeltaHeads { key: 2, value: 6, tiled: true, ..delta };
        let inputs = centred("inputs", 1.0);
        let states = centred("states", 1.0);
        let delta = Operation::Delta { heads, inputs, constants, states, epsilon: EPSILON };
        with_states(call(Phase::Decode, 2, delta))
    });
    [rope].into_iter().chain(delta)
}

/// The first slot stays unused.
fn with_states(mut call: Call) -> Call {
    let last = call.tables.len().max(4) as u32;
    call.rows.iter_mut().for_each(|row| row.state = row.slot.map(|_| last - row.table));
    call
}

fn call(phase: Phase, count: u32, operation: Operation) -> Call {
    let (rows, tables) = batch(phase, count);
    Call { phase, rows, tables, operation }
}

/// With few heads, which the kernel takes as arguments. Decode has padding and a new sequence, and
/// prefill a new sequence and one that goes on for more rows than a kernel stages at once.
fn hybrid_cases(Hybrid { delta, .. }: Hybrid) -> [Call; 3] {
    let cases = [(Phase::Decode, 4, false), (Phase::Decode, 2, true), (Phase::Prefill, 28, false)];
    cases.map(|(phase, count, tiled)| {
        let heads = DeltaHeads { key: 2, value: 4, tiled, ..delta };
        // One case has inputs so small that the epsilons matter.
        let size = if tiled { 1e-3 } else { 1.0 };
        with_states(call(phase, count, delta_operation(heads, count.into(), size)))
    })
}

/// The rates make a state decay faster than the bound on its error grows.
fn delta_operation(heads: DeltaHeads, seed: u64, size: f64) -> Operation {
    let centred = |name, deviation| Seeded::centred(seed, name, deviation);
    let positive = |name, mean| Seeded::positive(seed, name, mean);
    let constants = [
        centred("taps", 0.5),
        positive("rates", -0.5),
        positive("biases", 1.0),
        positive("gains", 1.0),
    ];
    let inputs = centred("inputs", size);
    let states = centred("states", size);
    Operation::Delta { heads, inputs, constants, states, epsilon: EPSILON }
}

/// The model's own inner dimensions where they are whole blocks, and three blocks.
fn quantized_cases(model: &Shape, quant: Quant) -> Vec<Call> {
    let whole = |width: usize| width.next_multiple_of(quant.block());
    let own = Shape { hidden: whole(model.hidden), mlp: whole(model.mlp), ..SMALL };
    let three = Shape { hidden: 3 * quant.block(), ..SMALL };
    let pick = |shape, phase, count, kind| quantized(one(&shape, phase, count, kind), quant);
    let finishes = ["embed", "gated", "residual"].map(|kind| pick(own, Phase::Decode, 2, kind));
    let projections = [(Phase::Decode, 17), (Phase::Prefill, 35), (Phase::Prefill, 5)];
    (finishes.into_iter())
        .chain(projections.map(|(phase, count)| pick(three, phase, count, "project")))
        .collect()
}

fn batch(phase: Phase, count: u32) -> (Vec<Row>, Vec<Vec<u32>>) {
    let spans: Vec<Span> = match phase {
        Phase::Decode => {
            (0..count).map(|row| (*DECODE_LENGTHS.get(row as usize).unwrap_or(&row), 1)).collect()
        }
        Phase::Prefill => vec![(count / 3, count / 3), (1, 1), (count + 40, count - count / 3 - 1)],
    };
    place(&spans)
}

/// Sequences get interleaved blocks, in descending order.
fn place(spans: &[Span]) -> (Vec<Row>, Vec<Vec<u32>>) {
    let block = BLOCK_TOKENS as u32;
    let mut tables = vec![Vec::new(); spans.len()];
    let mut unused: u32 = spans.iter().map(|(length, _)| length.div_ceil(block)).sum();
    while unused > 0 {
        for (table, (length, _)) in tables.iter_mut().zip(spans) {
            if table.len() < length.div_ceil(block) as usize {
                unused -= 1;
                table.push(unused);
            }
        }
    }
    let mut rows = Vec::new();
    for (table, &(length, count)) in (0..).zip(spans) {
        if length == 0 {
            rows.push(Row::default());
            continue;
        }
        for position in length - count..length {
            let slot = Some(
                tables[table as usize][(position / block) as usize] * block + position % block,
            );
            let token = (rows.len() as u32 * 7 + 3) % 50;
            rows.push(Row { token, position, length: position + 1, slot, table, state: None });
        }
    }
    (rows, tables)
}

fn operations(shape: &Shape, phase: Phase, count: u32, seed: u64) -> Vec<Operation> {
    let centred = |name, deviation| Seeded::centred(seed, name, deviation);
    let positive = |name, mean| Seeded::positive(seed, name, mean);
    // Every other set has activations so small that the norm's epsilon matters.
    let size: f64 = if seed.is_multiple_of(2) { 2e-3 } else { 1.0 };
    let product = |inputs: usize, outputs| Product {
        inputs,
        outputs,
        operand: centred("operand", size),
        weight: centred("weight", 1.0 / (inputs as f64).sqrt()),
        quant: None,
    };
    let squares = positive("squares", 16.0 * size * size);
    let gain = positive("gain", 1.0);
    let epsilon = EPSILON;
    let width = shape.hidden;
    let residual = centred("residual", size);
    let heads = Heads { query: shape.heads, kv: shape.kv_heads, size: shape.head_size };
    let qkv = centred("qkv", size);
    let gains = Some([gain, positive("key gain", 1.0)]);
    let queries = centred("queries", 2.0);
    let keys = centred("keys", 1.0);
    let values = centred("values", 1.0);
    let hybrid = shape.hybrid.map(|hybrid| hybrid.rotated);
    let gates = hybrid.map(|_| centred("gates", 2.0));
    let mut operations = vec![
        Operation::Embed { vocab: 50, width, table: residual, gain, quant: None },
        Operation::Project { product: product(width, OUTPUTS - 9), squares, epsilon },
        Operation::Gated {
            product: product(width, OUTPUTS),
            up: centred("up", 0.1),
            squares,
            epsilon,
        },
        Operation::Residual { product: product(shape.mlp, OUTPUTS), residual, gain },
        Operation::Residual { product: product(heads.query * heads.size, OUTPUTS), residual, gain },
        Operation::Rope { heads, qkv, gains, theta: 1e6, epsilon, hybrid },
        Operation::Rope { heads, qkv, gains: None, theta: 1e4, epsilon, hybrid: None },
        Operation::Attend { heads, queries, keys, values, gates },
    ];
    if phase == Phase::Decode {
        let sources = (0..count).rev().step_by(2).collect();
        operations.push(Operation::Gather { width, operand: residual, squares, sources });
        // BF16 logits are full of ties, which the first token must win.
        operations
            .push(Operation::Pick { vocab: shape.vocab.max(50), logits: centred("logits", 3.0) });
    }
    operations
}
