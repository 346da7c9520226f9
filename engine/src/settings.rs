//! The flags that configure an engine, and their resolved values.

use std::fmt;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::str::FromStr;

use clap::{Args, ValueEnum};
use proofmark_protocol::op::BLOCK_TOKENS;
use proofmark_protocol::{Problem, Settings};

use crate::Result;
use crate::checkpoint::Family;
use crate::vendor::Vendor;

#[derive(Args, Clone, Debug)]
pub struct Options {
    /// A Hugging Face model folder, a GGUF file or a hub id
    #[arg(long)]
    pub model: String,
    /// A tokenizer.json to use in place of the model's own
    #[arg(long, value_name = "FILE")]
    pub tokenizer: Option<PathBuf>,
    /// The hub branch, tag or commit
    #[arg(long, default_value = "main")]
    pub revision: String,
    /// `auto` takes HIP, then CUDA, then the CPU
    #[arg(long, default_value = "auto")]
    pub backend: BackendChoice,
    /// Which GPU
    #[arg(long, default_value_t = 0)]
    pub device: u16,
    /// Replay decode steps from captured graphs
    #[arg(long, default_value = "auto")]
    pub graph: Switch,
    /// Let `--graph auto` use graphs here too, such as gfx1151 or gfx1151:qwen3
    #[arg(long, value_name = "ARCH[:FAMILY]", value_delimiter = ',')]
    pub graph_allow: Vec<Allowance>,
    /// The tilings of a GPU's matrix products: `auto` for those that were tuned, `none`, a file, or `random:SEED` for tests
    #[arg(long, default_value = "auto")]
    pub plan: String,
    /// Start each kernel while the one before it ends. `auto` does on NVIDIA sm_90 and later
    #[arg(long, default_value = "auto")]
    pub overlap: Switch,
    /// `auto` follows the precision
    #[arg(long, default_value = "auto")]
    pub kv_dtype: KvChoice,
    /// `bf16` rounds matrix operands; `f32` rounds nothing, and needs the CPU
    #[arg(long, default_value = "bf16")]
    pub precision: Dtype,
    /// Where tokens are drawn. `host` reads back the logits of each step that samples
    #[arg(long, default_value = "device")]
    pub sampler: Sampler,
    /// CPU threads [default: all cores]
    #[arg(long)]
    pub threads: Option<NonZeroUsize>,
    /// `auto` takes AVX-512, with BF16 on AMD, or else AVX2 with FMA, where the processor has them
    #[arg(long, default_value = "auto")]
    pub cpu_kernels: CpuKernels,
    /// `portable` gives any NVIDIA GPU the kernels and the launch plan of sm_80
    #[arg(long, default_value = "auto")]
    pub gpu_kernels: GpuKernels,
    /// The most requests that can be live at once [default: 32, or the concurrency if larger]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub slots: Option<u16>,
    /// Tokens in the KV cache, shared by all requests [default: 8192, but on a GPU, `serve` and
    /// `generate` take what the model's context needs and the free memory allows]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=MOST_KV_TOKENS as i64))]
    pub kv_tokens: Option<u32>,
    /// Reuse what earlier prompts computed, which changes no bit. `auto` does in `serve`
    #[arg(long, default_value = "auto")]
    pub prefix_cache: Switch,
    /// Prompts are split at multiples of this many tokens [default: 2048 on NVIDIA sm_90, or 512]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..=8192))]
    pub prefill_chunk: Option<u16>,
    /// Without `kv_tokens`, a GPU's cache is sized for this many whole contexts.
    #[arg(skip)]
    pub contexts: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum BackendChoice {
    Auto,
    Cpu,
    Hip,
    Cuda,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Switch {
    Auto,
    On,
    Off,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum KvChoice {
    Auto,
    Bf16,
    Fp8,
    F32,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Dtype {
    Bf16,
    F32,
    /// E4M3, which only a cache can have.
    #[value(skip)]
    Fp8,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Sampler {
    Device,
    Host,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum CpuKernels {
    Auto,
    Avx2,
    Avx512,
    Avx512Bf16,
    Portable,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum GpuKernels {
    Auto,
    Portable,
}

impl Dtype {
    pub fn bytes(self) -> usize {
        match self {
            Self::Fp8 => 1,
            Self::Bf16 => 2,
            Self::F32 => 4,
        }
    }
}

/// One value of `--graph-allow`: `ARCH`, or `ARCH:FAMILY`.
#[derive(Clone, Debug)]
pub struct Allowance {
    pub architecture: String,
    pub family: Option<Family>,
}

impl FromStr for Allowance {
    type Err = String;

    fn from_str(text: &str) -> std::result::Result<Self, String> {
        let (architecture, family) =
            text.split_once(':').map_or((text, None), |(a, f)| (a, Some(f)));
        Vendor::of(architecture).map_err(|why| why.message)?;
        let unknown = |_| "the model family must be llama, qwen3 or qwen3.5";
        let family =
            family.map(|name| Family::from_str(name, false).map_err(unknown)).transpose()?;
        Ok(Self { architecture: architecture.into(), family })
    }
}

impl fmt::Display for Allowance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.architecture)?;
        self.family.map_or(Ok(()), |family| write!(f, ":{}", spelling(family)))
    }
}

/// The sizes that bound every queue and buffer.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub slots: usize,
    pub blocks: usize,
    pub prefill_chunk: usize,
    pub prefix_cache: bool,
}

impl Limits {
    /// How many recurrent states the prefix cache keeps, for a model that has any.
    pub fn snapshots(&self) -> usize {
        if self.prefix_cache { self.slots + 1 } else { 0 }
    }

    pub fn kv_tokens(&self) -> usize {
        self.blocks * BLOCK_TOKENS
    }
}

pub const DEFAULT_SLOTS: u16 = 32;
const DEFAULT_KV_TOKENS: u32 = 8192;
pub const MOST_KV_TOKENS: usize = 1 << 24;

/// A longer pass is quicker for each row, but a running stream waits for all of it.
pub fn default_prefill_chunk(architecture: &str) -> usize {
    if architecture == "sm_90" { 2048 } else { 512 }
}

impl Options {
    pub fn limits(&self, architecture: &str) -> Limits {
        Limits {
            slots: self.slots.unwrap_or(DEFAULT_SLOTS).into(),
            blocks: (self.kv_tokens.unwrap_or(DEFAULT_KV_TOKENS) as usize).div_ceil(BLOCK_TOKENS),
            prefix_cache: self.prefix_cache == Switch::On,
            prefill_chunk: self
                .prefill_chunk
                .map_or(default_prefill_chunk(architecture), usize::from),
        }
    }

    pub fn kv_dtype(&self) -> Result<Dtype> {
        match (self.kv_dtype, self.precision) {
            (KvChoice::Bf16 | KvChoice::Fp8, Dtype::F32) => Err(Problem::bad_input(format!(
                "--precision f32 rounds nothing, so it cannot have --kv-dtype {}",
                spelling(self.kv_dtype)
            ))),
            (KvChoice::Fp8, _) => Ok(Dtype::Fp8),
            (KvChoice::Auto, precision) => Ok(precision),
            (KvChoice::Bf16, _) => Ok(Dtype::Bf16),
            (KvChoice::F32, _) => Ok(Dtype::F32),
        }
    }
}

/// How a choice is spelled on the command line.
pub fn spelling(choice: impl ValueEnum) -> String {
    choice.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

pub fn settings<const N: usize>(pairs: [(&str, String); N]) -> Settings {
    pairs.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
}
