//! The engine that a sweep is of, and the choices that it cannot be given.

use anyhow::{Result, bail, ensure};
use proofmark_protocol::{Hello, Site, capability};
use serde_json::{Value, json};

use super::case::Interface;
use super::choices::{
    ALL_BLOCK_TYPES, Choice, EXPERTS, Excluded, GGUF, HYBRID, SAFETENSORS, SERVED,
};
use crate::messages::suggest;
use crate::plan::{Adapter, Comparator, strongest_forced_rule};
use crate::project::Project;
use crate::spec;

/// The choices that need a capability.
const NEEDS: &[(Choice, &str)] = &[
    (HYBRID, capability::QWEN35),
    (("relative", "mistral"), capability::MISTRAL),
    (("relative", "qwen2"), capability::QWEN2),
    (EXPERTS, capability::EXPERTS),
    (GGUF, capability::GGUF),
    (ALL_BLOCK_TYPES, capability::GGUF_TYPES),
    (("kv-dtype", "fp8"), capability::FP8_KV),
    (("sampling", "temperature"), capability::SAMPLING),
    (("sampling", "filtered"), capability::SAMPLING),
    (("events", "staged"), capability::EVENTS),
    (("prefix-cache", "on"), capability::PREFIX_CACHE),
    (("graph", "on"), capability::DECODE_GRAPH),
];
/// An engine without the full interface is asked only for prompts, one at a time.
const SETTINGS: [&str; 12] = [
    "limits",
    "batch",
    "pressure",
    "events",
    "sampling",
    "sampler",
    "kv-dtype",
    "prefill-chunk",
    "prefix-cache",
    "routing",
    "served",
    "kernels",
];

pub struct Swept<'p> {
    pub project: &'p Project,
    /// Without one, it is the engine of `proofmark.toml`.
    comparator: Option<(String, Comparator)>,
}

impl<'p> Swept<'p> {
    /// `name` is that of a comparator in any spec of a suite, or `SPEC:NAME`.
    pub fn find(project: &'p Project, name: Option<&str>) -> Result<Self> {
        let Some(name) = name else { return Self { project, comparator: None }.checked() };
        let (specs, name) = match name.rsplit_once(':') {
            Some((spec, name)) => ([project.find_spec(spec)?].into(), name),
            None => (project.all_specs(), name),
        };
        let mut known = Vec::new();
        let mut found: Vec<(String, Self)> = Vec::new();
        for path in specs {
            let mut comparators = spec::compile(project, &path, None)?.comparators;
            let engine = Self { project, comparator: comparators.remove_entry(name) };
            let is_new = found.iter().all(|(_, other)| other.declaration() != engine.declaration());
            found.extend((engine.comparator.is_some() && is_new).then_some((path, engine)));
            known.extend(comparators.into_keys());
        }
        match &found[..] {
            [] => bail!("no spec has a comparator `{name}`; {}", suggest(name, known)),
            [_] => found.remove(0).1.checked(),
            [(first, _), (second, _), ..] => {
                bail!("`{name}` differs between {first} and {second}: give it as SPEC:{name}")
            }
        }
    }

    fn adapter(&self) -> Adapter {
        let own = self.project.config.engine.as_ref().map(|engine| engine.source_engine().adapter);
        let installed = self.comparator.as_ref().map(|(_, comparator)| comparator.adapter);
        installed.or(own).unwrap_or(Adapter::Proofmark)
    }

    /// Fails unless the engine can be started on each model that is drawn, with prompts of token ids.
    fn checked(self) -> Result<Self> {
        let url = self.comparator.as_ref().and_then(|(_, comparator)| comparator.url.as_ref());
        ensure!(
            url.is_none(),
            "a running server has one model, so it cannot be swept: give it a `command`"
        );
        let why = "the `openai` adapter knows tokens by their text, and a drawn model's have none";
        ensure!(self.adapter() != Adapter::Openai, "{why}: sweep the engine over the protocol");
        let has_engine = self.comparator.is_some() || self.project.config.engine.is_some();
        ensure!(
            has_engine,
            "this project has no engine of its own: name a comparator with --engine"
        );
        Ok(self)
    }

    pub fn has_source(&self) -> bool {
        self.comparator.is_none()
    }

    fn has_full_interface(&self) -> bool {
        self.adapter() == Adapter::Proofmark
    }

    /// Returns what it can be asked. Until its handshake is known, that is the least.
    pub fn interface(&self, hello: Option<&Hello>) -> Interface {
        if self.has_full_interface() {
            // No corruption of a comparator's replies fits `ops` or `layers`.
            let hello = hello.filter(|_| self.has_source());
            let has = |name| hello.is_some_and(|it| it.capabilities.contains(name));
            let is_on_cpu = hello.is_some_and(|it| it.device.site == Site::Cpu);
            // Only the CPU has the precise rule, which sees more than `ops`.
            return Interface::Full {
                with_ops: has(capability::OPS) && !is_on_cpu,
                with_layers: has(capability::TAPS) && is_on_cpu,
            };
        }
        let reports_its_cache = hello.is_some_and(|it| it.settings.contains_key("kv-tokens"));
        Interface::Plain {
            is_sized: self.adapter() != Adapter::Protocol || reports_its_cache,
            forced_rule: hello.and_then(strongest_forced_rule),
        }
    }

    /// Returns its name and its table in a spec, if it is installed.
    pub fn declaration(&self) -> Option<(&str, Value)> {
        let (name, comparator) = self.comparator.as_ref()?;
        let mut table = json!(Comparator { model: None, ..comparator.clone() });
        table.as_object_mut()?.retain(|_, value| !value.is_null());
        table["graphs"] = comparator.graphs.into();
        Some((name, table))
    }

    /// Returns the key and the faults by which a claim of this rule shows that it can fail.
    pub fn faults(&self, rule: &str) -> (&'static str, Vec<String>) {
        match self.has_source() {
            true => {
                ("kills", self.project.config.sweep.kills.get(rule).cloned().unwrap_or_default())
            }
            false => ("corruptions", vec!["swapped-token".into()]),
        }
    }

    /// Leaves out what follows from the way in which the engine is driven.
    pub fn exclude_by_adapter(&self, excluded: &mut Excluded) {
        if self.adapter() == Adapter::LlamaCpp {
            excluded.insert(SAFETENSORS, "llama.cpp reads only GGUF".into());
        }
        let axes = super::choices::AXES.iter().filter(|axis| SETTINGS.contains(&axis.name));
        for choice in
            axes.filter(|_| !self.has_full_interface()).flat_map(|it| it.choices().skip(1))
        {
            excluded.insert(choice, "the engine's adapter takes only prompts".into());
        }
    }

    /// Leaves out what its handshake does not offer.
    pub fn exclude_by_capability(&self, hello: &Hello, excluded: &mut Excluded) {
        let served = SERVED.iter().map(|choice| (*choice, capability::SERVE));
        for (choice, needed) in NEEDS.iter().copied().chain(served) {
            let goes_without_saying = choice == GGUF && self.adapter() == Adapter::LlamaCpp
                || choice.0 == "graph" && !self.has_full_interface();
            if !hello.capabilities.contains(needed) && !goes_without_saying {
                excluded.entry(choice).or_insert(format!("the engine lacks `{needed}`"));
            }
        }
    }
}
