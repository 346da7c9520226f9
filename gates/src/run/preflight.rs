//! What a spec, its workloads and an engine's handshake settle before any work is done.

use std::collections::BTreeSet;

use anyhow::Result;
use proofmark_protocol::{Hello, Problem, capability};

use super::lab::Lab;
use crate::evidence::{Evidence, Identity, Observation, Observations, Stop};
use crate::judge::receipt::distinct_prompts;
use crate::judge::rules::{self, Finding};
use crate::plan::{Claim, Role, TrialId};
use crate::project::builds::Binary;
use crate::system::terminal::plain;

impl Lab<'_> {
    /// Returns why the engine that has just started need not be given its trial.
    pub(super) fn objection(
        &self,
        id: &TrialId,
        identity: &Identity,
        earlier: &Observations,
    ) -> Option<Stop> {
        // What a run expects is judged before its guards, and needs its answer.
        if !self.plan.trials[id].expect.is_empty() {
            return self.shortfall(id, &identity.hello, false);
        }
        match rules::identity(&self.plan, id, earlier, identity) {
            Ok(()) => self.shortfall(id, &identity.hello, true),
            Err(finding) => Some(Stop::Reported(Problem::bad_input(finding.detail()))),
        }
    }

    /// Returns what a trial needs and the handshake lacks. Slots are known only for a start like it.
    pub fn shortfall(&self, id: &TrialId, hello: &Hello, is_alike: bool) -> Option<Stop> {
        let mut needed = self.plan.capabilities_for(id).into_iter();
        let lacking = needed.find(|name| !hello.capabilities.contains(*name));
        let lacking = lacking.map(|name| Problem::lacks(name, "its handshake does not list it"));
        let crowded = || {
            let concurrency = self.plan.trials[id].load().filter(|_| is_alike)?.concurrency;
            let slots: usize = hello.settings.get("slots")?.parse().ok()?;
            let why =
                format!("it asks for concurrency {concurrency}, and the engine has {slots} slots");
            (concurrency > slots).then(|| Problem::bad_input(why))
        };
        // Its first token would be seen only with its last.
        let unseen = || {
            let trial = &self.plan.trials[id];
            let is_blind = self.plan.engine(trial).speaks_text()
                && matches!(id.role, Role::Free | Role::FreeBeside(_))
                && !hello.capabilities.contains(capability::TOKEN_STREAM);
            let why = "the server does not stream its tokens with their log-probabilities, so nothing \
                       can show that it runs several requests at once: use concurrency 1";
            (is_blind && trial.load()?.concurrency > 1).then(|| Problem::absent(why))
        };
        lacking.or_else(crowded).or_else(unseen).map(Stop::Reported)
    }

    /// Says what is already sure to keep the gate from a receipt.
    pub(super) fn forewarn(&self, evidence: &Evidence) {
        let plan = &self.plan;
        let pending = plan.claims.iter().filter_map(|claim| {
            match self.judge().check(claim, &evidence.shipped) {
                Finding::Pending(why) => Some(why),
                _ => None,
            }
        });
        let lengths = |id: &TrialId| {
            let workload = &plan.trials[id].load()?.workload;
            let mut oracles = plan.oracles.iter().filter(|(_, it)| it.workload == *workload);
            let pinned =
                oracles.find_map(|(name, _)| rules::usable(&self.judge(), name, workload).ok());
            match pinned.map(|pinned| &pinned.pin.truth.sequences) {
                Some(sequences) => Some(sequences.iter().map(|it| it.prompt_ids.len()).collect()),
                // Texts that differ may all have different lengths.
                None => {
                    let requests = plan.workloads[workload].requests.iter();
                    let kinds =
                        requests.map(|it| (&it.prompt, it.prompt_ids.as_ref().map(Vec::len)));
                    Some((0..BTreeSet::from_iter(kinds).len()).collect())
                }
            }
        };
        let twins = distinct_prompts(plan, lengths).err();
        for why in BTreeSet::from_iter(pending.chain(evidence.uncommitted.clone()).chain(twins)) {
            eprintln!(
                "{}",
                plain(&format!("{}: there will be no receipt, since {why}", plan.spec))
            );
        }
    }

    /// Takes each engine's handshake, and returns whether a claim has already failed on one.
    ///
    /// The engine that the gate would start first is asked last, and goes on to its trial. So a spec
    /// of one engine pays for no further start.
    pub(super) fn screen(&self, binary: &Binary, seen: &mut Observations) -> Result<bool> {
        let plan = &self.plan;
        let engine_of = |id: &TrialId| (&plan.trials[id].engine, plan.trials[id].served);
        let mut firsts: Vec<TrialId> = Vec::new();
        let mut needed = Vec::new();
        for claim in &plan.claims {
            let Finding::Unobserved(first) = self.judge().check(claim, seen) else { continue };
            // A trial is retraced only if its engine can be forced, or has been asked to be.
            needed.extend(claim.trials.iter().filter(|id| id.role != Role::Retraced));
            let is_new = firsts.iter().all(|known| engine_of(known) != engine_of(&first));
            firsts.extend((is_new && plan.trials[&first].script().is_none()).then_some(first));
        }
        needed.retain(|id| plan.trials[*id].script().is_none());
        let folder = tempfile::tempdir()?;
        for (place, first) in firsts.iter().enumerate().rev() {
            let mut stops = Vec::new();
            self.observe_if(
                first,
                binary.into(),
                seen,
                &folder.path().join("fired"),
                |identity| {
                    for id in needed.iter().filter(|id| engine_of(id) == engine_of(first)) {
                        let is_alike = plan.trials[*id].starts_as(&plan.trials[first]);
                        stops.extend(
                            self.shortfall(id, &identity.hello, is_alike).map(|it| (*id, it)),
                        );
                    }
                    place == 0 && stops.is_empty()
                },
            )?;
            let has_stopped = |it: &Observation| it.identity.is_some() && it.outcome.is_err();
            let is_refused = !stops.is_empty() || seen.trials.get(first).is_some_and(has_stopped);
            for (id, stop) in stops {
                let refused = Observation { identity: None, outcome: Err(stop), fired: false };
                seen.trials.insert(id.clone(), refused);
            }
            let is_settled = |claim: &Claim| {
                use rules::Cause::{Guard, Lacks};
                matches!(self.judge().check(claim, seen), Finding::Broken(Guard | Lacks(_), _))
            };
            if is_refused && plan.claims.iter().any(is_settled) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
