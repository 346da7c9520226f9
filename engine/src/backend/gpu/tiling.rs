//! How a matrix product is cut into thread blocks. No tiling changes a bit of its result.

use std::fmt;

use proofmark_protocol::{Dice, Phase};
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
    /// Whether other waves copy them there, beside those that multiply. It needs Hopper.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub pipelined: bool,
    /// Whether the matrix unit takes quantised codes out of their words. It needs NVIDIA's.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub matrix_unpacks: bool,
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

/// Whether the architecture has the group products that pipelined kernels need.
pub fn is_hopper(architecture: &str) -> bool {
    architecture == "sm_90"
}

/// What a thread block may declare.
fn most_shared_bytes(architecture: &str) -> usize {
    match architecture {
        "sm_90" => 227 << 10,
        amd if is_amd(amd) => 64 << 10,
        _ => 48 << 10,
    }
}

impl Tiling {
    pub fn of_shape(staged: bool, waves: [u8; 2], tiles: [u8; 2], depth: u8) -> Self {
        Self {
            staged,
            pipelined: false,
            matrix_unpacks: false,
            waves,
            tiles,
            depth,
            ahead: 0,
            lead: 0,
        }
    }

    /// What serves where the plan is silent. It fits the target's registers.
    pub fn fallback(phase: Phase, rows: usize, quantized: bool, architecture: &str) -> Self {
        let is_amd = is_amd(architecture);
        let (staged, (waves, tiles, depth), ahead) = match (phase, rows) {
            // These three were chosen by the counts of `tests/hip-sim/bound.py`.
            (Phase::Decode, ..=16) if is_amd && quantized => (false, ([1, 1], [2, 1], 4), 0),
            (Phase::Prefill, 65..) if is_amd => (true, ([4, 2], [2, 4], 3), 0),
            (Phase::Prefill, 33..) if is_amd => (true, ([4, 1], [1, 4], 3), 0),
            (Phase::Decode, ..=16) if quantized => (false, ([1, 1], [1, 1], 4), 2),
            (Phase::Decode, _) if quantized => (false, ([1, 1], [2, 2], 3), 0),
            (Phase::Prefill, ..=32) if quantized => {
                (false, ([1, 1], [1, 1], if is_amd { 4 } else { 8 }), 16)
            }
            (Phase::Prefill, _) if quantized => (false, ([4, 1], [1, 4], 2), 0),
            (Phase::Decode, ..=16) => (false, ([1, 1], [1, 1], 4), 0),
            (Phase::Decode, _) => (false, ([1, 1], [2, 2], 4), 0),
            (Phase::Prefill, _) if is_hopper(architecture) => (true, ([4, 1], [1, 2], 16), 0),
            (Phase::Prefill, ..=32) => (false, ([1, 1], [1, 1], 6), 8),
            (Phase::Prefill, _) => (true, ([2, 2], [2, 2], 4), 0),
        };
        Self { ahead, ..Self::of_shape(staged, waves, tiles, depth) }
    }

    /// Fits a quantised decode product of so many strips to Hopper, where unpacking needs every processor.
    pub fn spread(self, strips: usize, rows: usize, processors: usize) -> Self {
        let each = strips.div_ceil(processors).min(4) as u8;
        match (rows, each) {
            // Small thread blocks start while the kernel before runs, and would crowd onto few processors.
            (..=8, 2) => Self { waves: [2, 1], depth: 6, ahead: 0, lead: 3, ..self },
            (..=16, 2) => Self { waves: [2, 1], depth: 5, ahead: 0, lead: 6, ..self },
            (..=8, 4) => Self { depth: 3, ahead: 0, ..self },
            (..=8, _) | (..=16, 1) => self,
            // Wider tiles read less of the operand.
            (..=16, 3) => Self { tiles: [3, 1], depth: 3, ahead: 0, ..self },
            (..=16, _) => Self { tiles: [2, 1], depth: 3, ahead: 0, lead: 6, ..self },
            _ => Self { tiles: [each, 2], depth: if each > 2 { 2 } else { 4 }, ..self },
        }
    }

    /// As `fallback`, for the products of experts.
    pub fn routed(
        phase: Phase,
        rows: usize,
        segment_rows: usize,
        quantized: bool,
        architecture: &str,
    ) -> Self {
        if phase == Phase::Prefill && is_hopper(architecture) {
            match segment_rows {
                64.. => return Self::pipelined([16, 1]),
                32 if !quantized => return Self::of_shape(true, [4, 1], [1, 2], 8),
                _ => {}
            }
        }
        let row_tiles = (segment_rows / 16).min(4) as u8;
        let is_staged =
            phase == Phase::Prefill && row_tiles == 4 && (is_amd(architecture) || !quantized);
        let (waves, tiles, depth) = match phase {
            // So few experts would leave an NVIDIA GPU short of waves.
            Phase::Decode if rows <= 4 && !is_amd(architecture) => ([2, 1], [1, 1], 8),
            Phase::Decode => ([1, 1], [2, row_tiles], if row_tiles == 1 { 4 } else { 3 }),
            Phase::Prefill if is_staged => ([4, 1], [1, 4], 3),
            Phase::Prefill => ([4, 1], [1, row_tiles], 8 / row_tiles.max(2)),
        };
        Self { lead: 1000, ..Self::of_shape(is_staged, waves, tiles, depth) }
    }

    /// It is as deep as shared memory allows.
    fn pipelined(tiles @ [n, m]: [u8; 2]) -> Self {
        let depth = (108 / (n + 8 * m) * 2).min(16);
        Self { pipelined: true, lead: 1, ..Self::of_shape(true, [1, 8], tiles, depth) }
    }

    pub fn all_pipelined() -> impl Iterator<Item = Self> {
        let tiles = (1..=8).map(|pairs| [2 * pairs, 1]).chain((2..=5).map(|pairs| [2 * pairs, 2]));
        tiles.map(Self::pipelined)
    }

    /// Draws a tiling of any kind, which `check` may well refuse.
    pub fn random(dice: &mut Dice) -> Self {
        let staged = dice.flip();
        let shape = if staged && dice.flip() {
            dice.pick(&Vec::from_iter(Self::all_pipelined()))
        } else {
            let waves = [dice.pick(&[1, 1, 2, 3, 4, 4, 8]), dice.pick(&[1, 1, 2, 4])];
            let tiles = [dice.pick(&[1, 1, 2, 3, 4, 5]), dice.pick(&[1, 1, 2, 2, 3, 4, 6, 8])];
            Self::of_shape(staged, waves, tiles, 10)
        };
        Self {
            matrix_unpacks: !staged && dice.flip(),
            depth: dice.between(2, shape.depth.into()) as u8,
            ahead: dice.pick(&[0, 1, 3, 16]),
            lead: dice.pick(&[0, 1, 3, 1000]),
            ..shape
        }
    }

    /// The thread blocks of a product. Each pipelined one has a processor to itself, and takes
    /// several blocks of outputs.
    pub fn blocks(self, outputs: usize, rows: usize, processors: usize) -> usize {
        let [block_outputs, block_rows] = self.block();
        let row_blocks = rows.div_ceil(block_rows);
        let most = if self.pipelined { (processors / row_blocks).max(1) } else { usize::MAX };
        row_blocks * outputs.div_ceil(block_outputs).min(most)
    }

    /// The same for a product of experts, whose pipelined thread blocks go from segment to segment.
    pub fn routed_blocks(
        self,
        outputs: usize,
        segments: usize,
        segment_rows: usize,
        processors: usize,
    ) -> usize {
        let all = segments * self.blocks(outputs, segment_rows, usize::MAX);
        if self.pipelined { all.min(processors) } else { all }
    }

    /// Models the time of a pipelined product's step, in no unit. The weights are fitted to an H200.
    pub fn cost(self, outputs: usize, rows: usize, quantized: bool, processors: usize) -> usize {
        let [n, m] = self.tiles.map(usize::from);
        let blocks = self.blocks(outputs, rows, processors);
        let rounds = self.blocks(outputs, rows, usize::MAX).div_ceil(blocks.min(processors));
        let multiplying = 2 * n * m + m;
        let copying = n + 8 * m + 1;
        let unpacking = if quantized { 3 * n + 8 * m } else { 0 };
        rounds * multiplying.max(copying).max(unpacking)
    }

    /// The outputs and the rows of a thread block.
    pub fn block(self) -> [usize; 2] {
        [0, 1].map(|axis| 16 * usize::from(self.waves[axis]) * usize::from(self.tiles[axis]))
    }

    /// The threads that multiply.
    pub fn threads(self, k_waves: usize) -> usize {
        32 * k_waves * usize::from(self.waves[0]) * usize::from(self.waves[1])
    }

    /// The waves that only copy and unpack. Eight leave the others too few registers for the widest tiles.
    pub fn producer_waves(self, quantized: bool) -> usize {
        let [n, m] = self.tiles.map(usize::from);
        match self.pipelined {
            true if quantized && n % 4 == 0 && n < 12 && n * m <= MOST_TILES => 8,
            true => 4,
            false => 0,
        }
    }

    pub fn check(self, k_waves: usize, architecture: &str) -> Result<(), &'static str> {
        let [n, m] = self.tiles.map(usize::from);
        let [outputs, rows] = self.block();
        let depth = usize::from(self.depth);
        let stages = if self.staged { depth * (outputs + rows) * 64 } else { 0 };
        let sums = if self.pipelined { 0 } else { self.threads(k_waves) / 32 * n * 1280 };
        let shared_bytes = stages.max(sums) + rows * 4 + usize::from(self.pipelined) * 1024;
        let is_like = |other: Self| (other.waves, other.tiles) == (self.waves, self.tiles);
        let can_pipeline = is_hopper(architecture)
            && self.staged
            && depth >= 4
            && Self::all_pipelined().any(is_like);
        let faults = [
            (outputs == 0 || rows == 0, "has no waves or no tiles"),
            (!(2..=32).contains(&depth), "has a depth outside 2 to 32"),
            (self.staged && k_waves > 1, "is staged, which is for prefill"),
            (
                self.matrix_unpacks && (self.staged || is_amd(architecture)),
                "unpacks in the matrix unit, which is for direct products on NVIDIA",
            ),
            (self.threads(k_waves) > MOST_THREADS, "has too many waves"),
            (self.pipelined && !can_pipeline, "has a shape that cannot be pipelined here"),
            (
                !self.pipelined && n * m > MOST_TILES || !self.staged && depth * (n + m) > 32,
                "needs too many registers",
            ),
            (shared_bytes > most_shared_bytes(architecture), "needs too much shared memory"),
        ];
        faults.into_iter().find(|(found, _)| *found).map_or(Ok(()), |(_, why)| Err(why))
    }

    pub fn kernel(self, k_waves: usize, rows: usize, finish: usize, quantized: bool) -> Kernel {
        let defines = [
            ("FINISH", finish),
            ("K_WAVES", k_waves),
            ("N_WAVES", self.waves[0].into()),
            ("M_WAVES", self.waves[1].into()),
            ("N_TILES", self.tiles[0].into()),
            ("M_TILES", self.tiles[1].into()),
            ("DEPTH", self.depth.into()),
            ("NARROW", usize::from(!self.staged && rows <= 8)),
        ];
        match (self.pipelined, self.staged) {
            (true, _) => Kernel::new(Entry::LinearPipelined, defines)
                .with([("PRODUCER_WAVES", self.producer_waves(quantized))]),
            (_, true) => Kernel::new(Entry::LinearStaged, defines),
            _ if self.matrix_unpacks => {
                Kernel::new(Entry::LinearDirect, defines).with([("MATRIX_UNPACKS", 1)])
            }
            _ => Kernel::new(Entry::LinearDirect, defines),
        }
    }
}

impl fmt::Display for Tiling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { staged, pipelined, matrix_unpacks, waves, tiles, depth, ahead, lead } = self;
        let kind = match (pipelined, staged) {
            (true, _) => "pipelined",
            (_, true) => "staged",
            _ if *matrix_unpacks => "direct with matrix unpacking",
            _ => "direct",
        };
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
    fn pipelined_tilings_can_be_launched_on_hopper_alone() {
        for tiling in Tiling::all_pipelined() {
            assert_eq!(tiling.check(1, "sm_90"), Ok(()), "{tiling}");
            assert!(tiling.check(1, "sm_80").is_err());
        }
    }
}
