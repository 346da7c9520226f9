//! Compiles every kernel that a model needs, with no device, and reads what each one uses.

use std::collections::BTreeMap;

use proofmark_protocol::{Problem, Seeded};
use rayon::prelude::*;

use crate::backend::gpu;
use crate::backend::gpu::compiler::Compiler;
use crate::backend::gpu::fusion;
use crate::backend::gpu::kernel::Kernel;
use crate::backend::gpu::launch::{self, Launch, PackSource};
use crate::backend::gpu::launch_plan::LaunchPlan;
use crate::backend::gpu::usage::{self, Usage};
use crate::checkpoint::Checkpoint;
use crate::ops::Matrix;
use crate::runner::footprint::{DryRun, NOWHERE};
use crate::runner::resident::Resident;
use crate::settings::{Dtype, Limits};
use crate::vendor::Vendor;
use crate::{Result, progress};

pub fn survey(architecture: &str, checkpoint: &Checkpoint, limits: Limits) -> Result<Vec<Usage>> {
    let compiler = Compiler::open(architecture)?;
    let mut commands = Vec::new();
    for kv_dtype in [Dtype::Bf16, Dtype::Fp8] {
        let mut dry_run = DryRun::new(|layout| gpu::element(layout, kv_dtype));
        let mut resident = Resident::load(&mut dry_run, checkpoint, limits)?;
        resident.taps = Some(NOWHERE);
        commands.extend(resident.commands_to_prepare(true));
        dry_run.matrices.iter().try_for_each(|matrix| launch::check_width(matrix.columns))?;
    }
    commands.iter().try_for_each(launch::check)?;
    let sources = [PackSource::Seeded(Seeded::centred(0, "", 1.0)), PackSource::Rows(NOWHERE)];
    let packs = sources.map(|source| {
        launch::pack(Matrix { id: 0, rows: 1, columns: 32, quant: None }, 0..1, 0, 8, source)
    });
    let plan = LaunchPlan::shipped(architecture);
    let launches = fusion::launches_either_way(&commands, &plan).into_iter().chain(packs);
    let launches: BTreeMap<Kernel, Launch> =
        launches.map(|launch| (launch.kernel, launch)).collect();
    let usage = |(kernel, launch): (&Kernel, &Launch)| {
        let usage = match compiler.vendor {
            Vendor::Hip => usage::amd(kernel.to_string(), &compiler.cached(kernel)?),
            // NVRTC gives the usage in its log, which the cache does not keep.
            Vendor::Cuda => usage::nvidia(kernel.to_string(), &compiler.compile(kernel)?),
        };
        let usage = usage.ok_or_else(|| {
            Problem::failed(format!("the compiler did not say what {kernel} uses"))
        })?;
        match (&usage.arguments, passed(launch)) {
            (Some(taken), passed) if *taken != passed => Err(Problem::failed(format!(
                "{kernel} takes arguments at {taken:?}, and the engine passes {passed:?}"
            ))),
            _ => Ok(usage),
        }
    };
    let bar = progress::items("compiling kernels", launches.len());
    launches.par_iter().map(usage).inspect(|_| bar.inc(1)).collect()
}

/// The offset and size of each argument, naturally aligned.
fn passed(launch: &Launch) -> Vec<(usize, usize)> {
    let place = |end: &mut usize, size: usize| {
        *end = end.next_multiple_of(size) + size;
        Some((*end - size, size))
    };
    launch.arguments.iter().flatten().map(|argument| argument.bytes()).scan(0, place).collect()
}
