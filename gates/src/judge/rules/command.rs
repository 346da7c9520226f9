//! The command rule. An exit code alone proves nothing: a filter can match no test and succeed,
//! and a test can fail in its set-up. So the output must also show which of the two happened.

use proofmark_protocol::exit;

use super::{Cause, Checked, Finding, Judge, fail, guard, guards};
use crate::evidence::{Answer, Observations};
use crate::plan::TrialId;
use crate::plan::{Assertion, Work};

pub fn check(judge: &Judge, name: &TrialId, observations: &Observations) -> Checked<String> {
    let observation =
        observations.trials.get(name).ok_or_else(|| Finding::Unobserved(name.clone()))?;
    let answer = observation.outcome.as_ref().map_err(|stop| guards::stopped(name, stop))?;
    let work = judge.plan.trials.get(name).map(|trial| &trial.work);
    let (Some(Work::Command(command)), Answer::Command { exit_code, output }) = (work, answer)
    else {
        return Err(Finding::Broken(Cause::Guard, format!("`{name}` ran no command")));
    };
    let line_with = |text: &str| {
        output.lines().find(|line| line.contains(text)).map(|line| line.trim().to_owned())
    };
    let last_line = || output.trim().lines().last().unwrap_or_default().to_owned();
    match (*exit_code, line_with(&command.fails)) {
        (Some(0), Some(line)) => {
            Err(Finding::Broken(Cause::Guard, format!("it exited 0 after printing: {line}")))
        }
        (Some(0), None) => {
            let line = line_with(&command.passes);
            guard(line.is_some(), || format!("it exited 0 without printing `{}`", command.passes))?;
            Ok(line.unwrap_or_default())
        }
        (Some(_), Some(line)) => fail(Assertion::CommandFailed, line),
        (Some(code), None) if code == i32::from(exit::PENDING) => {
            Err(Finding::Pending(last_line()))
        }
        _ => Err(Finding::Broken(
            Cause::Crash,
            format!("it failed before its assertion: {}", last_line()),
        )),
    }
}
