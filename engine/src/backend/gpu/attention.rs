//! The launches of the rope and of attention.

use proofmark_protocol::Phase;
use proofmark_protocol::op::Heads;

use super::kernel::{Entry, Kernel};
use super::launch::{Argument, Launch};
use super::launch_plan::LaunchPlan;
use super::tiling::{is_amd, is_hopper};
use crate::ops::{Attend, Kv, Rope};
use crate::settings::Dtype;

/// Decode attention aims for this many thread blocks on AMD, which fills the largest device.
const ATTENTION_BLOCKS: usize = 512;
/// The widest head that `attention.hip` takes in one slice.
pub const SLICE: usize = 128;

fn head_kernel(entry: Entry, phase: Phase, heads: Heads, kv: Kv, gated: bool) -> Kernel {
    Kernel::new(
        entry,
        [
            ("HEADS", heads.query),
            ("KV_HEADS", heads.kv),
            ("SIZE", heads.size),
            ("FP8", (kv.dtype == Dtype::Fp8).into()),
            ("GATED", gated.into()),
            // No kernel reads this. The mutant that is wrong only in decode does.
            ("DECODE", usize::from(phase == Phase::Decode)),
        ],
    )
}

/// Adds the constants and the arguments of `rotary.hip`.
fn with_rotary(launch: Launch, op: &Rope) -> Launch {
    let kernel = (launch.kernel)
        .with([("NORMED", op.gains.is_some().into()), ("ROTATED", op.rotated)])
        .with([("BIASED", op.biases.is_some().into())])
        .with([("MULTIPLIED", (op.query_multiplier != 1.0).into())]);
    (Launch { kernel, ..launch }.with(op.qkv))
        .with(op.gains.map_or(Argument::Null, Argument::Buffer))
        .with(op.epsilon)
        .with(op.angles)
        .with(op.biases.map_or(Argument::Null, Argument::Buffer))
        .with(op.query_multiplier)
}

pub fn rope(op: &Rope, phase: Phase, rows: usize) -> Launch {
    let kernel = head_kernel(Entry::Rope, phase, op.heads, op.kv, op.gated);
    let blocks = (rows * (op.heads.query + 2 * op.heads.kv)).div_ceil(4);
    let launch = Launch::new(kernel, blocks, 128).with(op.rows).with(rows).with(op.queries);
    with_rotary(launch.with(op.kv.keys).with(op.kv.values), op)
}

pub fn attend(op: &Attend, phase: Phase, rows: usize, plan: &LaunchPlan) -> Launch {
    match phase {
        Phase::Prefill => prefill(op, rows, plan),
        Phase::Decode => decode(op, None, rows, plan),
    }
}

/// Every attention kernel starts with these arguments.
fn start(op: &Attend, entry: Entry, phase: Phase, waves: usize, blocks: usize) -> Launch {
    let kernel =
        head_kernel(entry, phase, op.heads, op.kv, op.gates.is_some()).with([("WAVES", waves)]);
    (Launch::new(kernel, blocks, 32 * waves).with(op.rows).with(op.tables).with(op.table_width))
        .with(op.queries)
        .with(op.gates.map_or(Argument::Null, Argument::Buffer))
        .with(op.kv.keys)
        .with(op.kv.values)
        .with(op.out)
}

fn prefill(op: &Attend, rows: usize, plan: &LaunchPlan) -> Launch {
    let heads = op.heads;
    let group = heads.query / heads.kv;
    // The divisor is `SPAN_ROWS` in `spans.hip`.
    let spans = |waves: usize| rows.div_ceil(waves * 16 / group.next_power_of_two());
    if is_hopper(&plan.architecture) && op.kv.dtype == Dtype::Bf16 && heads.size <= 2 * SLICE {
        let launch =
            start(op, Entry::AttendPipelined, Phase::Prefill, 8, spans(8) * heads.kv).with(rows);
        // Four more waves copy.
        return Launch { threads: launch.threads + 128, ..launch };
    }
    let blocks = spans(4) * heads.kv * heads.size.div_ceil(SLICE);
    start(op, Entry::AttendPrefill, Phase::Prefill, 4, blocks).with(rows)
}

/// With a `rope`, the kernel does that first.
pub fn decode(op: &Attend, rope: Option<&Rope>, rows: usize, plan: &LaunchPlan) -> Launch {
    let heads = op.heads;
    let group = heads.query / heads.kv;
    // A block has as many waves as fit in 48 KiB of shared memory. This fixes the length of a
    // split.
    let waves = (4096 / (group * heads.size).max(4 * heads.size)).clamp(1, 8);
    let pairs = rows * heads.kv;
    let splits = op.table_width.div_ceil(waves);
    // An NVIDIA processor holds two blocks, or one that has helping waves. A few rows fill them once, and
    // many need short blocks to end together.
    let (blocks, all_waves) = match is_amd(&plan.architecture) {
        true => (ATTENTION_BLOCKS, waves),
        false if 2 * pairs > plan.processors => (16 * plan.processors, waves),
        false if waves < 8 => (plan.processors, 8),
        false => (2 * plan.processors, waves),
    };
    let spread = (blocks / pairs).clamp(1, splits);
    let entry = if rope.is_some() { Entry::RopeAndAttend } else { Entry::AttendDecode };
    let launch = start(op, entry, Phase::Decode, waves, pairs * spread);
    let launch = Launch {
        kernel: launch.kernel.with([("ALL_WAVES", all_waves)]),
        threads: 32 * all_waves,
        workspace_bytes: [pairs * splits * group * (heads.size + 2) * 4, pairs * 4],
        ..launch.with(spread).with(Argument::Partials).with(Argument::Tickets)
    };
    rope.into_iter().fold(launch, with_rotary)
}
