//! A mutation run: which faults, their rows of the kill matrix, and its reports.

pub mod cargo_mutants;
mod divergence;
pub mod faults;
pub mod generated;
pub mod matrix;
pub mod render;
mod review;
mod rows;

use std::collections::{BTreeMap, BTreeSet};
use std::str::FromStr;

use anyhow::{Result, ensure};
use proofmark_protocol::Digest;
use serde::{Deserialize, Serialize};

use crate::evidence::Status;
use crate::judge::verdict::{Fate, Outcome};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    pub format: u32,
    pub status: Status,
    /// Of everything that decides the rows. Shards of one run share it.
    pub run: Digest,
    pub shard: Shard,
    /// Where the checks ran.
    pub places: BTreeSet<String>,
    /// `spec/claim`, for every check of the selected specs.
    pub checks: Vec<String>,
    pub rows: Vec<Row>,
    /// What went wrong in the control runs. With any, no kill counts.
    pub control_failures: Vec<String>,
    pub cargo_mutants: Option<cargo_mutants::Tally>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Row {
    pub id: String,
    pub fault: String,
    pub diff: String,
    /// `None` for a mutant that this selection has no way to run, and was not asked to.
    pub status: Option<Status>,
    pub outcome: Outcome,
    pub detail: String,
    /// The checks that must kill it.
    pub named: Vec<String>,
    /// What each check that ran made of it.
    pub cells: BTreeMap<String, Fate>,
    /// With detector removal: the other checks that catch it. Without any, it would survive.
    pub without_named: Option<Vec<String>>,
    /// Whether it left the first 16 greedy tokens of every request unchanged.
    pub subtle: Option<bool>,
    pub divergence: Option<Divergence>,
    pub reproduce: String,
    pub seconds: f64,
    /// Why the reviewer lets this patch pass, though it was not killed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub waived: Option<String>,
}

/// The earliest token at which a free run left the shipped engine's.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Divergence {
    pub trial: String,
    pub request: usize,
    pub position: usize,
    pub shipped_token: u32,
    pub mutant_token: u32,
    /// How much less likely the shipped engine finds the mutant's token, in nats.
    pub gap: Option<f32>,
    /// Live and padded rows.
    pub batch: Option<[usize; 2]>,
}

/// Part `index` of `count`, from 1.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Shard {
    pub index: usize,
    pub count: usize,
}

impl Shard {
    pub const WHOLE: Self = Self { index: 1, count: 1 };

    /// Fails unless these are all the parts of one whole, in order.
    fn require_all(found: Vec<Self>) -> Result<()> {
        let count = found.iter().map(|shard| shard.count).max().unwrap_or(1);
        let listed = found.iter().map(|shard| format!("{}/{}", shard.index, shard.count));
        let listed = Vec::from_iter(listed).join(", ");
        let is_whole = found.into_iter().eq((1..=count).map(|index| Self { index, count }));
        ensure!(is_whole, "a merge needs each of {count} shards once, and has {listed}");
        Ok(())
    }
}

impl FromStr for Shard {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = |(index, count): (&str, &str)| {
            Some(Self { index: index.parse().ok()?, count: count.parse().ok()? })
        };
        let shard = text.split_once('/').and_then(parse);
        shard
            .filter(|shard| (1..=shard.count).contains(&shard.index))
            .ok_or("give K/N, with K from 1 to N")
    }
}

impl Report {
    /// Sets the status from the rest. A whole run in which nothing ran is no pass.
    pub fn concluded(mut self) -> Self {
        let rows = self.rows.iter().filter_map(|row| row.status);
        let generated = self.cargo_mutants.as_ref().map(|tally| tally.status(self.shard));
        let controls = self.control_failures.iter().map(|_| Status::Fail);
        let part = (self.shard != Shard::WHOLE).then_some(Status::Pass);
        self.status = Status::worst(rows.chain(generated).chain(controls).chain(part));
        self
    }

    pub fn merge(mut shards: Vec<Self>) -> Result<Self> {
        shards.sort_by_key(|report| report.shard.index);
        Shard::require_all(shards.iter().map(|report| report.shard).collect())?;
        let mut merged = shards.remove(0);
        for shard in shards {
            let why = "is of another run: its source, specs, catalogue or flags differ";
            ensure!(shard.run == merged.run, "shard {} {why}", shard.shard.index);
            merged.places.extend(shard.places);
            merged.rows.extend(shard.rows);
            merged.control_failures.extend(shard.control_failures);
            if let (Some(total), Some(part)) = (&mut merged.cargo_mutants, shard.cargo_mutants) {
                total.add(part);
            }
        }
        merged.rows.sort_by(|a, b| a.id.cmp(&b.id));
        Ok(Self { shard: Shard::WHOLE, ..merged }.concluded())
    }

    pub fn idle_checks(&self) -> Vec<&String> {
        let kills = |check: &String| {
            self.rows.iter().any(|row| row.cells.get(check).is_some_and(|fate| fate.satisfies))
        };
        self.checks.iter().filter(|check| !kills(check)).collect()
    }
}
