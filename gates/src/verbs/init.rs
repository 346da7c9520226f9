//! `proofmark init`.

use std::path::Path;

use anyhow::{Result, ensure};

use super::Format;
use crate::files;
use crate::verdict::Status;

const STARTER: [(&str, &str); 5] = [
    ("proofmark.toml", include_str!("../../starter/project.toml")),
    ("proofmark/starter.md", include_str!("../../starter/starter.md")),
    ("proofmark/mutants/starter.toml", include_str!("../../starter/mutants.toml")),
    ("proofmark/example/largest.sh", include_str!("../../starter/largest.sh")),
    ("proofmark/example/check.sh", include_str!("../../starter/check.sh")),
];

pub fn run(format: Format) -> Result<Status> {
    for (path, _) in STARTER {
        ensure!(
            Path::new(path).symlink_metadata().is_err(),
            "{path} exists already, so nothing was written"
        );
    }
    STARTER
        .iter()
        .try_for_each(|(path, text)| files::write(&Path::new(".").join(path), text.as_bytes()))?;
    format.print(&STARTER.map(|(path, _)| path), |paths| {
        paths.iter().for_each(|path| println!("wrote {path}"));
        println!(
            "Next: proofmark gate. For a receipt, commit these first, and have git ignore `target`"
        );
    })?;
    Ok(Status::Pass)
}
