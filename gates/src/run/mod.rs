//! Runs a plan's trials, and records what happens. Nothing here decides a verdict.

pub mod adapters;
mod cases;
mod command;
pub mod comparator_files;
pub mod gather;
pub mod lab;
mod launch;
pub mod layers;
mod log;
pub mod mutants;
pub mod pins;
pub mod placement;
mod preflight;
pub mod red;
pub mod session;
pub mod snapshot;
pub mod taps;
mod work;
