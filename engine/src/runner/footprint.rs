//! Goes through loading a model without keeping anything, to find what would stop the real load.

use proofmark_protocol::op::BLOCK_TOKENS;
use proofmark_protocol::{Problem, Site};

use super::cache::Cache;
use crate::Result;
use crate::backend::packed::{STRIP_ROWS, Strip};
use crate::backend::{Backend, Layout, Memory, Parts};
use crate::checkpoint::Checkpoint;
use crate::model::Model;
use crate::ops::{Buffer, Matrix};
use crate::settings::{Dtype, Limits, MOST_KV_TOKENS};

/// This much is left for activations, graphs and the runtime.
const RESERVE_BYTES: usize = 2 << 30;
/// A cache that sizes itself takes at most this share of the rest. An APU's is the system's too.
const GPU_PERCENT: usize = 90;
const APU_PERCENT: usize = 25;

pub const NOWHERE: Buffer = Buffer { id: 0, offset_bytes: 0 };

/// This memory hands out handles and counts bytes, but holds nothing.
pub struct DryRun<F> {
    element: F,
    pub matrices: Vec<Matrix>,
    /// The real load takes at least this many bytes, except that the CPU compresses most BF16 weights.
    bytes: usize,
}

impl<F: Fn(Layout) -> Dtype> DryRun<F> {
    pub fn new(element: F) -> Self {
        Self { element, matrices: Vec::new(), bytes: 0 }
    }
}

impl<F: Fn(Layout) -> Dtype> Memory for DryRun<F> {
    fn allocate(&mut self, bytes: usize) -> Result<Buffer> {
        self.bytes = self.bytes.saturating_add(bytes);
        Ok(NOWHERE)
    }

    fn upload(&mut self, _target: Buffer, _bytes: &[u8]) -> Result<()> {
        Ok(())
    }

    fn load_matrix(&mut self, parts: Parts) -> Result<Matrix> {
        let matrix = parts.matrix(0);
        self.matrices.push(matrix);
        let strip_bytes = match matrix.quant {
            Some(quant) => 4 * Strip::new(quant, matrix.columns).words(),
            None => 2 * STRIP_ROWS * matrix.columns,
        };
        self.allocate(matrix.rows.div_ceil(STRIP_ROWS) * strip_bytes).map(|_| matrix)
    }

    fn element(&self, layout: Layout) -> Dtype {
        (self.element)(layout)
    }
}

/// Returns the cache blocks that `contexts` whole contexts need, or as many as the GPU can spare. They
/// are never fewer than those of `limits`.
pub fn roomy_blocks(
    backend: &dyn Backend,
    checkpoint: &Checkpoint,
    limits: Limits,
    contexts: usize,
) -> Result<usize> {
    let is_gpu = backend.device().site != Site::Cpu;
    let Some(room) = backend.room().filter(|_| is_gpu && contexts > 0) else {
        return Ok(limits.blocks);
    };
    let mut dry_run = DryRun::new(|layout| backend.element(layout));
    Model::load(&mut dry_run, checkpoint, 0)?;
    let block_bytes =
        Cache::new(&mut dry_run, &checkpoint.config, Limits { blocks: 1, ..limits })?.bytes();
    let spare = room.saturating_sub(dry_run.bytes).saturating_sub(RESERVE_BYTES);
    let percent = if backend.shares_host_memory() { APU_PERCENT } else { GPU_PERCENT };
    let affordable = (spare / 100 * percent).checked_div(block_bytes).unwrap_or(usize::MAX);
    let wanted = contexts.saturating_mul(checkpoint.config.context.div_ceil(BLOCK_TOKENS));
    Ok(wanted.min(affordable).min(MOST_KV_TOKENS / BLOCK_TOKENS).max(limits.blocks))
}

/// A host grants memory that it does not have, and kills the process that then uses it. A GPU would
/// refuse only once most of the model had been read.
pub fn check(backend: &dyn Backend, checkpoint: &Checkpoint, limits: Limits) -> Result<()> {
    let mut dry_run = DryRun::new(|layout| backend.element(layout));
    Model::load(&mut dry_run, checkpoint, 0)?;
    checkpoint.warn_of_unused();
    let weights = std::mem::take(&mut dry_run.bytes);
    Cache::new(&mut dry_run, &checkpoint.config, limits)?;
    let cache = dry_run.bytes;
    let room = backend.room().unwrap_or(usize::MAX);
    let short = |what: &str, bytes: usize, advice: &str| {
        let [needed, room] = [bytes, room].map(|bytes| bytes / 1_000_000);
        format!(
            "too little memory for {what}: {needed} MB are needed, and {room} are free; {advice}"
        )
    };
    let shrink = "lower --kv-tokens or --slots";
    if weights > room {
        return Err(Problem::absent(short("the weights", weights, "use a quantised model")));
    } else if cache > room {
        return Err(Problem::absent(short("the cache", cache, shrink)));
    } else if weights.saturating_add(cache) > room {
        let why = short("a full cache beside the weights", weights + cache, shrink);
        // On a host, only the part of the cache that is in use takes memory.
        if backend.device().site != Site::Cpu {
            return Err(Problem::absent(format!(
                "{why}. The weights alone take {} MB",
                weights / 1_000_000
            )));
        }
        eprintln!("warning: {why}");
    }
    Ok(())
}
