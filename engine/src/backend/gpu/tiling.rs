//! How a matrix product is cut into thread blocks. No tiling changes a bit of its result.

use std::fmt;

use proofmark_protocol::Phase;
use serde::{Deserialize, Serialize};

use super::kernel::{Entry, Kernel};

const MOST_THREADS: usize = 512;
/// More accumulators than this for one wave would not stay in registers.
const MOST_TILES: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tiling {
    /// Whether tiles pass through shared memory.
    pub staged: bool,
    /// A block's waves, along the outputs and along the rows.
    pub waves: [u8; 2],
    /// A wave's tiles, likewise.
    pub tiles: [u8; 2],
    /// How many turns' loads are in flight.
    pub depth: u8,
    /// How many turns more are fetched into the cache, unless it is staged.
    pub ahead: u16,
    /// How many turns before its end the next kernel may start.
    pub lead: u16,
}

pub fn is_amd(architecture: &str) -> bool {
    architecture.starts_with("gfx")
}

/// What a thread block may declare.
fn most_shared_bytes(architecture: &str) -> usize {
    match architecture {
        "sm_90" => 200 << 10,
        amd if is_amd(amd) => 64 << 10,
        _ => 48 << 10,
    }
}

/// The waves that share a sum. This is all that decides its order.
pub fn k_waves(phase: Phase) -> usize {
    if phase == Phase::Decode { 8 } else { 1 }
}

impl Tiling {
    /// What serves where the plan is silent. It fits the target's registers.
    pub fn fallback(phase: Phase, rows: usize, quantized: bool, architecture: &str) -> Self {
        let has_group_product = architecture == "sm_90";
        let is_amd = is_amd(architecture);
        let (staged, (waves, tiles, depth), ahead) = match (phase, rows) {
            // These three were chosen by the counts of `tests/hip-sim/bound.py`.
            (Phase::Decode, ..=16) if is_amd && quantized => (false, ([1, 1], [2, 1], 4), 0),
            (Phase::Prefill, 65..) if is_amd => (true, ([4, 2], [2, 4], 3), 0),
            (Phase::Prefill, 33..) if is_amd => (true, ([4, 1], [1, 4], 3), 0),
            (Phase::Decode, ..=16) if quantized => (false, ([1, 1], [1, 1], 4), 2),
            (Phase::Decode, _) if quantized => (false, ([1, 1], [2, 2], 3), 0),
            (Phase::Prefill, ..=32) if quantized => (false, ([1, 1], [1, 1], 4), 16),
            (Phase::Prefill, _) if quantized => (false, ([4, 1], [1, 4], 2), 0),
            (Phase::Decode, ..=16) => (false, ([1, 1], [1, 1], 4), 0),
            (Phase::Decode, _) => (false, ([1, 1], [2, 2], 4), 0),
            (Phase::Prefill, ..=128) if has_group_product => (true, ([4, 1], [1, 2], 16), 0),
            (Phase::Prefill, ..=256) if has_group_product => (true, ([8, 1], [1, 4], 8), 0),
            (Phase::Prefill, _) if has_group_product => (true, ([8, 1], [1, 8], 6), 0),
            (Phase::Prefill, ..=32) => (false, ([1, 1], [1, 1], 6), 8),
            (Phase::Prefill, _) => (true, ([2, 2], [2, 2], 4), 0),
        };
        Self { staged, waves, tiles, depth, ahead, lead: 0 }
    }

    /// The outputs and the rows of a thread block.
    pub fn block(self) -> [usize; 2] {
        [0, 1].map(|axis| 16 * usize::from(self.waves[axis]) * usize::from(self.tiles[axis]))
    }

    pub fn threads(self, phase: Phase) -> usize {
        32 * k_waves(phase) * usize::from(self.waves[0]) * usize::from(self.waves[1])
    }

    pub fn check(self, phase: Phase, architecture: &str) -> Result<(), &'static str> {
        let [n, m] = self.tiles.map(usize::from);
        let [outputs, rows] = self.block();
        let depth = usize::from(self.depth);
        let stages = if self.staged { depth * (outputs + rows) * 64 } else { 0 };
        let shared_bytes = stages.max(self.threads(phase) / 32 * n * 1280) + rows * 4;
        let faults = [
            (outputs == 0 || rows == 0, "has no waves or no tiles"),
            (!(2..=32).contains(&depth), "has a depth outside 2 to 32"),
            (self.staged && phase == Phase::Decode, "is staged, which is for prefill"),
            (self.threads(phase) > MOST_THREADS, "has too many waves"),
            (
                n * m > MOST_TILES || !self.staged && depth * (n + m) > 32,
                "needs too many registers",
            ),
            (shared_bytes > most_shared_bytes(architecture), "needs too much shared memory"),
        ];
        faults.into_iter().find(|(found, _)| *found).map_or(Ok(()), |(_, why)| Err(why))
    }

    pub fn kernel(self, phase: Phase, rows: usize, finish: usize) -> Kernel {
        let defines = [
            ("FINISH", finish),
            ("K_WAVES", k_waves(phase)),
            ("N_WAVES", self.waves[0].into()),
            ("M_WAVES", self.waves[1].into()),
            ("N_TILES", self.tiles[0].into()),
            ("M_TILES", self.tiles[1].into()),
            ("DEPTH", self.depth.into()),
            ("NARROW", usize::from(!self.staged && rows <= 8)),
        ];
        Kernel::new(if self.staged { Entry::LinearStaged } else { Entry::LinearDirect }, defines)
    }
}

impl fmt::Display for Tiling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { staged, waves, tiles, depth, ahead, lead } = self;
        let kind = if *staged { "staged" } else { "direct" };
        write!(
            f,
            "{kind}, waves {waves:?}, tiles {tiles:?}, depth {depth}, ahead {ahead}, lead {lead}"
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_fallback_can_be_launched() {
        for phase in [Phase::Prefill, Phase::Decode] {
            for rows in [1, 16, 17, 33, 256, 8192] {
                for quantized in [false, true] {
                    for architecture in ["sm_80", "sm_90", "gfx1151"] {
                        let tiling = Tiling::fallback(phase, rows, quantized, architecture);
                        assert_eq!(tiling.check(phase, architecture), Ok(()));
                        assert!(!(quantized && tiling.staged) || is_amd(architecture));
                    }
                }
            }
        }
    }
}
