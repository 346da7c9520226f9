//! The second part of a layer: a dense MLP, a mixture of experts, or a mixture with a shared expert.

use proofmark_protocol::Phase;

use super::Pass;
use super::buffers::ExpertScratch;
use crate::Result;
use crate::backend::{Memory, Parts};
use crate::checkpoint::{Config, Mixture, Tensor};
use crate::ops::{
    Buffer, Combine, Dispatch, Finish, Linear, Logits, Matrix, Norm, Op, Route, Routing,
};

#[derive(Clone, Copy)]
pub enum GateUp {
    Joined(Matrix),
    /// Weights of two types cannot share a matrix and stay packed.
    Apart {
        gate: Matrix,
        up: Matrix,
    },
}

#[derive(Clone, Copy)]
pub struct Projections {
    pub gate_up: GateUp,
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

impl GateUp {
    /// `tensors` are a gate and an up projection, or those of each expert in turn.
    pub fn load(memory: &mut dyn Memory, tensors: &[Tensor]) -> Result<Self> {
        if tensors[0].quant() == tensors[1].quant() {
            return memory.load_matrix(Parts::Gated(tensors)).map(Self::Joined);
        }
        let mut load = |first: usize| {
            let own = Vec::from_iter(tensors[first..].iter().step_by(2).cloned());
            memory.load_matrix(Parts::Stacked(&own))
        };
        Ok(Self::Apart { gate: load(0)?, up: load(1)? })
    }
}

impl Projections {
    /// Takes the operand with its norm, and the buffers for what lies between the products.
    fn push(
        self,
        (operand, norm): (Buffer, Norm),
        [gates, activated]: [Buffer; 2],
        finish: Finish,
        routing: Option<Routing>,
        push: &mut impl FnMut(Op),
    ) {
        let mut product =
            |weight, finish| push(Op::Linear(Linear { operand, weight, finish, routing }));
        match self.gate_up {
            GateUp::Joined(both) => product(both, Finish::Gated { norm, out: activated }),
            GateUp::Apart { gate, up } => {
                let stride = self.down.columns;
                product(gate, Finish::Project { norm, out: gates, stride });
                product(up, Finish::Up { norm, gates, out: activated });
            }
        }
        push(Op::Linear(Linear { operand: activated, weight: self.down, finish, routing }));
    }
}

impl Mlp {
    pub fn has_gates_apart(self) -> bool {
        let all = match self {
            Self::Dense(mlp) => [Some(mlp), None],
            Self::Sparse { experts, shared, .. } => [Some(experts), shared],
        };
        all.iter().flatten().any(|it| matches!(it.gate_up, GateUp::Apart { .. }))
    }

    /// Adds its result to the stream. `gain` is that of the norm which follows.
    pub fn push(self, config: &Config, gain: Buffer, pass: &Pass, push: &mut impl FnMut(Op)) {
        let stream = pass.scratch.stream;
        let norm = Norm { squares: stream.squares, epsilon: config.epsilon };
        let input = (stream.operand, norm);
        let gates = pass.scratch.gates;
        let between = [gates, pass.scratch.activated];
        let (router, experts, shared) = match self {
            Self::Dense(mlp) => {
                return mlp.push(input, between, Finish::Residual { gain, stream }, None, push);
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
            [gates, scratch.activated],
            Finish::Plain { out: results },
            Some(routing),
            push,
        );
        if let Some(shared) = shared {
            shared.push(input, between, Finish::Plain { out: scratch.shared }, None, push);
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
