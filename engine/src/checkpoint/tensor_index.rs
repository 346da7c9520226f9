//! The tensors that a model's files hold, under the names that transformers gives them.

use std::cell::Cell;
use std::collections::HashMap;
use std::path::PathBuf;

use proofmark_protocol::Problem;

use super::{EMBEDDING, HEAD, Tensor};
use crate::Result;

pub struct TensorIndex {
    /// The folder, or the one file.
    pub path: PathBuf,
    pub entries: HashMap<String, Entry>,
}

pub struct Entry {
    pub file: PathBuf,
    /// The tensor has this name in that file.
    pub name: String,
    pub shape: Vec<usize>,
    /// The error says why it cannot be read, which matters only if it is wanted.
    pub tensor: std::result::Result<Tensor, String>,
    pub wanted: Cell<bool>,
}

impl TensorIndex {
    /// Whether the head is the embedding, for a config that says so. As in transformers, either
    /// may be stored alone, and two that differ are both used.
    pub fn tie(&mut self) -> bool {
        if !self.entries.contains_key(EMBEDDING)
            && let Some(head) = self.entries.remove(HEAD)
        {
            self.entries.insert(EMBEDDING.into(), head);
        }
        match [EMBEDDING, HEAD].map(|name| self.entries.get(name).map(|entry| &entry.tensor)) {
            [Some(Ok(embedding)), Some(Ok(head))] => embedding.same_values(head),
            [_, head] => head.is_none(),
        }
    }

    /// The first tensor of a layer that nothing has asked for. Old files store RoPE's frequencies.
    pub fn unused(&self) -> Option<&String> {
        let matters = |key: &str| key.starts_with("model.layers.") && !key.ends_with("inv_freq");
        let unused = self.entries.iter().filter(|(key, entry)| matters(key) && !entry.wanted.get());
        unused.map(|(_, entry)| &entry.name).min()
    }

    /// Dimensions of size 1 do not count.
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let entry = self.entries.get(name).ok_or_else(|| {
            Problem::bad_input(format!("{}: the tensor `{name}` is missing", self.path.display()))
        })?;
        entry.wanted.set(true);
        let bad = |why: String| {
            Problem::bad_input(format!(
                "{}: the tensor `{}` {why}",
                entry.file.display(),
                entry.name
            ))
        };
        let found = &entry.shape;
        let counts = |size: &&usize| **size != 1;
        if !found.iter().filter(counts).eq(shape.iter().filter(counts))
            || found.last() != shape.last()
        {
            let config = if self.path.is_file() { "the metadata" } else { super::CONFIG };
            return Err(bad(format!("has shape {found:?}, but {config} implies {shape:?}")));
        }
        entry.tensor.clone().map_err(bad)
    }
}
