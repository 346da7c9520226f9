//! What the end-to-end tests share: the release binaries, and fixtures to run them on.

pub mod checkpoint;
mod dead_engine;
pub mod malformed_ops;
pub mod project;
pub mod scripted;
pub mod server;

use std::ffi::OsStr;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use serde_json::Value;

pub use self::dead_engine::lacks;

pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("the tests lie in the workspace")
}

/// Without what cargo says about the tests' package: some build scripts watch that.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    for (name, _) in std::env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            command.env_remove(&name);
        }
    }
    command
}

/// The folder of the shipped binaries, which are built first.
pub static RELEASE: LazyLock<PathBuf> = LazyLock::new(|| {
    let target = root().join("target");
    let mut cargo = command("cargo");
    run(
        cargo
            .args(["build", "--release", "--locked", "--target-dir"])
            .arg(&target)
            .current_dir(root()),
        "",
    )
    .exits(0);
    target.join("release")
});

/// The engine that a gate names, or else the shipped one.
pub fn engine() -> Command {
    command(
        std::env::var_os("PROOFMARK_ENGINE")
            .map_or_else(|| RELEASE.join("proofmark-engine"), Into::into),
    )
}

#[derive(Debug)]
pub struct Ran {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

/// Runs a program to its end. If it is the engine that a gate names, and it dies without an answer,
/// the test stops here and never reaches its own assertion.
pub fn run(command: &mut Command, input: &str) -> Ran {
    let ran = run_unguarded(command, input);
    if std::env::var_os("PROOFMARK_ENGINE").is_some_and(|engine| engine == command.get_program()) {
        dead_engine::require_an_answer(&ran);
    }
    ran
}

/// Only for a test whose claim is that the engine does not crash, once it has seen the engine run.
pub fn run_unguarded(command: &mut Command, input: &str) -> Ran {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap_or_else(|why| panic!("cannot start {command:?}: {why}"));
    // A program that refuses to start closes its input early, which its exit code shows.
    let _ = child.stdin.take().expect("it is piped").write_all(input.as_bytes());
    let output = child.wait_with_output().expect("it can be waited for");
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into());
    Ran { code: output.status.code(), stdout, stderr }
}

impl Ran {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "\n{}\n{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        let said = self.stdout.contains(text) || self.stderr.contains(text);
        assert!(said, "`{text}` is not in:\n{}\n{}", self.stdout, self.stderr);
        self
    }

    pub fn json_lines(&self) -> Vec<Value> {
        self.stdout
            .lines()
            .map(|line| serde_json::from_str(line).expect("each line is JSON"))
            .collect()
    }
}
