//! The folder that a model's files are read from.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use memmap2::Mmap;
use proofmark_protocol::input::{self, DOCUMENT_BYTES};
use proofmark_protocol::{Digest, Problem};
use serde::de::DeserializeOwned;

use crate::Result;

/// Remembers which files were read, since a receipt must bind all of them.
pub struct Folder {
    pub path: PathBuf,
    pub read: BTreeSet<String>,
}

impl Folder {
    pub fn at(path: &Path) -> Self {
        Self { path: path.into(), read: BTreeSet::new() }
    }

    /// A broken link counts, so that it is an error to read and not a file to do without.
    pub fn has(&self, name: &str) -> bool {
        self.path.join(name).symlink_metadata().is_ok()
    }

    pub fn bad(&self, name: &str, why: impl std::fmt::Display) -> Problem {
        Problem::bad_input(format!("{}: {why}", self.path.join(name).display()))
    }

    fn note(&mut self, name: &str) -> PathBuf {
        self.read.insert(name.into());
        self.path.join(name)
    }

    /// Returns a digest of the files that were read, if any were.
    pub fn digest(&self) -> Result<Option<Digest>> {
        let line = |name: &String| match Digest::of_file(&self.path.join(name)) {
            Ok(digest) => Ok(format!("{digest} {name}\n")),
            Err(why) => Err(self.bad(name, why)),
        };
        let lines = self.read.iter().map(line).collect::<Result<String>>()?;
        Ok((!lines.is_empty()).then(|| Digest::of(lines)))
    }

    pub fn map(&mut self, name: &str) -> Result<Arc<Mmap>> {
        let file = File::open(self.note(name)).map_err(|why| self.bad(name, why))?;
        // SAFETY: the map is read-only. As with any mapped checkpoint, the file must not be
        // rewritten while the engine runs.
        let map = unsafe { Mmap::map(&file) }.map_err(|why| self.bad(name, why))?;
        if map.starts_with(b"version https://git-lfs") {
            return Err(self.bad(name, "it is only a Git LFS pointer: run `git lfs pull`"));
        }
        Ok(Arc::new(map))
    }

    pub fn text(&mut self, name: &str, limit: u64) -> Result<String> {
        input::text(&self.note(name), limit).map_err(|why| self.bad(name, why))
    }

    pub fn json<T: DeserializeOwned>(&mut self, name: &str) -> Result<T> {
        serde_json::from_str(&self.text(name, DOCUMENT_BYTES)?).map_err(|why| self.bad(name, why))
    }
}
