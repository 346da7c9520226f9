//! The `proofmark` command line, with one module for each verb.

mod accept;
mod bench;
mod bundle;
mod clocks;
mod conform;
mod doctor;
mod explain;
mod first_run;
mod gate;
mod init;
mod mutate;
mod new;
mod oracle;
mod output;
mod red;
mod rehash;
mod report;
mod sweep;
mod targets;
mod trace;
mod verify;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use proofmark_protocol::{Problem, exit};

use self::output::Format;
use crate::evidence::Status;
use crate::run::adapters;
use crate::system::{streams, terminal};

const NAME: &str = "proofmark";

/// Decides what may be claimed about an inference engine
#[derive(Parser)]
#[command(name = NAME)]
#[command(version = concat!(env!("CARGO_PKG_VERSION"), " (build ", env!("PROOFMARK_BUILD"), ")"))]
#[command(after_help = "Exit codes: 0 pass, 1 fail, 2 bad usage or input, 3 pending or locked.")]
struct Cli {
    #[command(subcommand)]
    verb: Verb,
    /// Print the result as JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Verb {
    /// Run specs through their checks, red-before records and mutants, up to a receipt
    Gate(gate::Arguments),
    /// Name the first layer and part at which an engine goes wrong
    Explain(explain::Arguments),
    /// Run a claim's check on the commit before its fix, and record that it fails
    Red(red::Arguments),
    /// Run mutants against the checks, and show the kill matrix
    Mutate(mutate::Arguments),
    /// Generate cases, have transformers answer them, and judge an engine on them
    Sweep(sweep::Arguments),
    /// Write a spec for a model, some prompts and an engine, and capture its pin
    New(Box<crate::scaffold::Options>),
    /// Write the hashes of a spec's model files anew
    Rehash(rehash::Arguments),
    /// Check that a program speaks the protocol, and say what is wrong
    Conform(crate::conform::Options),
    /// Write starter specs into the working directory: for the installed engine, and for your own code
    Init,
    /// Say what this machine has, which specs it can run, and how to get what is missing
    Doctor,
    /// Tune, gate and time one spec on this machine, and pack the results into one file to send
    FirstRun(crate::first_run::Options),
    /// Measure a same-binary A/B that a receipt has unlocked
    Bench(bench::Arguments),
    /// Qualify and time a spec's engines under a lease, and give a verdict with its evidence
    Accept(accept::Arguments),
    /// Capture, calibrate or ratify a spec's oracle pins
    Oracle(oracle::Arguments),
    /// Recompute a receipt or a verdict from its evidence folder
    Verify(verify::Arguments),
    /// Write an evidence folder up as one HTML page
    Report(report::Arguments),
    /// Check a rocprofv3 trace for completeness, then attribute its time
    Trace(trace::Arguments),
    /// Average a file of clock samples over its generate intervals
    Clocks(clocks::Arguments),
    /// Speak the protocol on behalf of an HTTP server. Specs start this themselves
    #[command(hide = true)]
    Adapter(adapters::Arguments),
    /// Pack the verifier, engines, specs and pins for a host without Rust or git
    Bundle(bundle::Arguments),
    /// Print the completion script for a shell
    Completions { shell: clap_complete::Shell },
}

/// Runs the command line of this process.
pub fn main() -> ExitCode {
    let code = match Cli::try_parse() {
        Ok(cli) => run(cli),
        Err(usage) => {
            let stream = if usage.use_stderr() { "standard error" } else { "standard output" };
            streams::note(stream, usage.print());
            if usage.use_stderr() { exit::BAD_INPUT } else { exit::PASS }
        }
    };
    let Some(failure) = streams::failure() else { return code.into() };
    eprintln!("{} {failure}", terminal::painted("error:"));
    ExitCode::from(if code == exit::PASS { exit::BAD_INPUT } else { code })
}

/// Returns the exit code.
fn run(Cli { verb, json }: Cli) -> u8 {
    let format = Format { json };
    let outcome = match verb {
        Verb::Gate(arguments) => gate::run(&arguments, format),
        Verb::Explain(arguments) => explain::run(&arguments, format),
        Verb::Red(arguments) => red::run(&arguments, format),
        Verb::Mutate(arguments) => mutate::run(&arguments, format),
        Verb::Sweep(arguments) => sweep::run(&arguments, format),
        Verb::New(options) => new::run(&options, format),
        Verb::Rehash(arguments) => rehash::run(&arguments, format),
        Verb::Conform(options) => conform::run(&options, format),
        Verb::Init => init::run(format),
        Verb::Doctor => doctor::run(format),
        Verb::FirstRun(options) => first_run::run(&options, format),
        Verb::Completions { shell } => completions(shell, format),
        Verb::Bench(arguments) => bench::run(&arguments, format),
        Verb::Oracle(arguments) => oracle::run(&arguments, format),
        Verb::Verify(arguments) => verify::run(&arguments, format),
        Verb::Accept(arguments) => accept::run(&arguments, format),
        Verb::Report(arguments) => report::run(&arguments, format),
        Verb::Trace(arguments) => trace::run(&arguments, format),
        Verb::Clocks(arguments) => clocks::run(&arguments, format),
        Verb::Adapter(arguments) => {
            adapters::run(&arguments).map(|()| Status::Pass).map_err(Into::into)
        }
        Verb::Bundle(arguments) => bundle::run(&arguments, format),
    };
    match outcome {
        Ok(status) => status.exit_code(),
        Err(error) => {
            let code = error.downcast_ref().map_or(exit::BAD_INPUT, Problem::exit_code);
            eprintln!("{} {error:#}", terminal::painted("error:"));
            if json {
                println!(
                    "{}",
                    serde_json::json!({ "error": format!("{error:#}"), "exit_code": code })
                );
            }
            code
        }
    }
}

fn completions(shell: clap_complete::Shell, format: Format) -> anyhow::Result<Status> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), NAME, &mut script);
    let script = String::from_utf8(script)?;
    format.print(&serde_json::json!({ "script": script }), |_| print!("{script}"))?;
    Ok(Status::Pass)
}
