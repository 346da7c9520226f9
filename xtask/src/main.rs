//! `cargo xtask VERB` builds both binaries, then does what `proofmark VERB` does.

use std::path::Path;
use std::process::{Command, ExitCode};

use xshell::{Shell, cmd};

fn main() -> ExitCode {
    run().unwrap_or_else(|error| {
        eprintln!("error: {error}");
        ExitCode::FAILURE
    })
}

fn run() -> Result<ExitCode, Box<dyn std::error::Error>> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).parent().ok_or("xtask has no workspace")?;
    let target = root.join("target");
    let shell = Shell::new()?;
    shell.change_dir(root);
    // `proofmark.toml` names the engine by its path in `target`.
    cmd!(shell, "cargo build --release --locked --target-dir {target}").quiet().run()?;
    let verifier = target.join("release/proofmark");
    let status = Command::new(verifier).args(std::env::args_os().skip(1)).status()?;
    Ok(status.code().map_or(ExitCode::FAILURE, |code| ExitCode::from(code as u8)))
}
