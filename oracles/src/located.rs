//! A model as the oracle finds it, before any work is done on it.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Result;
use proofmark_protocol::{Digest, Problem};
use serde::Deserialize;
use serde_json::json;

use crate::Worker;

#[derive(Deserialize)]
pub struct Located {
    /// A folder, or a GGUF file. In the hub's cache, the folder's name is the commit.
    pub path: PathBuf,
    /// Those that decide its results.
    pub files: BTreeMap<String, Digest>,
}

impl Worker {
    /// `model` is a folder or a GGUF file, or a hub id if there is a revision. That is downloaded.
    pub fn locate(&mut self, model: &str, revision: Option<&str>) -> Result<Located> {
        let out = tempfile::tempdir()?;
        self.run("locate", json!({ "model": model, "revision": revision, "out": out.path() }))?;
        let found: Result<Located, String> =
            serde_json::from_slice(&std::fs::read(out.path().join("located.json"))?)?;
        Ok(found.map_err(|why| Problem::absent(format!("cannot get the model {model}: {why}")))?)
    }
}
