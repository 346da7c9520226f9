//! The Proofmark verifier. Its interface is the `proofmark` command line.
//!
//! A `spec` compiles to a `plan`. Its trials are `run`, and what they show is `evidence`. The
//! `judge` turns evidence into verdicts and a receipt, with no IO. A receipt unlocks `timing`.
//! `docs/architecture.md` has the code map, and the order in which modules may import each other.

// Its `println!` drops colour for a pipe or `NO_COLOR`, and does not panic when a reader has gone.
#[macro_use(eprintln, print, println)]
extern crate anstream;

mod cli;
mod doctor;
mod evidence;
mod hardware;
mod judge;
mod messages;
mod mutate;
#[cfg(feature = "parsers")]
#[doc(hidden)]
pub mod parsers;
mod plan;
mod project;
mod report;
mod run;
mod spec;
mod system;
mod timing;

pub use cli::main;
