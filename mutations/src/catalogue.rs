//! The fault catalogue: a folder of TOML files.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use proofmark_protocol::{Digest, input, list_files};
use serde::{Deserialize, Serialize};

const FORMAT: u32 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Mutant {
    pub id: String,
    /// The fault, in a sentence.
    pub fault: String,
    /// The back ends on which it can fire.
    pub backends: Vec<String>,
    pub file: String,
    /// Text that occurs exactly once in the file. In Rust it is an expression, or statements that
    /// bind nothing and end in `;`.
    pub anchor: String,
    pub replacement: String,
    /// The edit is neither of those, and needs a build of its own.
    #[serde(default)]
    pub alone: bool,
    /// The catalogue file that it came from.
    #[serde(skip)]
    pub defined_in: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    format: u32,
    mutant: Vec<Mutant>,
}

#[derive(Clone, Debug)]
pub struct Catalogue {
    pub mutants: BTreeMap<String, Mutant>,
    pub digest: Digest,
}

impl Catalogue {
    pub fn load(root: &Path, folder: &str) -> Result<Self> {
        let mut mutants = BTreeMap::new();
        for name in list_files(root, &[folder])?.iter().filter(|name| name.ends_with(".toml")) {
            let text = input::text(&root.join(name), input::DOCUMENT_BYTES)
                .with_context(|| name.clone())?;
            let file: File =
                toml::from_str(&text.replace("\r\n", "\n")).with_context(|| name.clone())?;
            ensure!(
                file.format == FORMAT,
                "{name}: format {} needs a newer Proofmark",
                file.format
            );
            for mutant in file.mutant {
                let id = mutant.id.clone();
                let plain = id.chars().all(|c| c.is_ascii_alphanumeric() || c == '-');
                ensure!(
                    plain && !id.is_empty(),
                    "{name}: the id `{id}` must be letters, digits and dashes"
                );
                ensure!(
                    mutants
                        .insert(id.clone(), Mutant { defined_in: name.clone(), ..mutant })
                        .is_none(),
                    "{name}: `{id}` is defined twice"
                );
            }
        }
        Ok(Self { mutants, digest: Digest::of_tree(root, &[folder])? })
    }
}

impl Mutant {
    /// Where the anchor lies in `text`, the content of the mutant's file.
    pub fn locate(&self, text: &str) -> Result<Range<usize>> {
        let file = &self.file;
        let anchor = &self.anchor;
        let bare = |text: &str| text.split_whitespace().collect::<String>();
        ensure!(bare(anchor) != bare(&self.replacement), "its replacement changes nothing");
        match (text.find(anchor), text.rfind(anchor)) {
            (Some(first), Some(last)) if first == last => Ok(first..first + anchor.len()),
            (Some(_), _) => bail!("its anchor matches more than once in {file}"),
            (None, _) => {
                let wanted = anchor.lines().next().unwrap_or_default().trim();
                let likeness = |line: &str| strsim::sorensen_dice(line, wanted);
                let lines = text.lines().map(str::trim).zip(1..);
                let nearest = lines.max_by(|a, b| likeness(a.0).total_cmp(&likeness(b.0)));
                let (line, number) = nearest.unwrap_or_default();
                bail!("its anchor is not in {file}; the nearest is line {number}: {line}")
            }
        }
    }
}
