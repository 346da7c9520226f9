//! Each operation against its textbook formula, on a case small enough to read.

use proofmark_protocol::op::DeltaHeads;
use proofmark_protocol::{Digest, Phase};

use super::*;

const EPSILON: f32 = 0.25;
const HEADS: Heads = Heads { query: 6, kv: 2, size: 4 };
const BF16: Rounding = Rounding { operands: true, cache: true, fp8_cache: false };
const FP8: Rounding = Rounding { operands: true, cache: false, fp8_cache: true };

fn tensor(name: &str) -> Seeded {
    Seeded::centred(1, name, 1.0)
}

fn squares() -> Seeded {
    Seeded::positive(1, "squares", 16.0)
}

fn at(name: &str, index: usize) -> f64 {
    tensor(name).value(index).into()
}

fn total(count: usize, term: impl Fn(usize) -> f64) -> f64 {
    (0..count).map(term).sum()
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

fn silu(x: f64) -> f64 {
    x * sigmoid(x)
}

/// Two neighbouring rows of one sequence, in its second block, and a row of padding.
fn call(operation: Operation) -> Call {
    let row = |position: u32| {
        let slot = Some(position + 64);
        Row { token: position - 30, position, length: position + 1, slot, table: 1, state: Some(3) }
    };
    let rows = vec![row(33), row(34), Row::default()];
    Call { phase: Phase::Prefill, rows, tables: vec![vec![], vec![5, 3]], operation }
}

fn output(call: &Call, name: &str, rounding: Rounding) -> Expected {
    evaluate(call, rounding).into_iter().find(|(own, _)| *own == name).unwrap().1
}

/// The output has these rows and columns, with the formula's values inside tight bounds.
#[track_caller]
fn assert_gives(
    call: &Call,
    name: &str,
    (rows, width): (&[usize], usize),
    formula: impl Fn(usize, usize) -> f64,
) {
    let output = output(call, name, Rounding::default());
    assert_eq!(Vec::from_iter(output.keys().copied()), rows);
    for (row, values) in output {
        assert_eq!(values.len(), width);
        for (column, found) in values.into_iter().enumerate() {
            let wanted = formula(row, column);
            assert!((found.value - wanted).abs() < 1e-9, "[{row}][{column}]: {found:?}, {wanted}");
            assert!((0.0..3e-3 * (1.0 + wanted.abs())).contains(&found.error), "{found:?}");
        }
    }
}

#[track_caller]
fn assert_streams(call: &Call, formula: impl Fn(usize, usize) -> f64) {
    assert_gives(call, "residual", (&[0, 1, 2], 32), &formula);
    assert_gives(call, "operand", (&[0, 1, 2], 32), |row, i| formula(row, i) * at("gain", i));
    let squares = |row, group| total(16, |i| formula(row, group * 16 + i).powi(2));
    assert_gives(call, "squares", (&[0, 1, 2], 2), squares);
}

fn embed(quant: Option<Quant>) -> Call {
    let table = tensor("table");
    call(Operation::Embed { vocab: 5, width: 32, table, gain: tensor("gain"), quant })
}

fn product(outputs: usize) -> Product {
    Product { inputs: 32, outputs, operand: tensor("x"), weight: tensor("w"), quant: None }
}

fn project(product: Product) -> Call {
    call(Operation::Project { product, squares: squares(), epsilon: EPSILON })
}

fn gated() -> Call {
    let up = tensor("up");
    call(Operation::Gated { product: product(3), up, squares: squares(), epsilon: EPSILON })
}

fn residual() -> Call {
    call(Operation::Residual { product: product(32), residual: tensor("r"), gain: tensor("gain") })
}

fn rope(hybrid: Option<usize>) -> Call {
    let gains = hybrid.map(|_| [tensor("q gain"), tensor("k gain")]);
    let heads = Heads { size: 6, ..HEADS };
    call(Operation::Rope {
        heads,
        qkv: tensor("qkv"),
        gains,
        theta: 100.0,
        epsilon: EPSILON,
        hybrid,
    })
}

fn attention(gates: Option<Seeded>) -> Call {
    let [queries, keys, values] = ["q", "k", "v"].map(tensor);
    let mut call = call(Operation::Attend { heads: HEADS, queries, keys, values, gates });
    call.rows.swap(0, 2);
    call.rows.truncate(2);
    call
}

fn recurrence(tiled: bool) -> Call {
    let heads = DeltaHeads { key: 2, value: 6, key_size: 3, value_size: 4, taps: 3, tiled };
    let constants = ["taps", "rates", "biases", "gains"].map(tensor);
    let [inputs, states] = ["in", "states"].map(tensor);
    call(Operation::Delta { heads, inputs, constants, states, epsilon: EPSILON })
}

fn picks() -> Call {
    call(Operation::Pick { vocab: 7, logits: tensor("logits") })
}

fn dot(weight: &str, row: usize, output: usize) -> f64 {
    total(32, |i| at("x", row * 32 + i) * at(weight, output * 32 + i))
}

fn normed_dot(weight: &str, row: usize, output: usize) -> f64 {
    let mean = total(2, |group| squares().value(row * 2 + group).into()) / 32.0;
    dot(weight, row, output) / (mean + 0.25).sqrt()
}

#[test]
fn an_embedding_starts_the_stream_with_its_tokens_row() {
    assert_streams(&embed(None), |row, i| at("table", [3, 4, 0][row] * 32 + i));
}

#[test]
fn products_are_normed_gated_or_added_to_the_stream() {
    let rows = &[0, 1, 2][..];
    assert_gives(&project(product(3)), "out", (rows, 3), |row, n| normed_dot("w", row, n));
    let activated = |row, n| silu(normed_dot("w", row, n)) * normed_dot("up", row, n);
    assert_gives(&gated(), "operand", (rows, 3), activated);
    assert_streams(&residual(), |row, n| at("r", row * 32 + n) + dot("w", row, n));
}

#[test]
fn a_window_has_the_values_and_bounds_of_the_whole() {
    let call = residual();
    let window = |_| Window { rows: vec![2], columns: (16..32).collect() };
    for (name, part) in evaluate_product(&call.operation, window, BF16) {
        let whole = &output(&call, name, BF16)[&2];
        assert_eq!(part, [(2, whole[whole.len() / 2..].to_vec())].into());
    }
}

#[test]
fn quantised_weights_are_unpacked_and_rounded_only_in_bf16() {
    let quant = Quant::Q8_0;
    let unpacked = [6, 7].map(|group| quant.values(&quant.seeded(tensor("w"), group))).concat();
    let row = |rounding| weight_row(tensor("w"), Some(quant), 3, 64, rounding);
    assert_eq!(row(Rounding::default()), unpacked);
    assert_eq!(row(BF16), Vec::from_iter(unpacked.iter().copied().map(bf16)));
    assert_ne!(row(BF16), unpacked);
}

/// Turns the pairs among a head's first `turned` dimensions.
fn turn(head: impl Fn(usize) -> f64, i: usize, position: usize, turned: usize) -> f64 {
    let half = turned / 2;
    let angle = position as f64 * 100f64.powf(-2.0 * (i % half) as f64 / turned as f64);
    match i / half {
        0 => head(i) * angle.cos() - head(i + half) * angle.sin(),
        1 => head(i) * angle.cos() + head(i - half) * angle.sin(),
        _ => head(i),
    }
}

#[test]
fn rope_turns_queries_and_keys_and_stores_them_in_their_slots() {
    let call = rope(None);
    let turned = |row: usize, first: usize, i: usize| {
        turn(|d| at("qkv", row * 60 + first + i / 6 * 6 + d), i % 6, [33, 34, 0][row], 6)
    };
    assert_gives(&call, "queries", (&[0, 1, 2], 36), |row, i| turned(row, 0, i));
    assert_gives(&call, "keys", (&[97, 98], 12), |slot, i| turned(slot - 97, 36, i));
    assert_gives(&call, "values", (&[97, 98], 12), |slot, i| at("qkv", (slot - 97) * 60 + 48 + i));
}

#[test]
fn a_hybrid_rope_norms_skips_the_gates_and_turns_a_part() {
    let call = rope(Some(4));
    let turned = |row: usize, first: usize, gain: &str, i: usize| {
        let x = |d| at("qkv", row * 96 + first + d);
        let rms = (total(6, |d| x(d).powi(2)) / 6.0 + 0.25).sqrt();
        turn(|d| x(d) / rms * at(gain, d), i % 6, [33, 34, 0][row], 4)
    };
    assert_gives(&call, "queries", (&[0, 1, 2], 36), |row, i| turned(row, i / 6 * 12, "q gain", i));
    let key = |slot, i| turned(slot - 97, 72 + i / 6 * 6, "k gain", i);
    assert_gives(&call, "keys", (&[97, 98], 12), key);
}

#[test]
fn attention_mixes_values_through_the_block_table_and_padding_gets_zeros() {
    let cached = |name, position: usize, head: usize, d| {
        let slot = if position < 32 { 160 + position } else { 64 + position };
        at(name, slot * 8 + head / 3 * 4 + d)
    };
    let weights = Vec::from_iter((0..6).map(|head| {
        let score = |p| total(4, |d| at("q", 24 + head * 4 + d) * cached("k", p, head, d)) / 2.0;
        Vec::from_iter((0..35).map(|p| score(p).exp()))
    }));
    let mixed = |row, i: usize| {
        let weights = &weights[i / 4];
        let sum = total(35, |p| weights[p] * cached("v", p, i / 4, i % 4));
        if row == 0 { 0.0 } else { sum / total(35, |p| weights[p]) }
    };
    assert_gives(&attention(None), "operand", (&[0, 1], 24), mixed);
    let gate = |row, i: usize| sigmoid(at("gates", row * 64 + i / 4 * 8 + 4 + i % 4));
    let gated = attention(Some(tensor("gates")));
    assert_gives(&gated, "operand", (&[0, 1], 24), |row, i| mixed(row, i) * gate(row, i));
}

/// Returns one head's outputs for two rows, and its record after them.
fn delta_rule(head: usize, key_head: usize, is_new: bool) -> (Vec<Vec<f64>>, Vec<f64>) {
    let stored = |i| if is_new { 0.0 } else { at("states", (18 + head) * 32 + i) };
    let mut state = Vec::from_iter((0..12).map(stored));
    let mut seen = Vec::from_iter((12..32).map(stored));
    let channel = |c: usize| match c {
        0..3 => key_head * 3 + c,
        3..6 => 6 + key_head * 3 + c - 3,
        _ => 12 + head * 4 + c - 6,
    };
    let mut outputs = Vec::new();
    for row in 0..2 {
        let input = |i| at("in", row * 72 + i);
        seen.extend((0..10).map(|c| input(channel(c))));
        let x = |c| silu(total(3, |t| seen[(row + t) * 10 + c] * at("taps", channel(c) * 3 + t)));
        let length = |first| (total(3, |i| x(first + i).powi(2)) + f64::from(1e-6f32)).sqrt();
        let unit = |first, i| x(first + i) / length(first);
        let time = (input(66 + head) + at("biases", head)).exp().ln_1p();
        state.iter_mut().for_each(|cell| *cell *= (at("rates", head) * time).exp());
        for column in 0..4 {
            let recalled = total(3, |i| state[i * 4 + column] * unit(3, i));
            let change = (x(6 + column) - recalled) * sigmoid(input(60 + head));
            (0..3).for_each(|i| state[i * 4 + column] += unit(3, i) * change);
        }
        let read = |column| total(3, |i| state[i * 4 + column] * unit(0, i)) / 3f64.sqrt();
        let rms = (total(4, |column| read(column).powi(2)) / 4.0 + 0.25).sqrt();
        let gated = |i| read(i) / rms * at("gains", i) * silu(input(36 + head * 4 + i));
        outputs.push((0..4).map(gated).collect());
    }
    (outputs, [&state, &seen[20..]].concat())
}

#[test]
fn the_delta_rule_goes_on_from_its_record_or_starts_from_zeros() {
    for is_tiled_and_new in [false, true] {
        let mut call = recurrence(is_tiled_and_new);
        call.rows[0].position = if is_tiled_and_new { 0 } else { 33 };
        let key_head = |head| if is_tiled_and_new { head % 2 } else { head / 3 };
        let heads =
            Vec::from_iter((0..6).map(|head| delta_rule(head, key_head(head), is_tiled_and_new)));
        let out = |row, i: usize| heads[i / 4].0.get(row).map_or(0.0, |it: &Vec<f64>| it[i % 4]);
        assert_gives(&call, "operand", (&[0, 1, 2], 24), out);
        assert_gives(&call, "states", (&Vec::from_iter(18..24), 32), |at, i| heads[at - 18].1[i]);
    }
}

#[test]
fn a_gather_copies_rows_exactly() {
    let [operand, squares] = ["x", "s"].map(tensor);
    let call = call(Operation::Gather { width: 48, operand, squares, sources: vec![2, 0] });
    assert_gives(&call, "operand", (&[0, 1], 48), |row, i| at("x", [96, 0][row] + i));
    assert_gives(&call, "squares", (&[0, 1], 3), |row, i| at("s", [6, 0][row] + i));
    assert!(output(&call, "operand", BF16)[&0].iter().all(|value| value.error == 0.0));
}

#[test]
fn a_pick_is_the_first_top_token_with_its_log_probability_and_the_rows_own() {
    let picked = pick(&[0.0, 1.0, 1.0, -2.0], 3);
    let mass = (1.0 + 2.0 * 1f64.exp() + (-2f64).exp()).ln();
    assert_eq!(picked[0], Approx::exact(1.0));
    assert!((picked[1].value - 1.0 + mass).abs() + (picked[2].value + 2.0 + mass).abs() < 1e-12);
    let second = Vec::from_iter((7..14).map(|i| tensor("logits").value(i)));
    assert_eq!(output(&picks(), "picks", BF16)[&1], pick(&second, 4));
}

#[test]
fn a_setting_widens_only_what_it_lets_the_engine_round() {
    let first =
        |call: &Call, name, rounding| output(call, name, rounding).pop_first().unwrap().1[0];
    let cache = Rounding { cache: true, ..Rounding::default() };
    for (call, name, rounds, spares) in [
        (embed(None), "operand", FP8, cache),
        (gated(), "operand", FP8, cache),
        (recurrence(false), "operand", FP8, cache),
        (rope(None), "keys", cache, Rounding { cache: false, ..BF16 }),
    ] {
        let exact = first(&call, name, Rounding::default());
        assert_eq!(first(&call, name, rounds), exact.loosen(1.0 / 256.0));
        assert_eq!(first(&call, name, spares), exact);
    }
    let exact = first(&rope(None), "values", Rounding::default());
    assert_eq!(first(&rope(None), "values", FP8), exact.rounded_to_fp8());
}

/// A changed bound changes the verdicts of stored evidence, so it needs a `Safeguard`.
#[test]
fn values_and_bounds_are_those_that_stored_evidence_was_judged_by() {
    let quantized = project(Product { quant: Some(Quant::Q5_0), ..product(2) });
    let mut text = String::new();
    for (call, rounding) in [
        (embed(Some(Quant::Q8_0)), BF16),
        (quantized, BF16),
        (gated(), Rounding::default()),
        (residual(), Rounding::default()),
        (rope(None), FP8),
        (rope(Some(4)), Rounding::default()),
        (attention(None), Rounding::default()),
        (attention(Some(tensor("gates"))), FP8),
        (recurrence(true), Rounding::default()),
        (picks(), BF16),
    ] {
        let outputs = evaluate(&call, rounding).into_iter().flat_map(|(_, rows)| rows);
        for Approx { value, error } in outputs.flat_map(|(_, row)| row) {
            text += &format!("{value:.4e} {error:.3e} ");
        }
    }
    assert_eq!(Digest::of(text).short(), "bbb1e7abc87f");
}
