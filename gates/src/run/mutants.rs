//! Runs mutants against checks, for `gate` and `mutate`.

use std::num::NonZeroUsize;
use std::sync::Mutex;

use anyhow::Result;

use super::lab::{Lab, Subject};
use crate::evidence::Observations;
use crate::judge::rules::Finding;
use crate::plan::{Claim, TrialId};
use crate::project::builds::{Binary, MutantBuilds};

impl MutantBuilds {
    pub fn subject<'a>(&self, id: &'a str, binary: &'a Binary) -> Subject<'a> {
        let always_fires = self.woven.as_ref() != Some(binary) && !self.reporting.contains(id);
        Subject { mutant: Some(id), always_fires, ..binary.into() }
    }
}

/// Runs the checks that name the mutant. If one misses it, looks for another that does not.
pub fn run(lab: &Lab, subject: Subject, claims: &[&Claim]) -> Result<Observations> {
    let mut observations = lab.observations(subject.binary);
    let mut missed = false;
    for claim in claims {
        missed |= matches!(lab.decide(claim, subject, &mut observations)?, Finding::Holds(_));
    }
    for other in lab.plan.claims.iter().filter(|other| missed && lab.plan.can_mutate(other)) {
        if let Finding::Broken(..) = lab.decide(other, subject, &mut observations)? {
            break;
        }
    }
    Ok(observations)
}

/// The woven build with no mutant active.
pub fn control<'a>(
    lab: &Lab,
    woven: &Binary,
    trials: impl Iterator<Item = &'a TrialId>,
) -> Result<Observations> {
    eprintln!("{}: control run", lab.plan.spec);
    let mut observations = lab.observations(woven);
    for name in trials {
        if !observations.trials.contains_key(name) && lab.plan.is_mutable(name) {
            lab.observe(name, woven.into(), &mut observations)?;
        }
    }
    Ok(observations)
}

/// The results are in the order of the items.
pub fn in_parallel<T: Sync, R: Send>(
    items: &[T],
    jobs: NonZeroUsize,
    work: impl Fn(&T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let queue = Mutex::new(items.iter().enumerate());
    let next = || queue.lock().expect("no holder panics").next();
    let worker = || {
        std::iter::from_fn(next)
            .map(|(index, item)| Ok((index, work(item)?)))
            .collect::<Result<Vec<_>>>()
    };
    let mut results = Vec::new();
    std::thread::scope(|scope| {
        let workers: Vec<_> = (0..jobs.get()).map(|_| scope.spawn(worker)).collect();
        workers.into_iter().try_for_each(|worker| {
            worker.join().expect("a worker does not panic").map(|done| results.extend(done))
        })
    })?;
    results.sort_by_key(|(index, _)| *index);
    Ok(results.into_iter().map(|(_, result)| result).collect())
}
