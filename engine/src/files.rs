//! The engine's files in the user's cache folder.

use std::io;
use std::path::Path;

use tempfile::NamedTempFile;

/// The file appears only once `write` has succeeded, so no reader sees a part of it.
pub fn write_whole(
    path: &Path,
    write: impl FnOnce(&mut NamedTempFile) -> io::Result<()>,
) -> io::Result<()> {
    let folder = path.parent().unwrap_or(Path::new("."));
    std::fs::create_dir_all(folder)?;
    let mut file = NamedTempFile::new_in(folder)?;
    write(&mut file)?;
    file.persist(path)?;
    Ok(())
}
