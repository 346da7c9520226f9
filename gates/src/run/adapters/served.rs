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
    let mut serve = engine("serve");
    serve.args(protocol_defaults(engine("serve"), arguments.extras.model_defaults));
    let server = Server::start_usual(&mut serve)
        .map_err(|ending| explain(engine("protocol")).unwrap_or(ending))?;
    let mut hello: Hello = serde_json::from_value(server.json("/info", None)?)
        .map_err(|why| Problem::failed(format!("the server's /info is no handshake: {why}")))?;
    let over_http = [
        capability::TOKEN_STREAM,
        capability::SAMPLING,
        capability::SERVE,
        capability::PREFIX_CACHE,
        capability::REASONING,
    ];
    hello.capabilities.retain(|name| over_http.contains(&name.as_str()));
    Ok((server, hello))
}

/// Returns the flags that give a server the protocol's defaults, where the run names nothing else. An
/// engine that lacks one of these flags has that default already.
fn protocol_defaults(mut serve: Command, keeps_model_defaults: bool) -> Vec<&'static str> {
    let words = Vec::from_iter(serve.get_args().map(|word| word.to_string_lossy().into_owned()));
    let help =
        serve.arg("--help").stdin(Stdio::null()).output().map(|it| it.stdout).unwrap_or_default();
    let help = String::from_utf8_lossy(&help);
    let name = |word: &str| word.split('=').next().unwrap_or_default().to_owned();
    let is_open =
        |flag: &&str| help.contains(&name(flag)) && words.iter().all(|it| name(it) != name(flag));
    let sampling = (!keeps_model_defaults).then_some("--ignore-sampling-defaults");
    ["--prefix-cache=off", "--kv-tokens=8192"].into_iter().chain(sampling).filter(is_open).collect()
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
