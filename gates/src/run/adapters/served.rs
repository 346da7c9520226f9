//! Starts a `proofmark-engine` server, which takes the protocol's flags and gives its own handshake.

use std::process::{Command, Stdio};

use proofmark_protocol::{Hello, Problem, Reply, capability};

use super::Arguments;
use super::server::Server;

pub fn start(arguments: &Arguments) -> Result<(Server, Hello), Problem> {
    let engine = |verb: &str| {
        let mut command = Command::new(&arguments.server[0]);
        command
            .args(&arguments.server[1..])
            .arg(verb)
            .args(&arguments.flags)
            .args(&arguments.own_flag);
        command.env_remove("PROOFMARK_API_KEY");
        command
    };
    let server = Server::start_usual(&mut engine("serve"))
        .map_err(|ending| explain(engine("protocol")).unwrap_or(ending))?;
    let mut hello: Hello = serde_json::from_value(server.json("/info", None)?)
        .map_err(|why| Problem::failed(format!("the server's /info is no handshake: {why}")))?;
    let over_http = [capability::TOKEN_STREAM, capability::SAMPLING, capability::SERVE];
    hello.capabilities.retain(|name| over_http.contains(&name.as_str()));
    Ok((server, hello))
}

/// An exit status does not say why a server did not start. The engine's handshake may.
fn explain(mut protocol: Command) -> Option<Problem> {
    let said = protocol.stdin(Stdio::null()).output().ok()?.stdout;
    match serde_json::from_slice(&said).ok()? {
        Reply::Error(problem) => Some(problem),
        Reply::Hello(hello) if !hello.capabilities.contains(capability::SERVE) => {
            Some(Problem::lacks(capability::SERVE, "its handshake does not list it"))
        }
        _ => None,
    }
}
