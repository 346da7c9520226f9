//! Mutants that no claim names, each run against every check that reaches it.
//!
//! `list` makes them, and `build` weaves them. `runner` takes the checks a `batch` at a time. A `survey`
//! finds the mutants that a check reaches, which then run in `groups`.

mod batch;
mod build;
mod bundled;
mod groups;
mod list;
mod operators;
mod render;
mod runner;
mod survey;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use proofmark_protocol::Digest;
use serde::{Deserialize, Serialize};

pub use self::bundled::Bundled;
pub use self::render::print;
pub use self::runner::{Options, run};
use super::Shard;
use super::cargo_mutants::LEAST_PERCENT;
use crate::evidence::Status;

#[derive(Serialize, Deserialize)]
pub struct Report {
    pub format: u32,
    pub status: Status,
    /// Of everything that decides the rows. Shards of one run share it.
    pub run: Digest,
    /// Of the engine's source and of every mutant's edit. Reports of earlier releases have none.
    #[serde(default)]
    pub list: Option<Digest>,
    pub shard: Shard,
    /// Where the checks ran.
    pub places: BTreeSet<String>,
    pub mutants: Vec<Row>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Row {
    pub id: String,
    pub file: String,
    pub line: usize,
    /// The fault, in a few words.
    pub says: String,
    pub outcome: Outcome,
    /// The check that caught it, as `spec/claim`.
    pub check: Option<String>,
    /// What that check saw, or why the mutant was not run.
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// A check's assertion or guard failed.
    Killed,
    Crashed,
    TimedOut,
    Survived,
    /// No check runs its code.
    Unreached,
    /// It cannot be switched at run time, so it was not run. That counts as a miss.
    NotWoven,
    Equivalent,
    /// It does not compile.
    Unviable,
}

impl Outcome {
    const CAUGHT: [Self; 3] = [Self::Killed, Self::Crashed, Self::TimedOut];

    /// Whether no other run could say more.
    fn is_settled(self) -> bool {
        Self::CAUGHT.contains(&self) || self == Self::Unviable
    }
}

/// How many mutants had each outcome.
#[derive(Default)]
struct Tally(BTreeMap<Outcome, usize>);

impl Tally {
    fn of<'a>(rows: impl IntoIterator<Item = &'a Row>) -> Self {
        let mut tally = Self::default();
        rows.into_iter().for_each(|row| *tally.0.entry(row.outcome).or_default() += 1);
        tally
    }

    fn count(&self, outcomes: &[Outcome]) -> usize {
        outcomes.iter().filter_map(|outcome| self.0.get(outcome)).sum()
    }

    fn caught(&self) -> usize {
        self.count(&Outcome::CAUGHT)
    }

    fn counted(&self) -> usize {
        self.caught() + self.count(&[Outcome::Survived, Outcome::Unreached, Outcome::NotWoven])
    }

    fn is_enough(&self) -> bool {
        self.caught() > 0 && 100 * self.caught() >= LEAST_PERCENT * self.counted()
    }
}

impl Report {
    /// The share is judged on the whole run only.
    fn concluded(self) -> Self {
        let passes = self.shard != Shard::WHOLE || Tally::of(&self.mutants).is_enough();
        Self { status: if passes { Status::Pass } else { Status::Fail }, ..self }
    }

    fn has(&self, id: &str) -> bool {
        self.mutants.iter().any(|row| row.id == id)
    }

    fn unsettled(&self) -> BTreeSet<&str> {
        self.mutants.iter().filter(|row| !row.outcome.is_settled()).map(|row| &*row.id).collect()
    }

    /// Returns this report, with what another run has made of its unsettled mutants.
    fn followed_by(mut self, later: Self) -> Self {
        let mut rows = BTreeMap::from_iter(later.mutants.into_iter().map(|it| (it.id.clone(), it)));
        for row in self.mutants.iter_mut().filter(|row| !row.outcome.is_settled()) {
            let says_less =
                |new: &Row| (row.outcome, new.outcome) == (Outcome::Survived, Outcome::Unreached);
            if let Some(new) = rows.remove(&row.id).filter(|new| !says_less(new)) {
                *row = new;
            }
        }
        self.places.extend(later.places);
        Self { run: Digest::of(format!("{}{}", self.run, later.run)), ..self }.concluded()
    }

    pub fn merge(mut shards: Vec<Self>) -> Result<Self> {
        shards.sort_by_key(|report| report.shard.index);
        Shard::require_all(shards.iter().map(|report| report.shard).collect())?;
        let mut merged = shards.remove(0);
        for shard in shards {
            let why = "is of another run: its source, specs or mutants differ";
            ensure!(shard.run == merged.run, "shard {} {why}", shard.shard.index);
            merged.places.extend(shard.places);
            merged.mutants.extend(shard.mutants);
        }
        merged.mutants.sort_by_key(|row| (row.file.clone(), row.line));
        Ok(Self { shard: Shard::WHOLE, ..merged }.concluded())
    }
}

#[cfg(test)]
mod tests {
    use super::Outcome::*;
    use super::*;

    #[test]
    fn nineteen_in_twenty_must_be_caught_and_what_was_not_run_is_a_miss() {
        let is_enough = |counts: &[(Outcome, usize)]| {
            Tally(counts.iter().copied().chain([(Unviable, 9), (Equivalent, 9)]).collect())
                .is_enough()
        };
        assert!(!is_enough(&[]));
        for miss in [Survived, Unreached, NotWoven] {
            assert!(is_enough(&[(Killed, 17), (Crashed, 1), (TimedOut, 1), (miss, 1)]));
            assert!(!is_enough(&[(Killed, 18), (miss, 1)]));
        }
    }
}
