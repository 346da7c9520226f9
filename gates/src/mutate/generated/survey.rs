//! Runs every check with no mutant switched on, and notes which mutants it reaches.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use proofmark_mutations::SURVEY;
use proofmark_protocol::Problem;

use crate::judge::rules::Finding;
use crate::plan::TrialId;
use crate::project::builds::Binary;
use crate::run::lab::{Lab, Subject};
use crate::system::files;

/// What one spec's trials do on the woven build.
pub struct Survey {
    pub place: Option<String>,
    trials: BTreeMap<TrialId, Reach>,
}

struct Reach {
    mutants: BTreeSet<String>,
    elapsed: Duration,
}

impl Survey {
    /// Fails if a check does not hold, since that check would seem to kill every mutant.
    pub fn of(lab: &Lab, woven: &Binary) -> Result<Self> {
        eprintln!("{}: surveying", lab.plan.spec);
        let subject = Subject { binary: woven, mutant: Some(SURVEY), always_fires: false };
        let mut observations = lab.observations(woven);
        let mut trials = BTreeMap::new();
        for claim in lab.plan.claims.iter().filter(|claim| lab.plan.can_mutate(claim)) {
            while let Finding::Unobserved(id) = lab.judge().check(claim, &observations) {
                let marker = tempfile::NamedTempFile::new()?;
                let started = Instant::now();
                lab.observe_marking(&id, subject, &mut observations, marker.path())?;
                let elapsed = started.elapsed();
                let mutants = files::read_text(marker.path())?.lines().map(String::from).collect();
                trials.insert(id, Reach { mutants, elapsed });
            }
            require_holds(lab, &claim.id, lab.judge().check(claim, &observations))?;
        }
        Ok(Self { place: observations.device().map(|device| device.to_string()), trials })
    }

    /// Returns how long these trials take, if any of them reaches the mutant.
    pub fn cost(&self, trials: &[TrialId], mutant: &str) -> Option<Duration> {
        let reaches = trials.iter().filter_map(|id| self.trials.get(id));
        let is_reached = reaches.clone().any(|reach| reach.mutants.contains(mutant));
        is_reached.then(|| reaches.map(|reach| reach.elapsed).sum())
    }

    pub fn slowest_trial(&self) -> Duration {
        self.trials.values().map(|reach| reach.elapsed).max().unwrap_or_default()
    }
}

pub fn require_holds(lab: &Lab, claim: &str, finding: Finding) -> Result<()> {
    let spec = &lab.plan.spec;
    let why = format!("{spec}: `{claim}` does not hold with no mutant: {}", finding.detail());
    match finding {
        Finding::Holds(_) => Ok(()),
        Finding::Broken(..) => bail!(Problem::failed(why)),
        _ => bail!(Problem::absent(why)),
    }
}
