//! The second part of a layer: a dense MLP, a mixture of experts, or a mixture with a shared expert.

use proofmark_protocol::Phase;

use super::Pass;
use super::buffers::ExpertScratch;
use crate::checkpoint::{Config, Mixture};
use crate::ops::{
    Buffer, Combine, Dispatch, Finish, Linear, Logits, Matrix, Norm, Op, Route, Routing,
};

#[derive(Clone, Copy)]
pub struct Projections {
    pub gate_up: Matrix,
    pub down: Matrix,
}

#[derive(Clone, Copy)]
pub enum Mlp {
    Dense(Projections),
    /// The experts lie one above the other. The router's last row is the gate of a shared expert.
    Sparse {
        router: Matrix,
        experts: Projections,
        shared: Option<Projections>,
    },
}

impl Projections {
    /// Takes the operand with its norm, and a buffer for what lies between the two products.
    fn push(
        self,
        (operand, norm): (Buffer, Norm),
        activated: Buffer,
        finish: Finish,
        routing: Option<Routing>,
        push: &mut impl FnMut(Op),
    ) {
        let gated = Finish::Gated { norm, out: activated };
        push(Op::Linear(Linear { operand, weight: self.gate_up, finish: gated, routing }));
        push(Op::Linear(Linear { operand: activated, weight: self.down, finish, routing }));
    }
}

impl Mlp {
    /// Adds its result to the stream. `gain` is that of the norm which follows.
    pub fn push(self, config: &Config, gain: Buffer, pass: &Pass, push: &mut impl FnMut(Op)) {
        let stream = pass.scratch.stream;
        let norm = Norm { squares: stream.squares, epsilon: config.epsilon };
        let input = (stream.operand, norm);
        let activated = pass.scratch.activated;
        let (router, experts, shared) = match self {
            Self::Dense(mlp) => {
                return mlp.push(input, activated, Finish::Residual { gain, stream }, None, push);
            }
            Self::Sparse { router, experts, shared } => (router, experts, shared),
        };
        let (mixture, scratch) =
            config.mixture.as_ref().zip(pass.scratch.experts).expect("it has experts");
        let ExpertScratch { operand, squares, results, .. } = scratch;
        let width = config.shape.hidden;
        let routing = routing(mixture, scratch, pass);
        let logits = Logits { buffer: scratch.logits, width: router.rows };
        let finish = Finish::Project { norm, out: logits.buffer, stride: logits.width };
        push(Op::Linear(Linear { operand: stream.operand, weight: router, finish, routing: None }));
        push(Op::Route(Route {
            rows: pass.inputs.rows,
            logits,
            renormalises: mixture.renormalises,
            routing,
        }));
        push(Op::Dispatch(Dispatch { routing, width, from: stream, operand, squares }));
        let routed = (operand, Norm { squares, ..norm });
        experts.push(
            routed,
            scratch.activated,
            Finish::Plain { out: results },
            Some(routing),
            push,
        );
        if let Some(shared) = shared {
            shared.push(input, activated, Finish::Plain { out: scratch.shared }, None, push);
        }
        let shared = shared.map(|_| scratch.shared);
        push(Op::Combine(Combine { routing, width, results, shared, logits, gain, stream }));
    }
}

fn routing(mixture: &Mixture, scratch: ExpertScratch, pass: &Pass) -> Routing {
    let Mixture { experts, chosen, .. } = *mixture;
    let rows = pass.extent.rows.next_power_of_two();
    // In decode, a segment holds four times an expert's mean share of the rows, from 16 up to 32. An
    // empty tile of rows costs as much as a full one. An expert that gets more has adjacent segments.
    let expected = match pass.phase {
        Phase::Decode => rows.min(4 * rows * chosen / experts).min(32),
        Phase::Prefill => rows.min(2 * rows * chosen / experts),
    };
    let segment_rows = expected.next_power_of_two().clamp(16, Routing::MOST_SEGMENT_ROWS);
    Routing { experts, chosen, segment_rows, choices: scratch.choices, segments: scratch.segments }
}
