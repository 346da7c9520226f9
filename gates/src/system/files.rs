//! Reading and writing the verifier's versioned files.

use std::fs;
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use proofmark_protocol::input;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The version of every format that this crate defines. They part ways when one changes.
pub const FORMAT: u32 = 1;

#[derive(Deserialize)]
struct Versioned {
    format: u32,
}

pub fn check_format(format: u32) -> Result<()> {
    ensure!(format == FORMAT, "it has format {format}, and this Proofmark reads format {FORMAT}");
    Ok(())
}

pub fn read_text(path: &Path) -> Result<String> {
    input::text(path, input::DOCUMENT_BYTES).with_context(|| cannot_read(path))
}

/// Text that a program wrote, which may be far longer.
pub fn read_data(path: &Path) -> Result<String> {
    input::text(path, input::DATA_BYTES).with_context(|| cannot_read(path))
}

fn cannot_read(path: &Path) -> String {
    format!("cannot read {}", path.display())
}

pub fn read_toml<T: DeserializeOwned>(path: &Path) -> Result<T> {
    // A line end inside a string is the same, however the file was saved.
    let text = read_text(path)?.replace("\r\n", "\n");
    let parse = || {
        check_format(toml::from_str::<Versioned>(&text)?.format)?;
        anyhow::Ok(toml::from_str(&text)?)
    };
    parse().with_context(|| path.display().to_string())
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let text = read_data(path)?;
    let parse = || {
        check_format(serde_json::from_str::<Versioned>(&text)?.format)?;
        anyhow::Ok(serde_json::from_str(&text)?)
    };
    parse().with_context(|| path.display().to_string())
}

/// Replaces the file in one step, so that an interrupted write loses nothing.
pub fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    let attempt = || {
        fs::create_dir_all(path.parent().unwrap_or(Path::new(".")))?;
        let mut partial = path.as_os_str().to_owned();
        partial.push(format!(".{}.partial", std::process::id()));
        fs::File::create(&partial)?.write_all(bytes)?;
        fs::rename(&partial, path)
    };
    attempt().with_context(|| format!("cannot write {}", path.display()))
}

pub fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    write(path, (serde_json::to_string_pretty(value)? + "\n").as_bytes())
}

/// On one line, for raw observations.
pub fn write_compact_json(path: &Path, value: &impl Serialize) -> Result<()> {
    write(path, (serde_json::to_string(value)? + "\n").as_bytes())
}

pub fn copy(source: &Path, target: &Path) -> Result<()> {
    let attempt = || {
        fs::create_dir_all(target.parent().unwrap_or(Path::new(".")))?;
        fs::copy(source, target).map(drop)
    };
    attempt().with_context(|| format!("cannot copy {} to {}", source.display(), target.display()))
}

/// What the kernel notes of a file, and of the link to it. Any write or replacement changes it,
/// even one that puts the content and the modification time back.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stamp([(u64, u64, i64, i64); 2]);

pub fn stamp(path: &Path) -> std::io::Result<Stamp> {
    let both = [path.metadata()?, path.symlink_metadata()?];
    Ok(Stamp(both.map(|file| (file.ino(), file.len(), file.ctime(), file.ctime_nsec()))))
}

/// Removes a file or a folder, if there is one.
pub fn remove(path: &Path) -> Result<()> {
    let removed = if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) };
    match removed {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(()),
        other => other.with_context(|| format!("cannot remove {}", path.display())),
    }
}

/// Waits for an exclusive lock, which lasts until the file is dropped.
pub fn lock(path: &Path) -> Result<fs::File> {
    let attempt = || {
        fs::create_dir_all(path.parent().unwrap_or(Path::new(".")))?;
        let file = fs::File::create(path)?;
        if file.try_lock().is_err() {
            eprintln!("waiting for another run to release {}", path.display());
            file.lock()?;
        }
        std::io::Result::Ok(file)
    };
    attempt().with_context(|| format!("cannot lock {}", path.display()))
}
