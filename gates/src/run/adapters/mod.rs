//! Starts an engine so that it speaks the protocol. For a server, a child process relays it.

mod cases;
mod comparator;
pub mod dialect;
mod relay;
mod served;
mod server;
mod setup;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::io::Write;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use proofmark_protocol::{Problem, ProblemKind, Reply, input};

pub use self::cases::CaseJob;
pub use self::comparator::is_model_file;
use self::dialect::Profile;
use self::setup::Product;
use crate::plan::{Adapter, Engine, Origin, Transport};
use crate::project::Project;
use crate::system::programs::locate;

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(long)]
    profile: Profile,
    /// One word of the server's command. Repeat it for each
    #[arg(long, required = true, allow_hyphen_values = true)]
    server: Vec<String>,
    #[arg(value_parser = ["protocol"])]
    verb: String,
    /// As for `proofmark-engine protocol`
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    flags: Vec<String>,
}

/// Returns the program that speaks the protocol for the engine. `built` is the project's binary.
pub fn command(project: &Project, engine: &Engine, built: &Path) -> Result<Command> {
    let mut words: Vec<OsString> = Vec::new();
    let mut environment = &BTreeMap::new();
    match engine.origin {
        Origin::Source => words.push(built.into()),
        Origin::Installed(comparator) => {
            words.push(locate(&project.root, &comparator.command[0]).into());
            words.extend(comparator.command[1..].iter().map(Into::into));
            environment = &comparator.environment;
        }
    }
    if engine.adapter == Adapter::Pytorch {
        words.push(proofmark_oracles::pytorch_baseline(&project.output().join("python"))?.into());
    }
    if engine.transport == Transport::Http {
        let profile = match engine.adapter {
            Adapter::Vllm => "vllm",
            Adapter::Sglang => "sglang",
            Adapter::LlamaCpp => "llama-cpp",
            Adapter::Proofmark | Adapter::Protocol | Adapter::Pytorch => "proofmark",
        };
        let relay =
            [std::env::current_exe()?.into(), "adapter".into(), "--profile".into(), profile.into()];
        let server = words.into_iter().flat_map(|word| ["--server".into(), word]);
        words = relay.into_iter().chain(server).collect();
    }
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).envs(environment);
    Ok(command)
}

/// `proofmark adapter`: the protocol on standard input and output, answered by a server.
pub fn run(arguments: &Arguments) -> Result<(), Problem> {
    converse(arguments).inspect_err(|problem| {
        // A failure goes out as an exit, so that the verifier shows the server's last words too.
        if problem.kind != ProblemKind::Failed {
            let _ = emit(&Reply::Error(problem.clone()));
        }
    })
}

fn converse(arguments: &Arguments) -> Result<(), Problem> {
    let (server, hello) = match arguments.profile {
        Profile::Proofmark => served::start(arguments)?,
        Profile::Vllm => comparator::start(Product::Vllm, arguments)?,
        Profile::Sglang => comparator::start(Product::Sglang, arguments)?,
        Profile::LlamaCpp => comparator::start(Product::LlamaCpp, arguments)?,
    };
    emit(&Reply::Hello(hello))?;
    let relay = relay::Relay { profile: arguments.profile, server: &server };
    for line in input::lines(std::io::stdin().lock()) {
        let line = line.map_err(|why| Problem::bad_input(why.to_string()))?;
        match serde_json::from_slice(&line) {
            Ok(proofmark_protocol::Command::Run(job)) => relay.run(&job)?,
            _ => match serde_json::from_slice(&line) {
                Ok(job) => cases::run(&server, &job)?,
                Err(_) => return Err(Problem::bad_input("this adapter answers only `run`")),
            },
        }
    }
    match server.stop()? {
        status if arguments.profile == Profile::Proofmark && !status.success() => {
            Err(Problem::failed(format!("the server did not drain: it ended with {status}")))
        }
        _ => Ok(()),
    }
}

fn emit(reply: &impl serde::Serialize) -> Result<(), Problem> {
    let line = serde_json::to_string(reply).expect("replies have string keys") + "\n";
    let mut out = std::io::stdout().lock();
    (out.write_all(line.as_bytes()).and_then(|()| out.flush()))
        .map_err(|why| Problem::failed(format!("cannot write to standard output: {why}")))
}
