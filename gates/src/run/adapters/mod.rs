//! Other engines, and servers, each made to speak the protocol by a child process of its own.

mod comparator;
pub mod dialect;
mod relay;
mod served;
mod server;
mod setup;

use std::io::Write;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use proofmark_protocol::{Problem, ProblemKind, Reply, input};

use self::dialect::Profile;
use self::setup::Product;
use crate::plan::{Adapter, Comparator};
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

/// It then takes the engine's own `protocol` arguments.
pub fn command(project: &Project, comparator: &Comparator) -> Result<Command> {
    let words = &comparator.command;
    let own = || {
        let mut command = Command::new(locate(&project.root, &words[0]));
        command.args(&words[1..]);
        command
    };
    let mut command = match comparator.adapter {
        Adapter::Vllm => relayed("vllm", words)?,
        Adapter::Sglang => relayed("sglang", words)?,
        Adapter::LlamaCpp => relayed("llama-cpp", words)?,
        Adapter::Protocol | Adapter::Proofmark => own(),
        Adapter::Pytorch => {
            let mut command = own();
            command.arg(proofmark_oracles::pytorch_baseline(&project.output().join("python"))?);
            command
        }
    };
    command.envs(&comparator.environment);
    Ok(command)
}

/// The same, for the project's own engine behind its server.
pub fn served(engine: &Path) -> Result<Command> {
    relayed("proofmark", &[engine.to_string_lossy().into()])
}

fn relayed(profile: &str, words: &[String]) -> Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["adapter", "--profile", profile]);
    command.args(words.iter().map(|word| format!("--server={word}")));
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
            _ => return Err(Problem::bad_input("this adapter answers only `run`")),
        }
    }
    match server.stop()? {
        status if arguments.profile == Profile::Proofmark && !status.success() => {
            Err(Problem::failed(format!("the server did not drain: it ended with {status}")))
        }
        _ => Ok(()),
    }
}

fn emit(reply: &Reply) -> Result<(), Problem> {
    let line = serde_json::to_string(reply).expect("replies have string keys") + "\n";
    let mut out = std::io::stdout().lock();
    (out.write_all(line.as_bytes()).and_then(|()| out.flush()))
        .map_err(|why| Problem::failed(format!("cannot write to standard output: {why}")))
}
