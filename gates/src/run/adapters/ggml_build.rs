//! Whether a running llama.cpp was built with graphs.
//!
//! Its server does not say: `/props` has no such field, and its log lists `USE_GRAPHS` for CUDA
//! builds alone. But its CUDA and HIP back end holds the name of each variable that it reads, and
//! it reads the one that turns graphs off only if they were compiled in.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::PathBuf;

use crate::system::process::Member;

const IN_EVERY_BUILD: &str = "GGML_CUDA_ENABLE_UNIFIED_MEMORY";
pub const DISABLE_GRAPHS: &str = "GGML_CUDA_DISABLE_GRAPHS";
const CHUNK_BYTES: u64 = 1 << 20;

/// Returns true only if these processes have loaded that back end, and it has no graphs.
pub fn lacks_graphs(processes: &[Member]) -> bool {
    none_has_graphs(processes.iter().flat_map(|process| code_files(process.pid)))
}

/// Returns the program, which holds the back end in a static build, and its ggml libraries.
fn code_files(pid: u32) -> BTreeSet<PathBuf> {
    let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap_or_default();
    let paths = maps.lines().filter_map(|line| Some(&line[line.find('/')?..]));
    let libraries = paths.filter(|path| path.contains("/libggml")).map(PathBuf::from);
    libraries.chain([format!("/proc/{pid}/exe").into()]).collect()
}

fn none_has_graphs(files: impl Iterator<Item = PathBuf>) -> bool {
    let names = [IN_EVERY_BUILD, DISABLE_GRAPHS];
    let found = Vec::from_iter(files.filter_map(|path| holds(File::open(path).ok()?, names).ok()));
    found.contains(&[true, false]) && !found.contains(&[true, true])
}

/// A back end with code for many GPUs is too large to read whole.
fn holds(mut file: File, names: [&str; 2]) -> io::Result<[bool; 2]> {
    let overlap = names[0].len().max(names[1].len());
    let mut found = [false; 2];
    let mut bytes = Vec::new();
    while found != [true; 2] && (&mut file).take(CHUNK_BYTES).read_to_end(&mut bytes)? > 0 {
        for (found, name) in found.iter_mut().zip(names) {
            *found |= memchr::memmem::find(&bytes, name.as_bytes()).is_some();
        }
        bytes.drain(..bytes.len().saturating_sub(overlap));
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_gpu_back_end_that_never_reads_the_switch_lacks_graphs() {
        let lacks = |names: &[&str]| {
            let file = tempfile::NamedTempFile::new().unwrap();
            // The first name lies across two chunks.
            fs::write(&file, "\0".repeat(CHUNK_BYTES as usize - 9) + &names.join("\0")).unwrap();
            none_has_graphs([file.path().into(), "/missing".into()].into_iter())
        };
        assert!(lacks(&[IN_EVERY_BUILD]));
        assert!(!lacks(&[DISABLE_GRAPHS, IN_EVERY_BUILD]));
        assert!(!lacks(&["a build for the CPU or for Vulkan"]));
    }
}
