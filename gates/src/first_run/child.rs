//! Runs the program of one step, and keeps what it writes.

use std::io::{BufRead, BufReader, Read, Seek};
use std::process::{Command, ExitStatus, Stdio};
use std::time::Duration;

use anyhow::Result;
use proofmark_protocol::exit;

use crate::evidence::Status;
use crate::system::process::{Group, wait_until};
use crate::system::programs;
use crate::system::terminal::plain;

pub struct Ended {
    /// There is none if it ran out of time.
    pub status: Option<ExitStatus>,
    pub output: String,
    pub log: String,
}

impl Ended {
    pub fn code(&self) -> Option<u8> {
        self.status?.code()?.try_into().ok()
    }

    /// Returns how a program that did not succeed stands, with its error or else its last words.
    pub fn failure(&self) -> (Status, String) {
        let status =
            if self.code() == Some(exit::PENDING) { Status::Pending } else { Status::Fail };
        let error = self.log.lines().find_map(|line| line.strip_prefix("error: "));
        let ending = self.status.map_or("no exit".into(), |status| status.to_string());
        let last_words =
            || format!("it ended with {ending}: {}", self.log.lines().last().unwrap_or_default());
        (status, error.map_or_else(last_words, Into::into))
    }
}

/// Its log is also shown as it comes, since a step takes minutes.
pub fn run(command: &mut Command, limit: Duration) -> Result<Ended> {
    let mut output = tempfile::tempfile()?;
    command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(Stdio::piped());
    let mut group = Group::spawn(command.env("NO_COLOR", "1"))
        .map_err(|why| programs::unstartable(command, &why))?;
    let lines = BufReader::new(group.child.stderr.take().expect("it is piped")).split(b'\n');
    let logger = std::thread::spawn(move || {
        let lines =
            lines.map_while(Result::ok).map(|line| String::from_utf8_lossy(&line).into_owned());
        String::from_iter(
            lines.inspect(|line| eprintln!("{}", plain(line))).map(|line| line + "\n"),
        )
    });
    wait_until(limit, || group.has_exited());
    let status = group.child.try_wait()?;
    // This kills whatever is left, which closes the log.
    drop(group);
    let log = logger.join().expect("the logger does not panic");
    let mut bytes = Vec::new();
    output.rewind()?;
    output.read_to_end(&mut bytes)?;
    Ok(Ended { status, output: String::from_utf8_lossy(&bytes).into(), log })
}
