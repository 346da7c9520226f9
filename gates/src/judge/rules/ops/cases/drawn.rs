//! Cases whose sizes are drawn, since a fixed shape hides every fault that needs another.
//!
//! The model's shape is the seed. So a gate always runs the same cases, and each spec and each swept
//! case adds others. Every size is one that a GPU takes.

use proofmark_protocol::op::{BLOCK_TOKENS, Call, DeltaHeads, Hybrid, Operation};
use proofmark_protocol::quant::Quant;
use proofmark_protocol::{Dice, Phase, Shape};

use super::{SMALL, Span, delta_operation, make_positive, of_kind, place, quantized, with_states};

/// Every width is a multiple of this.
const STEP: usize = 32;
const HEAD_SIZES: [usize; 6] = [32, 64, 96, 128, 192, 256];

pub fn cases(model: &Shape) -> Vec<Call> {
    let Shape { hidden, mlp, heads, head_size, vocab, .. } = *model;
    let mut dice = Dice::new(0, &format!("{hidden} {mlp} {heads} {head_size} {vocab}"));
    let mut calls = Vec::new();
    for phase in [Phase::Decode, Phase::Prefill] {
        let corner = dice.between(0, 1000);
        let mut draw = Draw { model, phase, corner, dice: &mut dice };
        // Three sizes have seven corners, and two have three.
        let kinds = ["project", "gated", "residual"].into_iter().cycle();
        calls.extend(kinds.take(7).map(|kind| draw.product(kind)));
        calls.extend([draw.attend(), draw.attend(), draw.attend()]);
        calls.extend([draw.embed(), draw.embed(), draw.rope(), draw.rope()]);
        if model.hybrid.is_some() {
            calls.extend([draw.delta(), draw.delta(), draw.delta()]);
        }
        if phase == Phase::Decode {
            calls.extend([draw.pick(), draw.pick(), draw.pick(), draw.gather()]);
        }
    }
    calls
}

struct Draw<'a> {
    model: &'a Shape,
    phase: Phase,
    /// Counts through the choices of which sizes are large.
    corner: usize,
    dice: &'a mut Dice,
}

impl Draw<'_> {
    /// Each power of two is as likely as another.
    fn size(&mut self, most: usize) -> usize {
        let top = most >> self.dice.between(0, most.ilog2() as usize);
        self.dice.between(top / 2 + 1, top)
    }

    /// Draws sizes up to these, at the next corner. So a few cases have each size large, alone and
    /// beside each other one. Their product fits the room, which bounds the reference's work.
    fn sizes<const N: usize>(&mut self, most: [usize; N], room: usize) -> [usize; N] {
        self.corner += 1;
        let large_bits = 1 + self.corner % ((1 << N) - 1);
        let is_large = |index: usize| large_bits >> index & 1 == 1;
        let mut sizes = std::array::from_fn(|index| match is_large(index) {
            true => self.dice.between(most[index] / 2 + 1, most[index]),
            false => self.dice.between(1, most[index].isqrt()),
        });
        while sizes.iter().product::<usize>() > room {
            let small = (0..N).find(|index| !is_large(*index) && sizes[*index] > 1);
            let largest = (0..N).max_by_key(|index| sizes[*index]);
            let shrinking = &mut sizes[small.or(largest).expect("there are sizes")];
            *shrinking = *shrinking * 3 / 4;
        }
        sizes
    }

    /// Returns about this length. Half of the time it ends beside the edge of a cache block.
    fn about(&mut self, length: usize) -> u32 {
        let beside_edge = length.next_multiple_of(BLOCK_TOKENS) + self.dice.between(0, 2) - 1;
        self.dice.pick(&[length, beside_edge]) as u32
    }

    /// Divides so many rows among sequences, of which the first has about `context` tokens before them.
    fn spans(&mut self, rows: usize, context: usize) -> Vec<Span> {
        let mut spans: Vec<Span> = Vec::new();
        let mut left = rows;
        while left > 0 {
            let own = if self.phase == Phase::Decode { 1 } else { self.dice.between(1, left) };
            let shorter = self.size(context);
            let earlier = match spans.last() {
                None => self.about(context),
                // A sequence may go on from where the one before it ends, which is no reason to join them.
                Some(&(last_end, _)) => {
                    let lengths = [0, last_end, self.about(shorter), self.about(shorter)];
                    self.dice.pick(&lengths)
                }
            };
            let length = earlier + own as u32;
            let is_padding = self.phase == Phase::Decode && self.dice.between(0, 7) == 0;
            spans.push((if is_padding && !spans.is_empty() { 0 } else { length }, own as u32));
            left -= own;
        }
        spans
    }

    fn call(&mut self, rows: usize, context: usize, operation: Operation) -> Call {
        let (rows, tables) = place(&self.spans(rows, context));
        Call { phase: self.phase, rows, tables, operation }
    }

    fn operations(&mut self, shape: &Shape, rows: usize, kind: &'static str) -> Vec<Operation> {
        of_kind(shape, self.phase, rows as u32, self.dice.roll(), kind).collect()
    }

    /// Returns the first operation of a kind, on rows whose places mean nothing to it.
    fn plain(&mut self, shape: &Shape, rows: usize, kind: &'static str) -> Call {
        let operation = self.operations(shape, rows, kind).remove(0);
        self.call(rows, 1, operation)
    }

    /// Returns a type for a matrix, and a width of about so many steps that it can have.
    fn weights(&mut self, steps: usize) -> (Option<Quant>, usize) {
        let quant = self.model.quantized.then(|| self.dice.pick(&Quant::ALL));
        (quant, (steps * STEP).next_multiple_of(quant.map_or(STEP, Quant::block)))
    }

    fn product(&mut self, kind: &'static str) -> Call {
        let most_rows = if self.phase == Phase::Decode { 80 } else { 300 };
        let [input_steps, output_steps, rows] = self.sizes([400, 40, most_rows], 25 * most_rows);
        let (quant, inputs) = self.weights(input_steps);
        let mut call = self.plain(&Shape { hidden: inputs, mlp: inputs, ..SMALL }, rows, kind);
        match &mut call.operation {
            Operation::Project { product, .. } => {
                product.outputs = output_steps * STEP - self.dice.between(0, STEP - 1);
                if self.dice.flip() {
                    make_positive(product);
                }
            }
            Operation::Gated { product, .. } | Operation::Residual { product, .. } => {
                product.outputs = output_steps * STEP;
            }
            _ => {}
        }
        quant.into_iter().fold(call, quantized)
    }

    fn embed(&mut self) -> Call {
        let [steps, rows] = self.sizes([256, 50], 600);
        let (quant, hidden) = self.weights(steps);
        let call = self.plain(&Shape { hidden, ..SMALL }, rows, "embed");
        quant.into_iter().fold(call, quantized)
    }

    fn gather(&mut self) -> Call {
        let [steps, rows] = self.sizes([256, 80], 600);
        self.plain(&Shape { hidden: steps * STEP, ..SMALL }, rows, "gather")
    }

    fn pick(&mut self) -> Call {
        let [vocab, rows] = self.sizes([1 << 18, 40], 1 << 19);
        self.plain(&Shape { vocab, ..SMALL }, rows, "pick")
    }

    fn heads(&mut self) -> Shape {
        let group = self.dice.between(1, 16);
        let kv_heads = self.dice.between(1, if group > 4 { 2 } else { 4 });
        let head_size = self.dice.pick(&HEAD_SIZES);
        let rotated = 2 * self.dice.between(1, head_size / 2);
        let hybrid = self.model.hybrid.map(|hybrid| Hybrid { rotated, ..hybrid });
        Shape { heads: group * kv_heads, kv_heads, head_size, hybrid, ..SMALL }
    }

    fn rope(&mut self) -> Call {
        let shape = self.heads();
        let rows = self.size(12);
        let mut operations = self.operations(&shape, rows, "rope");
        let operation = operations.remove(self.dice.between(0, operations.len() - 1));
        self.call(rows, 100, operation)
    }

    fn attend(&mut self) -> Call {
        let shape = self.heads();
        let width = shape.heads * shape.head_size;
        let most_rows = (80_000 / width).min(200);
        let [rows, context] = self.sizes([most_rows, 3000], 12_000_000 / width);
        let operation = self.operations(&shape, rows, "attend").remove(0);
        self.call(rows, context, operation)
    }

    fn delta(&mut self) -> Call {
        let [key_steps, value_steps, key, sharing] = self.sizes([8, 8, 3, 3], 64);
        let heads = DeltaHeads {
            key,
            value: key * sharing,
            key_size: key_steps * STEP,
            value_size: value_steps * STEP,
            taps: self.dice.between(2, 8),
            tiled: self.dice.flip(),
        };
        let rows = self.dice.between(1, if self.phase == Phase::Decode { 3 } else { 40 });
        let size = self.dice.pick(&[1e-3, 1.0]);
        let operation = delta_operation(heads, self.dice.roll(), size);
        with_states(self.call(rows, 100, operation))
    }
}
