//! Attaches to a server that is running already. Its handshake holds only what was seen of it.

use proofmark_protocol::{Device, Digest, Hello, ModelInfo, Problem, Site, VERSION, capability};

use super::dialect::items;
use super::server::Server;
use super::{Arguments, Kind};

pub fn attach(url: &str, arguments: &Arguments) -> Result<(Server, Hello), Problem> {
    let mut server = Server::attach(url, arguments.key_variable.clone())?;
    let version = match arguments.profile {
        Kind::Vllm => Some(("/version", "/version")),
        Kind::Sglang => Some(("/server_info", "/version")),
        Kind::LlamaCpp => Some(("/props", "/build_info")),
        Kind::Proofmark => Some(("/info", "/settings/version")),
        Kind::Openai => None,
    };
    let mut settings = proofmark_protocol::Settings::new();
    let mut capabilities = arguments.profile.capabilities();
    if let Some((route, field)) = version {
        server.move_to_the_root_of_its_api();
        let answer =
            server.json(route, None).map_err(|problem| Problem::absent(problem.message))?;
        let version = answer.pointer(field).and_then(|version| version.as_str());
        settings.extend(version.map(|version| ("version".into(), version.into())));
        let parts_thinking = items(&answer["capabilities"]).any(|it| it == capability::REASONING);
        capabilities.extend(parts_thinking.then(|| capability::REASONING.into()));
    }
    let name = format!("the server at {url}");
    let hello = Hello {
        protocol: VERSION,
        build: Digest::of(&name),
        engine: name.clone(),
        capabilities,
        settings,
        device: Device { site: Site::Physical, name, architecture: "unknown device".into() },
        model: ModelInfo {
            folder: Default::default(),
            files: Default::default(),
            revision: None,
            shape: Default::default(),
        },
    };
    Ok((server, hello))
}
