//! `proofmark-engine protocol`.

use proofmark_protocol::{Command, Problem, Reply, input};

use super::print_json;
use crate::Result;
use crate::engine::Engine;
use crate::settings::Options;
use crate::tools::probe;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    options: Options,
    /// Accepted for symmetry: the protocol is always JSON
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    converse(&arguments.options).inspect_err(|problem| {
        // If the peer has gone, the message on standard error is all that can be said.
        let _ = print_json(&Reply::Error(problem.clone()));
    })
}

fn converse(options: &Options) -> Result<()> {
    let mut engine = Engine::start(options)?.0;
    print_json(&Reply::Hello(engine.hello.clone()))?;
    for line in input::lines(std::io::stdin().lock()) {
        let bad = |why: String| Problem::bad_input(format!("bad protocol command: {why}"));
        let line = line.map_err(|error| bad(error.to_string()))?;
        let reply = match serde_json::from_slice(&line).map_err(|error| bad(error.to_string()))? {
            Command::Run(job) => {
                Reply::Done(engine.run(job, false, &mut |reply| print_json(&reply))?)
            }
            Command::Logits(job) => {
                Reply::Done(engine.run(job, true, &mut |reply| print_json(&reply))?)
            }
            Command::Taps(job) => {
                Reply::Done(engine.run_tapped(job, &mut |reply| print_json(&reply))?)
            }
            Command::Op(call) => Reply::Op(probe::run(engine.runner.backend.as_mut(), &call)?),
            Command::Tilings => Reply::Tilings(probe::tilings(&engine.runner)?),
            Command::Excerpt(excerpt) => {
                Reply::Excerpt(probe::excerpt(engine.runner.backend.as_mut(), &excerpt)?)
            }
            _ => return Err(bad("this engine does not know it".into())),
        };
        print_json(&reply)?;
    }
    Ok(())
}
