//! The spec compiler. It checks the whole spec, whichever back end the plan is for.

mod acceptance;
mod arms;
mod benches;
mod cases;
mod checks;
mod claims;
mod comparators;
mod fences;
mod free_running;
mod rehash;
mod source;
#[cfg(test)]
mod tests;
pub mod workload;
pub mod write;

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use anyhow::{Result, ensure};
use proofmark_mutations::Catalogue;
use proofmark_protocol::hub::is_commit;
use proofmark_protocol::{Digest, Settings};

pub use self::cases::text_files;
use self::comparators::Comparators;
pub use self::rehash::rehashed;
pub use self::source::declares;
use self::source::{Source, Spec};
use crate::messages::suggest;
use crate::plan::{Acceptance, PREFIX_CACHE};
use crate::plan::{Adapter, Engine, Safeguard, SourceEngine, TrialId};
use crate::plan::{Model, Oracle, Plan, Trial, Workload};
use crate::project::Project;
use crate::system::files;

pub const BACKENDS: [&str; 3] = ["cpu", "hip", "cuda"];
/// The engine flags that a spec may set.
const SETTINGS: &[&str] = &[
    "graph",
    "precision",
    "kv-dtype",
    "slots",
    "kv-tokens",
    "prefill-chunk",
    "threads",
    "cpu-kernels",
    "gpu-kernels",
    "device",
    "graph-allow",
    "plan",
    "overlap",
    "sampler",
    PREFIX_CACHE,
];
/// The settings that an engine without the full interface inherits from `[settings]`.
const CAPACITY_SETTINGS: &[&str] = &["slots", "kv-tokens", "threads"];
const DEFAULT_TIMEOUT_S: u32 = 300;

#[derive(Debug)]
pub struct OutOfScope(String);

impl std::fmt::Display for OutOfScope {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

/// Without a back end, the plan is for the first in the spec's scope.
pub fn compile(project: &Project, path: &str, backend: Option<&str>) -> Result<Plan> {
    compile_file(project, path, backend, Mutants::Required)
}

/// Whether each claim must name a mutant. If it need not, its check can be run, but no gate passes it.
#[derive(Clone, Copy, PartialEq)]
pub enum Mutants {
    Required,
    Optional,
    /// The plan has none, whatever the spec names. It serves to capture a pin.
    Ignored,
}

pub fn compile_file(
    project: &Project,
    path: &str,
    backend: Option<&str>,
    mutants: Mutants,
) -> Result<Plan> {
    let text = files::read_text(&project.root.join(path))?;
    let engine = project.config.engine.as_ref().map(|engine| engine.source_engine());
    let surroundings = Surroundings { root: &project.root, catalogue: &project.catalogue, engine };
    let plan = compile_source(surroundings, path, &text, backend, mutants)?;
    Ok(Plan { strict_commands: project.config.strict_commands, ..plan })
}

#[cfg(any(test, feature = "parsers"))]
pub fn compile_text(
    root: &Path,
    catalogue: &Catalogue,
    path: &str,
    text: &str,
    backend: Option<&str>,
) -> Result<Plan> {
    let surroundings = Surroundings { root, catalogue, engine: Some(SourceEngine::default()) };
    compile_source(surroundings, path, text, backend, Mutants::Required)
}

/// What a spec takes from its project.
struct Surroundings<'a> {
    root: &'a Path,
    catalogue: &'a Catalogue,
    engine: Option<SourceEngine>,
}

fn compile_source(
    Surroundings { root, catalogue, engine }: Surroundings,
    path: &str,
    text: &str,
    backend: Option<&str>,
    mutants: Mutants,
) -> Result<Plan> {
    let source = Source::new(path, text)?;
    let spec = source.parse()?;
    if let Err(why) = files::check_format(*spec.format.get_ref()) {
        return Err(source.error(spec.format.span(), &why.to_string(), "use a newer Proofmark"));
    }
    let mut compiler = Compiler {
        root,
        source: &source,
        spec: &spec,
        catalogue,
        mutants,
        has_source_engine: engine.is_some(),
        source_engine: engine.unwrap_or_default(),
        workloads: BTreeMap::new(),
        model: Model::default(),
        comparators: BTreeMap::new(),
        trials: BTreeMap::new(),
    };
    let scope = compiler.scope()?;
    let backend = backend.unwrap_or(scope[0]);
    ensure!(
        scope.contains(&backend),
        OutOfScope(format!("{path} holds on {}, not on {backend}", scope.join(", ")))
    );
    compiler.model =
        spec.model.as_ref().map(|model| compiler.pinned(model)).transpose()?.unwrap_or_default();
    compiler.load_workloads()?;
    compiler.load_comparators()?;
    let oracles = compiler.oracles()?;
    let text_oracles = compiler.text_oracles()?;
    let mut claims = compiler.claims(&scope)?;
    let mut benches = BTreeMap::new();
    let mut acceptances = BTreeMap::new();
    for (backend, claims) in &claims {
        benches.insert(*backend, compiler.benches(backend, claims)?);
        acceptances.insert(*backend, compiler.acceptance(backend, claims)?);
    }
    let mut claims = claims.remove(backend).unwrap_or_default();
    let benches = benches.remove(backend).unwrap_or_default();
    let accept = acceptances.remove(backend).flatten();
    let bench_arms = benches.iter().flat_map(|bench| [&bench.baseline, &bench.candidate]);
    let arms = Vec::from_iter(bench_arms.chain(accept.iter().flat_map(Acceptance::arms)));
    compiler.cover_free_running(&mut claims, &arms)?;
    Ok(Plan {
        spec: path.into(),
        digest: Digest::of(text),
        backend: backend.into(),
        review: spec.review,
        strict_commands: false,
        runtime: spec.scope.get_ref().runtime.clone(),
        architectures: spec.scope.get_ref().architectures.clone(),
        needs: spec.scope.get_ref().needs.clone(),
        timeout_s: spec.timeout_s.unwrap_or(DEFAULT_TIMEOUT_S).into(),
        model: compiler.model,
        workloads: compiler.workloads,
        oracles,
        text_oracles,
        trials: compiler.trials,
        claims,
        benches,
        source_engine: compiler.source_engine,
        comparators: compiler.comparators,
        comparator_files: BTreeMap::new(),
        accept,
        safeguards: Safeguard::ALL.iter().map(|(safeguard, _)| *safeguard).collect(),
    })
}

struct Compiler<'a> {
    root: &'a Path,
    source: &'a Source<'a>,
    spec: &'a Spec,
    catalogue: &'a Catalogue,
    mutants: Mutants,
    has_source_engine: bool,
    source_engine: SourceEngine,
    workloads: BTreeMap<String, Workload>,
    model: Model,
    comparators: Comparators,
    trials: BTreeMap<TrialId, Trial>,
}

impl<'a> Compiler<'a> {
    fn require(&self, holds: bool, span: Range<usize>, what: &str, help: &str) -> Result<()> {
        if holds { Ok(()) } else { Err(self.source.error(span, what, help)) }
    }

    fn one_of(&self, kind: &str, word: &str, span: Range<usize>, known: &[&str]) -> Result<()> {
        self.require(
            known.contains(&word),
            span,
            &format!("unknown {kind} `{word}`"),
            &suggest(word, known),
        )
    }

    fn declared<'m, T>(
        &self,
        kind: &str,
        name: &str,
        span: Range<usize>,
        map: &'m BTreeMap<String, T>,
    ) -> Result<&'m T> {
        map.get(name).ok_or_else(|| {
            let what = format!("the {kind} `{name}` is named but not declared");
            self.source.error(span, &what, &suggest(name, map.keys()))
        })
    }

    fn engine<'t>(&'t self, trial: &'t Trial) -> Engine<'t> {
        Engine::of(trial, &self.source_engine, &self.comparators, &self.model)
    }

    /// An id must read back from a file as itself, or two trials could be stored as one.
    fn add_trial(&mut self, id: &TrialId, trial: Trial, span: Range<usize>) -> Result<()> {
        let what = format!("`{}` cannot be the name of a run", id.name);
        let help = "remove its parentheses: reports use them for the part that a run plays";
        self.require(TrialId::from(id.to_string()) == *id, span.clone(), &what, help)?;
        let what = format!("`{}` is of the project's own engine, and it has none", id.name);
        let help = "name a comparator as the run's `engine`, or add [engine] to proofmark.toml";
        self.require(self.has_source_engine || trial.engine.is_some(), span, &what, help)?;
        self.trials.insert(id.clone(), trial);
        Ok(())
    }

    fn scope(&self) -> Result<Vec<&'a str>> {
        let scope = self.spec.scope.get_ref();
        let span = self.spec.scope.span();
        self.require(
            !scope.backends.is_empty(),
            span,
            "the scope selects no back end",
            "list `cpu`",
        )?;
        self.backends(&scope.backends, &BACKENDS)
    }

    fn backends(&self, names: &'a [source::Name], known: &[&str]) -> Result<Vec<&'a str>> {
        names
            .iter()
            .try_for_each(|name| self.one_of("back end", name.get_ref(), name.span(), known))?;
        Ok(names.iter().map(|name| name.get_ref().as_str()).collect())
    }

    fn pinned(&self, model: &toml::Spanned<source::Model>) -> Result<Model> {
        let span = model.span();
        let model = model.get_ref();
        let source = match (&model.path, &model.hub, &model.revision) {
            (Some(path), None, None) => path,
            (None, Some(id), Some(revision)) if is_commit(revision) => id,
            _ => {
                let help = "give `path`, or `hub` with the 40-digit commit as `revision`";
                return Err(self.source.error(span, "the model is not pinned", help));
            }
        };
        let help = "`proofmark rehash` with this spec lists the SHA-256 of each";
        self.require(!model.sha256.is_empty(), span, "the model's files are not pinned", help)?;
        Ok(Model {
            source: source.clone(),
            revision: model.revision.clone(),
            files: model.sha256.clone(),
        })
    }

    fn load_workloads(&mut self) -> Result<()> {
        for (name, path) in &self.spec.workloads {
            let workload = workload::load(self.root, path.get_ref()).map_err(|why| {
                let help = match self.root.join(path.get_ref()).exists() {
                    true => "docs/specs.md describes a workload's keys",
                    false => "paths start at the folder of proofmark.toml",
                };
                self.source.error(path.span(), &format!("{why:#}"), help)
            })?;
            self.workloads.insert(name.clone(), workload);
        }
        Ok(())
    }

    fn oracles(&self) -> Result<BTreeMap<String, Oracle>> {
        let mut oracles = BTreeMap::new();
        for (name, source::Oracle { pin, workload }) in &self.spec.oracles {
            self.declared("workload", workload.get_ref(), workload.span(), &self.workloads)?;
            self.refuse_chats(workload)?;
            oracles.insert(
                name.clone(),
                Oracle { pin: pin.clone(), workload: workload.get_ref().clone() },
            );
        }
        Ok(oracles)
    }

    /// The spec's own settings, overlaid with `own`.
    fn settings<'s>(
        &'s self,
        own: impl Iterator<Item = (&'s String, Range<usize>, &'s toml::Value)>,
        engine: &Engine,
    ) -> Result<Settings> {
        let (inherited, known) = match engine.adapter {
            _ if engine.is_attached() || engine.speaks_text() => (&[][..], &[][..]),
            Adapter::Proofmark => (SETTINGS, SETTINGS),
            Adapter::Protocol => (CAPACITY_SETTINGS, SETTINGS),
            _ => (CAPACITY_SETTINGS, CAPACITY_SETTINGS),
        };
        let mut settings = Settings::new();
        let common = spanned(&self.spec.settings)
            .filter(|(name, ..)| engine.has_full_interface() || inherited.contains(&name.as_str()));
        for (name, span, value) in common.chain(own) {
            let help = match engine.is_attached() {
                true => "remove it: the server is running already".into(),
                false if known.is_empty() => "give it in the run's `flags`".into(),
                false => suggest(name, known) + " (any other flag goes in the run's `flags`)",
            };
            let what = format!("unknown setting `{name}`");
            self.require(known.contains(&name.as_str()), span, &what, &help)?;
            settings.insert(name.clone(), spelt(value));
        }
        Ok(settings)
    }
}

/// Returns a value as a command line has it.
fn spelt(value: &toml::Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), Into::into)
}

fn spanned(
    settings: &source::Settings,
) -> impl Iterator<Item = (&String, Range<usize>, &toml::Value)> {
    settings.iter().map(|(name, value)| (name.get_ref(), name.span(), value))
}
