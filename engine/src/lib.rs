//! The Proofmark inference engine. Its interface is the `proofmark-engine` command line.
//!
//! A request goes from a `job` or from `serve` to `engine`, which repeats three things: the
//! `scheduler` prepares a `batch`, the `runner` has a `backend` execute the `model`'s `ops` on it,
//! and the picked tokens go back to the scheduler.

// Its `eprintln!` drops colour for a pipe or `NO_COLOR`, and does not panic when a reader has gone.
#[macro_use(eprintln)]
extern crate anstream;

mod admission;
mod backend;
mod batch;
mod cache;
mod checkpoint;
mod cli;
mod engine;
mod files;
mod footprint;
mod graphs;
mod inspect;
mod job;
mod kernel_times;
mod model;
mod ops;
#[cfg(feature = "parsers")]
#[doc(hidden)]
pub mod parsers;
mod probe;
mod progress;
mod request;
mod resident;
mod runner;
mod sampler;
mod scheduler;
mod serve;
mod settings;

pub use cli::main;

type Result<T> = std::result::Result<T, proofmark_protocol::Problem>;

/// Property tests try the same cases on every run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
