//! Runs the program behind a command check.

use std::io::{Read, Seek, SeekFrom};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::Result;
use proofmark_protocol::Problem;

use crate::evidence::{Answer, Stop};
use crate::system::process::{Group, wait_until};

/// Tells a command which binary it is checking.
pub const ENGINE_VARIABLE: &str = "PROOFMARK_ENGINE";
/// How much of the end of the output is kept.
const OUTPUT_BYTES: u64 = 1 << 16;

pub fn run(command: &mut Command, timeout: Duration) -> Result<Result<Answer, Stop>> {
    let mut log = tempfile::tempfile()?;
    command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log.try_clone()?);
    let mut group = match Group::spawn(command) {
        Ok(group) => group,
        Err(why) => {
            let message =
                format!("cannot run {}: {why}; install it", command.get_program().display());
            return Ok(Err(Stop::Reported(Problem::absent(message))));
        }
    };
    if !wait_until(timeout, || group.has_exited()) {
        return Ok(Err(Stop::TimedOut));
    }
    let status = group.child.wait()?;
    let mut output = Vec::new();
    log.seek(SeekFrom::Start(log.metadata()?.len().saturating_sub(OUTPUT_BYTES)))?;
    log.read_to_end(&mut output)?;
    let mut output = String::from_utf8_lossy(&output).into_owned();
    // Records are committed, and should not say where their author keeps the project.
    if let Some(root) = command.get_current_dir().and_then(|root| root.to_str()) {
        output = output.replace(&format!("{root}/"), "");
    }
    Ok(Ok(Answer::Command { exit_code: status.code(), output }))
}
