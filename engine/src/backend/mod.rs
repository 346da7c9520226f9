//! What the engine needs from a device, and the choice of one.

mod captured;
mod cpu;
mod element;
pub mod gpu;
pub mod packed;

use std::time::{Duration, Instant};

use proofmark_protocol::op::Heads;
use proofmark_protocol::{Device, Problem, Settings, counter};

pub use self::captured::Graph;
pub use self::cpu::host;
pub use self::element::Element;
use self::gpu::Gpu;
pub use self::gpu::{compiler_version, devices};
use crate::Result;
use crate::checkpoint::Tensor;
use crate::ops::{Buffer, Command, Matrix};
use crate::settings::{BackendChoice, Dtype, Options, Switch};
use crate::vendor::Vendor;

/// Buffers hold a multiple of this many rows, so that kernels can read whole tiles.
pub const ROW_ALIGNMENT: usize = 64;
/// In every byte, this is NaN as F32 and as BF16.
pub const POISON: u8 = 0xff;
/// What to do when an allocation fails.
const SHRINK: &str = "lower --kv-tokens or --slots, or use a smaller model";

/// What a buffer holds. The back end chooses the element type and the order.
#[derive(Clone, Copy, Debug)]
pub enum Layout {
    /// Row-major F32 of this width.
    Plain(usize),
    /// The left operand of a product, of this width.
    Operand(usize),
    Keys(Heads),
    Values(Heads),
}

impl Layout {
    pub fn width(self) -> usize {
        match self {
            Self::Plain(width) | Self::Operand(width) => width,
            Self::Keys(heads) | Self::Values(heads) => heads.kv * heads.size,
        }
    }
}

/// The tensors that make up one matrix.
#[derive(Clone, Copy)]
pub enum Parts<'a> {
    /// The tensors lie one above the other.
    Stacked(&'a [Tensor]),
    /// The gate and up projections of a gated product, or those of each expert in turn.
    Gated(&'a [Tensor]),
}

impl Parts<'_> {
    fn tensors(&self) -> &[Tensor] {
        let (Self::Stacked(tensors) | Self::Gated(tensors)) = self;
        tensors
    }

    pub fn matrix(&self, id: usize) -> Matrix {
        let rows = self.tensors().iter().map(|tensor| tensor.rows).sum();
        // Parts of different types, such as a router and its shared gate, are unpacked when they load.
        let first = &self.tensors()[0];
        let quant =
            first.quant().filter(|_| self.tensors().iter().all(|it| it.quant() == first.quant()));
        Matrix { id, rows, columns: first.columns, quant }
    }

    fn rows(&self) -> Vec<packed::TensorRow<'_>> {
        let tensors = self.tensors().iter();
        tensors.flat_map(|tensor| (0..tensor.rows).map(move |row| (tensor, row))).collect()
    }
}

/// Device memory. Whatever has not been freed goes when the back end is dropped.
pub trait Memory {
    /// The contents of a new buffer are unspecified.
    fn allocate(&mut self, bytes: usize) -> Result<Buffer>;
    /// The copy follows all earlier work. `bytes` may be reused on return.
    fn upload(&mut self, target: Buffer, bytes: &[u8]) -> Result<()>;
    fn load_matrix(&mut self, parts: Parts) -> Result<Matrix>;
    fn element(&self, layout: Layout) -> Dtype;

    fn bytes(&self, layout: Layout, rows: usize) -> usize {
        rows.next_multiple_of(ROW_ALIGNMENT) * layout.width() * self.element(layout).bytes()
    }

    fn allocate_rows(&mut self, layout: Layout, rows: usize) -> Result<Buffer> {
        self.allocate(self.bytes(layout, rows))
    }

    fn constant(&mut self, values: &[f32]) -> Result<Buffer> {
        let buffer = self.allocate(size_of_val(values))?;
        self.upload(buffer, bytemuck::cast_slice(values))?;
        Ok(buffer)
    }
}

/// Pairs the counter of each switch with whether a pass uses that switch.
pub type SwitchUse = [(&'static str, bool); 2];

/// One device with one in-order queue.
pub trait Backend: Memory {
    fn device(&self) -> Device;
    /// The resolved settings that belong to this back end.
    fn settings(&self) -> Settings;
    /// Names the way in which a product would be cut up, on a back end that has several.
    fn tiling(&self, _command: &Command) -> Option<String> {
        None
    }
    fn switch_use(&self, _commands: &[Command]) -> SwitchUse {
        [(counter::PLANNED_PASSES, false), (counter::OVERLAPPED_PASSES, false)]
    }
    /// How many bytes are free, if that is known.
    fn room(&self) -> Option<usize>;
    /// Whether the device's memory is the host's, as on an APU.
    fn shares_host_memory(&self) -> bool;
    /// Refuses a layout that this back end has no order for.
    fn check_layout(&self, _layout: Layout) -> Result<()> {
        Ok(())
    }
    /// The index of a logical element in a buffer of this layout.
    fn index(&self, layout: Layout, row: usize, column: usize) -> usize;
    /// Waits for all earlier work.
    fn download(&mut self, source: Buffer, bytes: &mut [u8]) -> Result<()>;
    /// How many allocations there have ever been.
    fn allocations(&self) -> usize;
    /// Waits for any work that might still use the buffer, and refuses if a graph might.
    fn free(&mut self, buffer: Buffer) -> Result<()>;
    /// Only the matrix that was loaded last can be freed.
    fn free_matrix(&mut self, matrix: Matrix);
    /// Compiles and allocates whatever these commands will need.
    fn prepare(&mut self, commands: &[Command]) -> Result<()>;
    fn run(&mut self, commands: &[Command]) -> Result<()>;
    /// Runs the commands, and says how long each took. This default suits a `run` that blocks.
    fn time(&mut self, commands: &[Command]) -> Result<Vec<Duration>> {
        let timed = |command: &Command| {
            let started = Instant::now();
            self.run(&[*command]).map(|()| started.elapsed())
        };
        commands.iter().map(timed).collect()
    }
    /// Records the commands without running them.
    fn capture(&mut self, commands: &[Command]) -> Result<Graph>;
    fn launch(&mut self, graph: &Graph) -> Result<()>;
    /// Waits for any launch of it.
    fn destroy(&mut self, graph: Graph);
    /// Checks the device against known answers, if it is one that could get them wrong.
    fn self_test(&mut self, _with_graph: bool) -> Result<()> {
        Ok(())
    }
}

/// `auto` passes over a vendor only if it has no device here. A GPU that fails is an error.
pub fn vendor(options: &Options) -> Result<Option<Vendor>> {
    Ok(match options.backend {
        BackendChoice::Hip => Some(Vendor::Hip),
        BackendChoice::Cuda => Some(Vendor::Cuda),
        BackendChoice::Auto if options.kv_dtype()? != Dtype::F32 => {
            [Vendor::Hip, Vendor::Cuda].into_iter().find(|vendor| gpu::has_device(*vendor))
        }
        BackendChoice::Auto | BackendChoice::Cpu => None,
    })
}

pub fn open(options: &Options) -> Result<Box<dyn Backend>> {
    match vendor(options)? {
        Some(vendor) => Ok(Box::new(Gpu::open(vendor, options)?)),
        None if options.device > 0 => {
            Err(Problem::absent("--device asks for a GPU, and none is in use"))
        }
        None if options.overlap == Switch::On || !["auto", "none"].contains(&&*options.plan) => {
            Err(Problem::absent("--overlap on and --plan FILE need a GPU, and none is in use"))
        }
        None => Ok(Box::new(cpu::Cpu::new(options)?)),
    }
}
