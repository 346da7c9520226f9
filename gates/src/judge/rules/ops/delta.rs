//! What the Gated DeltaNet operation computes, in FP64.

use proofmark_protocol::Seeded;
use proofmark_protocol::op::{DELTA_EPSILON, DeltaHeads, Row};

use super::approx::Approx;
use super::reference::{Expected, Results, Rounding, exact_row, inverse_rms, sum_of_squares};

pub fn evaluate(
    rows: &[Row],
    heads: DeltaHeads,
    [inputs, before]: [Seeded; 2],
    constants: [Seeded; 4],
    epsilon: f32,
    rounding: Rounding,
) -> Results {
    let mut operand = Expected::new();
    let mut states = Expected::new();
    let zeros = |count| vec![Approx::exact(0.0); count];
    for (index, row) in rows.iter().enumerate() {
        let inputs = exact_row(inputs, index, heads.inputs());
        let each = (0..heads.value).flat_map(|head| {
            let Some(slot) = row.state else { return zeros(heads.value_size) };
            let at = slot as usize * heads.value + head;
            let record = states.entry(at).or_insert_with(|| match row.position {
                0 => zeros(heads.record()),
                _ => exact_row(before, at, heads.record()),
            });
            step(heads, head, &inputs, constants, epsilon, record)
        });
        operand.insert(index, each.map(|value| value.rounded(rounding.operands)).collect());
    }
    vec![("states", states), ("operand", operand)]
}

fn step(
    heads: DeltaHeads,
    head: usize,
    inputs: &[Approx],
    [taps, rates, biases, gains]: [Seeded; 4],
    epsilon: f32,
    record: &mut [Approx],
) -> Vec<Approx> {
    let DeltaHeads { key_size, value_size, .. } = heads;
    let (state, window) = record.split_at_mut(key_size * value_size);
    let key_head = if heads.tiled { head % heads.key } else { head * heads.key / heads.value };
    let spans = [
        (key_head * key_size, key_size),
        ((heads.key + key_head) * key_size, key_size),
        (2 * heads.key * key_size + head * value_size, value_size),
    ];
    let channels = Vec::from_iter(spans.into_iter().flat_map(|(first, size)| first..first + size));
    let history =
        Vec::from_iter(window.iter().copied().chain(channels.iter().map(|at| inputs[*at])));
    window.copy_from_slice(&history[channels.len()..]);
    let silu = |x: Approx| x * x.sigmoid();
    let convolved = Vec::from_iter(channels.iter().enumerate().map(|(own, channel)| {
        let seen = history[own..].iter().step_by(channels.len());
        silu(Approx::sum(seen.zip(exact_row(taps, *channel, heads.taps)).map(|(x, tap)| *x * tap)))
    }));
    let unit = |x: &[Approx]| {
        let scale = inverse_rms(sum_of_squares(x), 1, DELTA_EPSILON);
        Vec::from_iter(x.iter().map(|x| *x * scale))
    };
    let query = unit(&convolved[..key_size]);
    let key = unit(&convolved[key_size..2 * key_size]);

    let (gates, scalars) = inputs[heads.channels()..].split_at(heads.outputs());
    let time = scalars[heads.value + head] + Approx::exact(biases.value(head));
    let softplus = (Approx::exact(1.0) + time.exp()).map(f64::ln);
    let decay = (Approx::exact(rates.value(head)) * softplus).exp();
    state.iter_mut().for_each(|value| *value = *value * decay);
    let read = |state: &[Approx], with: &[Approx], column: usize| {
        Approx::sum(state[column..].iter().step_by(value_size).zip(with).map(|(s, x)| *s * *x))
    };
    let result = Vec::from_iter((0..value_size).map(|column| {
        let change = (convolved[2 * key_size + column] - read(state, &key, column))
            * scalars[head].sigmoid();
        let cells = state[column..].iter_mut().step_by(value_size);
        cells.zip(&key).for_each(|(cell, key)| *cell = *cell + *key * change);
        read(state, &query, column) * Approx::exact(key_size as f64).map(|size| 1.0 / size.sqrt())
    }));
    let scale = inverse_rms(sum_of_squares(&result), value_size, epsilon);
    let gated = |(i, x): (usize, &Approx)| {
        *x * scale * Approx::exact(gains.value(i)) * silu(gates[head * value_size + i])
    };
    result.iter().enumerate().map(gated).collect()
}
