//! Starts a comparator's server, and makes a handshake of what it says about itself.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;

use clap::Parser;
use proofmark_protocol::{
    Device, Digest, Hello, ModelInfo, Problem, Settings, Shape, Site, VERSION, capability,
};

use super::Arguments;
use super::server::Server;
use super::setup::{Product, Wanted};
use crate::hardware::Unit;

type Result<T> = std::result::Result<T, Problem>;

pub fn start(profile: Product, arguments: &Arguments) -> Result<(Server, Hello)> {
    let Arguments { server: words, flags, .. } = arguments;
    let wanted =
        Wanted::try_parse_from(flags).map_err(|why| Problem::bad_input(why.to_string()))?;
    let unit = Unit::find(&wanted.backend, wanted.device)?;
    let mut model = wanted.model.clone();
    if profile == Product::LlamaCpp {
        model = only_gguf(&model)?;
    }
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).args(profile.flags(&model.to_string_lossy(), &wanted));
    let server = Server::start(command.envs(profile.environment()).envs(&unit.variables))?;
    hello(profile, &server, &wanted, &unit).map(|hello| (server, hello))
}

fn hello(profile: Product, server: &Server, wanted: &Wanted, unit: &Unit) -> Result<Hello> {
    let answers = profile.fact_routes().iter().map(|route| server.json(route, None));
    let answers = answers.collect::<Result<Vec<_>>>()?;
    let facts = profile.facts(&answers, |name| std::env::var_os(name).is_some());
    let facts = facts.ok_or_else(|| {
        Problem::failed("the server does not give its version, model and graph mode")
    })?;
    let graph = if facts.graphs { "on" } else { "off" };
    let texts = [("backend", &*wanted.backend), ("graph", graph), ("version", &facts.version)];
    let mut settings = Settings::from(texts.map(|(name, text)| (name.into(), text.into())));
    // No server reports its threads, and only llama.cpp takes a number.
    let threads = wanted.threads.filter(|_| profile == Product::LlamaCpp);
    for (name, size) in
        [("slots", facts.slots), ("kv-tokens", facts.kv_tokens), ("threads", threads)]
    {
        settings.extend(size.map(|size| (name.into(), size.to_string())));
    }
    let engine = format!("{} {}", profile.name(), facts.version);
    let (folder, files) = model_files(&facts.model);
    Ok(Hello {
        protocol: VERSION,
        build: Digest::of(&engine),
        engine,
        capabilities: BTreeSet::from_iter(
            (profile != Product::LlamaCpp).then(|| capability::TOKEN_STREAM.into()),
        ),
        settings,
        device: Device {
            site: if unit.is_gpu() { Site::Physical } else { Site::Cpu },
            name: unit.hardware.name.clone(),
            architecture: unit.hardware.architecture.clone(),
        },
        model: ModelInfo { folder, files, revision: None, shape: Shape::default() },
    })
}

fn names(folder: &Path, wanted: impl Fn(&str) -> bool) -> BTreeSet<String> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok()).filter(|n| wanted(n)).collect()
}

fn only_gguf(folder: &Path) -> Result<PathBuf> {
    match &Vec::from_iter(names(folder, |name| name.ends_with(".gguf")))[..] {
        [name] => Ok(folder.join(name)),
        found => Err(Problem::bad_input(format!(
            "llama.cpp needs one GGUF file, and {} has {}: give the comparator its own `model`",
            folder.display(),
            found.len()
        ))),
    }
}

/// The files that decide the results of the model at this path.
fn model_files(path: &Path) -> (PathBuf, BTreeSet<String>) {
    if let (true, Some(folder), Some(name)) = (path.is_file(), path.parent(), path.file_name()) {
        return (folder.into(), [name.to_string_lossy().into()].into());
    }
    (path.into(), names(path, is_model_file))
}

/// Whether a file of this name, in a Hugging Face folder, decides the model's results.
pub fn is_model_file(name: &str) -> bool {
    let small = ["config.json", "generation_config.json", "tokenizer.json"];
    small.contains(&name) || name.contains(".safetensors")
}
