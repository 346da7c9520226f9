//! The Proofmark verifier. Its interface is the `proofmark` command line.
//!
//! A `spec` compiles to a `plan`. The `lab` runs the plan's trials through a `session` with the
//! engine, and records `evidence`. The `rules` and `verdict` judge that evidence with no IO, and a
//! `receipt` binds the result. The `verbs` put these together.

mod builds;
mod cli;
mod command;
mod evidence;
mod files;
mod git;
mod hunt;
mod lab;
mod measure;
mod mutate;
mod plan;
mod project;
mod receipt;
mod red;
mod review;
mod rules;
mod scratch;
mod session;
mod shell;
mod spec;
mod statistics;
mod table;
mod verbs;
mod verdict;
mod workload;

pub use cli::main;
