//! Turns evidence into verdicts. Nothing here can reach a file, a process or a clock, so `verify`
//! gives the same answer on any machine.

pub mod acceptance;
pub mod clocks;
pub mod diagnosis;
pub mod errors;
#[cfg(test)]
pub mod fixtures;
pub mod layers;
pub mod metrics;
pub mod receipt;
pub mod red;
pub mod review;
pub mod rules;
pub mod statistics;
pub mod unproven;
pub mod verdict;
pub mod wording;
