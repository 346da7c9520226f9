//! Everything that the verifier asks of git.

use std::io::{Seek, Write};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use proofmark_protocol::Problem;

pub struct Git<'a>(pub &'a Path);

impl Git<'_> {
    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new("git");
        command.arg("--literal-pathspecs").args(arguments).current_dir(self.0).stdin(Stdio::null());
        command
    }

    fn run(&self, arguments: &[&str]) -> Result<String> {
        output(&mut self.command(arguments))
    }

    fn paths(&self, arguments: &[&str]) -> Result<Vec<String>> {
        Ok(self.run(arguments)?.split_terminator('\0').map(Into::into).collect())
    }

    pub fn commit(&self, revision: &str) -> Result<String> {
        let name = format!("{revision}^{{commit}}");
        let hash = self.run(&["rev-parse", "--verify", "--quiet", "--end-of-options", &name]);
        hash.map(|hash| hash.trim().into()).map_err(|_| {
            let advice = match self.run(&["rev-parse", "--is-shallow-repository"]) {
                Ok(answer) if answer.trim() == "true" => "run `git fetch --unshallow`",
                Ok(_) => "fetch the branch or tag that holds it",
                Err(_) => "this is not a git repository",
            };
            Problem::absent(format!("the commit {revision} is not here: {advice}")).into()
        })
    }

    /// Tracked files that differ from HEAD.
    pub fn modified(&self) -> Result<Vec<String>> {
        self.paths(&["diff", "--name-only", "--relative", "-z", "HEAD"])
    }

    pub fn tracked(&self) -> Result<Vec<String>> {
        self.paths(&["ls-files", "-z"])
    }

    pub fn not_ignored(&self) -> Result<Vec<String>> {
        self.paths(&["ls-files", "--cached", "--others", "--exclude-standard", "-z"])
    }

    /// Files under `folder` that were added or changed since `base`, committed or not.
    pub fn changed_since(&self, base: &str, folder: &str) -> Result<Vec<String>> {
        let base = self.commit(base)?;
        let diff =
            ["diff", "--name-only", "--relative", "--diff-filter=d", "-z", &base, "--", folder];
        let untracked = ["ls-files", "--others", "--exclude-standard", "-z", "--", folder];
        Ok([self.paths(&diff)?, self.paths(&untracked)?].concat())
    }

    /// The files under `folder` that the last commit to add or change any there touched.
    pub fn newest(&self, folder: &str) -> Result<Vec<String>> {
        let log = ["log", "-1", "--format=", "--name-only", "--relative", "--diff-filter=d", "-z"];
        self.paths(&[&log[..], &["--", folder]].concat())
    }

    pub fn is_ancestor(&self, commit: &str, of: &str) -> bool {
        self.run(&["merge-base", "--is-ancestor", commit, of]).is_ok()
    }

    /// Applies a unified diff to a folder that is no repository.
    pub fn apply(&self, diff: &str) -> Result<()> {
        let mut file = tempfile::tempfile()?;
        file.write_all(diff.as_bytes()).and_then(|()| file.rewind())?;
        let mut apply = self.command(&["apply", "--recount"]);
        output(apply.stdin(file).env("GIT_CEILING_DIRECTORIES", self.0.parent().unwrap_or(self.0)))
            .map(drop)
    }

    /// Returns the path, and each one that the file had before it was moved.
    pub fn names(&self, path: &str) -> Result<Vec<String>> {
        let log = [
            "log",
            "--follow",
            "--format=",
            "--name-status",
            "--relative",
            "--diff-filter=RC",
            "-z",
            "--",
            path,
        ];
        let changes = self.paths(&log)?;
        // A copy is another file, with a history of its own.
        let moves = changes.chunks_exact(3).take_while(|change| change[0].trim().starts_with('R'));
        Ok([path.into()].into_iter().chain(moves.map(|change| change[1].clone())).collect())
    }

    /// The commit's copy of a file, if it has one.
    pub fn show(&self, commit: &str, path: &str) -> Option<String> {
        self.run(&["show", &format!("{commit}:./{path}")]).ok()
    }

    /// Writes a commit's files into `folder`, through an index of its own.
    pub fn export(&self, commit: &str, folder: &Path) -> Result<()> {
        let index = tempfile::tempdir()?;
        let prefix = format!("--prefix={}/", folder.display());
        // The project may lie in a subfolder of the repository, and only that is written.
        let tree = self.run(&["rev-parse", &format!("{commit}:./")])?;
        let top = self.run(&["rev-parse", "--show-toplevel"])?;
        let top = Git(Path::new(top.trim_end_matches('\n')));
        for arguments in [&["read-tree", tree.trim()][..], &["checkout-index", "--all", &prefix]] {
            output(top.command(arguments).env("GIT_INDEX_FILE", index.path().join("index")))?;
        }
        Ok(())
    }
}

fn output(command: &mut Command) -> Result<String> {
    let output = command.output().context("cannot run git")?;
    ensure!(output.status.success(), "git: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
