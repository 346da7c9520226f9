//! Which Python runs the oracle.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::Project;
use crate::system::files;

/// It lies among the verifier's output, since a path is of one machine.
const REMEMBERED: &str = "oracle-python";

#[derive(clap::Args)]
pub struct OraclePython {
    /// A Python with torch and transformers, for the oracle [default: the one that `new` last had
    /// in this project, or python3]
    #[arg(long)]
    python: Option<PathBuf>,
}

impl OraclePython {
    pub fn path(&self) -> PathBuf {
        let remembered = || {
            let project = Project::around().ok()??;
            files::read_text(&project.output().join(REMEMBERED)).ok().map(PathBuf::from)
        };
        self.python.clone().or_else(remembered).unwrap_or("python3".into())
    }

    /// The commands that messages suggest then work as they are printed.
    pub fn remember(&self, project: &Project) -> Result<()> {
        let Some(python) = &self.python else { return Ok(()) };
        let python = from_anywhere(python)?;
        files::write(&project.output().join(REMEMBERED), python.as_os_str().as_encoded_bytes())
    }
}

/// Returns a name of the program that holds in any working folder. A bare one is looked for on the path.
pub fn from_anywhere(python: &Path) -> Result<PathBuf> {
    let is_bare = python.parent() == Some(Path::new(""));
    Ok(if is_bare { python.into() } else { std::path::absolute(python)? })
}
