//! How long each kernel takes, by the device's own clock.

use std::time::Duration;

use proofmark_protocol::Phase;
use serde::Serialize;

use crate::ops::Command;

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
        let kernel = command.op.name();
        let known = self.0.iter().position(|time| time.phase == phase && time.kernel == kernel);
        let index = known.unwrap_or_else(|| {
            self.0.push(KernelTime { phase, kernel, launches: 0, total_us: 0.0 });
            self.0.len() - 1
        });
        self.0[index].launches += 1;
        self.0[index].total_us += elapsed.as_secs_f64() * 1e6;
    }
}
