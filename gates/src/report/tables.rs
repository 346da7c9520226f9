//! An acceptance as tables of text, for the terminal and for the page.

use crate::evidence::acceptance::{Attempt, Conclusion, Turn};
use crate::evidence::trace::Attribution;
use crate::judge::acceptance::figures::Figures;
use crate::judge::acceptance::{Assessment, Journal};
use crate::judge::metrics::{Spread, Witness};
use crate::judge::rules;
use crate::judge::verdict::Verdict;

pub struct Table {
    pub title: String,
    pub header: Vec<String>,
    pub rows: Vec<Vec<String>>,
}

fn table<const N: usize>(
    title: &str,
    header: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> Table {
    Table {
        title: title.into(),
        header: header.map(Into::into).into(),
        rows: rows.map(Vec::from).collect(),
    }
}

pub fn chain(conclusion: &Conclusion) -> Table {
    let rows = conclusion.chain.iter().map(|link| {
        let next = link.next.as_ref().map(|next| format!(". Next: {next}")).unwrap_or_default();
        [link.stage.clone(), link.status.to_string(), link.reason.clone() + &next]
    });
    table("Chain of verdicts", ["stage", "verdict", "reason"], rows)
}

pub fn earlier(attempts: &[Attempt]) -> Table {
    let rows = attempts.iter().map(|attempt| {
        let folder = attempt.folder.clone().unwrap_or("-".into());
        [attempt.started.clone(), folder, attempt.verdict.to_string(), attempt.reason.clone()]
    });
    table("Earlier attempts on the same inputs", ["begun", "folder", "verdict", "reason"], rows)
}

pub fn kill_matrix(claims: &[Verdict]) -> Table {
    let claims = Vec::from_iter(claims.iter().filter(|claim| !claim.mutants.is_empty()));
    let faults =
        std::collections::BTreeSet::from_iter(claims.iter().flat_map(|c| c.mutants.keys()));
    let row = |fault: &String| {
        let cells =
            claims.iter().map(|c| c.mutants.get(fault).map(|fate| fate.outcome.to_string()));
        [fault.clone()].into_iter().chain(cells.map(Option::unwrap_or_default)).collect()
    };
    let header = ["fault".into()].into_iter().chain(claims.iter().map(|c| c.claim.clone()));
    Table {
        title: "Kill matrix".into(),
        header: header.collect(),
        rows: faults.into_iter().map(row).collect(),
    }
}

/// Throughput, latency, memory, occupancy and clocks, each apart. None if nothing was measured.
pub fn figures(assessment: &Assessment) -> Vec<Table> {
    let each = |title: &str, header: [&str; 3], cells: &dyn Fn(&Figures) -> [String; 3]| {
        let rows = assessment.figures.iter().map(|figures| {
            let [a, b, c] = cells(figures);
            [figures.level.clone(), figures.arm.clone(), a, b, c]
        });
        table(title, ["level", "arm", header[0], header[1], header[2]], rows)
    };
    let or_dash = |text: Option<String>| text.unwrap_or("-".into());
    let spread =
        |ms: Option<Spread>| or_dash(ms.map(|[a, b, c]| format!("{a:.2} / {b:.2} / {c:.2}")));
    let mb = |bytes: Option<u64>| or_dash(bytes.map(|bytes| format!("{:.0}", bytes as f64 / 1e6)));
    let mut tables = vec![
        each(
            "Throughput, tok/s (median of rounds)",
            ["aggregate", "output window", "request decode"],
            &|f| {
                [f.rates.aggregate_tok_s, f.rates.output_window_tok_s, f.rates.decode_tok_s]
                    .map(|rate| or_dash(rate.is_finite().then(|| format!("{rate:.1}"))))
            },
        ),
        each(
            "Latency, ms (median / p90 / p99)",
            ["first token", "between tokens", "end to end"],
            &|f| {
                [f.latency.first_token_ms, f.latency.between_tokens_ms, f.latency.end_to_end_ms]
                    .map(spread)
            },
        ),
        each("Peak memory", ["device MB", "host RSS MB", "KV tokens in use"], &|f| {
            [mb(f.peak_device_bytes), mb(f.peak_rss_bytes), f.peak_kv_tokens.to_string()]
        }),
        each("Occupancy", ["seen as", "live sequences: length", "refill, tail"], &|f| {
            let (witness, digits) = match f.occupancy.witness {
                Witness::EngineSteps => ("engine decode steps", 0),
                Witness::ClientOverlap => ("client-side overlap, seconds", 2),
            };
            // A level that would print as zero is one that the clients only passed through.
            let held = f.occupancy.histogram.iter().rev().filter(|(_, n)| **n >= 0.005);
            let bins = held.map(|(live, n)| format!("{live}: {n:.digits$}"));
            let ends = format!("{:.digits$}, {:.digits$}", f.occupancy.refill, f.occupancy.tail);
            [witness.into(), Vec::from_iter(bins).join(", "), ends]
        }),
        each("Clocks", ["while generating", "whole leg, including load", ""], &|f| {
            [f.clocks.generating.to_string(), f.clocks.including_load.to_string(), String::new()]
        }),
    ];
    tables.retain(|table| !table.rows.is_empty());
    tables
}

fn round(turn: &Turn) -> String {
    turn.round.map_or("profiled".into(), |round| (round + 1).to_string())
}

/// Every leg, with those that were void, failed, profiled or interrupted.
pub fn legs(journal: &Journal) -> Table {
    let rows = journal.legs.iter().map(|leg| {
        let stop = leg.stop.as_ref().map(|stop| rules::stopped(&leg.turn.arm.name, stop).detail());
        [
            round(&leg.turn),
            leg.turn.arm.name.clone(),
            leg.identity.as_ref().map(|found| found.hello.engine.clone()).unwrap_or_default(),
            leg.first_token_s.map(|seconds| format!("{seconds:.1}")).unwrap_or_default(),
            stop.filter(|_| leg.absence().is_none())
                .or(leg.void().map(|why| format!("void: {why}")))
                .unwrap_or("cleanly".into()),
            leg.contention.display_clients.join(", "),
            leg.boot_id.clone(),
        ]
    });
    let interrupted = journal.interrupted().map(|cut| {
        let silence =
            cut.silence.map(|it| format!(" after {:.1} s of silence in {}", it.seconds, it.phase));
        let mut row = <[String; 7]>::default();
        row[0] = round(&cut.turn);
        row[1] = cut.turn.arm.name.clone();
        row[4] = format!("interrupted{}", silence.unwrap_or_default());
        row
    });
    let rows = rows.chain(interrupted);
    table(
        "Legs",
        ["round", "arm", "engine", "start to first token, s", "ended", "display clients", "boot"],
        rows,
    )
}

/// The first answer of each arm.
pub fn outputs(journal: &Journal) -> Table {
    let first = journal.legs.iter().filter(|leg| leg.turn.round == Some(0));
    let rows = first.filter_map(|leg| {
        let answer = leg.levels.first()?.answer.completions.first()?;
        let ids = || format!("{:?}", &answer.output_ids[..answer.output_ids.len().min(16)]);
        Some([
            leg.turn.arm.name.clone(),
            if answer.text.is_empty() { ids() } else { answer.text.clone() },
        ])
    });
    table("The first output of each arm", ["arm", "text, or its first ids"], rows)
}

pub fn kernels(title: &str, attribution: &Attribution) -> Table {
    let rows = attribution.stages.iter().flat_map(|(stage, time)| {
        let row = move |kind: &str, (name, ns): (&String, &u64)| {
            [format!("{stage:?}"), kind.into(), name.clone(), format!("{:.1}", time.us(*ns))]
        };
        let families = time.family_ns.iter().map(move |entry| row("family", entry));
        families.chain(time.kernel_ns.iter().map(move |entry| row("kernel", entry)))
    });
    table(title, ["stage", "kind", "name", attribution.unit()], rows)
}
