//! Files, processes, programs and the terminal.

pub mod files;
pub mod process;
pub mod programs;
pub mod progress;
pub mod streams;
pub mod terminal;
pub mod version;
