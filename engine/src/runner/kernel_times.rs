//! How long each kernel takes, by the device's own clock.

use std::time::Duration;

use proofmark_protocol::Phase;
use serde::Serialize;

use crate::ops::{Command, Finish, Linear, Op};

#[derive(Serialize)]
pub struct KernelTime {
    pub phase: Phase,
    pub kernel: String,
    pub launches: u64,
    pub total_us: f64,
}

/// Kernels are listed in the order of their first use.
#[derive(Default)]
pub struct KernelTimes(pub Vec<KernelTime>);

impl KernelTimes {
    /// `phase` is that of the pass, since a prompt's head takes the decode kernels.
    pub fn add(&mut self, phase: Phase, command: &Command, elapsed: Duration) {
        let kernel = name(&command.op);
        let known = self.0.iter().position(|time| time.phase == phase && time.kernel == kernel);
        let index = known.unwrap_or_else(|| {
            self.0.push(KernelTime { phase, kernel, launches: 0, total_us: 0.0 });
            self.0.len() - 1
        });
        self.0[index].launches += 1;
        self.0[index].total_us += elapsed.as_secs_f64() * 1e6;
    }
}

fn name(op: &Op) -> String {
    match op {
        Op::Linear(Linear { weight, finish, .. }) => {
            let finish = match finish {
                Finish::Project { .. } => "project",
                Finish::Gated { .. } => "gated",
                Finish::Residual { .. } => "residual",
            };
            let quant = weight.quant.map(|quant| format!(" {quant:?}")).unwrap_or_default();
            format!("{finish} {}x{}{quant}", weight.rows, weight.columns)
        }
        Op::Embed(_) => "embed".into(),
        Op::Rope(_) => "rope".into(),
        Op::Attend(_) => "attend".into(),
        Op::Delta(_) => "delta".into(),
        Op::Gather(_) => "gather".into(),
        Op::Pick(_) => "pick".into(),
        Op::Sample(_) => "sample".into(),
    }
}
