//! Starts a comparator's server, and makes a handshake of what it says about itself.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;

use proofmark_protocol::{Device, Digest, Hello, ModelInfo, Problem, Shape, Site, VERSION};

use super::server::Server;
use super::setup::{Product, Wanted};
use super::{Arguments, ggml_build};
use crate::hardware::Unit;
use crate::plan::PREFIX_CACHE;

type Result<T> = std::result::Result<T, Problem>;

pub fn start(product: Product, arguments: &Arguments) -> Result<(Server, Hello)> {
    let Arguments { server: words, own_flag: own_flags, .. } = arguments;
    let wanted = Wanted::of(arguments)?;
    let unit = Unit::find(&wanted.backend, wanted.device)?;
    let mut model = wanted.model.clone();
    if product == Product::LlamaCpp && model.is_dir() {
        model = only_gguf(&model)?;
    }
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).args(product.flags(&model.to_string_lossy(), &wanted));
    command.args(product.memory_bound(&wanted, words.iter().chain(own_flags))).args(own_flags);
    if let Some(seconds) = arguments.extras.stop_seconds.filter(|_| product == Product::Vllm) {
        // vLLM kills its engine after the first of these, and that kills its workers after the second.
        command.arg(format!("--shutdown-timeout={seconds}"));
        command.env("VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS", seconds.to_string());
    }
    let server = Server::start_usual(command.envs(product.environment()).envs(&unit.variables))?;
    let hello = hello(product, &server, &wanted, &unit)?;
    Ok((server, Hello { capabilities: arguments.profile.capabilities(), ..hello }))
}

fn hello(product: Product, server: &Server, wanted: &Wanted, unit: &Unit) -> Result<Hello> {
    let answers = product.fact_routes().iter().map(|route| server.json(route, None));
    let answers = answers.collect::<Result<Vec<_>>>()?;
    // A wrapper may have set a variable that this process lacks.
    let processes = server.processes();
    let is_set = |name: &str| {
        std::env::var_os(name).is_some()
            || processes.iter().any(|it| it.environment().contains_key(name))
    };
    let mut facts = product.facts(&answers, is_set).ok_or_else(|| {
        Problem::failed("the server does not give its version, model and graph mode")
    })?;
    if product == Product::LlamaCpp && unit.is_gpu() && ggml_build::lacks_graphs(&processes) {
        facts.graph = "off";
    }
    let engine = format!("{} {}", product.name(), facts.version);
    let mut hello = handshake(engine, wanted, &facts.model, unit);
    hello
        .settings
        .extend([("graph".into(), facts.graph.into()), ("version".into(), facts.version)]);
    let prefix_cache = if facts.has_prefix_cache { "on" } else { "off" };
    hello.settings.insert(PREFIX_CACHE.into(), prefix_cache.into());
    // No server reports its threads, and only llama.cpp takes a number.
    let threads = wanted.threads.filter(|_| product == Product::LlamaCpp);
    for (name, size) in
        [("slots", facts.slots), ("kv-tokens", facts.kv_tokens), ("threads", threads)]
    {
        hello.settings.extend(size.map(|size| (name.into(), size.to_string())));
    }
    Ok(hello)
}

/// Returns what is known of any server that the adapter has started.
pub fn handshake(engine: String, wanted: &Wanted, model: &Path, unit: &Unit) -> Hello {
    let (folder, files) = model_files(model);
    Hello {
        protocol: VERSION,
        build: Digest::of(&engine),
        engine,
        capabilities: BTreeSet::new(),
        settings: [("backend".into(), wanted.backend.clone())].into(),
        device: Device {
            site: if unit.is_gpu() { Site::Physical } else { Site::Cpu },
            name: unit.hardware.name.clone(),
            architecture: unit.hardware.architecture.clone(),
        },
        model: ModelInfo { folder, files, revision: None, shape: Shape::default() },
    }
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
    (path.into(), names(path, |name| is_model_file(path, name)))
}

/// Whether a file of a Hugging Face folder decides the model's results.
pub fn is_model_file(folder: &Path, name: &str) -> bool {
    // transformers leaves the index of an earlier save in shards behind, and never reads it.
    if name == "model.safetensors.index.json" {
        return !folder.join("model.safetensors").exists();
    }
    let small = ["config.json", "generation_config.json", "tokenizer.json"];
    small.contains(&name) || name.contains(".safetensors")
}
