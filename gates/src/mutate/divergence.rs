//! Where a mutant's tokens first leave the shipped engine's, and by how much.

use anyhow::Result;
use proofmark_protocol::{Completion, Job, Request};

use super::rows::Matrix;
use super::{Divergence, Row};
use crate::evidence::Observations;
use crate::plan::{Transport, TrialId};
use crate::run::lab::Subject;
use crate::run::session::Session;

const SUBTLE_TOKENS: usize = 16;

impl Matrix<'_> {
    /// Looks at every free run that the mutant made, and at the widest one of a spec in any case.
    pub(super) fn compare_tokens(
        &self,
        first: usize,
        subject: Subject,
        observations: &mut [Observations],
        row: &mut Row,
    ) -> Result<()> {
        let free_runs = |lab: usize| {
            let plan = &self.labs[lab].plan;
            let loads = plan
                .trials
                .iter()
                .filter(move |(name, trial)| {
                    plan.is_mutable(name) && plan.engine(trial).transport == Transport::Protocol
                })
                .filter_map(|(name, trial)| Some((name, trial.load()?)));
            loads.filter(move |(name, load)| {
                load.oracle.is_none()
                    && load.retraces.is_none()
                    && self.shipped[lab].job(name).is_some()
            })
        };
        let widest = |lab| {
            free_runs(lab).max_by_key(|(_, load)| load.concurrency).map(|(name, _)| (lab, name))
        };
        let Some((lab, name)) = [first].into_iter().chain(0..self.labs.len()).find_map(widest)
        else {
            return Ok(());
        };
        if !observations[lab].trials.contains_key(name) {
            self.labs[lab].observe(name, subject, &mut observations[lab])?;
        }
        let mut subtle = true;
        let mut divergences = Vec::new();
        for (lab, observations) in observations.iter().enumerate() {
            for (name, _) in
                free_runs(lab).filter(|(name, _)| observations.trials.contains_key(*name))
            {
                let [shipped, mutant] = [&self.shipped[lab], observations]
                    .map(|s| s.job(name).map_or(&[][..], |job| &job.completions));
                let start =
                    |all: &[Completion]| {
                        Vec::from_iter(all.iter().map(|c| {
                            Vec::from_iter(c.output_ids.iter().take(SUBTLE_TOKENS).copied())
                        }))
                    };
                subtle &= start(shipped) == start(mutant);
                for (a, b) in shipped.iter().zip(mutant) {
                    let position = a.output_ids.iter().zip(&b.output_ids).position(|(a, b)| a != b);
                    divergences.extend(position.map(|position| (position, lab, name, a, b)));
                }
            }
        }
        row.subtle = Some(subtle);
        if let Some((position, lab, name, shipped, mutant)) =
            divergences.into_iter().min_by_key(|found| found.0)
        {
            let tokens = &mutant.output_ids[..=position];
            row.divergence = Some(Divergence {
                trial: format!(
                    "{}/{name}",
                    self.labs[lab].project.spec_name(&self.labs[lab].plan.spec)
                ),
                request: shipped.index,
                position,
                shipped_token: shipped.output_ids[position],
                mutant_token: tokens[position],
                gap: self
                    .shipped_logprob(lab, name, shipped, tokens)?
                    .zip(shipped.logprobs.get(position))
                    .map(|(own, top)| top - own),
                batch: mutant.batches.get(position).copied(),
            });
        }
        Ok(())
    }

    /// Of the last of `tokens`, by teacher forcing.
    fn shipped_logprob(
        &self,
        lab: usize,
        trial: &TrialId,
        shipped: &Completion,
        tokens: &[u32],
    ) -> Result<Option<f32>> {
        let lab = &self.labs[lab];
        let request = Request {
            prompt_ids: Some(shipped.prompt_ids.clone()),
            forced_ids: Some(tokens.into()),
            ..Request::default()
        };
        let mut session =
            Session::start(&mut lab.command(&lab.plan.trials[trial], self.engine)?, lab.timeout())?;
        let answer = session.hello().and_then(|_| {
            session.run(&Job { requests: vec![request], concurrency: 1, ..Job::default() })
        });
        Ok(answer.ok().and_then(|(answer, _)| answer.completions.first()?.logprobs.last().copied()))
    }
}
