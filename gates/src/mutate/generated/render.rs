//! Prints the report of generated mutants.

use std::collections::{BTreeMap, BTreeSet};

use super::{Outcome, Report, Row, Tally};
use crate::mutate::Shard;
use crate::system::terminal::{self, painted, plain};

const COLUMNS: [(&str, Outcome); 8] = [
    ("killed", Outcome::Killed),
    ("crashed", Outcome::Crashed),
    ("timed out", Outcome::TimedOut),
    ("survived", Outcome::Survived),
    ("unreached", Outcome::Unreached),
    ("not woven", Outcome::NotWoven),
    ("equivalent", Outcome::Equivalent),
    ("unviable", Outcome::Unviable),
];

pub fn print(report: &Report) {
    let having = |outcome| report.mutants.iter().filter(move |row| row.outcome == outcome);
    print_rows("No check caught these:", having(Outcome::Survived));
    print_rows("These cannot be woven, and were not run:", having(Outcome::NotWoven));
    let unreached = by_file(having(Outcome::Unreached));
    if !unreached.is_empty() {
        println!("No check reaches these lines:");
        for (file, rows) in unreached {
            let lines = BTreeSet::from_iter(rows.iter().map(|row| row.line));
            let lines = Vec::from_iter(lines.iter().map(usize::to_string)).join(", ");
            println!("  {}: {lines}", plain(file));
        }
        println!();
    }

    let total = Tally::of(&report.mutants);
    let cells = |name: &str, tally: &Tally| {
        let counts = COLUMNS.map(|(_, outcome)| tally.count(&[outcome]).to_string());
        [name.to_owned()].into_iter().chain(counts).collect()
    };
    let files = by_file(report.mutants.iter()).into_iter();
    let files = files.map(|(file, rows)| cells(file, &Tally::of(rows)));
    let header = ["file"].into_iter().chain(COLUMNS.map(|(name, _)| name)).map(String::from);
    terminal::print_rows(&Vec::from_iter(header), files.chain([cells("all", &total)]).collect());
    let places = plain(&Vec::from_iter(report.places.iter().cloned()).join(", "));
    println!("\nThe checks caught {} of {} mutants, on {places}.", total.caught(), total.counted());
    if report.shard != Shard::WHOLE {
        println!("This is one shard. The share is judged once all are merged, with --merge.");
    }
    println!("\n{}", painted(report.status));
}

fn print_rows<'a>(heading: &str, rows: impl Iterator<Item = &'a Row>) {
    let line = |row: &Row| format!("{}  {}:{}  {}", row.id, row.file, row.line, row.says);
    let lines = Vec::from_iter(rows.map(|row| plain(&line(row))));
    if !lines.is_empty() {
        println!("{heading}\n  {}\n", lines.join("\n  "));
    }
}

fn by_file<'a>(rows: impl Iterator<Item = &'a Row>) -> BTreeMap<&'a str, Vec<&'a Row>> {
    let mut files: BTreeMap<&str, Vec<&Row>> = BTreeMap::new();
    rows.for_each(|row| files.entry(&row.file).or_default().push(row));
    files
}
