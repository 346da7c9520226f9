//! The profiler can exit 0 and still have lost rows. No IO.

use std::collections::HashSet;

use super::read::{Process, Row};
use super::{Role, Trace, inside};
use crate::evidence::trace::WindowNs;

/// An engine may make no call in the moment between its last reply and the window's end.
const MAX_SLACK_NS: u64 = 20_000_000;

/// Empty if the trace is complete.
pub fn gaps(trace: &Trace, window: Option<&WindowNs>) -> Vec<String> {
    let mut gaps = trace.damage.clone();
    let all = |rows: fn(&Process) -> &Vec<Row>| trace.processes.iter().flat_map(rows);
    let kernels = all(|p| &p.kernels);
    let calls = all(|p| &p.calls);
    if !kernels.clone().any(|row| inside(window, row)) {
        gaps.push("there are no kernel rows: trace with --kernel-trace".into());
    }
    let firsts =
        trace.processes.iter().filter_map(|it| it.kernels.iter().map(|k| (k.start, k.end)).min());
    if HashSet::<_>::from_iter(firsts.clone()).len() < firsts.count() {
        gaps.push("two files hold the same kernels: keep one copy of the run".into());
    }
    if trace.has_calls {
        if !calls.clone().any(|row| inside(window, row)) {
            let why = "there are no HIP API rows: trace again, or remove their file to read the kernels alone";
            gaps.push(why.into());
        }
        gaps.extend(uncovered("calls", calls, window));
        gaps.extend(trace.processes.iter().flat_map(|process| joins(trace, process, window)));
    } else {
        if kernels.clone().next().is_some() && !trace.columns.contains("dispatch_id") {
            gaps.push(
                "with neither HIP calls nor dispatch ids, a lost kernel would not show".into(),
            );
        }
        gaps.extend(uncovered("kernels", kernels, window));
    }
    gaps
}

fn uncovered<'t>(
    what: &str,
    rows: impl Iterator<Item = &'t Row> + Clone,
    window: Option<&WindowNs>,
) -> Option<String> {
    let window = window?;
    let first = rows.clone().map(|row| row.start).min()?;
    let last = rows.map(|row| row.end).max()?;
    let slack = ((window.end() - window.start()) / 100).min(MAX_SLACK_NS);
    (first > window.start().saturating_add(slack) || last.saturating_add(slack) < *window.end())
        .then(|| format!("the {what} span {first}..{last}, which does not cover the window"))
}

fn joins(trace: &Trace, process: &Process, window: Option<&WindowNs>) -> Vec<String> {
    let mut capturing = false;
    let mut empty = [0; 2];
    let mut joined = 0;
    let mut graphs = Vec::<&[Row]>::new();
    let mut seen = HashSet::new();
    for call in &process.calls {
        let name = &trace.names[call.name as usize];
        let role = trace.roles[call.name as usize];
        // Launches within a capture are recorded, and run nothing.
        capturing = name.starts_with("hipStreamBeginCapture")
            || capturing && !name.starts_with("hipStreamEndCapture");
        let kernels = process.kernels_of(call);
        if !kernels.is_empty() && !seen.insert(call.correlation) {
            return vec![format!("two calls have the correlation id {}", call.correlation)];
        }
        joined += kernels.iter().filter(|kernel| inside(window, kernel)).count();
        if role.launches() && !capturing && inside(window, call) && kernels.is_empty() {
            empty[usize::from(role == Role::KernelLaunch)] += 1;
        }
        graphs.extend((role == Role::GraphLaunch && !kernels.is_empty()).then_some(kernels));
    }
    let orphans = process.kernels.iter().filter(|k| inside(window, k)).count().abs_diff(joined);
    let counts = [
        (empty[0], "graph launches join to no kernel"),
        (empty[1], "kernel launches join to no kernel"),
        (orphans, "kernels do not join to exactly one call"),
    ];
    let counts = counts.into_iter().filter(|(count, _)| *count > 0);
    let mut gaps = Vec::from_iter(counts.map(|(count, what)| format!("{count} {what}")));
    if let Some((last, earlier)) = graphs.split_last().filter(|(last, _)| inside(window, &last[0]))
    {
        let starts = |other: &&&[Row]| other.iter().zip(*last).all(|(a, b)| a.name == b.name);
        let mut lengths = earlier.iter().filter(starts).map(|other| other.len());
        if lengths.clone().any(|length| length > last.len()) && lengths.all(|l| l != last.len()) {
            gaps.push("the last graph launch has only the first of its kernels".into());
        }
    }
    gaps
}
