//! The programs and files that the engines' commands name. A receipt binds each by its hash.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Result;
use proofmark_protocol::{Digest, list_files};

use crate::plan::{Adapter, Comparator, Plan};
use crate::project::{CONFIG, OWN_FOLDER, Project, is_python_cache};
use crate::system::programs;

/// What parts a path from its neighbours in `--flag=PATH`, `sh -c "…"` or a list of libraries.
const SEPARATORS: &str = " \t\n=:,;|&<>()'\"`";

/// Returns every file that is bound, by its name in a receipt.
pub fn paths(project: &Project, plan: &Plan) -> BTreeMap<String, PathBuf> {
    let mut engines = plan.trials.values().filter_map(|trial| plan.engine(trial).comparator());
    let mut found = named(project, plan);
    if engines.any(Comparator::may_load_any_file) {
        found.extend(possible_sources(project, plan).map(|it| (it.clone(), project.root.join(it))));
    }
    found
}

/// Returns the tracked files, but for the verifier's own, which are bound in other ways.
fn possible_sources(project: &Project, plan: &Plan) -> impl Iterator<Item = String> {
    let config = &project.config;
    let mut own = plan.sources();
    own.extend([CONFIG, OWN_FOLDER, &config.red_records].map(String::from));
    own.extend(config.reviews.clone());
    let root = project.root.clone();
    let model = plan.model.files.keys().map(|name| root.join(plan.model.folder()).join(name));
    let own = Vec::from_iter(own.iter().map(|name| root.join(name)).chain(model));
    project.git().tracked().unwrap_or_default().into_iter().filter(move |name| {
        let path = root.join(name);
        path.is_file() && !is_python_cache(name) && !own.iter().any(|it| path.starts_with(it))
    })
}

/// Returns the files that exist, by the words that name them.
fn named(project: &Project, plan: &Plan) -> BTreeMap<String, PathBuf> {
    let root = &project.root;
    let file = |word: &str| Some(root.join(word)).filter(|path| path.is_file());
    let mut found = BTreeMap::new();
    for trial in plan.trials.values().filter(|trial| trial.script().is_none()) {
        let engine = plan.engine(trial);
        let (command, environment) = engine.launch();
        let Some((program, arguments)) = command.split_first() else { continue };
        let variables = trial.environment.values().chain(environment.values());
        for word in parts(variables.chain(trial.flag_words())) {
            found.extend(file(word).map(|path| (word.into(), path)));
        }
        // A wrapper such as `taskset` is given the real program by its bare name.
        for word in parts(arguments.iter()) {
            let path = file(word).or_else(|| programs::find(root, word));
            found.extend(path.map(|path| (word.into(), path)));
        }
        for module in arguments.windows(2).filter(|pair| pair[0] == "-m") {
            let stem = module[1].replace('.', "/");
            for word in [format!("{stem}.py"), format!("{stem}/__main__.py")] {
                found.extend(file(&word).map(|path| (word, path)));
            }
        }
        found.extend(programs::find(root, program).map(|path| (program.clone(), path)));
        for input in engine.comparator().iter().flat_map(|comparator| &comparator.inputs) {
            // One that is missing keeps its name, for the error of reading it.
            let names = list_files(root, &[input]).unwrap_or(vec![input.clone()]);
            found.extend(names.into_iter().map(|name| (name.clone(), root.join(name))));
        }
    }
    found
}

/// Returns each word whole, and in its parts.
fn parts<'w>(words: impl Iterator<Item = &'w String>) -> impl Iterator<Item = &'w str> {
    words.flat_map(|word| word.split(|letter| SEPARATORS.contains(letter)).chain([word.as_str()]))
}

pub fn digests(project: &Project, plan: &Plan) -> Result<BTreeMap<String, Digest>> {
    let mut paths = paths(project, plan);
    if plan.comparators.values().any(|comparator| comparator.adapter == Adapter::Pytorch) {
        let script = proofmark_oracles::pytorch_baseline(&project.output().join("python"))?;
        let folder = script.with_file_name("");
        for name in list_files(&folder, &["."])?.iter().filter(|name| name.ends_with(".py")) {
            let label = format!("{} of the PyTorch baseline", name.trim_start_matches("./"));
            paths.insert(label, folder.join(name));
        }
    }
    paths.into_iter().map(|(name, path)| Ok((name, Digest::of_file(&path)?))).collect()
}

/// Returns one that lies in the project, and is neither committed, supplied nor ignored by git.
pub fn uncommitted(project: &Project, plan: &Plan) -> Option<String> {
    let inside = named(project, plan).into_values().filter_map(|path| {
        let path = path.parent()?.canonicalize().ok()?.join(path.file_name()?);
        path.starts_with(&project.root).then(|| project.relative(&path))
    });
    let mut own =
        inside.filter(|name| project.bundle.is_none() && project.supplier(name).is_none());
    own.find(|name| project.git().changed_since("HEAD", name).is_ok_and(|files| !files.is_empty()))
        .map(|name| format!("{name} is not committed"))
}
