//! What a compiled kernel uses, as each vendor's compiler reports it.

use serde::{Deserialize, Serialize};

use super::compiler::Compiled;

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
    /// Only AMD's code objects state the offset and size of each argument.
    #[serde(skip)]
    pub arguments: Option<Vec<(usize, usize)>>,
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

/// Reads the usage from the code object's `NT_AMDGPU_METADATA` note.
pub fn amd(name: String, code: &[u8]) -> Option<Usage> {
    // The note's type and name. Its content, in MessagePack, follows.
    const NOTE: &[u8] = b"\x20\0\0\0AMDGPU\0\0";
    let start = code.windows(NOTE.len()).position(|window| window == NOTE)? + NOTE.len();
    let metadata: Metadata = rmp_serde::from_slice(&code[start..]).ok()?;
    let kernel = metadata.kernels.first()?;
    let explicit = kernel.arguments.iter().filter(|argument| !argument.kind.starts_with("hidden_"));
    Some(Usage {
        name,
        registers: kernel.vector_registers,
        spills: kernel.vector_spills + kernel.scalar_spills,
        scratch_bytes: kernel.scratch_bytes,
        shared_bytes: kernel.shared_bytes,
        code: code.to_vec(),
        arguments: Some(explicit.map(|argument| (argument.offset, argument.size)).collect()),
    })
}

/// Reads the usage from the assembler's report, where each figure comes before its unit.
pub fn nvidia(name: String, compiled: &Compiled) -> Option<Usage> {
    let before =
        |unit: &str| compiled.log.split_once(unit)?.0.split_whitespace().last()?.parse().ok();
    Some(Usage {
        name,
        registers: before(" registers")?,
        spills: before(" bytes spill stores")?,
        scratch_bytes: before(" bytes stack frame")?,
        shared_bytes: before(" bytes smem").unwrap_or(0),
        code: compiled.code.clone(),
        arguments: None,
    })
}
