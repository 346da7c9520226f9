//! Runs checks with no mutant switched on, and notes which mutants it reaches.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use proofmark_mutations::SURVEY;
use proofmark_protocol::Problem;

use crate::evidence::Observations;
use crate::judge::rules::Finding;
use crate::plan::{Claim, TrialId};
use crate::project::builds::Binary;
use crate::run::lab::{Lab, Subject};
use crate::system::files;

/// What some of a spec's trials do on one build.
pub struct Survey {
    pub place: Option<String>,
    trials: BTreeMap<TrialId, Reach>,
}

pub struct Reach {
    mutants: BTreeSet<String>,
    elapsed: Duration,
}

impl Reach {
    pub fn has(&self, mutant: &str) -> bool {
        self.mutants.contains(mutant)
    }
}

impl Survey {
    /// Fails if a check does not hold, since that check would seem to kill every mutant.
    pub fn of<'c>(
        lab: &Lab,
        claims: impl IntoIterator<Item = &'c Claim>,
        binary: &Binary,
    ) -> Result<Self> {
        let subject = Subject { mutant: Some(SURVEY), ..binary.into() };
        let mut observations = lab.observations(binary);
        let mut trials = BTreeMap::new();
        for claim in claims {
            trials.extend(observe(lab, claim, subject, &mut observations)?);
            require_holds(lab, &claim.id, lab.judge().check(claim, &observations))?;
        }
        Ok(Self { place: observations.device().map(|device| device.to_string()), trials })
    }

    pub fn cost(&self, claim: &Claim) -> Duration {
        claim.trials.iter().filter_map(|id| self.trials.get(id)).map(|reach| reach.elapsed).sum()
    }

    pub fn reaches(&self, mutant: &str) -> bool {
        self.trials.keys().any(|id| self.trial_reaches(id, mutant))
    }

    /// Whether one of these later trials has missed the mutant, although its survey reached it.
    pub fn is_hidden(&self, mutant: &str, later: &BTreeMap<TrialId, Reach>) -> bool {
        later.iter().any(|(id, reach)| self.trial_reaches(id, mutant) && !reach.has(mutant))
    }

    fn trial_reaches(&self, id: &TrialId, mutant: &str) -> bool {
        self.trials.get(id).is_some_and(|reach| reach.has(mutant))
    }

    pub fn slowest_trial(&self) -> Duration {
        self.trials.values().map(|reach| reach.elapsed).max().unwrap_or_default()
    }
}

/// Runs the trials that the claim still needs, and returns the mutants that each one has reached.
pub fn observe(
    lab: &Lab,
    claim: &Claim,
    subject: Subject,
    observations: &mut Observations,
) -> Result<BTreeMap<TrialId, Reach>> {
    let mut trials = BTreeMap::new();
    while let Finding::Unobserved(id) = lab.judge().check(claim, observations) {
        let folder = tempfile::tempdir()?;
        let marker = folder.path().join("fired");
        let started = Instant::now();
        lab.observe_marking(&id, subject, observations, &marker)?;
        let elapsed = started.elapsed();
        let fired = if marker.exists() { files::read_text(&marker)? } else { String::new() };
        trials.insert(id, Reach { mutants: fired.lines().map(String::from).collect(), elapsed });
    }
    Ok(trials)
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
