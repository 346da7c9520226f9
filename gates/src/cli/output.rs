//! How a verb prints its result: as text, or as JSON.

use std::io::Write;

use serde::Serialize;

use crate::judge::diagnosis::Diagnosis;
use crate::judge::verdict::{Outcome, Verdict};
use crate::report;
use crate::system::{streams, terminal};

#[derive(Clone, Copy)]
pub struct Format {
    pub json: bool,
}

impl Format {
    pub fn print<T: Serialize>(self, result: &T, as_text: impl FnOnce(&T)) -> anyhow::Result<()> {
        if self.json {
            // Past the filter for colour, so that every character of a text stays.
            let written = writeln!(std::io::stdout(), "{}", serde_json::to_string(result)?);
            streams::note("standard output", written);
        } else {
            as_text(result);
        }
        Ok(())
    }
}

pub fn print_verdicts(verdicts: &[Verdict]) {
    let rows = verdicts.iter().map(|verdict| {
        let fates = verdict.mutants.values().filter(|fate| fate.outcome != Outcome::NotRun);
        let mutants = match fates.clone().count() {
            0 => "-".into(),
            run => {
                format!("{}/{run}", fates.filter(|fate| fate.satisfies).count())
            }
        };
        let red = if verdict.red.is_some() { "yes" } else { "-" };
        [
            verdict.claim.clone(),
            verdict.status.to_string(),
            mutants,
            red.into(),
            verdict.detail.clone(),
        ]
    });
    terminal::print(["claim", "verdict", "mutants", "red", "detail"], rows);
}

pub fn print_diagnosis(diagnosis: &Diagnosis) {
    println!("\n  The claim `{}` failed.", terminal::plain(&diagnosis.claim));
    for (name, fact) in report::diagnosis::facts(diagnosis) {
        println!("    {name:<9}  {}", terminal::plain(&fact));
    }
}

pub fn print_predated(predates: &[&str]) {
    if !predates.is_empty() {
        println!("\nThis evidence is older than some checks, so it does not show that:");
        predates.iter().for_each(|assurance| println!("  {assurance}"));
    }
}
