//! Lists a new spec in `proofmark.toml`, so that its name finds it.

use std::path::Path;

use anyhow::{Context, Result};
use toml_edit::{Array, DocumentMut, value};

use crate::project::CONFIG;
use crate::system::files;

pub fn create(root: &Path) -> Result<()> {
    files::write(&root.join(CONFIG), format!("format = {}\n\n[suites]\n", files::FORMAT).as_bytes())
}

/// Every other line stays as it is.
pub fn add_to_default_suite(root: &Path, spec: &str) -> Result<()> {
    let path = root.join(CONFIG);
    let mut document: DocumentMut = files::read_text(&path)?.parse().context(CONFIG)?;
    let suite = document["suites"]["default"].or_insert(value(Array::new()));
    let suite = suite.as_array_mut().context("the default suite is no list")?;
    let is_listed = |entry: &str| Path::new(spec).parent() == Some(Path::new(entry));
    if !suite.iter().filter_map(|entry| entry.as_str()).any(is_listed) {
        suite.push(spec);
    }
    files::write(&path, document.to_string().as_bytes())
}
