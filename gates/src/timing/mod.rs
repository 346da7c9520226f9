//! Times engines that have passed their gate, and reads traces and clock files.

pub mod accept;
mod attempts;
pub mod bench;
pub mod clock_file;
pub mod trace;
