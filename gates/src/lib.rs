//! The Proofmark verifier. Its interface is the `proofmark` command line.
//!
//! A `spec` compiles to a `plan`. The `lab` runs the plan's trials through a `session` with the
//! engine, and records `evidence`. The `rules` and `verdict` judge that evidence with no IO, and a
//! `receipt` binds the result. `accept` then times the qualified engines on leased `hardware`,
//! other engines through `adapters`. The `verbs` put these together.

// Its `println!` drops colour for a pipe or `NO_COLOR`, and does not panic when a reader has gone.
#[macro_use(eprintln, print, println)]
extern crate anstream;

mod accept;
mod adapters;
mod builds;
mod cli;
mod clocks;
mod command;
mod doctor;
mod evidence;
mod files;
mod gather;
mod git;
mod hardware;
mod hunt;
mod lab;
mod measure;
mod metrics;
mod mutate;
#[cfg(feature = "parsers")]
#[doc(hidden)]
pub mod parsers;
mod plan;
mod process;
mod programs;
mod progress;
mod project;
mod receipt;
mod red;
mod report;
mod review;
mod rules;
mod scratch;
mod session;
mod shell;
mod spec;
mod statistics;
mod table;
mod timeline;
mod trace;
mod verbs;
mod verdict;
mod workload;

pub use cli::main;
