//! Routing rows to experts, and adding up what those give. The products are in `linear.rs`.

use proofmark_protocol::op::SQUARE_GROUP;

use super::State;
use super::panel::PANEL;
use super::stream::finish_rows;
use crate::batch::{NONE, Row};
use crate::ops::{Choice, Combine, Dispatch, Route, Segment};

pub fn route(state: &State, op: &Route, rows: usize) {
    let routing = op.routing;
    let batch = state.arena.read::<Row>(op.rows);
    let logits = state.arena.read::<f32>(op.logits.buffer);
    let mut choices = state.arena.write::<Choice>(routing.choices);
    for (index, choices) in choices.chunks_mut(routing.chosen).take(rows).enumerate() {
        if batch[index].length == 0 {
            choices.fill(Choice { expert: NONE, place: 0, weight: 0.0 });
        } else {
            choose(&logits[index * op.logits.width..][..routing.experts], op.renormalises, choices);
        }
    }
}

/// The highest logit comes first, and the lower expert wins a tie.
fn choose(logits: &[f32], renormalises: bool, choices: &mut [Choice]) {
    let rank = |a: &usize, b: &usize| logits[*b].total_cmp(&logits[*a]).then(a.cmp(b));
    let mut last = None;
    for choice in choices.iter_mut() {
        let is_open = |expert: &usize| last.is_none_or(|last| rank(&last, expert).is_lt());
        last = (0..logits.len()).filter(is_open).min_by(rank);
        choice.expert = last.expect("there are enough experts") as u32;
    }
    let peak = logits[choices[0].expert as usize];
    let share = |logit: &f32| (logit - peak).exp();
    let own_share = |choice: &Choice| share(&logits[choice.expert as usize]);
    let mass: f32 = if renormalises {
        choices.iter().map(own_share).sum()
    } else {
        logits.iter().map(share).sum()
    };
    choices.iter_mut().for_each(|choice| choice.weight = own_share(choice) / mass);
}

pub fn dispatch(state: &State, op: &Dispatch, rows: usize) {
    let routing = op.routing;
    let choices = &mut state.arena.write::<Choice>(routing.choices)[..rows * routing.chosen];
    let segments = &mut state.arena.write::<Segment>(routing.segments)[..routing.segments(rows)];
    segments.fill(Segment::default());
    let mut used = 0;
    for expert in 0..routing.experts as u32 {
        let mut count = 0;
        for choice in choices.iter_mut().filter(|choice| choice.expert == expert) {
            choice.place = (used * routing.segment_rows + count) as u32;
            let segment = &mut segments[used + count / routing.segment_rows];
            *segment = Segment { expert, rows: segment.rows + 1 };
            count += 1;
        }
        used += count.div_ceil(routing.segment_rows);
    }
    let groups = op.width / SQUARE_GROUP;
    for (source, target, width) in
        [(op.from.operand, op.operand, op.width), (op.from.squares, op.squares, groups)]
    {
        let source = state.arena.read::<f32>(source);
        let mut target = state.arena.write::<f32>(target);
        for (pair, choice) in choices.iter().enumerate().filter(|(_, it)| it.expert != NONE) {
            let row = &source[pair / routing.chosen * width..][..width];
            target[choice.place as usize * width..][..width].copy_from_slice(row);
        }
    }
}

pub fn combine(state: &State, op: &Combine, rows: usize) {
    let Combine { routing, width, .. } = *op;
    let choices: &[Choice] = &state.arena.read(routing.choices);
    let results: &[f32] = &state.arena.read(op.results);
    let logits: &[f32] = &state.arena.read(op.logits.buffer);
    let shared = op.shared.map(|shared| state.arena.read::<f32>(shared));
    let shared = shared.as_deref();
    finish_rows(state, op.stream, op.gain, width, rows, |row, panel, residual| {
        let mut sums = [0.0; PANEL];
        let mut add = |weight: f32, values: &[f32]| {
            sums.iter_mut()
                .zip(&values[panel * PANEL..])
                .for_each(|(sum, value)| *sum += weight * value);
        };
        let own = &choices[row * routing.chosen..][..routing.chosen];
        for choice in own.iter().filter(|choice| choice.expert != NONE) {
            add(choice.weight, &results[choice.place as usize * width..]);
        }
        if let Some(shared) = shared {
            let gate = logits[row * op.logits.width + routing.experts];
            add(1.0 / (1.0 + (-gate).exp()), &shared[row * width..]);
        }
        std::array::from_fn(|i| residual[i] + sums[i])
    });
}
