//! How a plan's claims tie an arm to an oracle. One rule qualifies every arm, of any engine.

use std::collections::{BTreeMap, BTreeSet};

use super::{Claim, Role, Rule, Trial, TrialId};

/// Exact claims give the arm the tokens of `free`, and `free` starts as `forced` does.
#[derive(Debug, PartialEq)]
pub struct Tie<'p> {
    pub free: TrialId,
    /// A trial of a precise or distributional claim.
    pub forced: &'p TrialId,
}

/// The claims of one back end, with the trials that they name.
#[derive(Clone, Copy)]
pub struct Claims<'p> {
    pub claims: &'p [Claim],
    pub trials: &'p BTreeMap<TrialId, Trial>,
}

impl<'p> Claims<'p> {
    /// Returns the trial whose tokens a timed run of this name is held to, if any claim checks it.
    /// That is its free trial if it has a tie, and otherwise its trial under the prefix rule.
    pub fn qualifying(self, run: &str) -> Option<TrialId> {
        if !self.ties(run).is_empty() {
            return Some(TrialId::new(run, Role::Free));
        }
        let mut prefixed = self.under(|rule| matches!(rule, Rule::Prefix { .. }));
        prefixed.find(|id| id.name == run).cloned()
    }

    /// Returns one tie for each forced trial that speaks for the run, through the narrowest free one.
    pub fn ties(self, run: &str) -> Vec<Tie<'p>> {
        let linked = self.linked(run);
        let tie = |forced: &'p TrialId| {
            let alike =
                linked.iter().filter(|id| self.trials[**id].starts_as(&self.trials[forced]));
            let narrowest = alike.min_by_key(|id| (self.concurrency(id), id.name != forced.name));
            let own = (forced.name == run).then(|| forced.in_role(Role::Free));
            Some(Tie { free: own.or(narrowest.map(|id| (*id).clone()))?, forced })
        };
        self.forced().filter_map(tie).collect()
    }

    /// Returns the trials in which an oracle's tokens are forced.
    pub fn forced(self) -> impl Iterator<Item = &'p TrialId> {
        self.under(|rule| matches!(rule, Rule::Precise | Rule::Distributional))
    }

    pub fn concurrency(self, id: &TrialId) -> Option<usize> {
        Some(self.trials.get(id)?.load()?.concurrency)
    }

    fn under(self, is_wanted: fn(Rule) -> bool) -> impl Iterator<Item = &'p TrialId> {
        self.claims
            .iter()
            .filter(move |claim| is_wanted(claim.rule))
            .flat_map(|claim| &claim.trials)
    }

    /// Returns the free trials that a chain of exact claims gives the same tokens as the run.
    fn linked(self, run: &str) -> BTreeSet<&'p TrialId> {
        let exact = self.claims.iter().filter(|claim| matches!(claim.rule, Rule::Exact(_)));
        let start = TrialId::new(run, Role::Free);
        let mut linked = BTreeSet::new();
        // A chain has at most one link for each claim.
        for claim in self.claims.iter().flat_map(|_| exact.clone()) {
            if claim.trials.iter().any(|id| *id == start || linked.contains(id)) {
                linked.extend(&claim.trials);
            }
        }
        linked
    }
}
