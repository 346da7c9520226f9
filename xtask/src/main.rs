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
    let build = cmd!(shell, "cargo build --release --locked --target-dir {target}");
    own_variables().fold(build, |build, name| build.env_remove(name)).quiet().run()?;
    let verifier = target.join("release/proofmark");
    let mut verifier = Command::new(verifier);
    for name in own_variables() {
        verifier.env_remove(name);
    }
    let status = verifier.args(std::env::args_os().skip(1)).status()?;
    Ok(status.code().map_or(ExitCode::FAILURE, |code| ExitCode::from(code as u8)))
}

/// What `cargo run` says about this package. Some build scripts watch these, and would run again.
fn own_variables() -> impl Iterator<Item = String> {
    let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    names.filter(|name| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_"))
}
