//! The `proofmark-engine` command line.

mod generate;
mod kernels;
mod profile;
mod protocol;
mod tune;

use std::io::Write;
use std::process::ExitCode;

use clap::Parser;
use proofmark_protocol::Problem;
use serde::Serialize;

use crate::Result;

/// An LLM inference engine for ROCm, CUDA and the CPU
#[derive(Parser)]
#[command(name = "proofmark-engine", version)]
#[command(long_version = concat!(env!("CARGO_PKG_VERSION"), " (build ", env!("PROOFMARK_BUILD"), ")"))]
enum Verb {
    /// Complete a prompt, or a file of requests
    Generate(generate::Arguments),
    /// Compile every GPU kernel for an architecture, and show what it uses. Needs no GPU
    Kernels(kernels::Arguments),
    /// Run requests as `generate` does, eagerly, and show the time that each kernel took
    Profile(generate::Arguments),
    /// Speak the verifier's JSON-lines protocol on standard input and output
    Protocol(protocol::Arguments),
    /// Time the tilings of a model's matrix products on this GPU, and keep the fastest in the plan
    Tune(tune::Arguments),
}

/// Runs the command line of this process.
pub fn main() -> ExitCode {
    let outcome = match Verb::parse() {
        Verb::Generate(arguments) => generate::run(arguments),
        Verb::Kernels(arguments) => kernels::run(&arguments),
        Verb::Profile(arguments) => profile::run(arguments),
        Verb::Protocol(arguments) => protocol::run(&arguments),
        Verb::Tune(arguments) => tune::run(&arguments),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(problem) => {
            eprintln!("error: {problem}");
            ExitCode::from(problem.exit_code())
        }
    }
}

fn print_line(line: &str) -> Result<()> {
    let mut stdout = std::io::stdout().lock();
    (writeln!(stdout, "{line}").and_then(|()| stdout.flush()))
        .map_err(|error| Problem::failed(format!("cannot write to standard output: {error}")))
}

fn print_json(value: &impl Serialize) -> Result<()> {
    print_line(&serde_json::to_string(value).map_err(|error| Problem::failed(error.to_string()))?)
}
