//! Finding programs on this machine.

use std::io::{Error, ErrorKind};
use std::path::{Path, PathBuf};
use std::process::Command;

use proofmark_protocol::Problem;

pub const ENGINE: &str = "proofmark-engine";

/// A path starts at `root`, and a bare name is looked up on `PATH`. The engine that was installed
/// beside this verifier comes before any other.
pub fn find(root: &Path, program: &str) -> Option<PathBuf> {
    if program.contains('/') {
        return Some(root.join(program)).filter(|path| path.is_file());
    }
    let beside = std::env::current_exe().ok().filter(|_| program == ENGINE);
    let path = std::env::var_os("PATH").unwrap_or_default();
    let on_path = std::env::split_paths(&path).map(|folder| folder.join(program));
    let beside = beside.map(|verifier| verifier.with_file_name(program));
    beside.into_iter().chain(on_path).find(|place| place.is_file())
}

/// A program that is missing keeps its name, for the error of starting it.
pub fn locate(root: &Path, program: &str) -> PathBuf {
    find(root, program).unwrap_or(program.into())
}

pub fn unstartable(command: &Command, why: &Error) -> Problem {
    let advice = match why.kind() {
        ErrorKind::PermissionDenied => "make it executable, or put its interpreter before it",
        _ => "install it",
    };
    Problem::absent(format!("cannot start `{}`: {why}; {advice}", command.get_program().display()))
}
