//! An explanation, for the terminal.

use super::{Compared, Explanation};
use crate::judge::layers::Standing;
use crate::system::terminal;

pub fn print(explanation: &Explanation) {
    explanation.compared.iter().for_each(table);
    explanation.notes.iter().for_each(|note| println!("{}", terminal::plain(note)));
    let status = terminal::painted(explanation.status);
    match &explanation.fault {
        Some(fault) => {
            let run = fault.run.as_ref().map(|run| format!(", in `{run}`")).unwrap_or_default();
            let found = format!("The first fault is in {}{run}: {}.", fault.place, fault.detail);
            println!("{status}. {}", terminal::plain(&found));
        }
        None => println!("{status}. No layer is at fault."),
    }
}

fn table(Compared { name, comparison }: &Compared) {
    println!(
        "{}: {} rows. Each error is a multiple of the oracle's own in {}.",
        terminal::plain(name),
        comparison.rows,
        comparison.precision
    );
    let row = |standing: &Standing| {
        let verdict = if standing.excess.is_some() { "FAIL" } else { "" };
        [
            standing.place.layer.map_or("-".into(), |layer| layer.to_string()),
            format!("{:?}", standing.place.part).to_lowercase(),
            format!("{:.2}", standing.median_ratio),
            format!("{:.2}", standing.worst_ratio),
            verdict.into(),
        ]
    };
    let header = ["layer", "part", "median row", "worst row", ""];
    terminal::print(header, comparison.places.iter().map(row));
    println!();
}
