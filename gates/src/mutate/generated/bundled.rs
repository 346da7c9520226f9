//! The generated mutants of a bundle, which is for a host that cannot list or build them.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::Row;
use super::build::Woven;
use super::list::{self, Listed};
use crate::project::Project;
use crate::project::builds::{self, Binary};
use crate::system::files;

#[derive(Serialize, Deserialize)]
pub struct Bundled {
    format: u32,
    backend: String,
    /// All of the mutants are woven into this, but for those in `left_out`.
    pub binary: Binary,
    mutants: Vec<Listed>,
    left_out: Vec<Row>,
}

impl Bundled {
    pub const FILE: &str = "generated.json";

    pub fn build(project: &Project, backend: &str) -> Result<Self> {
        let sources = builds::sources(project)?;
        let mutants = list::generated(project, &sources, backend)?;
        let Woven { binary, left_out, .. } =
            Woven::of(project, &sources, &Vec::from_iter(&mutants))?;
        Ok(Self { format: files::FORMAT, backend: backend.into(), binary, mutants, left_out })
    }

    pub(super) fn open(project: &Project, backend: &str) -> Result<(Vec<Listed>, Woven)> {
        let path = project.root.join(Self::FILE);
        let lacking = format!(
            "this bundle has no generated mutants for {backend}: make one with `bundle --generated {backend}`"
        );
        ensure!(path.exists(), "{lacking}");
        let bundled: Self = files::read_json(&path)?;
        ensure!(bundled.backend == backend, "{lacking}");
        Ok((bundled.mutants, Woven::for_good(bundled.binary, bundled.left_out)))
    }
}
