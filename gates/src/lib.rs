//! The Proofmark verifier. Its interface is the `proofmark` command line.
//!
//! A `spec` compiles to a `plan`. Its trials are `run`, and what they show is `evidence`. The
//! `judge` turns evidence into verdicts and a receipt, with no IO. A receipt unlocks `timing`.
//! `docs/architecture.md` has the code map, and the order in which modules may import each other.

// These take the place of the standard macros, which panic when a write fails.
macro_rules! print {
    ($($words:tt)*) => { $crate::system::streams::out(format_args!($($words)*)) };
}
macro_rules! println {
    () => { print!("\n") };
    ($($words:tt)*) => { print!("{}\n", format_args!($($words)*)) };
}
macro_rules! eprint {
    ($($words:tt)*) => { $crate::system::streams::err(format_args!($($words)*)) };
}
macro_rules! eprintln {
    ($($words:tt)*) => { eprint!("{}\n", format_args!($($words)*)) };
}

mod cli;
mod conform;
mod doctor;
mod evidence;
mod explain;
mod first_run;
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
mod scaffold;
mod spec;
mod sweep;
mod system;
mod timing;

pub use cli::main;
