//! `proofmark.toml`, as it is written.

use std::collections::BTreeMap;
use std::path::Component::{ParentDir, RootDir};
use std::path::Path;

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::plan::{Adapter, BINARY, SourceEngine, TREE};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    #[serde(rename = "format")]
    _format: u32,
    /// How users start the verifier here, for the commands that it suggests.
    pub(super) command: Option<String>,
    pub catalogue: Option<String>,
    #[serde(default = "usual_red_records")]
    pub red_records: String,
    pub reviews: Option<String>,
    /// Whether every command check must itself tell a dead engine from a wrong one.
    #[serde(default)]
    pub strict_commands: bool,
    /// A project that gates only comparators has none.
    pub engine: Option<EngineConfig>,
    pub suites: BTreeMap<String, Vec<String>>,
    #[serde(default)]
    pub runtimes: BTreeMap<String, Runtime>,
    /// Programs, and folders that are not committed, with the commands that supply them.
    #[serde(default)]
    pub(super) supplies: BTreeMap<String, String>,
    #[serde(default)]
    pub sweep: SweepConfig,
    #[serde(default)]
    pub generated: GeneratedConfig,
}

fn usual_red_records() -> String {
    "proofmark/red".into()
}

impl Config {
    /// The engine's source files and folders.
    pub fn inputs(&self) -> &[String] {
        self.engine.as_ref().map_or(&[], |engine| &engine.inputs)
    }
}

/// For `mutate --generated`.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GeneratedConfig {
    /// By back end: the files and folders to mutate.
    pub sources: BTreeMap<String, Vec<String>>,
    /// A file of the mutants that are set aside, with the reasons.
    pub equivalent: Option<String>,
    /// What the engine says when a text that it compiles at run time is not valid.
    pub unviable: Option<String>,
    /// What a stand-in runtime says when it cannot run something that a real one could.
    pub unsupported: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SweepConfig {
    /// A copy of llama.cpp's source.
    pub llama_cpp: Option<String>,
    /// By rule: the mutants that the claims of a generated spec must kill.
    #[serde(default)]
    pub kills: BTreeMap<String, Vec<String>>,
}

/// A stand-in for a back end's libraries.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Runtime {
    pub backend: String,
    /// Programs that `doctor` should look for.
    #[serde(default)]
    pub needs: Vec<String>,
    /// The suites that run on it, unless a flag says otherwise.
    #[serde(default)]
    pub suites: Vec<String>,
    /// Builds it.
    pub setup: Vec<String>,
    /// Makes the engine load it.
    pub environment: BTreeMap<String, String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct EngineConfig {
    /// Empty for an engine that runs from its source.
    #[serde(default)]
    pub build: Vec<String>,
    pub binary: String,
    /// The files and folders of its source.
    pub inputs: Vec<String>,
    /// What else the build command needs to find, though it does not affect the binary.
    #[serde(default)]
    pub build_needs: Vec<String>,
    /// What else the build makes that the binary loads, such as shared libraries.
    #[serde(default)]
    pub outputs: Vec<String>,
    adapter: Option<Adapter>,
    command: Option<Vec<String>>,
    #[serde(default)]
    environment: BTreeMap<String, String>,
    #[serde(default)]
    fields: Map<String, Value>,
    #[serde(default)]
    pub embeds_digest: bool,
}

impl EngineConfig {
    pub fn source_engine(&self) -> SourceEngine {
        SourceEngine {
            adapter: self.adapter.unwrap_or(Adapter::Proofmark),
            command: self.command.clone().unwrap_or(vec![BINARY.into()]),
            environment: self.environment.clone(),
            fields: self.fields.clone(),
            embeds_digest: self.embeds_digest,
        }
    }

    /// Returns the files and folders that one build consists of.
    pub fn products(&self) -> Vec<String> {
        let sources = if self.build.is_empty() { &self.inputs[..] } else { &[] };
        [std::slice::from_ref(&self.binary), &self.outputs, sources].concat()
    }

    /// Returns a path of this table that a scratch copy cannot hold.
    pub(super) fn outside(&self) -> Option<&String> {
        let is_outside = |path: &&String| {
            Path::new(path).components().any(|it| matches!(it, RootDir | ParentDir))
        };
        let paths = self.inputs.iter().chain(&self.build_needs).chain(&self.outputs);
        paths.chain([&self.binary]).find(is_outside)
    }

    /// Returns why mutants could not work with this table, if they could not.
    pub(super) fn objection(&self) -> Option<String> {
        let SourceEngine { adapter, command, environment, .. } = self.source_engine();
        let mut words = command.iter().chain(environment.values());
        if command.is_empty() || !words.any(|word| word.contains(BINARY) || word.contains(TREE)) {
            return Some(format!("`engine.command` must name the build to run, as {BINARY}"));
        }
        (adapter == Adapter::Pytorch)
            .then(|| "the PyTorch baseline is a comparator: declare it in a spec".into())
    }
}
