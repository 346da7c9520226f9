//! The CPU back end.
//!
//! Every output element is computed by one thread in a fixed order, so results depend neither on
//! the number of threads nor on the other rows.

mod arena;
mod attention;
#[cfg(target_arch = "x86_64")]
mod attention_tile;
mod compressed;
mod delta;
mod experts;
pub mod host;
mod linear;
mod panel;
mod pick;
#[cfg(target_arch = "x86_64")]
mod products;
mod rope;
mod simd;
mod stream;
mod tasks;
mod thread_pool;
mod unpack;
#[cfg(target_arch = "x86_64")]
mod vectors;
mod weights;

use std::cell::RefCell;
use std::num::NonZeroUsize;

use proofmark_protocol::op::{BLOCK_TOKENS, Heads};
use proofmark_protocol::{Device, Problem, Settings};

use self::arena::Arena;
use self::simd::Simd;
use self::weights::Weights;
use super::captured::CapturedGraphs;
use super::{Backend, Graph, Layout, Memory, Parts};
use crate::Result;
use crate::ops::{Buffer, Command, Matrix, Op};
use crate::settings::{Dtype, Options, settings, spelling};

pub struct Cpu {
    pool: rayon::ThreadPool,
    state: State,
    graphs: CapturedGraphs<Vec<Command>>,
}

/// What commands read and write.
struct State {
    arena: Arena,
    matrices: Vec<Weights>,
    simd: Simd,
    precision: Dtype,
    kv_dtype: Dtype,
}

impl Cpu {
    pub fn new(options: &Options) -> Result<Self> {
        let threads = options.threads.or(std::thread::available_parallelism().ok());
        let pool = rayon::ThreadPoolBuilder::new()
            .num_threads(threads.map_or(1, NonZeroUsize::get))
            .build()
            .map_err(|error| Problem::failed(format!("cannot start the CPU threads: {error}")))?;
        let state = State {
            arena: Arena::default(),
            matrices: Vec::new(),
            simd: Simd::choose(options.cpu_kernels)?,
            precision: options.precision,
            kv_dtype: options.kv_dtype()?,
        };
        Ok(Self { pool, state, graphs: CapturedGraphs::new() })
    }
}

impl State {
    fn execute_all(&mut self, pool: &rayon::ThreadPool, commands: &[Command]) {
        thread_pool::run(pool, || commands.iter().for_each(|command| self.execute(command)));
    }

    fn execute(&mut self, command: &Command) {
        match (&command.op, self.kv_dtype) {
            (Op::Embed(op), _) => stream::embed(self, op, command.rows),
            (Op::Linear(op), _) => linear::linear(self, op, command.rows),
            (Op::Rope(op), Dtype::Bf16) => rope::rope::<u16>(self, op, command),
            (Op::Rope(op), Dtype::F32) => rope::rope::<f32>(self, op, command),
            (Op::Attend(op), Dtype::Bf16) => attention::attend::<u16>(self, op, command.rows),
            (Op::Attend(op), Dtype::F32) => attention::attend::<f32>(self, op, command.rows),
            (Op::Rope(op), Dtype::Fp8) => rope::rope::<u8>(self, op, command),
            (Op::Attend(op), Dtype::Fp8) => attention::attend::<u8>(self, op, command.rows),
            (Op::Delta(op), _) => delta::delta(self, op, command.rows),
            (Op::Route(op), _) => experts::route(self, op, command.rows),
            (Op::Dispatch(op), _) => experts::dispatch(self, op, command.rows),
            (Op::Combine(op), _) => experts::combine(self, op, command.rows),
            (Op::Sample(op), _) => pick::sample(self, op, command.rows),
            (Op::Gather(op), _) => stream::gather(self, op, command.rows),
            (Op::Tap(op), _) => stream::tap(self, op, command.rows),
            (Op::Pick(op), _) => pick::pick(self, op, command.rows),
        }
    }
}

/// Lends so many values of this thread's own, which hold whatever was left in them.
fn with_thread_buffer<T>(length: usize, work: impl FnOnce(&mut [f32]) -> T) -> T {
    thread_local!(static SPACE: RefCell<Vec<f32>> = const { RefCell::new(Vec::new()) });
    SPACE.with_borrow_mut(|space| {
        space.resize(space.len().max(length + 16), 0.0);
        // No vector then straddles two cache lines.
        let skip = space.as_ptr().align_offset(64).min(16);
        work(&mut space[skip..][..length])
    })
}

/// Where one head of one cache row starts. A block is `[head][token][dimension]`.
fn cache_index(heads: Heads, cache_row: usize, head: usize) -> usize {
    ((cache_row / BLOCK_TOKENS * heads.kv + head) * BLOCK_TOKENS + cache_row % BLOCK_TOKENS)
        * heads.size
}

impl Memory for Cpu {
    fn allocate(&mut self, bytes: usize) -> Result<Buffer> {
        self.state.arena.allocate(bytes)
    }

    fn upload(&mut self, target: Buffer, bytes: &[u8]) -> Result<()> {
        self.state.arena.write(target)[..bytes.len()].copy_from_slice(bytes);
        Ok(())
    }

    fn load_matrix(&mut self, parts: Parts) -> Result<Matrix> {
        let precision = self.state.precision;
        let weights = self.pool.install(|| Weights::load(parts, precision))?;
        self.state.matrices.push(weights);
        Ok(parts.matrix(self.state.matrices.len() - 1))
    }

    fn element(&self, layout: Layout) -> Dtype {
        match layout {
            Layout::Plain(_) | Layout::Operand(_) => Dtype::F32,
            Layout::Keys(_) | Layout::Values(_) => self.state.kv_dtype,
        }
    }
}

impl Backend for Cpu {
    fn room(&self) -> Option<usize> {
        host::free_bytes()
    }

    fn shares_host_memory(&self) -> bool {
        true
    }

    fn free_matrix(&mut self, matrix: Matrix) {
        self.state.matrices.truncate(matrix.id);
    }

    fn device(&self) -> Device {
        host::device()
    }

    fn settings(&self) -> Settings {
        settings([
            ("backend", "cpu".into()),
            ("threads", self.pool.current_num_threads().to_string()),
            ("cpu-kernels", spelling(self.state.simd.kind())),
        ])
    }

    fn index(&self, layout: Layout, row: usize, column: usize) -> usize {
        match layout {
            Layout::Plain(width) | Layout::Operand(width) => row * width + column,
            Layout::Keys(heads) | Layout::Values(heads) => {
                cache_index(heads, row, column / heads.size) + column % heads.size
            }
        }
    }

    fn download(&mut self, source: Buffer, bytes: &mut [u8]) -> Result<()> {
        bytes.copy_from_slice(&self.state.arena.read(source)[..bytes.len()]);
        Ok(())
    }

    fn allocations(&self) -> usize {
        self.state.arena.count()
    }

    fn free(&mut self, buffer: Buffer) -> Result<()> {
        self.graphs.check_unused(buffer)?;
        self.state.arena.free(buffer);
        Ok(())
    }

    fn prepare(&mut self, _commands: &[Command]) -> Result<()> {
        Ok(())
    }

    fn run(&mut self, commands: &[Command]) -> Result<()> {
        self.state.execute_all(&self.pool, commands);
        Ok(())
    }

    fn capture(&mut self, commands: &[Command]) -> Result<Graph> {
        Ok(self.graphs.insert(commands.to_vec(), self.allocations()))
    }

    fn destroy(&mut self, graph: Graph) {
        self.graphs.remove(graph);
    }

    fn launch(&mut self, graph: &Graph) -> Result<()> {
        self.state.execute_all(&self.pool, self.graphs.get(graph));
        Ok(())
    }
}
