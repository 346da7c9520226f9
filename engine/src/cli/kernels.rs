//! `proofmark-engine kernels`.

use std::path::PathBuf;

use proofmark_protocol::Problem;
use proofmark_protocol::op::BLOCK_TOKENS;

use super::{print_json, print_line};
use crate::Result;
use crate::checkpoint::Checkpoint;
use crate::settings::{Limits, default_prefill_chunk};
use crate::tools::survey::survey;

#[derive(clap::Args)]
pub struct Arguments {
    /// Such as gfx1100, gfx1151, gfx1200 or sm_90
    #[arg(long)]
    arch: String,
    /// The model whose shapes to compile for [default: the shapes of Qwen3-4B]
    #[arg(long)]
    model: Option<String>,
    /// Also write each code object into this folder, named after its kernel
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Print a JSON line for each kernel
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let checkpoint = match &arguments.model {
        Some(model) => Checkpoint::open(model, "main")?,
        None => Checkpoint::qwen3_4b_shape(),
    };
    // These limits are large enough that every tile shape is in use.
    let prefill_chunk = default_prefill_chunk(&arguments.arch);
    let limits =
        Limits { slots: 64, blocks: 1024 / BLOCK_TOKENS, prefill_chunk, prefix_cache: false };
    let kernels = survey(&arguments.arch, &checkpoint, limits)?;
    if let Some(folder) = &arguments.out {
        let write = || {
            kernels
                .iter()
                .try_for_each(|kernel| std::fs::write(folder.join(&kernel.name), &kernel.code))
        };
        (std::fs::create_dir_all(folder).and_then(|()| write())).map_err(|why| {
            Problem::bad_input(format!("cannot write to {}: {why}", folder.display()))
        })?;
    }
    if arguments.json {
        return kernels.iter().try_for_each(print_json);
    }
    print_line("registers  spills  scratch  shared  kernel")?;
    kernels.iter().try_for_each(|k| {
        print_line(&format!(
            "{:9}  {:6}  {:7}  {:6}  {}",
            k.registers, k.spills, k.scratch_bytes, k.shared_bytes, k.name
        ))
    })
}
