//! What each operation computes, in FP64.

use std::collections::BTreeMap;

use proofmark_protocol::Seeded;
use proofmark_protocol::op::{BLOCK_TOKENS, Call, Heads, Operation, Product, Row, SQUARE_GROUP};
use proofmark_protocol::quant::{GROUP, Quant};

use super::approx::{Approx, UNIT, bf16, fp8};
use super::delta;

#[cfg(test)]
mod tests;

/// The rows of one output that must be written. All others must not be.
pub type Expected = BTreeMap<usize, Vec<Approx>>;
pub type Results = Vec<(&'static str, Expected)>;
type Matrix = Vec<Vec<Approx>>;

/// What the engine's settings allow it to round: to BF16, or its cache to FP8.
#[derive(Clone, Copy, Default)]
pub struct Rounding {
    pub operands: bool,
    pub cache: bool,
    pub fp8_cache: bool,
}

/// The part of a result that is worked out.
pub struct Window {
    pub rows: Vec<usize>,
    /// In whole groups of squares.
    pub columns: Vec<usize>,
}

impl Window {
    fn whole(rows: usize, columns: usize) -> Self {
        Self { rows: (0..rows).collect(), columns: (0..columns).collect() }
    }

    fn map(&self, value: impl Fn(usize, usize) -> f32) -> Matrix {
        let row = |row| self.columns.iter().map(|at| Approx::exact(value(row, *at))).collect();
        self.rows.iter().copied().map(row).collect()
    }

    fn place(&self, rows: impl IntoIterator<Item = Vec<Approx>>) -> Expected {
        self.rows.iter().copied().zip(rows).collect()
    }
}

fn row_of(seeded: Seeded, row: usize, width: usize) -> Vec<f32> {
    (0..width).map(|column| seeded.value(row * width + column)).collect()
}

pub fn exact_row(seeded: Seeded, row: usize, width: usize) -> Vec<Approx> {
    row_of(seeded, row, width).into_iter().map(Approx::exact).collect()
}

fn weight_row(
    seeded: Seeded,
    quant: Option<Quant>,
    row: usize,
    width: usize,
    rounding: Rounding,
) -> Vec<f32> {
    let Some(quant) = quant else { return row_of(seeded, row, width) };
    let groups = (row * width / GROUP..).take(width / GROUP);
    let values = groups.flat_map(|index| quant.values(&quant.seeded(seeded, index)));
    values.map(|value| if rounding.operands { bf16(value) } else { value }).collect()
}

fn dense(rows: impl IntoIterator<Item = Vec<Approx>>) -> Expected {
    rows.into_iter().enumerate().collect()
}

fn pairwise(a: Matrix, b: Matrix, combine: impl Fn(Approx, Approx) -> Approx) -> Matrix {
    let row = |(a, b): (Vec<_>, Vec<_>)| a.into_iter().zip(b).map(|(a, b)| combine(a, b)).collect();
    a.into_iter().zip(b).map(row).collect()
}

pub fn evaluate(call: &Call, rounding: Rounding) -> Results {
    let count = call.rows.len();
    match call.operation {
        Operation::Embed { width, table, gain, quant, .. } => {
            let rows = call
                .rows
                .iter()
                .map(|row| weight_row(table, quant, row.token as usize, width, rounding));
            let rows = rows.map(|row| row.into_iter().map(Approx::exact).collect());
            stream(rows.collect(), &Window::whole(count, width), gain, rounding)
        }
        Operation::Project { .. }
        | Operation::Gated { .. }
        | Operation::Up { .. }
        | Operation::Residual { .. } => {
            evaluate_product(&call.operation, |outputs| Window::whole(count, outputs), rounding)
        }
        Operation::Rope { heads, qkv, gains, theta, epsilon, hybrid } => {
            rope(&call.rows, heads, qkv, gains, (theta, hybrid), epsilon, rounding)
        }
        Operation::Delta { heads, inputs, constants, states, epsilon } => {
            delta::evaluate(&call.rows, heads, [inputs, states], constants, epsilon, rounding)
        }
        Operation::Attend { heads, queries, keys, values, gates } => {
            let rows = (0..count).map(|row| {
                let mut mixed = attend(call, row, heads, [queries, keys, values], rounding);
                if let Some(gates) = gates {
                    let all = exact_row(gates, row, 2 * (heads.query + heads.kv) * heads.size);
                    let gates = all.chunks(heads.size).skip(1).step_by(2).flatten();
                    mixed.iter_mut().zip(gates).for_each(|(x, gate)| *x = *x * gate.sigmoid());
                }
                mixed.iter().map(|x| x.rounded(rounding.operands)).collect()
            });
            vec![("operand", dense(rows))]
        }
        Operation::Gather { width, operand, squares, ref sources } => {
            let gather = |from, width| {
                dense(sources.iter().map(|row| exact_row(from, *row as usize, width)))
            };
            vec![
                ("operand", gather(operand, width)),
                ("squares", gather(squares, width / SQUARE_GROUP)),
            ]
        }
        Operation::Pick { vocab, logits } => {
            let rows = call.rows.iter().enumerate();
            vec![(
                "picks",
                dense(rows.map(|(at, row)| pick(&row_of(logits, at, vocab), row.token))),
            )]
        }
    }
}

/// Works out the window that is chosen for a product's number of outputs. Any other operation has
/// no results here.
pub fn evaluate_product(
    operation: &Operation,
    window: impl Fn(usize) -> Window,
    rounding: Rounding,
) -> Results {
    match *operation {
        Operation::Project { product, squares, epsilon } => {
            let window = window(product.outputs);
            vec![("out", window.place(normed(product, &window, squares, epsilon, rounding)))]
        }
        Operation::Gated { product, up, squares, epsilon } => {
            let window = window(product.outputs);
            let [gates, ups] = [product, Product { weight: up, ..product }]
                .map(|product| normed(product, &window, squares, epsilon, rounding));
            activated(gates, ups, &window, rounding)
        }
        Operation::Up { product, gates, squares, epsilon } => {
            let window = window(product.outputs);
            let gates = window.map(|row, column| gates.value(row * product.outputs + column));
            let ups = normed(product, &window, squares, epsilon, rounding);
            activated(gates, ups, &window, rounding)
        }
        Operation::Residual { product, residual, gain } => {
            let window = window(product.outputs);
            let before = window.map(|row, column| residual.value(row * product.outputs + column));
            let after = pairwise(before, multiply(product, &window, rounding), |a, b| a + b);
            stream(after, &window, gain, rounding)
        }
        _ => Vec::new(),
    }
}

fn activated(gates: Matrix, ups: Matrix, window: &Window, rounding: Rounding) -> Results {
    let activate = |gate: Approx, up| (gate * gate.sigmoid() * up).rounded(rounding.operands);
    vec![("operand", window.place(pairwise(gates, ups, activate)))]
}

fn stream(residual: Matrix, window: &Window, gain: Seeded, rounding: Rounding) -> Results {
    let gains = window.map(|_, column| gain.value(column));
    let operand =
        pairwise(residual.clone(), gains, |x, gain| (x * gain).rounded(rounding.operands));
    let squares = residual.iter().map(|row| row.chunks(SQUARE_GROUP).map(sum_of_squares).collect());
    vec![
        ("squares", window.place(squares)),
        ("operand", window.place(operand)),
        ("residual", window.place(residual)),
    ]
}

pub fn sum_of_squares(values: &[Approx]) -> Approx {
    Approx::sum(values.iter().map(|value| *value * *value))
}

pub fn inverse_rms(sum_of_squares: Approx, count: usize, epsilon: f32) -> Approx {
    let mean = sum_of_squares * Approx::exact(count as f64).map(f64::recip);
    (mean + Approx::exact(epsilon)).map(|x| 1.0 / x.sqrt())
}

fn multiply(product: Product, window: &Window, rounding: Rounding) -> Matrix {
    let weights: Vec<_> = (window.columns.iter())
        .map(|n| weight_row(product.weight, product.quant, *n, product.inputs, rounding))
        .collect();
    let row = |row: &usize| {
        let operand = row_of(product.operand, *row, product.inputs);
        weights.iter().map(|weight| Approx::dot(&operand, weight)).collect()
    };
    window.rows.iter().map(row).collect()
}

fn normed(
    product: Product,
    window: &Window,
    squares: Seeded,
    epsilon: f32,
    rounding: Rounding,
) -> Matrix {
    let scales = window.rows.iter().map(|row| {
        let total = Approx::sum(exact_row(squares, *row, product.inputs / SQUARE_GROUP));
        vec![inverse_rms(total, product.inputs, epsilon); window.columns.len()]
    });
    pairwise(multiply(product, window, rounding), scales.collect(), |sum, scale| sum * scale)
}

fn rope(
    rows: &[Row],
    heads: Heads,
    qkv: Seeded,
    gains: Option<[Seeded; 2]>,
    (theta, hybrid): (f32, Option<usize>),
    epsilon: f32,
    rounding: Rounding,
) -> Results {
    let [mut queries, mut keys, mut values] = [(); 3].map(|()| Expected::new());
    for (index, row) in rows.iter().enumerate() {
        let (spacing, turned) = hybrid.map_or((1, heads.size), |turned| (2, turned));
        let all = exact_row(qkv, index, (spacing * heads.query + 2 * heads.kv) * heads.size);
        let (query, rest) = all.split_at(spacing * heads.query * heads.size);
        let query = &Vec::from_iter(query.chunks(heads.size).step_by(spacing).flatten().copied());
        let (key, value) = rest.split_at(heads.kv * heads.size);
        let rotated = |x: &[Approx], which: usize| -> Vec<Approx> {
            let gain = gains.map(|gains| gains[which]);
            x.chunks(heads.size)
                .flat_map(|head| rotate(head, gain, row.position, theta, turned, epsilon))
                .collect()
        };
        queries.insert(index, rotated(query, 0));
        if let Some(slot) = row.slot {
            let round = |x: &Approx| {
                if rounding.fp8_cache { x.rounded_to_fp8() } else { x.rounded(rounding.cache) }
            };
            let stored = |x: &[Approx]| x.iter().map(round).collect();
            keys.insert(slot as usize, stored(&rotated(key, 1)));
            values.insert(slot as usize, stored(value));
        }
    }
    vec![("queries", queries), ("keys", keys), ("values", values)]
}

fn rotate(
    head: &[Approx],
    gain: Option<Seeded>,
    position: u32,
    theta: f32,
    turned: usize,
    epsilon: f32,
) -> Vec<Approx> {
    let half = turned / 2;
    let scale = inverse_rms(sum_of_squares(head), head.len(), epsilon);
    let x = |i: usize| gain.map_or(head[i], |gain| head[i] * scale * Approx::exact(gain.value(i)));
    let rotated = |i: usize| {
        // The angle is an F32 product, of a frequency that is itself an F32 power.
        let exponent = Approx::exact(-((i % half) as f64) / half as f64 * f64::from(theta).ln());
        let angle = exponent.exp() * Approx::exact(position);
        let [cos, sin] = [angle.value.cos(), angle.value.sin()]
            .map(|value| Approx { value, error: angle.error + UNIT });
        x(i) * cos + if i < half { -x(i + half) * sin } else { x(i - half) * sin }
    };
    (0..turned).map(rotated).chain((turned..head.len()).map(x)).collect()
}

fn attend(
    call: &Call,
    index: usize,
    heads: Heads,
    inputs: [Seeded; 3],
    rounding: Rounding,
) -> Vec<Approx> {
    let [queries, keys, values] = inputs;
    let row = call.rows[index];
    let size = heads.size;
    if row.length == 0 {
        return vec![Approx::exact(0.0); heads.query * size];
    }
    let table = &call.tables[row.table as usize];
    let slot = |at: usize| table[at / BLOCK_TOKENS] as usize * BLOCK_TOKENS + at % BLOCK_TOKENS;
    let scale = Approx::exact(size as f64).map(|size| 1.0 / size.sqrt());
    // A running softmax rescales its sums once for each block.
    let rescaling = 8.0 * UNIT * f64::from(row.length.div_ceil(BLOCK_TOKENS as u32) + 2);
    let group = heads.query / heads.kv;
    let mut out = Vec::new();
    for kv_head in 0..heads.kv {
        let cached = |seeded| -> Vec<Vec<f32>> {
            (0..row.length as usize)
                .map(|at| row_of(seeded, slot(at) * heads.kv + kv_head, size))
                .map(
                    |row| if rounding.fp8_cache { row.into_iter().map(fp8).collect() } else { row },
                )
                .collect()
        };
        let keys = cached(keys);
        let values = cached(values);
        for head in kv_head * group..(kv_head + 1) * group {
            let query = row_of(queries, index * heads.query + head, size);
            let scores: Vec<_> = keys.iter().map(|key| Approx::dot(&query, key) * scale).collect();
            let peak =
                Approx::exact(scores.iter().map(|score| score.value).fold(f64::MIN, f64::max));
            let weights: Vec<_> =
                scores.iter().map(|score| (*score + -peak).exp().loosen(rescaling)).collect();
            let normaliser = Approx::sum(weights.iter().copied()).map(f64::recip);
            out.extend((0..size).map(|dimension| {
                let terms = weights.iter().zip(&values).map(|(weight, value)| {
                    weight.rounded(rounding.operands) * Approx::exact(value[dimension])
                });
                Approx::sum(terms) * normaliser
            }));
        }
    }
    out
}

fn pick(logits: &[f32], forced: u32) -> Vec<Approx> {
    let top = (0..logits.len())
        .fold(0, |top, token| if logits[token] > logits[top] { token } else { top });
    let below_top = |token: usize| Approx::exact(logits[token]) + -Approx::exact(logits[top]);
    let log_mass = Approx::sum((0..logits.len()).map(|token| below_top(token).exp())).map(f64::ln);
    vec![Approx::exact(top as f64), -log_mass, below_top(forced as usize) + -log_mass]
}
