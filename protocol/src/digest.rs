//! SHA-256 digests of bytes, files and source trees.
//!
//! An engine embeds the digest of its build inputs, and the verifier recomputes it from the
//! checkout. Both use this code, so they cannot disagree on the recipe.

use std::path::Path;
use std::{fmt, fs, io};

use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

/// 64 lowercase hex digits.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Digest(String);

impl Digest {
    pub fn of(bytes: impl AsRef<[u8]>) -> Self {
        Self(format!("{:x}", Sha256::digest(bytes)))
    }

    pub fn of_file(path: &Path) -> io::Result<Self> {
        let mut hasher = Sha256::new();
        let file = fs::File::open(path).map_err(|error| naming(path, error))?;
        io::copy(&mut io::BufReader::with_capacity(1 << 20, file), &mut hasher)
            .map_err(|error| naming(path, error))?;
        Ok(Self(format!("{:x}", hasher.finalize())))
    }

    /// Covers the name and content of every file that [`list_files`] finds.
    pub fn of_tree(root: &Path, entries: &[impl AsRef<str>]) -> io::Result<Self> {
        let mut listing = String::new();
        for name in list_files(root, entries)? {
            listing += &format!("{}  {name}\n", Self::of_file(&root.join(&name))?);
        }
        Ok(Self::of(listing))
    }

    /// For a build script: sets `PROOFMARK_BUILD` to the digest of the build's inputs. They are paths
    /// from the root of the `workspace`, or of the `package` if that has no workspace around it.
    pub fn embed_build(workspace: &[&str], package: &[&str]) -> io::Result<()> {
        let in_workspace = Path::new("../protocol/Cargo.toml").exists();
        let (root, inputs) = if in_workspace { ("..", workspace) } else { (".", package) };
        for input in inputs {
            println!("cargo::rerun-if-changed={root}/{input}");
        }
        println!("cargo::rustc-env=PROOFMARK_BUILD={}", Self::of_tree(Path::new(root), inputs)?);
        Ok(())
    }

    pub fn short(&self) -> &str {
        &self.0[..12]
    }
}

impl TryFrom<String> for Digest {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if text.len() == 64 && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f')) {
            Ok(Self(text))
        } else {
            Err(format!("`{text}` is not a SHA-256 digest of 64 lowercase hex digits"))
        }
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// The sorted paths, relative to `root`, of the files at or below `entries`. Hidden files inside
/// a folder are left out, since editors keep their swap files there, and so is Python's cache.
pub fn list_files(root: &Path, entries: &[impl AsRef<str>]) -> io::Result<Vec<String>> {
    let mut pending: Vec<String> = entries.iter().map(|entry| entry.as_ref().into()).collect();
    let mut files = Vec::new();
    while let Some(name) = pending.pop() {
        let path = root.join(&name);
        if !fs::metadata(&path).map_err(|error| naming(&path, error))?.is_dir() {
            files.push(name);
            continue;
        }
        for child in fs::read_dir(&path).map_err(|error| naming(&path, error))? {
            let child = child?.file_name().to_string_lossy().into_owned();
            if !child.starts_with('.') && child != "__pycache__" {
                pending.push(format!("{name}/{child}"));
            }
        }
    }
    files.sort();
    files.dedup();
    Ok(files)
}

fn naming(path: &Path, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("cannot read {}: {error}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tree_digest_follows_content_and_names_but_not_hidden_files() {
        let root = tempfile::tempdir().unwrap();
        let source = root.path().join("src");
        let digest = || Digest::of_tree(root.path(), &["src"]).unwrap();
        fs::create_dir(&source).unwrap();
        fs::write(source.join("a"), "1").unwrap();
        let first = digest();
        fs::write(source.join(".a.swp"), "1").unwrap();
        fs::create_dir(source.join("__pycache__")).unwrap();
        fs::write(source.join("__pycache__/a.pyc"), "1").unwrap();
        assert_eq!(digest(), first);
        fs::write(source.join("a"), "2").unwrap();
        let second = digest();
        assert_ne!(second, first);
        fs::rename(source.join("a"), source.join("b")).unwrap();
        assert_ne!(digest(), second);
    }

    #[test]
    fn a_missing_input_is_an_error() {
        let error = Digest::of_tree(Path::new("/nowhere"), &["src"]).unwrap_err();
        assert!(error.to_string().contains("/nowhere/src"));
    }
}
