//! `proofmark trace`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use super::output::Format;
use crate::evidence::Status;
use crate::evidence::trace::{Analysis, Attribution, WindowNs};
use crate::system::terminal;
use crate::system::terminal::plain;
use crate::timing::trace::Trace;

#[derive(clap::Args)]
pub struct Arguments {
    /// The folder or .db file that `rocprofv3 --kernel-trace [--hip-trace]` wrote. Give two to compare
    #[arg(required = true, num_args = 1..=2)]
    folders: Vec<PathBuf>,
    /// The span that must be covered, in the trace's nanoseconds. One for each folder
    #[arg(long, value_name = "START..END", value_parser = window)]
    window: Vec<WindowNs>,
}

fn window(text: &str) -> Result<WindowNs> {
    let (start, end) = text.split_once("..").context("a window is START..END")?;
    let start = start.parse()?;
    let end = end.parse()?;
    ensure!(start < end, "the window ends before it starts");
    Ok(start..=end)
}

pub fn run(Arguments { folders, window }: &Arguments, format: Format) -> Result<Status> {
    ensure!(
        [0, folders.len()].contains(&window.len()),
        "give one --window for each folder, or none"
    );
    let analyse = |(at, folder): (_, &PathBuf)| Ok(Trace::read(folder)?.analyse(window.get(at)));
    let analyses = folders.iter().enumerate().map(analyse).collect::<Result<Vec<Analysis>>>()?;
    let whole: Option<Vec<_>> = analyses.iter().map(|a| a.attribution.as_ref().ok()).collect();
    if let ([a, b], Some(whole)) = (&analyses[..], &whole) {
        let why = "only one of these has HIP calls, so their times are in different units: trace both alike";
        ensure!(whole[0].kernels_only == whole[1].kernels_only, why);
        let differing = Vec::from_iter(a.columns.symmetric_difference(&b.columns));
        ensure!(
            differing.is_empty(),
            "two profilers wrote these: only one has the columns {}",
            crate::messages::list(&differing)
        );
    }
    format.print(&analyses, |analyses| {
        for (folder, analysis) in folders.iter().zip(analyses) {
            println!("\n{}: {} rows", plain(&folder.to_string_lossy()), analysis.rows);
            analysis.warnings.iter().for_each(|warning| println!("  warning: {}", plain(warning)));
            match &analysis.attribution {
                Ok(attribution) if attribution.kernels_only => {}
                Ok(attribution) => print_steps(attribution),
                Err(gaps) => gaps.iter().for_each(|gap| println!("  incomplete: {}", plain(gap))),
            }
        }
        match &whole {
            Some(whole) => print_families(whole),
            None => println!("\nAn incomplete trace gives no attribution. Trace again."),
        }
    })?;
    Ok(if whole.is_some() { Status::Pass } else { Status::Fail })
}

fn print_steps(attribution: &Attribution) {
    let list = |calls: &BTreeMap<String, u64>| {
        let calls = Vec::from_iter(calls.iter().map(|(name, count)| format!("{count} {name}")));
        if calls.is_empty() { "none".into() } else { calls.join(", ") }
    };
    let mut seen = vec![(0, 0); attribution.patterns.len()];
    for (step, pattern) in attribution.steps.iter().enumerate().rev() {
        seen[*pattern as usize] = (seen[*pattern as usize].0 + 1, step);
    }
    let rows = attribution.patterns.iter().zip(seen).map(|(pattern, (count, first))| {
        let stage = format!("{:?}", pattern.stage);
        let calls = [&pattern.allocations, &pattern.synchronisations];
        [count.to_string(), first.to_string(), stage, list(calls[0]), list(calls[1])]
    });
    terminal::print(
        ["steps", "first", "stage", "allocations in each", "synchronisations in each"],
        rows,
    );
}

fn print_families(traces: &[&Attribution]) {
    let stages = traces.iter().flat_map(|trace| &trace.stages);
    let keys = stages.flat_map(|(stage, time)| time.family_ns.keys().map(move |f| (stage, f)));
    let rows = BTreeSet::from_iter(keys).into_iter().map(|(stage, family)| {
        let cell = |at: usize| {
            let time = traces.get(at)?.stages.get(stage)?;
            Some(format!("{:.1}", time.us(*time.family_ns.get(family)?)))
        };
        [
            format!("{stage:?}"),
            family.clone(),
            cell(0).unwrap_or_default(),
            cell(1).unwrap_or_default(),
        ]
    });
    println!("\nKernel time under the profiler. It is no throughput figure.");
    let second = traces.get(1).map(|trace| format!("second, {}", trace.unit())).unwrap_or_default();
    terminal::print(["stage", "family", traces[0].unit(), &second], rows);
}
