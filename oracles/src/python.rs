//! The Python programs, which are embedded so that an installed or bundled verifier has them.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::{fs, io};

use proofmark_protocol::Digest;

const FILES: &[(&str, &str)] = &[
    ("baseline.py", include_str!("../python/baseline.py")),
    ("capture.py", include_str!("../python/capture.py")),
    ("checkpoint.py", include_str!("../python/checkpoint.py")),
    ("decoder.py", include_str!("../python/decoder.py")),
    ("experts.py", include_str!("../python/experts.py")),
    ("generation.py", include_str!("../python/generation.py")),
    ("layers.py", include_str!("../python/layers.py")),
    ("names.py", include_str!("../python/names.py")),
    ("taps.py", include_str!("../python/taps.py")),
    ("save.py", include_str!("../python/save.py")),
    ("text.py", include_str!("../python/text.py")),
    ("widening.py", include_str!("../python/widening.py")),
    ("worker.py", include_str!("../python/worker.py")),
];

/// Changes whenever any of the programs does.
pub fn scripts_digest() -> Digest {
    Digest::of(String::from_iter(FILES.iter().map(|(_, text)| *text)))
}

/// Writes them all below `parent`, and returns their folder.
pub(crate) fn unpack(parent: &Path) -> io::Result<PathBuf> {
    let folder = parent.join(scripts_digest().short());
    fs::create_dir_all(&folder)?;
    for (name, text) in FILES {
        let mut file = tempfile::NamedTempFile::new_in(&folder)?;
        file.write_all(text.as_bytes())?;
        file.persist(folder.join(name))?;
    }
    Ok(folder)
}

/// The program that runs a model in compiled PyTorch and speaks the protocol, unpacked below `parent`.
pub fn pytorch_baseline(parent: &Path) -> io::Result<PathBuf> {
    Ok(unpack(parent)?.join("baseline.py"))
}
