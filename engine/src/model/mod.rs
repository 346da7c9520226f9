//! Every model, written once as a list of fused operations.

mod buffers;
mod mlp;
mod weights;

use proofmark_protocol::Phase;

pub use self::buffers::{HeadBuffers, Scratch};
use self::weights::Mixer;
pub use self::weights::Model;
use crate::batch::{Extent, InputBuffers};
use crate::ops::{
    Attend, Buffer, Command, Delta, Embed, Finish, Gather, Kv, Linear, Norm, Op, Pick, Rope, Tap,
};

/// Everything besides the weights that one forward pass touches.
pub struct Pass<'a> {
    pub phase: Phase,
    pub extent: Extent,
    pub inputs: InputBuffers,
    pub scratch: Scratch,
    pub head: HeadBuffers,
    /// The cache of each attention layer.
    pub kv: &'a [Kv],
    /// The recurrent states of each Gated DeltaNet layer.
    pub states: &'a [Buffer],
    /// The snapshots of each, if the prefix cache is on.
    pub snapshots: &'a [Buffer],
    /// If the pass is tapped, each row's values go here, as `proofmark_protocol::Tap` orders them.
    pub taps: Option<Buffer>,
}

impl Model {
    /// Replaces `commands` with those of one forward pass.
    pub fn forward(&self, pass: &Pass, commands: &mut Vec<Command>) {
        let Scratch { stream, projected, mixed, .. } = pass.scratch;
        let norm = Norm { squares: stream.squares, epsilon: self.config.epsilon };
        let linear =
            |operand, weight, finish| Op::Linear(Linear { operand, weight, finish, routing: None });

        commands.clear();
        let mut push =
            |op| commands.push(Command { phase: pass.phase, rows: pass.extent.rows, op });
        let rows = pass.inputs.rows;
        let multiplier = self.config.multipliers.embedding / self.config.multipliers.residual;
        push(Op::Embed(Embed {
            rows,
            table: self.embedding,
            multiplier,
            gain: self.first_gain,
            stream,
        }));
        self.tap(0, pass, &mut push);
        for (index, layer) in self.layers.iter().enumerate() {
            let stride = layer.input.iter().map(|weight| weight.rows).sum();
            let mut column = 0;
            for &weight in &layer.input {
                let out = projected.at(column * size_of::<f32>());
                push(linear(stream.operand, weight, Finish::Project { norm, out, stride }));
                column += weight.rows;
            }
            self.mix(layer.mixer, pass, &mut push);
            push(linear(mixed, layer.output, Finish::Residual { gain: layer.mlp_gain, stream }));
            self.tap(2 * index + 1, pass, &mut push);
            layer.mlp.push(&self.config, layer.next_gain, pass, &mut push);
            self.tap(2 * index + 2, pass, &mut push);
        }
        self.push_head(pass, commands);
    }

    /// Appends the commands behind the last layer.
    pub fn push_head(&self, pass: &Pass, commands: &mut Vec<Command>) {
        if pass.extent.outputs > 0 {
            // The head has at most a row for each slot, so it takes the decode kernels.
            let phase = Phase::Decode;
            let rows = pass.extent.outputs;
            self.choose(pass, &mut |op| commands.push(Command { phase, rows, op }));
        }
    }

    /// In a tapped pass, copies the residual stream to its `place` in each row of the taps.
    fn tap(&self, place: usize, pass: &Pass, push: &mut impl FnMut(Op)) {
        let Some(taps) = pass.taps else { return };
        let width = self.config.shape.hidden;
        push(Op::Tap(Tap {
            residual: pass.scratch.stream.residual,
            multiplier: self.config.multipliers.residual,
            width,
            out: taps.at(place * width * size_of::<f32>()),
            stride: proofmark_protocol::Tap::length(&self.config.shape),
        }));
    }

    /// Computes `mixed` from `projected`. This is the one part of a layer in which a row sees those
    /// before it.
    fn mix(&self, mixer: Mixer, pass: &Pass, push: &mut impl FnMut(Op)) {
        let Scratch { projected, queries, mixed: out, .. } = pass.scratch;
        let InputBuffers { rows, tables, .. } = pass.inputs;
        let epsilon = self.config.epsilon;
        match mixer {
            Mixer::Attention { index, gains, biases } => {
                let heads = self.config.heads();
                let kv = pass.kv[index];
                let angles = self.angles;
                let rotated = self.config.rotary.dimensions();
                let gated = self.config.shape.hybrid.is_some();
                let qkv = projected;
                let table_width = pass.extent.table_width;
                push(Op::Rope(Rope {
                    rows,
                    heads,
                    qkv,
                    gated,
                    gains,
                    biases,
                    query_multiplier: self.config.multipliers.queries,
                    epsilon,
                    angles,
                    rotated,
                    queries,
                    kv,
                }));
                let gates = gated.then_some(qkv);
                push(Op::Attend(Attend {
                    rows,
                    tables,
                    table_width,
                    heads,
                    queries,
                    gates,
                    kv,
                    out,
                }));
            }
            Mixer::Delta { index, heads, constants } => {
                let sequences = pass.extent.tables;
                let states = pass.states[index];
                let inputs = projected;
                push(Op::Delta(Delta {
                    rows,
                    sequences,
                    heads,
                    inputs,
                    constants,
                    epsilon,
                    states,
                    snapshots: pass.snapshots.get(index).copied(),
                    out,
                }));
            }
        }
    }

    /// Computes a token for each output from the residual stream.
    fn choose(&self, pass: &Pass, push: &mut impl FnMut(Op)) {
        let outputs = pass.inputs.outputs;
        let shape = self.config.shape;
        let from = pass.scratch.stream;
        let HeadBuffers { operand, squares, logits, picks } = pass.head;
        let (operand, squares) = match pass.phase {
            Phase::Decode => (from.operand, from.squares),
            Phase::Prefill => {
                push(Op::Gather(Gather { outputs, width: shape.hidden, from, operand, squares }));
                (operand, squares)
            }
        };
        let norm = Norm { squares, epsilon: self.config.epsilon };
        let finish = Finish::Project { norm, out: logits, stride: shape.vocab };
        push(Op::Linear(Linear { operand, weight: self.head, finish, routing: None }));
        let pick = Pick { outputs, vocab: shape.vocab, logits, picks };
        push(Op::Pick(pick));
        if pass.extent.samples {
            push(Op::Sample(pick));
        }
    }
}
