//! Scratch git repositories for the verifier to work on.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::PathBuf;
use std::process::Command;

use proofmark_protocol::list_files;
use tempfile::TempDir;

use crate::{RELEASE, Ran, command, root, run};

const ENGINE: &str = "target/release/proofmark-engine";

pub struct Project(TempDir);

impl Project {
    pub fn empty() -> Self {
        let project = Self(tempfile::tempdir().unwrap());
        project.git(&["init", "--quiet"]);
        project.write(".gitignore", "/target\n");
        project
    }

    /// A committed copy of this workspace. It shares the workspace's builds, so nothing is
    /// compiled twice, but has evidence of its own.
    pub fn workspace() -> Self {
        let project = Self::empty();
        let entries = "Cargo.toml Cargo.lock proofmark.toml engine fuzz gates mutations oracles protocol specs tests xtask";
        for name in list_files(root(), &Vec::from_iter(entries.split(' '))).unwrap() {
            project.write(&name, fs::read(root().join(&name)).unwrap());
        }
        fs::create_dir_all(project.path("target/proofmark")).unwrap();
        fs::create_dir_all(root().join("target/proofmark/builds")).unwrap();
        fs::create_dir_all(root().join("target/proofmark/scratch")).unwrap();
        for shared in
            ["builds", "scratch", "scratch.lock"].map(|name| format!("target/proofmark/{name}"))
        {
            symlink(root().join(&shared), project.path(&shared)).unwrap();
        }
        symlink(&*RELEASE, project.path("target/release")).unwrap();
        project.commit();
        project
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    #[track_caller]
    pub fn edit(&self, name: &str, from: &str, to: &str) {
        let text = self.read(name);
        assert!(text.contains(from), "`{from}` is not in {name}");
        self.write(name, text.replacen(from, to, 1));
    }

    /// Replaces the engine with a shell script, in which `$REAL` is the shipped one.
    pub fn wrap_engine(&self, script: &str) {
        if self.path("target/release").is_symlink() {
            fs::remove_file(self.path("target/release")).unwrap();
        }
        let real = RELEASE.join("proofmark-engine");
        let (draft, text) =
            ("target/draft", format!("#!/bin/sh\nREAL='{}'\n{script}\n", real.display()));
        self.write(draft, text);
        fs::set_permissions(self.path(draft), fs::Permissions::from_mode(0o755)).unwrap();
        fs::create_dir_all(self.path("target/release")).unwrap();
        // Copied by another process: a file that this one has had open for writing can be "busy"
        // in the children that other tests fork.
        run(command("cp").args([draft, ENGINE]).current_dir(&self.0), "").exits(0);
    }

    pub fn git(&self, arguments: &[&str]) -> String {
        let identity = [
            "-c",
            "user.name=test",
            "-c",
            "user.email=test@example.com",
            "-c",
            "commit.gpgsign=false",
        ];
        run(command("git").args(identity).args(arguments).current_dir(&self.0), "").exits(0).stdout
    }

    /// The new commit's hash.
    pub fn commit(&self) -> String {
        self.git(&["add", "--all"]);
        self.git(&["commit", "--quiet", "--allow-empty", "--message=step"]);
        self.git(&["rev-parse", "HEAD"]).trim().into()
    }

    /// `arguments` are split at spaces.
    pub fn verifier(&self, arguments: &str) -> Command {
        let mut verifier = command(RELEASE.join("proofmark"));
        verifier.args(arguments.split(' ')).current_dir(&self.0);
        verifier
    }

    pub fn proofmark(&self, arguments: &str) -> Ran {
        run(&mut self.verifier(arguments), "")
    }
}
