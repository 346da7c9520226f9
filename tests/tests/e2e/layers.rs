//! Imports run one way in both crates, and the judge cannot reach IO.

use std::collections::BTreeSet;

use proofmark_protocol::list_files;
use proofmark_tests::root;

/// From the lowest layer up. A module may name only those before it.
const VERIFIER: &str = "messages plan evidence judge system hardware project spec run timing mutate explain sweep scaffold conform report doctor first_run cli parsers";
const ENGINE: &str = "files progress vendor checkpoint settings ops batch sampler grammar logits_processor backend model scheduler \
    runner request engine job serve tools cli parsers";
/// The verifier's layers up to the judge.
const PURE: [&str; 4] = ["messages", "plan", "evidence", "judge"];
/// All that those may take from outside the crate.
const PURE_IMPORTS: &str = "std::cell std::cmp std::collections std::f32 std::f64 std::fmt std::iter std::mem \
    std::num std::ops std::slice std::str std::array serde serde_json strsim proofmark_oracles proofmark_protocol";
/// The names by which those crates, or the prelude, reach a file, a process or the terminal.
const IO_NAMES: &str = "of_file of_tree embed_build list_files input:: hub:: Pin::load Ratified::load \
    Capture LayerOracle pytorch_baseline from_reader to_writer print! println! eprint! eprintln! dbg! env! include_ unsafe \
    .exists( .metadata( .read_dir( .is_file( .is_dir( .canonicalize( .read_link(";

struct Source {
    path: String,
    /// The top-level module that it belongs to.
    module: String,
    /// How many modules lie between it and the crate's root.
    depth: usize,
    /// Its code without comments or unit tests.
    code: String,
}

impl Source {
    fn new(path: &str, text: &str) -> Self {
        let parts =
            Vec::from_iter(path.trim_end_matches(".rs").trim_end_matches("/mod").split('/'));
        let shipped = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
        let lines = shipped.lines().filter(|line| !line.trim_start().starts_with("//"));
        let code = Vec::from_iter(lines).join("\n");
        Self { path: path.into(), module: parts[0].into(), depth: parts.len(), code }
    }

    /// Returns the first name after each `prefix`, or after each one in a group that follows it.
    fn names_after(&self, prefix: &str) -> BTreeSet<String> {
        let mut names = BTreeSet::new();
        for (at, _) in self.code.match_indices(prefix) {
            if self.code[..at].ends_with(is_name) {
                continue;
            }
            let rest = &self.code[at + prefix.len()..];
            let mut nesting = 0;
            let group =
                rest.strip_prefix('{').map(|group| group.split_once(';').map_or(group, |it| it.0));
            let Some(group) = group else {
                names.insert(first_name(rest));
                continue;
            };
            for entry in group.split(',') {
                names.extend((nesting == 0).then(|| first_name(entry.trim())));
                nesting +=
                    entry.matches('{').count() as isize - entry.matches('}').count() as isize;
            }
        }
        names
    }

    fn crate_names(&self) -> BTreeSet<String> {
        &self.names_after("crate::") | &self.names_after(&"super::".repeat(self.depth))
    }
}

fn is_name(character: char) -> bool {
    character.is_alphanumeric() || character == '_'
}

fn first_name(text: &str) -> String {
    text.chars().take_while(|character| is_name(*character)).collect()
}

fn sources(folder: &str) -> Vec<Source> {
    let folder = root().join(folder);
    let paths = list_files(&folder, &["."]).unwrap();
    let paths = paths.iter().map(|path| path.trim_start_matches("./"));
    let is_shipped = |path: &&str| {
        let is_for_tests = path.contains("tests") || path.contains("fixtures");
        path.ends_with(".rs") && !["lib.rs", "main.rs"].contains(path) && !is_for_tests
    };
    let read = |path| Source::new(path, &std::fs::read_to_string(folder.join(path)).unwrap());
    paths.filter(is_shipped).map(read).collect()
}

/// Returns each import of a layer that is not below its importer's.
fn upward_imports(sources: &[Source], order: &str) -> Vec<String> {
    let layer = |module: &str| order.split_whitespace().position(|name| name == module);
    let mut found = Vec::new();
    for source in sources {
        assert!(layer(&source.module).is_some(), "give `{}` its place in the order", source.module);
        let above =
            source.crate_names().into_iter().filter(|name| layer(name) > layer(&source.module));
        found.extend(above.map(|name| format!("{} imports {name}", source.path)));
    }
    found
}

/// Returns each way in which a pure layer could reach IO.
fn ways_to_io(sources: &[Source], crates: &[String]) -> Vec<String> {
    let (pure, impure): (Vec<_>, Vec<_>) =
        sources.iter().partition(|it| PURE.contains(&&*it.module));
    let mut found = Vec::new();
    for source in &pure {
        let library = source.names_after("std::").into_iter().map(|name| format!("std::{name}"));
        let others =
            crates.iter().filter(|name| !source.names_after(&format!("{name}::")).is_empty());
        let imports = library.chain(others.cloned());
        let imports = imports.filter(|name| !PURE_IMPORTS.split_whitespace().any(|it| it == name));
        let calls = IO_NAMES.split_whitespace().filter(|name| source.code.contains(name));
        found.extend(
            imports.chain(calls.map(Into::into)).map(|name| format!("{} uses {name}", source.path)),
        );
    }
    // A method can be called without an import, wherever it was written.
    let declared = |source: &Source| &source.names_after("struct ") | &source.names_after("enum ");
    let types = BTreeSet::from_iter(pure.iter().flat_map(|source| declared(source)));
    let homonyms = BTreeSet::from_iter(impure.iter().flat_map(|source| declared(source)));
    for source in impure {
        let extended = source.code.lines().filter(|line| line.starts_with("impl"));
        let extended = extended
            .map(|line| first_name(line.trim_end_matches(" {").rsplit(' ').next().unwrap()));
        let extended = extended.filter(|name| types.contains(name) && !homonyms.contains(name));
        found.extend(extended.map(|name| format!("{} adds methods to {name}", source.path)));
    }
    found
}

fn verifier_crates() -> Vec<String> {
    let manifest = std::fs::read_to_string(root().join("gates/Cargo.toml")).unwrap();
    let listed = manifest.split("[dependencies]\n").nth(1).unwrap().lines();
    listed
        .take_while(|line| !line.is_empty())
        .map(|line| first_name(&line.replace('-', "_")))
        .collect()
}

#[test]
fn the_verifiers_imports_run_one_way() {
    assert_eq!(upward_imports(&sources("gates/src"), VERIFIER), [""; 0]);
}

#[test]
fn the_engines_imports_run_one_way() {
    assert_eq!(upward_imports(&sources("engine/src"), ENGINE), [""; 0]);
}

#[test]
fn the_judge_cannot_reach_io() {
    assert_eq!(ways_to_io(&sources("gates/src"), &verifier_crates()), [""; 0]);
}

#[test]
fn each_way_round_the_layers_is_noticed() {
    for code in
        ["use crate::run::Lab;", "use crate::{plan::{A, B}, run};", "super::super::run::go()"]
    {
        let source = Source::new("plan/trial.rs", code);
        assert_eq!(upward_imports(&[source], VERIFIER), ["plan/trial.rs imports run"]);
    }
    for code in
        ["use std::{fmt, fs};", "tempfile::tempdir()", "Digest::of_file(path)", "println!()"]
    {
        assert!(
            !ways_to_io(&[Source::new("judge/mod.rs", code)], &verifier_crates()).is_empty(),
            "{code}"
        );
    }
    let extended =
        [Source::new("plan/mod.rs", "pub struct Plan;"), Source::new("run/mod.rs", "impl Plan {")];
    assert_eq!(ways_to_io(&extended, &[]), ["run/mod.rs adds methods to Plan"]);
}
