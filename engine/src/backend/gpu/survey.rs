//! Compiles every kernel that a model needs, with no device, and reads what each one uses.

use std::collections::BTreeMap;

use proofmark_protocol::{Problem, Seeded};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use super::compiler::{Compiled, Compiler};
use super::kernel::Kernel;
use super::launch::{self, Launch, PackSource};
use super::plan::Plan;
use super::vendor::Vendor;
use crate::Result;
use crate::backend::{Layout, Memory, Parts};
use crate::checkpoint::Checkpoint;
use crate::ops::{Buffer, Matrix};
use crate::resident::Resident;
use crate::settings::{Dtype, Limits};

#[derive(Serialize)]
pub struct Usage {
    pub name: String,
    pub registers: u64,
    /// Spilled registers on AMD, and spilled bytes on NVIDIA.
    pub spills: u64,
    pub scratch_bytes: u64,
    pub shared_bytes: u64,
    #[serde(skip)]
    pub code: Vec<u8>,
    /// On AMD: the offset and size of each argument in the code object.
    #[serde(skip)]
    arguments: Option<Vec<(usize, usize)>>,
}

/// Hands out handles, and holds nothing. It has a cache of this type.
struct NoMemory(Dtype);

const NOWHERE: Buffer = Buffer { id: 0, offset_bytes: 0 };

impl Memory for NoMemory {
    fn allocate(&mut self, _bytes: usize) -> Result<Buffer> {
        Ok(NOWHERE)
    }

    fn upload(&mut self, _target: Buffer, _bytes: &[u8]) -> Result<()> {
        Ok(())
    }

    fn load_matrix(&mut self, parts: Parts) -> Result<Matrix> {
        launch::check_width(parts.matrix(0).columns).map(|()| parts.matrix(0))
    }

    fn element(&self, layout: Layout) -> Dtype {
        super::element(layout, self.0)
    }
}

pub fn survey(architecture: &str, checkpoint: &Checkpoint, limits: Limits) -> Result<Vec<Usage>> {
    let compiler = Compiler::open(architecture)?;
    let mut commands = Vec::new();
    for kv_dtype in [Dtype::Bf16, Dtype::Fp8] {
        commands
            .extend(Resident::load(&mut NoMemory(kv_dtype), checkpoint, limits)?.repertoire(true));
    }
    commands.iter().try_for_each(launch::check)?;
    let sources = [PackSource::Seeded(Seeded::centred(0, "", 1.0)), PackSource::Rows(NOWHERE)];
    let packs = sources.map(|source| {
        launch::pack(Matrix { id: 0, rows: 1, columns: 32, quant: None }, 0..1, 0, 8, source)
    });
    let plan = Plan::shipped(architecture);
    let launches = commands.iter().map(|command| launch::of(command, &plan)).chain(packs);
    let launches: BTreeMap<Kernel, Launch> =
        launches.map(|launch| (launch.kernel, launch)).collect();
    let usage = |(kernel, launch): (&Kernel, &Launch)| {
        let compiled = compiler.compile(kernel)?;
        let usage = match compiler.vendor {
            Vendor::Hip => amd_usage(launch, &compiled),
            Vendor::Cuda => nvidia_usage(launch, &compiled),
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
    launches.par_iter().map(usage).collect()
}

/// The offset and size of each argument, naturally aligned.
fn passed(launch: &Launch) -> Vec<(usize, usize)> {
    let place = |end: &mut usize, size: usize| {
        *end = end.next_multiple_of(size) + size;
        Some((*end - size, size))
    };
    launch.arguments.iter().flatten().map(|argument| argument.bytes()).scan(0, place).collect()
}

#[derive(Deserialize)]
struct Metadata {
    #[serde(rename = "amdhsa.kernels")]
    kernels: Vec<KernelMetadata>,
}

#[derive(Deserialize)]
struct KernelMetadata {
    #[serde(rename = ".vgpr_count")]
    vector_registers: u64,
    #[serde(rename = ".vgpr_spill_count")]
    vector_spills: u64,
    #[serde(rename = ".sgpr_spill_count")]
    scalar_spills: u64,
    #[serde(rename = ".private_segment_fixed_size")]
    scratch_bytes: u64,
    #[serde(rename = ".group_segment_fixed_size")]
    shared_bytes: u64,
    #[serde(rename = ".args")]
    arguments: Vec<ArgumentMetadata>,
}

#[derive(Deserialize)]
struct ArgumentMetadata {
    #[serde(rename = ".offset")]
    offset: usize,
    #[serde(rename = ".size")]
    size: usize,
    #[serde(rename = ".value_kind")]
    kind: String,
}

/// From the code object's `NT_AMDGPU_METADATA` note.
fn amd_usage(launch: &Launch, compiled: &Compiled) -> Option<Usage> {
    // The note's type and name. Its content, in MessagePack, follows.
    const NOTE: &[u8] = b"\x20\0\0\0AMDGPU\0\0";
    let start = compiled.code.windows(NOTE.len()).position(|window| window == NOTE)? + NOTE.len();
    let metadata: Metadata = rmp_serde::from_slice(&compiled.code[start..]).ok()?;
    let kernel = metadata.kernels.first()?;
    let explicit = kernel.arguments.iter().filter(|argument| !argument.kind.starts_with("hidden_"));
    Some(Usage {
        name: launch.kernel.to_string(),
        registers: kernel.vector_registers,
        spills: kernel.vector_spills + kernel.scalar_spills,
        scratch_bytes: kernel.scratch_bytes,
        shared_bytes: kernel.shared_bytes,
        code: compiled.code.clone(),
        arguments: Some(explicit.map(|argument| (argument.offset, argument.size)).collect()),
    })
}

/// From the assembler's report, where each figure comes before its unit.
fn nvidia_usage(launch: &Launch, compiled: &Compiled) -> Option<Usage> {
    let before =
        |unit: &str| compiled.log.split_once(unit)?.0.split_whitespace().last()?.parse().ok();
    Some(Usage {
        name: launch.kernel.to_string(),
        registers: before(" registers")?,
        spills: before(" bytes spill stores")?,
        scratch_bytes: before(" bytes stack frame")?,
        shared_bytes: before(" bytes smem").unwrap_or(0),
        code: compiled.code.clone(),
        arguments: None,
    })
}
