//! Writes the hashes of a spec's models anew, and leaves every other line as it is.

use std::collections::BTreeMap;

use anyhow::{Result, anyhow};
use proofmark_protocol::Digest;
use similar::{ChangeTag, TextDiff};
use toml_edit::{DocumentMut, Item, Table, TableLike, value};

use super::source::Source;
use crate::plan::Model;

/// `hash` is given each model with the names that it pins now, and returns the files to pin.
pub fn rehashed(
    path: &str,
    markdown: &str,
    mut hash: impl FnMut(&Model) -> Result<BTreeMap<String, Digest>>,
) -> Result<String> {
    let source = Source::new(path, markdown)?;
    let mut document: DocumentMut =
        source.toml().parse().map_err(|why| anyhow!("{path}: {why}"))?;
    let before = document.to_string();
    if let Some(model) = document.get_mut("model").and_then(Item::as_table_like_mut) {
        update(model, &mut hash)?;
    }
    let comparators = document.get_mut("comparators").and_then(Item::as_table_like_mut);
    for (_, comparator) in comparators.into_iter().flat_map(|table| table.iter_mut()) {
        let model = comparator.as_table_like_mut().and_then(|table| table.get_mut("model"));
        if let Some(model) = model.and_then(Item::as_table_like_mut) {
            update(model, &mut hash)?;
        }
    }
    // The TOML has the spec's own line numbers, so its changes apply to the Markdown.
    let is_faithful = before.lines().map(str::trim).eq(source.toml().lines().map(str::trim));
    anyhow::ensure!(is_faithful, "{path} has dotted keys of one table apart: put them together");
    let after = document.to_string();
    let lines = Vec::from_iter(markdown.split_inclusive('\n'));
    let ending = if markdown.contains("\r\n") { "\r\n" } else { "\n" };
    let mut text = String::new();
    for change in TextDiff::from_lines(&before, &after).iter_all_changes() {
        match (change.tag(), change.old_index()) {
            (ChangeTag::Equal, Some(index)) => text.extend(lines.get(index).copied()),
            (ChangeTag::Insert, _) => text.extend([change.value().trim_end(), ending]),
            _ => {}
        }
    }
    Ok(text)
}

fn update(
    table: &mut dyn TableLike,
    hash: &mut impl FnMut(&Model) -> Result<BTreeMap<String, Digest>>,
) -> Result<()> {
    let text = |key| table.get(key).and_then(Item::as_str).map(String::from);
    let source = text("path").or(text("hub"));
    let source = source.ok_or(anyhow!("a model has neither `path` nor `hub`"))?;
    let revision = text("revision");
    let mut empty = Table::new();
    empty.set_dotted(true);
    let hashes = table.entry("sha256").or_insert(Item::Table(empty));
    let hashes = hashes.as_table_like_mut().ok_or(anyhow!("a model's `sha256` is no table"))?;
    let pinned = BTreeMap::from_iter(hashes.iter().map(|(name, _)| (name.into(), Digest::of(""))));
    let model = Model { source, revision, files: pinned };
    let files = hash(&model)?;
    for name in model.files.keys().filter(|name| !files.contains_key(*name)) {
        hashes.remove(name);
    }
    for (name, digest) in files {
        let mut new = value(digest.to_string());
        match hashes.get_mut(&name).and_then(Item::as_value_mut).zip(new.as_value_mut()) {
            Some((old, new)) => {
                *new.decor_mut() = old.decor().clone();
                *old = new.clone();
            }
            None => drop(hashes.insert(&name, new)),
        }
    }
    Ok(())
}
