//! The Proofmark inference engine. Its interface is the `proofmark-engine` command line.
//!
//! A request comes in through `cli`, as part of a `job` or from a client of `serve`. `request`
//! checks it and turns it into a sequence. `engine` then repeats one step until the sequence ends:
//!
//! 1. The `scheduler` gives each sequence a slot and cache blocks, and fills a `batch` with rows.
//! 2. The `runner` uploads the batch. It asks the `model` for its list of `ops`, and has a
//!    `backend` run that list or replay its graph. The last operations pick a token for each
//!    sequence, greedily or as the `sampler` defines. A `logits_processor` chooses again for a
//!    request that has penalties or a `grammar`.
//! 3. `engine` appends each token to its sequence, and hands back the sequences that have ended.
//!
//! Before any of that, `settings` resolves the flags and `checkpoint` opens the model's files.
//! `tools` holds what serves no request: the tuner, the survey of kernels, and the probe that runs
//! one operation.
//!
//! `docs/architecture.md` has the code map, and the order in which modules may import each other.

// Its `eprintln!` drops colour for a pipe or `NO_COLOR`, and does not panic when a reader has gone.
#[macro_use(eprintln)]
extern crate anstream;

mod backend;
mod batch;
mod checkpoint;
mod cli;
mod engine;
mod files;
mod grammar;
mod job;
mod logits_processor;
mod model;
mod ops;
#[cfg(feature = "parsers")]
#[doc(hidden)]
pub mod parsers;
mod progress;
mod request;
mod runner;
mod sampler;
mod scheduler;
mod serve;
mod settings;
mod tools;
mod vendor;

pub use cli::main;

type Result<T> = std::result::Result<T, proofmark_protocol::Problem>;

/// Property tests try the same cases on every run.
#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
