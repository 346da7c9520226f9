//! The command rule. An exit code alone proves nothing: a filter can match no test and succeed,
//! and a test can fail in its set-up. So the output must also show which of the two happened.
//!
//! Nor does the output prove that the engine ran, since most simple checks call a missing answer
//! a wrong one. So each check also meets dead engines, which exit at once. If it prints `fails` for
//! one of those, then its failures count only where a launcher saw the engine run and exit 0.

#[cfg(test)]
mod tests;

use proofmark_protocol::exit;

use super::{Cause, Checked, Finding, Judge, fail, guard, guards};
use crate::evidence::command::{CommandAnswer, CommandRun, WatchedRun};
use crate::evidence::{Answer, Observations, Stop};
use crate::plan::{Assertion, Plan, Safeguard, Script, Trial, TrialId};

/// As in `Problem::lacks`, so that a check can pass on the engine's own words.
const LACKS: &str = "lacks the capability `";
const ADVICE: &str = "make the check stop without printing its `fails` text when the engine dies";

/// Returns the exit statuses of the dead engines that the plan's checks must meet.
pub fn dead_statuses(plan: &Plan) -> &'static [&'static str] {
    // An engine that exits 0 has run, so only a strict project minds if its silence is called wrong.
    if plan.strict_commands { &["0", "1", "2"] } else { &["1", "2"] }
}

/// Whether the check failed in a way that only a watched run can tell from a dead engine.
pub fn needs_watching(script: &Script, answer: &CommandAnswer) -> bool {
    failure(script, &answer.run).is_some() && blamed_status(script, answer).is_some()
}

pub fn check(judge: &Judge, name: &TrialId, observations: &Observations) -> Checked<String> {
    let plan = judge.plan;
    let observation =
        observations.trials.get(name).ok_or_else(|| Finding::Unobserved(name.clone()))?;
    let answer = observation.outcome.as_ref().map_err(|stop| guards::stopped(name, stop))?;
    let script = plan.trials.get(name).and_then(Trial::script);
    let (Some(script), Answer::Command(answer)) = (script, answer) else {
        return Err(Finding::Broken(Cause::Guard, format!("`{name}` ran no command")));
    };
    let read = read(script, &answer.run);
    let line = match plan.has(Safeguard::DeadEngine) {
        true => beside_dead_engines(plan, script, answer, read)?,
        false => read?,
    };
    Ok(if plan.has(Safeguard::CommandDevice) { with_place(plan, line) } else { line })
}

/// Returns what one run says, taken at its word.
fn read(script: &Script, run: &CommandRun) -> Checked<String> {
    let last_line = || run.output.trim().lines().last().unwrap_or_default().to_owned();
    match (run.exit_code, line_with(run, &script.fails)) {
        (Some(0), Some(line)) => {
            Err(Finding::Broken(Cause::Guard, format!("it exited 0 after printing: {line}")))
        }
        (Some(0), None) => {
            let line = line_with(run, &script.passes);
            guard(line.is_some(), || format!("it exited 0 without printing `{}`", script.passes))?;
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

fn line_with(run: &CommandRun, text: &str) -> Option<String> {
    run.output.lines().find(|line| line.contains(text)).map(|line| line.trim().to_owned())
}

/// Returns the line in which the run says that its assertion failed.
fn failure(script: &Script, run: &CommandRun) -> Option<String> {
    match read(script, run) {
        Err(Finding::Broken(Cause::Assertion(_), line)) => Some(line),
        _ => None,
    }
}

/// Returns the capability that the run says the engine lacks, and the line that says so.
fn lack(run: &CommandRun) -> Option<(String, String)> {
    let line = line_with(run, LACKS)?;
    let (capability, _) = line.split_once(LACKS)?.1.split_once('`')?;
    Some((capability.into(), line))
}

fn dead_runs(answer: &CommandAnswer) -> impl Iterator<Item = (&String, &CommandRun)> {
    answer.dead_engines.iter().filter_map(|(status, run)| Some((status, run.as_ref().ok()?)))
}

/// Returns the exit status of a dead engine for which the check prints its `fails` text.
fn blamed_status<'a>(script: &Script, answer: &'a CommandAnswer) -> Option<&'a String> {
    let mut blamed = dead_runs(answer).filter(|(_, run)| run.output.contains(&script.fails));
    blamed.next().map(|(status, _)| status)
}

fn beside_dead_engines(
    plan: &Plan,
    script: &Script,
    answer: &CommandAnswer,
    read_alone: Checked<String>,
) -> Checked<String> {
    match read_alone {
        Ok(line) => {
            met_dead_engines(plan, answer)?;
            needs_an_engine(plan, script, answer).map(|()| line)
        }
        Err(Finding::Broken(Cause::Assertion(_), line)) => {
            met_dead_engines(plan, answer)?;
            if needs_watching(script, answer) {
                engine_ran(script, answer.watched.as_ref(), &line)?;
            }
            fail(Assertion::CommandFailed, line)
        }
        Err(Finding::Pending(why)) => {
            let Some((capability, line)) = lack(&answer.run) else {
                return Err(Finding::Pending(why));
            };
            met_dead_engines(plan, answer)?;
            Err(match dead_runs(answer).any(|(_, run)| lack(run).is_some()) {
                true => {
                    Finding::Broken(Cause::Crash, format!("a dead engine gets this too: {line}"))
                }
                false => Finding::Broken(Cause::Lacks(capability), line),
            })
        }
        other => other,
    }
}

/// A check that waits for a dead engine until its time is up has not blamed it, so that counts.
fn met_dead_engines(plan: &Plan, answer: &CommandAnswer) -> Checked<()> {
    let has_met = |status: &&str| {
        matches!(answer.dead_engines.get(*status), Some(Ok(_) | Err(Stop::TimedOut)))
    };
    match dead_statuses(plan).iter().all(has_met) {
        true => Ok(()),
        false => {
            Err(Finding::Pending("the check did not run on a dead engine: run it again".into()))
        }
    }
}

fn needs_an_engine(plan: &Plan, script: &Script, answer: &CommandAnswer) -> Checked<()> {
    let passed = dead_runs(answer).filter(|(_, run)| read(script, run).is_ok()).count();
    // A check may be about one exit status, and then it passes on the stand-in that has it.
    let tolerated = if plan.strict_commands { 0 } else { 1 };
    guard(passed <= tolerated, || {
        "it also passes with an engine that exits at once: make it check what $PROOFMARK_ENGINE answers"
            .into()
    })?;
    match blamed_status(script, answer).filter(|_| plan.strict_commands) {
        None => Ok(()),
        Some(status) => Err(Finding::Broken(
            Cause::Guard,
            format!(
                "it prints `{}` for an engine that exits {status} at once, which `strict_commands` forbids: {ADVICE}",
                script.fails
            ),
        )),
    }
}

fn engine_ran(script: &Script, watched: Option<&WatchedRun>, line: &str) -> Checked<()> {
    let unknown = |why: &str| {
        Err(Finding::Pending(format!(
            "it printed `{line}`, as it might for a dead engine, and {why}: {ADVICE}"
        )))
    };
    let Some(watched) = watched else { return unknown("nothing shows that this one ran") };
    if let Some(status) = watched.exit_statuses.iter().find(|status| **status != 0) {
        let why = format!("the engine exited with status {status}, and the check printed: {line}");
        return Err(Finding::Broken(Cause::Crash, why));
    }
    if watched.starts == 0 {
        return unknown("it did not start $PROOFMARK_ENGINE as a program or with sh");
    }
    if watched.exit_statuses.len() != watched.starts {
        return unknown("the engine's exit was not seen");
    }
    match watched.run.as_ref().ok().and_then(|run| failure(script, run)) {
        Some(_) => Ok(()),
        None => unknown("it did not fail again while the engine was watched"),
    }
}

/// A command has no handshake, so the verifier knows only what it asked for.
fn with_place(plan: &Plan, line: String) -> String {
    let backend = &plan.backend;
    match &plan.runtime {
        Some(runtime) => format!("{line} (told to use {backend} on the runtime `{runtime}`)"),
        None if backend == "cpu" => line,
        None => format!("{line} (told to use {backend}; the verifier saw no device in this check)"),
    }
}
