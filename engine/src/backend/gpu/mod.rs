//! The GPU back end: one kernel source and one code path, over HIP or CUDA.

mod api;
mod attention;
pub mod compiler;
mod experts;
pub mod fusion;
pub mod kernel;
pub mod launch;
pub mod launch_plan;
mod library;
#[cfg(feature = "hip-sys")]
mod linked;
mod overlap;
mod queue;
mod self_test;
pub mod tiling;
pub mod usage;
mod weights;

use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;
use std::time::Duration;

use proofmark_protocol::op::{BLOCK_TOKENS, Heads};
use proofmark_protocol::{Device, Problem, ProblemKind, Settings, counter};
use rayon::prelude::*;

use self::compiler::Compiler;
use self::kernel::Kernel;
use self::launch::{Argument, Launch};
use self::launch_plan::LaunchPlan;
use self::queue::{Allocation, Executable, Function, Queue, Staging};
use super::captured::CapturedGraphs;
use super::{Backend, Graph, Layout, Memory, Parts, SwitchUse};
use crate::ops::{Buffer, Command, Matrix};
use crate::settings::{Dtype, GpuKernels, Options, Switch, settings, spelling};
use crate::vendor::Vendor;
use crate::{Result, progress};

const STAGING_BYTES: usize = 8 << 20;
const APUS: [&str; 3] = ["gfx1103", "gfx1150", "gfx1151"];

pub struct Gpu {
    graphs: CapturedGraphs<Executable>,
    functions: HashMap<Kernel, Function>,
    allocations: Vec<Option<Allocation>>,
    /// The kernels' partial results and tickets. One that is outgrown stays allocated, since
    /// a graph may hold its address.
    workspace: [Option<Buffer>; 2],
    staging: Staging,
    compiler: Compiler,
    runtime_version: String,
    queue: Rc<Queue>,
    ordinal: u16,
    kv_dtype: Dtype,
    pub plan: LaunchPlan,
    plan_choice: String,
    /// Whether a kernel may start before the one ahead of it ends.
    overlap: bool,
    gpu_kernels: GpuKernels,
}

pub fn has_device(vendor: Vendor) -> bool {
    !api::Api::open(vendor).is_err_and(|why| why.kind == ProblemKind::Absent)
}

pub fn devices(vendor: Vendor) -> Result<Vec<Device>> {
    let (api, count) = api::Api::open(vendor)?;
    (0..count).map(|ordinal| api.select(ordinal)).collect()
}

pub fn compiler_version(vendor: Vendor) -> Result<String> {
    Ok(Compiler::open(vendor.choose("gfx1100", "sm_80"))?.version)
}

impl Gpu {
    pub fn open(vendor: Vendor, options: &Options) -> Result<Self> {
        if options.kv_dtype()? == Dtype::F32 {
            return Err(Problem::bad_input("F32 precision and an F32 cache need --backend cpu"));
        }
        let queue = Queue::open(vendor, options.device)?;
        let is_portable = vendor == Vendor::Cuda && options.gpu_kernels == GpuKernels::Portable;
        let mut compiler = Compiler::open(&queue.device.architecture)
            .map_err(|why| Problem::absent(format!("cannot use {}: {why}", queue.device.name)))?;
        if is_portable {
            compiler.make_portable();
        }
        let can_overlap = queue.can_overlap() && !is_portable;
        if options.overlap == Switch::On && !can_overlap {
            let needs = "an NVIDIA GPU of sm_90 or later, and --gpu-kernels auto";
            return Err(Problem::absent(format!("--overlap on needs {needs}")));
        }
        let architecture = if is_portable { "sm_80" } else { &queue.device.architecture };
        let mut plan = LaunchPlan::open(&options.plan, architecture)?;
        if vendor == Vendor::Cuda {
            plan.processors = queue.api.cuda_processors(options.device.into())?;
        }
        Ok(Self {
            plan,
            kv_dtype: options.kv_dtype()?,
            plan_choice: options.plan.clone(),
            overlap: options.overlap != Switch::Off && can_overlap,
            gpu_kernels: if is_portable { GpuKernels::Portable } else { GpuKernels::Auto },
            graphs: CapturedGraphs::new(),
            functions: HashMap::new(),
            allocations: Vec::new(),
            workspace: [None; 2],
            staging: queue.staging(STAGING_BYTES)?,
            compiler,
            runtime_version: queue.api.version()?,
            queue,
            ordinal: options.device,
        })
    }

    /// Returns how long the device takes over what `submit` gives it, by its own clock.
    pub fn elapsed(&mut self, submit: impl FnOnce(&mut Self) -> Result<()>) -> Result<Duration> {
        let start = self.queue.event()?;
        let end = self.queue.event()?;
        start.record()?;
        submit(self)?;
        end.record()?;
        end.since(&start)
    }

    pub fn load_kernels(&mut self, kernels: impl Iterator<Item = Kernel>) -> Result<()> {
        let missing: BTreeSet<Kernel> =
            kernels.filter(|kernel| !self.functions.contains_key(kernel)).collect();
        let compiler = &self.compiler;
        let bar = progress::items("compiling kernels", missing.len());
        let codes = missing.par_iter().map(|kernel| compiler.cached(kernel));
        let codes = codes.inspect(|_| bar.inc(1)).collect::<Result<Vec<_>>>()?;
        for (kernel, code) in missing.into_iter().zip(codes) {
            self.functions.insert(kernel, self.queue.load(&code, kernel.function())?);
        }
        Ok(())
    }

    fn submit(&self, launch: &Launch, overlap: bool) -> Result<()> {
        let address = |id, offset| allocation(&self.allocations, id).address(offset, 0) as u64;
        let workspace =
            |which: usize| self.workspace[which].map_or(0, |buffer| address(buffer.id, 0));
        let mut words = launch.arguments.map(|argument| match argument {
            Some(Argument::Buffer(buffer)) => address(buffer.id, buffer.offset_bytes),
            Some(Argument::Matrix(matrix)) => address(matrix.id, 0),
            Some(Argument::Partials) => workspace(0),
            Some(Argument::Tickets) => workspace(1),
            Some(Argument::Word(word)) => word.into(),
            Some(Argument::Null) | None => 0,
        });
        let unprepared =
            || Problem::failed(format!("the kernel {} was not prepared", launch.kernel));
        let function = self.functions.get(&launch.kernel).ok_or_else(unprepared)?;
        // SAFETY: `launch` gives each kernel its own arguments, and buffers are sized by the same
        // shapes as commands. `free` refuses a buffer that a graph may use.
        unsafe { function.launch(launch.blocks as u32, launch.threads as u32, overlap, &mut words) }
    }

    fn submit_all(&self, commands: &[Command]) -> Result<()> {
        commands
            .iter()
            .try_for_each(|command| self.submit(&launch::of(command, &self.plan), self.overlap))
    }
}

fn allocation(allocations: &[Option<Allocation>], id: usize) -> &Allocation {
    allocations[id].as_ref().expect("a buffer is not used after it is freed")
}

/// The same function as in `common.hip`.
fn tiled(row: usize, column: usize, width: usize) -> usize {
    (row / 16 * (width / 32) + column / 32) * 512 + row % 16 * 32 + column % 32
}

pub fn element(layout: Layout, kv_dtype: Dtype) -> Dtype {
    match layout {
        Layout::Plain(_) => Dtype::F32,
        Layout::Operand(_) => Dtype::Bf16,
        Layout::Keys(_) | Layout::Values(_) => kv_dtype,
    }
}

impl Memory for Gpu {
    fn allocate(&mut self, bytes: usize) -> Result<Buffer> {
        let allocation = self.queue.allocate(bytes);
        let advised = |why| Problem::failed(format!("{why}; {}", super::SHRINK));
        self.allocations.push(Some(allocation.map_err(advised)?));
        Ok(Buffer { id: self.allocations.len() - 1, offset_bytes: 0 })
    }

    fn upload(&mut self, target: Buffer, bytes: &[u8]) -> Result<()> {
        self.staging.upload(allocation(&self.allocations, target.id), target.offset_bytes, bytes)
    }

    fn load_matrix(&mut self, parts: Parts) -> Result<Matrix> {
        let matrix = weights::load(self, parts)?;
        // A product reads its weights without waiting for the kernels before it.
        self.queue.wait().map(|()| matrix)
    }

    fn element(&self, layout: Layout) -> Dtype {
        element(layout, self.kv_dtype)
    }
}

impl Backend for Gpu {
    fn room(&self) -> Option<usize> {
        self.queue.api.free_bytes().ok()
    }

    fn shares_host_memory(&self) -> bool {
        // The flag serves where the architecture is overridden. A device that cannot be asked gets the smaller share.
        APUS.contains(&&*self.queue.device.architecture)
            || self.queue.api.is_integrated(self.ordinal.into()).unwrap_or(true)
    }

    fn device(&self) -> Device {
        self.queue.device.clone()
    }

    fn settings(&self) -> Settings {
        let backend = self.compiler.vendor.choose("hip", "cuda");
        let mut resolved = settings([
            ("backend", backend.into()),
            ("compiler", self.compiler.version.clone()),
            ("runtime", self.runtime_version.clone()),
            ("device", self.ordinal.to_string()),
            ("gpu-kernels", spelling(self.gpu_kernels)),
            ("overlap", if self.overlap { "on" } else { "off" }.into()),
            ("plan", self.plan_choice.clone()),
            ("plan.sha256", self.plan.digest().to_string()),
        ]);
        // With this, ROCm reports another architecture than the chip's own.
        let overridden =
            std::env::var("HSA_OVERRIDE_GFX_VERSION").ok().filter(|_| backend == "hip");
        resolved.extend(overridden.map(|version| ("architecture.override".into(), version)));
        resolved
    }

    fn tiling(&self, command: &Command) -> Option<String> {
        let tiling = self.plan.tiling_of(command)?;
        Some(format!("{tiling}, in {}", launch::of(command, &self.plan).kernel))
    }

    fn switch_use(&self, commands: &[Command]) -> SwitchUse {
        let planned = commands.iter().any(|command| self.plan.covers(command));
        [(counter::PLANNED_PASSES, planned), (counter::OVERLAPPED_PASSES, self.overlap)]
    }

    fn check_layout(&self, layout: Layout) -> Result<()> {
        match layout {
            Layout::Plain(_) => Ok(()),
            Layout::Operand(width) => launch::check_width(width),
            Layout::Keys(heads) | Layout::Values(heads) => launch::check_width(heads.size),
        }
    }

    fn index(&self, layout: Layout, row: usize, column: usize) -> usize {
        let token = row % BLOCK_TOKENS;
        let page = |heads: Heads| {
            (row / BLOCK_TOKENS * heads.kv + column / heads.size) * BLOCK_TOKENS * heads.size
        };
        match layout {
            Layout::Plain(width) => row * width + column,
            Layout::Operand(width) => tiled(row, column, width),
            Layout::Keys(heads) => page(heads) + tiled(token, column % heads.size, heads.size),
            Layout::Values(heads) => page(heads) + column % heads.size * BLOCK_TOKENS + token,
        }
    }

    fn download(&mut self, source: Buffer, bytes: &mut [u8]) -> Result<()> {
        self.staging.download(allocation(&self.allocations, source.id), source.offset_bytes, bytes)
    }

    fn allocations(&self) -> usize {
        self.allocations.len()
    }

    fn free(&mut self, buffer: Buffer) -> Result<()> {
        self.graphs.check_unused(buffer)?;
        self.allocations[buffer.id] = None;
        Ok(())
    }

    fn free_matrix(&mut self, matrix: Matrix) {
        self.allocations[matrix.id] = None;
    }

    fn prepare(&mut self, commands: &[Command]) -> Result<()> {
        commands.iter().try_for_each(launch::check)?;
        let launches = fusion::launches_either_way(commands, &self.plan);
        for which in 0..self.workspace.len() {
            let needed =
                launches.iter().map(|launch| launch.workspace_bytes[which]).max().unwrap_or(0);
            if needed
                > self.workspace[which]
                    .map_or(0, |held| allocation(&self.allocations, held.id).bytes)
            {
                let buffer = self.allocate(needed)?;
                self.upload(buffer, &vec![0; needed])?;
                self.workspace[which] = Some(buffer);
            }
        }
        self.load_kernels(launches.iter().map(|launch| launch.kernel))
    }

    fn run(&mut self, commands: &[Command]) -> Result<()> {
        self.submit_all(commands)
    }

    fn time(&mut self, commands: &[Command]) -> Result<Vec<Duration>> {
        let events = (0..=commands.len()).map(|_| self.queue.event());
        let events = events.collect::<Result<Vec<_>>>()?;
        events[0].record()?;
        for (command, event) in commands.iter().zip(&events[1..]) {
            self.submit_all(&[*command]).and_then(|()| event.record())?;
        }
        events.windows(2).map(|pair| pair[1].since(&pair[0])).collect()
    }

    fn capture(&mut self, commands: &[Command]) -> Result<Graph> {
        let launches = fusion::launches(commands, &self.plan);
        let submit = |(_, launch): &(Command, Launch)| self.submit(launch, self.overlap);
        let executable = self.queue.capture(|| launches.iter().try_for_each(submit))?;
        Ok(self.graphs.insert(executable, self.allocations()))
    }

    fn destroy(&mut self, graph: Graph) {
        self.graphs.remove(graph);
    }

    fn self_test(&mut self, with_graph: bool) -> Result<()> {
        self_test::run(self, with_graph)
    }

    fn launch(&mut self, graph: &Graph) -> Result<()> {
        self.graphs.get(graph).launch()
    }
}
