//! Rewrites source so that one binary holds many mutants, each switched on by its id.
//!
//! A Rust anchor becomes `if active { replacement } else { original }`. An edit to any other file
//! is woven where Rust embeds that file with `include_str!`, as a choice between the two texts.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::Mutant;

/// Names the mutant that a woven binary switches on.
pub const ACTIVE_VARIABLE: &str = "PROOFMARK_MUTANT";
/// Names a file that a woven binary creates when it first reaches the active mutant.
pub const FIRED_VARIABLE: &str = "PROOFMARK_FIRED";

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

struct Edit<'a> {
    id: &'a str,
    range: Range<usize>,
    replacement: String,
}

impl Weave {
    pub fn new<'a>(sources: &Sources, mutants: impl IntoIterator<Item = &'a Mutant>) -> Self {
        let mut weave = Self::default();
        let mut edits: BTreeMap<&str, Vec<Edit>> = BTreeMap::new();
        for mutant in mutants {
            let (patched, site) = match place(sources, mutant) {
                Ok(placed) => placed,
                Err(why) => {
                    weave.invalid.insert(mutant.id.clone(), why.to_string());
                    continue;
                }
            };
            let fits = |(file, edit): &(&str, Edit)| {
                let mut others = edits.get(file).into_iter().flatten();
                !mutant.alone && !others.any(|other| straddle(&other.range, &edit.range))
            };
            if let Some((file, edit)) = site.filter(fits) {
                weave.woven.push(mutant.id.clone());
                edits.entry(file).or_default().push(edit);
            } else {
                weave.alone.insert(mutant.id.clone(), [(mutant.file.clone(), patched)].into());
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
        let mut place = complaint.split_once("--> ")?.1.split([':', ' ']);
        let text = self.edited.get(place.next()?)?;
        let (line, column): (usize, usize) =
            (place.next()?.parse().ok()?, place.next()?.parse().ok()?);
        let end =
            text.split_inclusive('\n').take(line.checked_sub(1)?).map(str::len).sum::<usize>()
                + column;
        let starts = self.woven.iter().filter_map(|id| Some((text.find(&active(id))?, id)));
        starts.filter(|(start, _)| *start <= end + "(if ".len()).max().map(|(_, id)| id)
    }
}

/// The mutant's file with the edit made, and the place in Rust where it could be woven.
fn place<'s, 'm>(
    sources: &'s Sources,
    mutant: &'m Mutant,
) -> Result<(String, Option<(&'s str, Edit<'m>)>)> {
    let (file, text) = (sources.get_key_value(&mutant.file))
        .with_context(|| format!("{} is not among the engine's build inputs", mutant.file))?;
    ensure!(!mutant.anchor.is_empty(), "its anchor is empty");
    let range = mutant.locate(text)?;
    let patched = [&text[..range.start], &mutant.replacement, &text[range.end..]].concat();
    let site = if file.ends_with(".rs") {
        Some((
            file.as_str(),
            Edit { id: &mutant.id, range, replacement: mutant.replacement.clone() },
        ))
    } else {
        let replacement = format!("{patched:?}");
        embedding(sources, file)
            .map(|(file, range)| (file, Edit { id: &mutant.id, range, replacement }))
    };
    Ok((patched, site))
}

/// The one `include_str!` that embeds `target`.
fn embedding<'s>(sources: &'s Sources, target: &str) -> Option<(&'s str, Range<usize>)> {
    const OPEN: &str = "include_str!(\"";
    const CLOSE: &str = "\")";
    let mut found = sources.iter().flat_map(|(file, text)| {
        text.match_indices(OPEN).filter_map(move |(start, _)| {
            let (path, _) = text[start + OPEN.len()..].split_once(CLOSE)?;
            let end = start + OPEN.len() + path.len() + CLOSE.len();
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
        let choice =
            format!("if {} {{ {} }} else {{ {original} }}", active(edit.id), edit.replacement);
        out += &text[at..edit.range.start];
        out +=
            &if text[edit.range.clone()].ends_with(';') { choice } else { format!("({choice})") };
        at = edit.range.end;
    }
    out + &text[at..range.end]
}

/// A self-contained expression, so that the woven crate needs no support module.
fn active(id: &str) -> String {
    format!(
        "{{ static ON: ::std::sync::LazyLock<bool> = ::std::sync::LazyLock::new(|| {{ \
         let on = ::std::env::var({ACTIVE_VARIABLE:?}).is_ok_and(|id| id == {id:?}); \
         if let (true, Some(path)) = (on, ::std::env::var_os({FIRED_VARIABLE:?})) {{ \
         let _ = ::std::fs::write(path, []); }} on }}); *ON }}"
    )
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    const MAIN: &str = r#"fn main() {
    let mut total = (1 + 2) * 10;
    total += 5;
    if total > 1000 { total = 7 - 1; }
    print!("{total} {}", include_str!("../text/word.txt"));
}"#;

    fn sources() -> Sources {
        [("src/main.rs".into(), MAIN.into()), ("text/word.txt".into(), "a \"cat\"".into())].into()
    }

    fn mutant(id: &str, file: &str, anchor: &str, replacement: &str) -> Mutant {
        let [id, file, anchor, replacement] = [id, file, anchor, replacement].map(String::from);
        Mutant {
            id,
            fault: String::new(),
            backends: Vec::new(),
            file,
            anchor,
            replacement,
            alone: false,
            defined_in: String::new(),
        }
    }

    #[test]
    fn one_build_holds_nested_statement_and_text_mutants() {
        let mutants = [
            mutant("inner", "src/main.rs", "1 + 2", "1 + 3"),
            mutant("outer", "src/main.rs", "(1 + 2) * 10", "0"),
            mutant("deleted", "src/main.rs", "total += 5;", ""),
            mutant("doubled", "src/main.rs", "total += 5;", "total += 10;"),
            mutant("unreached", "src/main.rs", "7 - 1", "8"),
            mutant("text", "text/word.txt", "cat", "dog"),
        ];
        let weave = Weave::new(&sources(), &mutants);
        let folder = tempfile::tempdir().unwrap();
        for (name, text) in sources().into_iter().chain(weave.edited) {
            let path = folder.path().join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        let mut rustc = Command::new("rustc");
        assert!(
            rustc
                .args(["-Awarnings", "src/main.rs"])
                .current_dir(&folder)
                .status()
                .unwrap()
                .success()
        );
        for (id, printed, fired) in [
            ("", "35 a \"cat\"", false),
            ("inner", "45 a \"cat\"", true),
            ("outer", "5 a \"cat\"", true),
            ("deleted", "30 a \"cat\"", true),
            ("doubled", "40 a \"cat\"", true),
            ("unreached", "35 a \"cat\"", false),
            ("text", "35 a \"dog\"", true),
        ] {
            let marker = folder.path().join(format!("fired-{id}"));
            let output = Command::new(folder.path().join("main"))
                .env(ACTIVE_VARIABLE, id)
                .env(FIRED_VARIABLE, &marker)
                .output()
                .unwrap();
            assert_eq!(String::from_utf8_lossy(&output.stdout), printed, "{id}");
            assert_eq!(marker.exists(), fired, "{id}");
        }
    }

    #[test]
    fn edits_that_cannot_count_are_invalid() {
        for (anchor, replacement, why) in [
            ("1 + 2", "1+2", "changes nothing"),
            ("total", "sum", "more than once"),
            ("total += 6;", "", "nearest is line 3: total += 5;"),
        ] {
            let weave = Weave::new(&sources(), &[mutant("m", "src/main.rs", anchor, replacement)]);
            assert!(weave.invalid["m"].contains(why), "{weave:?}");
            assert!(weave.edited.is_empty());
        }
    }

    #[test]
    fn a_compile_error_is_traced_to_its_mutant() {
        let mutants =
            [mutant("a", "src/main.rs", "1 + 2", "3"), mutant("b", "src/main.rs", "7 - 1", "no")];
        let weave = Weave::new(&sources(), &mutants);
        let blame =
            |place: &str| weave.blame(&format!("error: --> {place} | ...")).map(String::as_str);
        let places =
            ["src/main.rs:1:1", "src/main.rs:2:99", "src/main.rs:4:99", "src/other.rs:4:99"];
        assert_eq!(places.map(blame), [None, Some("a"), Some("b"), None]);
    }

    #[test]
    fn a_straddling_edit_builds_alone() {
        let mutants = [
            mutant("a", "src/main.rs", "1 + 2", "3"),
            mutant("b", "src/main.rs", "2) * 10", "2) * 9"),
        ];
        let weave = Weave::new(&sources(), &mutants);
        assert_eq!(weave.woven, ["a"]);
        assert!(weave.alone["b"]["src/main.rs"].contains("(1 + 2) * 9;"));
    }
}
