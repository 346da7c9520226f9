//! Rewrites source so that one binary holds many mutants, each switched on by its id.
//!
//! A Rust anchor becomes `if active { replacement } else { original }`. An edit to any other file
//! is woven where Rust embeds that file with `include_str!`: the active edits are made there, at run time.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::sites::Sites;
use crate::{Mutant, firing};

/// Names the mutant that a woven binary switches on, or several with commas between them.
pub const ACTIVE_VARIABLE: &str = "PROOFMARK_MUTANT";
/// Names a file to which a woven binary adds the id of an active mutant, when it first reaches it.
pub const FIRED_VARIABLE: &str = "PROOFMARK_FIRED";

/// In place of a mutant's id, this switches none on, and adds the id of each one that is reached
/// to that file.
pub const SURVEY: &str = "*";

/// These comments lie around a mutant's own text, so that a compiler's error can be traced to it.
const OPEN: &str = "/* mutant ";
const THEN: &str = "/* replacement */";
const ELSE: &str = "/* original */";

/// Text by path from the project's root.
pub type Sources = BTreeMap<String, String>;

#[derive(Debug, Default)]
pub struct Weave {
    /// The files that differ from the sources.
    pub edited: Sources,
    pub woven: Vec<String>,
    /// Mutants that cannot share the build, each with the files of its own.
    pub alone: BTreeMap<String, Sources>,
    /// Mutants that cannot be applied, and why.
    pub invalid: BTreeMap<String, String>,
}

/// A mutant that is known by its place in a file, and not by an anchor.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Change {
    pub id: String,
    pub file: String,
    /// In bytes.
    pub range: Range<usize>,
    pub replacement: String,
}

/// A woven mutant to which a compiler's error was traced.
#[derive(Debug, PartialEq)]
pub struct Culprit {
    pub id: String,
    /// Whether the error is in the mutant's own text. If not, it may only be unfit for weaving.
    pub is_unviable: bool,
}

/// A place in Rust, and what is woven there.
struct Edit<'a> {
    range: Range<usize>,
    kind: Kind<'a>,
}

enum Kind<'a> {
    Switch {
        id: &'a str,
        replacement: String,
    },
    /// The changes of the file that is embedded there.
    Embedded(Vec<&'a Change>),
}

impl Weave {
    pub fn new<'a>(sources: &Sources, mutants: impl IntoIterator<Item = &'a Mutant>) -> Self {
        let mut invalid = BTreeMap::new();
        let mut changes = Vec::new();
        for mutant in mutants {
            match mutant.change(sources) {
                Ok(change) => changes.push((change, mutant.alone)),
                Err(why) => drop(invalid.insert(mutant.id.clone(), why.to_string())),
            }
        }
        let sited = changes.iter().map(|(it, alone)| (it, (!alone).then(|| it.range.clone())));
        Self { invalid, ..Self::at_sites(sources, sited) }
    }

    /// A change of Rust may be of any tokens, such as one operator.
    pub fn of_changes<'a>(
        sources: &Sources,
        changes: impl IntoIterator<Item = &'a Change>,
    ) -> Result<Self> {
        let mut parsed = BTreeMap::new();
        let mut sited = Vec::new();
        for change in changes {
            let file = &change.file;
            if file.ends_with(".rs") && !parsed.contains_key(file) {
                let sites = Sites::of(&sources[file]);
                parsed.insert(file, sites.with_context(|| format!("{file} is not Rust"))?);
            }
            let site = match parsed.get(file) {
                Some(sites) => sites.around(&change.range),
                None => Some(change.range.clone()),
            };
            sited.push((change, site));
        }
        Ok(Self::at_sites(sources, sited.into_iter()))
    }

    /// Each change comes with the range around it that can be switched, if there is one.
    fn at_sites<'a>(
        sources: &Sources,
        changes: impl Iterator<Item = (&'a Change, Option<Range<usize>>)>,
    ) -> Self {
        let mut weave = Self::default();
        let mut edits: BTreeMap<&str, Vec<Edit>> = BTreeMap::new();
        for (change, site) in changes {
            let fits = |(file, edit): &(&str, Edit)| {
                let mut others = edits.get(file).into_iter().flatten();
                !others.any(|other| straddle(&other.range, &edit.range))
            };
            if let Some((file, edit)) = site.and_then(|it| place(sources, change, it)).filter(fits)
            {
                weave.woven.push(change.id.clone());
                edit.join(edits.entry(file).or_default());
            } else {
                let text = &sources[&change.file];
                let edited = firing::defined(&change.file, change.applied(text, 0..text.len()));
                weave.alone.insert(change.id.clone(), [(change.file.clone(), edited)].into());
            }
        }
        for (file, mut edits) in edits {
            edits.sort_by_key(|edit| (edit.range.start, usize::MAX - edit.range.end));
            let text = &sources[file];
            weave.edited.insert(file.into(), render(text, 0..text.len(), &edits));
        }
        weave
    }

    /// The mutant whose weaving is at, or last before, a compiler's first `file:line:column`.
    pub fn blame(&self, complaint: &str) -> Option<&String> {
        let (id, _) = self.at(complaint.split_once("--> ")?.1)?;
        self.woven.iter().find(|woven| *woven == id)
    }

    /// Returns a mutant for each error in rustc's output that has a place in a woven file.
    pub fn culprits(&self, log: &str) -> Vec<Culprit> {
        let lines = Vec::from_iter(log.lines());
        let errors = lines.windows(2).filter(|pair| pair[0].starts_with("error"));
        let found = errors.filter_map(|pair| self.at(pair[1].split_once("--> ")?.1));
        found.map(|(id, is_unviable)| Culprit { id: id.into(), is_unviable }).collect()
    }

    /// Returns the last mutant to start by `file:line:column`, and whether that lies within it.
    fn at(&self, place: &str) -> Option<(&str, bool)> {
        let mut place = place.split([':', ' ']);
        let text = self.edited.get(place.next()?)?;
        let line: usize = place.next()?.parse().ok()?;
        let column: usize = place.next()?.parse().ok()?;
        let mut lines = text.split_inclusive('\n');
        let before: usize = lines.by_ref().take(line.checked_sub(1)?).map(str::len).sum();
        let within: usize = lines.next()?.chars().take(column).map(char::len_utf8).sum();
        let at = before + within;
        let (start, _) = text.match_indices(OPEN).take_while(|(start, _)| *start <= at).last()?;
        let (id, rest) = text[start + OPEN.len()..].split_once(" */")?;
        let offset = text.len() - rest.len();
        let own = rest.find(THEN).zip(rest.find(ELSE));
        Some((id, own.is_some_and(|(start, end)| (offset + start..=offset + end).contains(&at))))
    }
}

impl<'a> Edit<'a> {
    /// The changes of one embedded file share an edit, so that several can be active at once.
    fn join(self, others: &mut Vec<Self>) {
        for other in others.iter_mut().filter(|other| other.range == self.range) {
            if let (Kind::Embedded(all), Kind::Embedded(own)) = (&mut other.kind, &self.kind) {
                return all.extend(own);
            }
        }
        others.push(self);
    }
}

impl Change {
    /// Returns that range of the file's text, with the change made in it.
    fn applied(&self, text: &str, range: Range<usize>) -> String {
        [&text[range.start..self.range.start], &self.replacement, &text[self.range.end..range.end]]
            .concat()
    }
}

impl Mutant {
    pub fn change(&self, sources: &Sources) -> Result<Change> {
        let text = (sources.get(&self.file))
            .with_context(|| format!("{} is not among the engine's build inputs", self.file))?;
        ensure!(!self.anchor.is_empty(), "its anchor is empty");
        Ok(Change {
            id: self.id.clone(),
            file: self.file.clone(),
            range: self.locate(text)?,
            replacement: self.replacement.clone(),
        })
    }
}

/// Returns the place in Rust where the change can be woven.
fn place<'s, 'c>(
    sources: &'s Sources,
    change: &'c Change,
    site: Range<usize>,
) -> Option<(&'s str, Edit<'c>)> {
    let (file, text) = sources.get_key_value(&change.file)?;
    let id = &change.id;
    if file.ends_with(".rs") {
        let replacement = change.applied(text, site.clone());
        return Some((file, Edit { range: site, kind: Kind::Switch { id, replacement } }));
    }
    let kind = Kind::Embedded(vec![change]);
    embedding(sources, file).map(|(file, range)| (file, Edit { range, kind }))
}

/// The one `include_str!` that embeds `target`.
fn embedding<'s>(sources: &'s Sources, target: &str) -> Option<(&'s str, Range<usize>)> {
    const INCLUDE: &str = "include_str!(\"";
    const CLOSE: &str = "\")";
    let mut found = sources.iter().flat_map(|(file, text)| {
        text.match_indices(INCLUDE).filter_map(move |(start, _)| {
            let (path, _) = text[start + INCLUDE.len()..].split_once(CLOSE)?;
            let end = start + INCLUDE.len() + path.len() + CLOSE.len();
            (beside(file, path) == Path::new(target)).then_some((file.as_str(), start..end))
        })
    });
    found.next().filter(|_| found.next().is_none())
}

fn beside(file: &str, relative: &str) -> PathBuf {
    let mut path = PathBuf::from(file);
    path.pop();
    for component in Path::new(relative).components() {
        match component {
            Component::ParentDir => drop(path.pop()),
            other => path.push(other),
        }
    }
    path
}

/// Whether the ranges overlap without one containing the other.
fn straddle(a: &Range<usize>, b: &Range<usize>) -> bool {
    let crosses =
        |a: &Range<usize>, b: &Range<usize>| a.start < b.start && b.start < a.end && a.end < b.end;
    crosses(a, b) || crosses(b, a)
}

/// `edits` lie within `range`, outermost first.
fn render(text: &str, range: Range<usize>, mut edits: &[Edit]) -> String {
    let mut out = String::new();
    let mut at = range.start;
    while let Some((edit, rest)) = edits.split_first() {
        let inside;
        (inside, edits) =
            rest.split_at(rest.partition_point(|next| next.range.start < edit.range.end));
        let original = render(text, edit.range.clone(), inside);
        out += &text[at..edit.range.start];
        out += &match &edit.kind {
            Kind::Switch { id, replacement } => {
                let is_statement = text[edit.range.clone()].ends_with(';');
                switch(id, replacement, &original, is_statement)
            }
            Kind::Embedded(changes) => edited_text(&original, changes),
        };
        at = edit.range.end;
    }
    out + &text[at..range.end]
}

fn switch(id: &str, replacement: &str, original: &str, is_statement: bool) -> String {
    let on = once("bool", &format!("let id = {id:?}; {}", is_active()));
    let choice = format!("if *{on} {THEN} {{ {replacement} }} else {ELSE} {{ {original} }}");
    match is_statement {
        true => format!("{OPEN}{id} */{choice}"),
        false => format!("{OPEN}{id} */({choice})"),
    }
}

/// Returns an expression for the embedded text with its active changes. Of two that overlap, only the later fires.
fn edited_text(embedding: &str, changes: &[&Change]) -> String {
    let mut table = Vec::from_iter(
        changes.iter().map(|it| (it.range.start, it.range.end, &it.id, &it.replacement)),
    );
    table.sort_by(|a, b| b.cmp(a));
    let body = format!(
        "let mut text = String::from({embedding}); let mut limit = text.len(); \
         for &(start, end, id, new) in &{table:?} {{ \
         if end <= limit && {{ {} }} {{ text.replace_range(start..end, new); limit = start; }} }} text",
        is_active(),
    );
    format!("{OPEN}{} */({}).as_str()", changes[0].id, once("String", &body))
}

/// Returns an expression that refers to a value which `body` computes once. It is self-contained, so that the
/// woven crate needs no support module.
fn once(kind: &str, body: &str) -> String {
    format!(
        "{{ static ONCE: ::std::sync::LazyLock<{kind}> = ::std::sync::LazyLock::new(|| {{ {body} }}); &*ONCE }}"
    )
}

/// Returns statements that say whether the mutant `id` is switched on, and report that it was reached.
fn is_active() -> String {
    format!(
        "let ids = ::std::env::var({ACTIVE_VARIABLE:?}).unwrap_or_default(); \
         let on = ids.split(',').any(|own| own == id); \
         if let (true, Some(path)) = (on || ids == {SURVEY:?}, ::std::env::var_os({FIRED_VARIABLE:?})) {{ \
         if let Ok(mut file) = ::std::fs::File::options().append(true).create(true).open(path) {{ \
         let _ = ::std::io::Write::write(&mut file, [id, \"\\n\"].concat().as_bytes()); }} }} on"
    )
}

#[cfg(test)]
mod tests;
