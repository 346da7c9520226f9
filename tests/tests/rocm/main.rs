//! Tests of the ROCm path, for the `specs/rocm-*.md` that name them.

mod bound;
mod compiled;
mod kernel_cache;
mod plan_limits;
mod plans;
mod simulated;

use std::io::Write;

use proofmark_tests::Ran;

/// Ends the run as pending if the engine found no ROCm library to load.
fn needs_rocm(ran: Ran) -> Ran {
    if ran.code == Some(3) && ran.stderr.contains("cannot load lib") {
        // Not through `eprintln!`, whose output the harness would keep.
        std::io::stderr().write_all(ran.stderr.as_bytes()).unwrap();
        std::process::exit(3);
    }
    ran
}
