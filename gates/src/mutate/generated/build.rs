//! Weaves the mutants into one build, and leaves out those that break it.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use proofmark_mutations::{Sources, Weave};
use proofmark_protocol::Problem;

use super::list::Listed;
use super::{Outcome, Row};
use crate::project::Project;
use crate::project::builds::{Binary, build_edited_with_log};

pub struct Woven {
    pub binary: Binary,
    /// The rows of the mutants that are not in it.
    pub left_out: Vec<Row>,
    switches: usize,
    build_time: Duration,
    built: Instant,
}

impl Woven {
    pub fn of(project: &Project, sources: &Sources, mutants: &[&Listed]) -> Result<Self> {
        let mut kept = mutants.to_vec();
        let mut left_out = Vec::new();
        loop {
            let weave = Weave::of_changes(sources, kept.iter().map(|mutant| &mutant.change))?;
            let mut leave_out = |outcome, is_meant: &dyn Fn(&String) -> bool| {
                let meant = kept.extract_if(.., |mutant| is_meant(&mutant.change.id));
                left_out.extend(meant.map(|mutant| mutant.row(outcome, "")));
            };
            leave_out(Outcome::NotWoven, &|id| weave.alone.contains_key(id));
            let switches = weave.woven.len();
            eprintln!("building a scratch copy, with {switches} mutants woven in");
            let started = Instant::now();
            let failure = match build_edited_with_log(project, &weave.edited)? {
                Ok(binary) => {
                    let build_time = started.elapsed();
                    let built = Instant::now();
                    return Ok(Self { binary, left_out, switches, build_time, built });
                }
                Err(failure) => failure,
            };
            let mut culprits = weave.culprits(&failure.log);
            if culprits.is_empty() {
                bail!(Problem::failed(format!("the scratch copy: {}", failure.complaint())));
            }
            // An error beside a mutant often only follows from one within another.
            let is_unviable = culprits.iter().any(|culprit| culprit.is_unviable);
            culprits.retain(|culprit| culprit.is_unviable == is_unviable);
            let outcome = if is_unviable { Outcome::Unviable } else { Outcome::NotWoven };
            leave_out(outcome, &|id| culprits.iter().any(|culprit| culprit.id == *id));
        }
    }

    /// Returns a build that is never replaced.
    pub fn for_good(binary: Binary, left_out: Vec<Row>) -> Self {
        Self { binary, left_out, switches: 0, build_time: Duration::MAX, built: Instant::now() }
    }

    /// A switch in an innermost loop slows the engine many times over, and is soon caught. So a build
    /// is replaced once half of its switches are needless, and it has run for as long as it took to make.
    pub fn is_worth_replacing(&self, open_mutants: usize) -> bool {
        2 * open_mutants <= self.switches && self.built.elapsed() >= self.build_time
    }
}
