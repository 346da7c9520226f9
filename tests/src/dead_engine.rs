//! Keeps an engine that never did the work from being taken for one that did it wrongly.

use std::io::Write;

use proofmark_protocol::{Problem, exit};

use crate::Ran;

/// An answer is any output, or an error that the engine reports on purpose.
pub fn require_an_answer(ran: &Ran) {
    if let Some((_, rest)) = ran.stderr.split_once("unrecognized subcommand '") {
        lacks(rest.split('\'').next().unwrap_or_default(), "it has no such verb");
    }
    let has_crashed = matches!(ran.code, None | Some(101));
    let has_spoken = !ran.stdout.is_empty() || ran.stderr.contains("error: ");
    let has_started = !ran.stderr.contains("error: unexpected argument");
    assert!(!has_crashed && has_spoken && has_started, "the engine gave no answer: {ran:?}");
}

/// Ends the test in the way that tells a gate that the engine lacks a capability.
pub fn lacks(capability: &str, why: &str) -> ! {
    // The harness would keep what `eprintln!` prints.
    let line = format!("{}\n", Problem::lacks(capability, why));
    std::io::stderr().write_all(line.as_bytes()).unwrap();
    std::process::exit(exit::PENDING.into());
}
