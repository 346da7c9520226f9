//! Weaves all the mutants into one build, and leaves out those that break it.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use proofmark_mutations::{Sources, Weave};
use proofmark_protocol::Problem;

use super::Outcome;
use super::list::Listed;
use crate::project::Project;
use crate::project::builds::{Binary, build_edited_with_log};

/// Returns the build, and the outcome of each mutant that is not in it.
pub fn woven(
    project: &Project,
    sources: &Sources,
    mutants: &[Listed],
) -> Result<(Binary, BTreeMap<String, Outcome>)> {
    let mut left_out = BTreeMap::new();
    loop {
        let changes = mutants.iter().map(|mutant| &mutant.change);
        let weave =
            Weave::of_changes(sources, changes.filter(|it| !left_out.contains_key(&it.id)))?;
        left_out.extend(weave.alone.keys().map(|id| (id.clone(), Outcome::NotWoven)));
        eprintln!("building a scratch copy, with {} mutants woven in", weave.woven.len());
        let failure = match build_edited_with_log(project, &weave.edited)? {
            Ok(binary) => return Ok((binary, left_out)),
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
        left_out.extend(culprits.into_iter().map(|culprit| (culprit.id, outcome)));
    }
}
