//! The `proofmark-engine` command line.

mod devices;
mod generate;
mod kernels;
mod profile;
mod protocol;
mod serve;
mod tune;

use std::io::Write;
use std::process::ExitCode;

use clap::builder::styling::AnsiColor;
use clap::{CommandFactory, Parser};
use proofmark_protocol::Problem;
use serde::Serialize;

use crate::Result;

const NAME: &str = "proofmark-engine";

/// An LLM inference engine for ROCm, CUDA and the CPU
#[derive(Parser)]
#[command(name = NAME)]
#[command(version = concat!(env!("CARGO_PKG_VERSION"), " (build ", env!("PROOFMARK_BUILD"), ")"))]
#[command(
    after_help = "Exit codes: 0 done, 1 failed, 2 bad usage or input, 3 something is absent."
)]
enum Verb {
    /// Complete a prompt, or a file of requests
    Generate(generate::Arguments),
    /// Answer OpenAI's completion and chat requests over HTTP
    Serve(serve::Arguments),
    /// List this machine's back ends and kernel compilers
    Devices(devices::Arguments),
    /// Compile every GPU kernel for an architecture, and show what it uses. Needs no GPU
    Kernels(kernels::Arguments),
    /// Run requests as `generate` does, eagerly, and show the time that each kernel took
    Profile(generate::Arguments),
    /// Speak the verifier's JSON-lines protocol on standard input and output
    Protocol(protocol::Arguments),
    /// Time the tilings of a model's matrix products on this GPU, and keep the fastest in the plan
    Tune(tune::Arguments),
    /// Print the completion script for a shell
    Completions {
        shell: clap_complete::Shell,
        /// Print it as JSON
        #[arg(long)]
        json: bool,
    },
}

/// Runs the command line of this process.
pub fn main() -> ExitCode {
    let outcome = match Verb::parse() {
        Verb::Generate(arguments) => generate::run(arguments),
        Verb::Serve(arguments) => serve::run(arguments),
        Verb::Devices(arguments) => devices::run(&arguments),
        Verb::Completions { shell, json } => completions(shell, json),
        Verb::Kernels(arguments) => kernels::run(&arguments),
        Verb::Profile(arguments) => profile::run(arguments),
        Verb::Protocol(arguments) => protocol::run(&arguments),
        Verb::Tune(arguments) => tune::run(&arguments),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(problem) => {
            let red = AnsiColor::Red.on_default().bold();
            eprintln!("{red}error:{red:#} {problem}");
            ExitCode::from(problem.exit_code())
        }
    }
}

fn completions(shell: clap_complete::Shell, json: bool) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Verb::command(), NAME, &mut script);
    let script = String::from_utf8_lossy(&script);
    if json {
        print_json(&serde_json::json!({ "script": script }))
    } else {
        print_line(script.trim_end())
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
