//! Turns a command into a kernel launch. There is no device code here.
//!
//! The number of rows chooses tile shapes and grid sizes, never the order of a sum.

use proofmark_protocol::{Phase, Problem, Seeded};

use super::attention::SLICE;
use super::kernel::{Entry, Kernel};
use super::launch_plan::{LaunchPlan, Product};
use super::queue::MAX_ARGUMENTS;
use super::{attention, experts};
use crate::Result;
use crate::ops::{
    Attend, Buffer, Command, Delta, Embed, Finish, Linear, Matrix, Norm, Op, Pick, Stream,
};

/// `embed.hip` keeps a row of BF16 values in 48 KiB of shared memory.
const WIDEST_EMBEDDING: usize = 24 << 10;
/// `SLICE` in `pick.hip`.
const PICK_SLICE: usize = 4096;

#[derive(Clone, Copy)]
pub enum Argument {
    Buffer(Buffer),
    Matrix(Matrix),
    Null,
    /// Where the thread blocks that share a result meet.
    Partials,
    Tickets,
    Word(u32),
}

impl Argument {
    pub fn bytes(self) -> usize {
        if matches!(self, Self::Word(_)) { 4 } else { 8 }
    }
}

impl From<Buffer> for Argument {
    fn from(buffer: Buffer) -> Self {
        Self::Buffer(buffer)
    }
}

impl From<Matrix> for Argument {
    fn from(matrix: Matrix) -> Self {
        Self::Matrix(matrix)
    }
}

impl From<usize> for Argument {
    fn from(count: usize) -> Self {
        Self::Word(count as u32)
    }
}

impl From<f32> for Argument {
    fn from(value: f32) -> Self {
        Self::Word(value.to_bits())
    }
}

pub struct Launch {
    pub kernel: Kernel,
    pub blocks: usize,
    pub threads: usize,
    pub arguments: [Option<Argument>; MAX_ARGUMENTS],
    /// The bytes that it needs behind `Partials` and `Tickets`.
    pub workspace_bytes: [usize; 2],
}

impl Launch {
    pub fn new(kernel: Kernel, blocks: usize, threads: usize) -> Self {
        Self { kernel, blocks, threads, arguments: [None; MAX_ARGUMENTS], workspace_bytes: [0; 2] }
    }

    pub fn with(mut self, argument: impl Into<Argument>) -> Self {
        let vacant = self.arguments.iter_mut().find(|argument| argument.is_none());
        *vacant.expect("no kernel has more arguments") = Some(argument.into());
        self
    }

    pub fn with_stream(self, stream: Stream, gain: Buffer) -> Self {
        self.with(stream.residual).with(stream.operand).with(stream.squares).with(gain)
    }
}

pub fn of(command: &Command, plan: &LaunchPlan) -> Launch {
    let rows = command.rows;
    match command.op {
        Op::Embed(op) => {
            let kernel = Kernel::new(Entry::Embed, [("MULTIPLIED", (op.multiplier != 1.0).into())]);
            let launch = Launch::new(kernel.reading(op.table), rows, 256);
            launch.with(op.rows).with(op.table).with_stream(op.stream, op.gain).with(op.multiplier)
        }
        Op::Linear(op) => linear(&op, Product::of(command).expect("it is one"), rows, plan),
        Op::Rope(op) => attention::rope(&op, command.phase, rows),
        Op::Attend(op) => attention::attend(&op, command.phase, rows, plan),
        Op::Gather(op) => {
            (Launch::new(Kernel::new(Entry::Gather, []), rows, 256).with(op.outputs).with(op.width))
                .with(op.from.operand)
                .with(op.from.squares)
                .with(op.operand)
                .with(op.squares)
        }
        Op::Tap(op) => {
            let launch = Launch::new(Kernel::new(Entry::Tap, []), rows, 256);
            launch.with(op.residual).with(op.width).with(op.out).with(op.stride).with(op.multiplier)
        }
        Op::Delta(op) => delta(&op, command.phase, rows, plan.processors),
        Op::Route(op) => experts::route(&op, rows),
        Op::Dispatch(op) => experts::dispatch(&op, rows),
        Op::Combine(op) => experts::combine(&op, rows),
        Op::Pick(op) => pick(&op, rows),
        Op::Sample(op) => sample(&op, rows),
    }
}

fn unfit(needs: &str) -> Result<()> {
    Err(Problem::bad_input(format!("the GPU kernels need {needs}: use --backend cpu")))
}

pub fn check_width(columns: usize) -> Result<()> {
    match columns % 32 {
        0 => Ok(()),
        _ => unfit(&format!("layer widths that are multiples of 32, not {columns}")),
    }
}

/// Refuses the shapes that a kernel's tiles or shared memory cannot hold.
pub fn check(command: &Command) -> Result<()> {
    match command.op {
        Op::Embed(Embed { table, .. }) if table.columns > WIDEST_EMBEDDING => {
            unfit(&format!("embeddings at most {WIDEST_EMBEDDING} wide, not {}", table.columns))
        }
        Op::Attend(Attend { heads, .. }) if heads.query > 16 * heads.kv => {
            unfit(&format!("at most 16 query heads to a KV head, not {}", heads.query / heads.kv))
        }
        Op::Attend(Attend { heads, .. }) if heads.size > SLICE && heads.size % 64 != 0 => {
            unfit(&format!("heads wider than {SLICE} to be multiples of 64, not {}", heads.size))
        }
        Op::Attend(Attend { heads, .. }) => check_width(heads.size),
        _ => Ok(()),
    }
}

fn linear(op: &Linear, product: Product, rows: usize, plan: &LaunchPlan) -> Launch {
    let tiling = plan.tiling(product);
    let k_waves = product.k_waves();
    let quantized = op.weight.quant.is_some();
    let outputs = op.outputs();
    let all_rows = op.routing.map_or(rows, |routing| routing.segments(rows) * routing.segment_rows);
    let blocks = match op.routing {
        Some(it) => {
            tiling.routed_blocks(outputs, it.segments(rows), it.segment_rows, plan.processors)
        }
        None => tiling.blocks(outputs, all_rows, plan.processors),
    };
    let start = |finish| {
        let kernel = tiling.kernel(k_waves, rows, finish, quantized).reading(op.weight);
        let kernel =
            op.routing.map_or(kernel, |it| kernel.with([("SEGMENT_ROWS", it.segment_rows)]));
        let threads = tiling.threads(k_waves) + 32 * tiling.producer_waves(quantized);
        let launch = Launch::new(kernel, blocks, threads);
        launch.with(op.operand).with(op.weight).with(all_rows).with(outputs)
    };
    let normed = |finish, norm: Norm, out: Buffer| {
        let launch = start(finish).with(out).with(Argument::Null).with(norm.squares);
        launch.with(Argument::Null).with(norm.epsilon)
    };
    let (launch, stride) = match op.finish {
        Finish::Project { norm, out, stride } => (normed(0, norm, out), stride),
        Finish::Gated { norm, out } => (normed(1, norm, out), 0),
        Finish::Up { norm, gates, out } => {
            let launch = start(4).with(out).with(Argument::Null).with(norm.squares);
            (launch.with(gates).with(norm.epsilon), 0)
        }
        Finish::Residual { gain, stream } => (start(2).with_stream(stream, gain).with(0.0), 0),
        Finish::Plain { out } => (normed(3, Norm { squares: out, epsilon: 0.0 }, out), outputs),
    };
    let launch = launch.with(stride).with(usize::from(tiling.ahead)).with(usize::from(tiling.lead));
    match op.routing {
        Some(routing) => launch.with(routing.segments),
        None => launch,
    }
}

fn delta(op: &Delta, phase: Phase, rows: usize, processors: usize) -> Launch {
    let heads = op.heads;
    let all_heads = op.sequences * heads.value;
    let state_threads = 2 * heads.value_size;
    let kernel = |entry, shares| {
        let sizes = [("KEY_SIZE", heads.key_size), ("VALUE_SIZE", heads.value_size)];
        Kernel::new(entry, sizes).with([("TAPS", heads.taps), ("SHARES", shares)])
    };
    let with_operands = |launch: Launch| {
        (launch.with(op.rows).with(heads.key).with(heads.value))
            .with(if heads.tiled { 1 } else { heads.value / heads.key })
            .with(op.inputs)
            .with(op.constants)
            .with(op.epsilon)
            .with(op.states)
            .with(op.out)
    };
    if phase == Phase::Decode {
        return with_operands(Launch::new(kernel(Entry::DeltaDecode, 1), all_heads, state_threads));
    }
    // A prompt's rows go in turn, so a few heads would leave most of the device idle.
    let shares = if 2 * all_heads <= processors { 4 } else { 1 };
    // Two chunks must fit in 40 KiB of shared memory. A power of two divides a cache block, so a chunk
    // ends wherever a snapshot is taken.
    let channels = 2 * heads.key_size + heads.value_size / shares;
    let chunk = 1 << (5_120 / channels).min(16).ilog2();
    let kernel = kernel(Entry::DeltaPrefill, shares).with([("CHUNK", chunk)]);
    let launch = with_operands(Launch::new(kernel, all_heads * shares, state_threads + 128));
    let launch = launch.with(rows).with(op.snapshots.map_or(Argument::Null, Argument::Buffer));
    Launch {
        workspace_bytes: [rows * heads.value * heads.value_size * 4, all_heads * 4],
        ..launch.with(Argument::Partials).with(Argument::Tickets)
    }
}

fn pick(op: &Pick, rows: usize) -> Launch {
    let slices = rows * op.vocab.div_ceil(PICK_SLICE);
    let launch = Launch::new(Kernel::new(Entry::Pick, []), slices, 256).with(op.outputs);
    let launch = launch.with(op.vocab).with(op.logits).with(op.picks);
    Launch {
        workspace_bytes: [slices * 12, rows * 4],
        ..launch.with(Argument::Partials).with(Argument::Tickets)
    }
}

fn sample(op: &Pick, rows: usize) -> Launch {
    let threads = (op.vocab / 4).next_power_of_two().clamp(32, 1024);
    let launch = Launch::new(Kernel::new(Entry::Sample, [("THREADS", threads)]), rows, threads);
    launch.with(op.outputs).with(op.vocab).with(op.logits).with(op.picks)
}

/// Where a tensor's values come from.
#[derive(Clone, Copy)]
pub enum PackSource {
    Seeded(Seeded),
    Rows(Buffer),
}

/// Writes `rows` of a tensor into `matrix`, from row `target` on, in runs of 8 that lie `stride`
/// apart.
pub fn pack(
    matrix: Matrix,
    rows: std::ops::Range<usize>,
    target: usize,
    stride: usize,
    source: PackSource,
) -> Launch {
    let kernel =
        Kernel::new(Entry::Pack, [("SEEDED", matches!(source, PackSource::Seeded(_)).into())]);
    let launch = Launch::new(kernel, rows.len(), 256).with(matrix).with(matrix.columns);
    let launch = launch.with(rows.start).with(target).with(stride);
    match source {
        PackSource::Seeded(Seeded { key, offset, scale }) => {
            launch.with(Argument::Word(key)).with(offset).with(scale)
        }
        PackSource::Rows(buffer) => launch.with(buffer),
    }
}
