//! Lists the mutants of a run, and those that are set aside.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use proofmark_mutations::{Catalogue, Change, Sources};
use proofmark_protocol::{Digest, Problem, list_files};
use serde::{Deserialize, Serialize};

use super::{Outcome, Row, operators};
use crate::mutate::cargo_mutants;
use crate::project::{CONFIG, Project};
use crate::system::files;

#[derive(Serialize, Deserialize)]
pub struct Listed {
    pub change: Change,
    line: usize,
    says: String,
}

impl Listed {
    fn new(sources: &Sources, change: Change, says: String) -> Self {
        let line = 1 + sources[&change.file][..change.range.start].matches('\n').count();
        Self { change, line, says }
    }

    pub fn row(&self, outcome: Outcome, detail: &str) -> Row {
        Row {
            id: self.change.id.clone(),
            file: self.change.file.clone(),
            line: self.line,
            says: self.says.clone(),
            outcome,
            check: None,
            detail: detail.into(),
        }
    }
}

/// Returns the mutants of a catalogue file that can fire on the back end.
pub fn written(path: &Path, sources: &Sources, backend: &str) -> Result<Vec<Listed>> {
    let catalogue = Catalogue::load(Path::new(""), &path.to_string_lossy())?;
    let mut listed = Vec::new();
    for mutant in catalogue.mutants.values().filter(|it| it.backends.iter().any(|it| it == backend))
    {
        let change = mutant.change(sources).with_context(|| format!("`{}`", mutant.id))?;
        listed.push(Listed::new(sources, change, mutant.fault.clone()));
    }
    Ok(listed)
}

/// Returns cargo-mutants' list for the back end's Rust files, and small edits of its others.
pub fn generated(project: &Project, sources: &Sources, backend: &str) -> Result<Vec<Listed>> {
    let entries = project.config.generated.sources.get(backend).with_context(|| {
        format!("list the files to mutate as `generated.sources.{backend}` in {CONFIG}")
    })?;
    let names = list_files(&project.root, entries)?;
    for name in &names {
        ensure!(sources.contains_key(name), "{name} is not among the engine's build inputs");
    }
    let (rust, others): (Vec<_>, Vec<_>) = names.into_iter().partition(|it| it.ends_with(".rs"));
    let mut edits = if rust.is_empty() { Vec::new() } else { of_rust(project, sources, &rust)? };
    for file in others {
        let text = &sources[&file];
        edits.extend(operators::edits(text).into_iter().map(|(range, replacement)| {
            let says = format!("replace {} with {replacement}", &text[range.clone()]);
            Edit { file: file.clone(), range, replacement, says }
        }));
    }
    edits.sort_by_key(|edit| (edit.file.clone(), edit.range.start));
    let mut seen = BTreeMap::new();
    let listed = edits.into_iter().map(|Edit { file, range, replacement, says }| {
        // An id outlasts any change to other lines, so that a mutant stays set aside.
        let (before, after) = sources[&file].split_at(range.start);
        let before = before.rsplit('\n').next().unwrap_or_default().trim_start();
        let after = after.lines().next().unwrap_or_default();
        let key = format!("{file}\n{says}\n{before}\n{after}");
        let occurrence: &mut usize = seen.entry(key.clone()).or_default();
        *occurrence += 1;
        let id = Digest::of(format!("{key}{occurrence}")).short()[..8].to_owned();
        Listed::new(sources, Change { id, file, range, replacement }, says)
    });
    Ok(listed.collect())
}

struct Edit {
    file: String,
    range: Range<usize>,
    replacement: String,
    says: String,
}

fn of_rust(project: &Project, sources: &Sources, names: &[String]) -> Result<Vec<Edit>> {
    #[derive(Deserialize)]
    struct Mutant {
        name: String,
        file: String,
        span: Span,
        replacement: String,
    }
    #[derive(Deserialize)]
    struct Span {
        start: Position,
        end: Position,
    }
    /// Both count from 1, and a column counts characters.
    #[derive(Deserialize)]
    struct Position {
        line: usize,
        column: usize,
    }

    let mut command = cargo_mutants::command(project)?;
    command.args(["--list", "--json", "--no-config", "--workspace"]);
    let output = command.args(names.iter().map(|name| format!("--file={name}"))).output()?;
    let log = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), Problem::failed(format!("cargo-mutants failed: {log}")));
    let mut mutants: Vec<Mutant> =
        serde_json::from_slice(&output.stdout).context("cannot read cargo-mutants' list")?;
    mutants.retain(|mutant| names.contains(&mutant.file));
    let edits = mutants.into_iter().map(|Mutant { name, file, span, replacement }| {
        let offset = |Position { line, column }| -> usize {
            let mut lines = sources[&file].split_inclusive('\n');
            let before: usize = lines.by_ref().take(line - 1).map(str::len).sum();
            let within = lines.next().unwrap_or_default().chars().take(column - 1);
            before + within.map(char::len_utf8).sum::<usize>()
        };
        let range = offset(span.start)..offset(span.end);
        let says = name.split_once(": ").map_or(&name[..], |(_, says)| says).into();
        Edit { file, range, replacement, says }
    });
    Ok(edits.collect())
}

/// Returns the reason for which each mutant is set aside, by its id.
pub fn equivalent(project: &Project) -> Result<BTreeMap<String, String>> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct File {
        #[serde(rename = "format")]
        _format: u32,
        #[serde(default)]
        equivalent: Vec<Group>,
    }
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Group {
        reason: String,
        mutants: Vec<String>,
    }

    let mut reasons = BTreeMap::new();
    let Some(name) = &project.config.generated.equivalent else { return Ok(reasons) };
    let file: File = files::read_toml(&project.root.join(name))?;
    for Group { reason, mutants } in file.equivalent {
        ensure!(!reason.trim().is_empty(), "{name}: give a reason for {}", mutants.join(", "));
        reasons.extend(mutants.into_iter().map(|id| (id, reason.clone())));
    }
    Ok(reasons)
}
