//! ROCm 7's default output, which is a SQLite database.
//!
//! Its rows are reached through views, which only SQLite itself can evaluate. `rocprofv3` is written
//! in Python, so a machine that traces has Python's `sqlite3`, and the verifier need not carry one.

use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Result, ensure};
use tempfile::TempDir;

use crate::system::programs;

pub const EXTENSION: &str = ".db";

/// Returns a folder with the database's kernels and regions as CSV files.
pub fn export(database: &Path) -> Result<TempDir> {
    let folder = tempfile::tempdir()?;
    let mut python = Command::new("python3");
    python.args(["-I", "-c", include_str!("rocpd.py")]).arg(database).arg(folder.path());
    let ran = python.stdin(Stdio::null()).output();
    let ran = ran.map_err(|why| programs::unstartable(&python, &why))?;
    ensure!(
        ran.status.success(),
        "{} cannot be read as a database of rocprofv3: {}",
        database.display(),
        String::from_utf8_lossy(&ran.stderr).lines().last().unwrap_or("Python failed")
    );
    Ok(folder)
}
