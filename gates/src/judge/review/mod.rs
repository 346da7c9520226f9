//! Whether the review records clear a build.

#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use proofmark_protocol::Digest;

use crate::evidence::review::{PATCH_PREFIX, Patch, Review};
use crate::evidence::{Evidence, Status};
use crate::messages::quote;
use crate::plan::digest_of;
use crate::plan::{Plan, Safeguard};

/// What makes two faults the same one.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FaultKey {
    /// A mutant of the catalogue, or a patch whose record has no diff.
    Named(String),
    Edit(Digest),
}

impl FaultKey {
    /// A diff's line numbers are left out, since an edit elsewhere in the file moves them.
    pub fn of(id: &str, diff: &str) -> Self {
        let lines = diff.split_inclusive('\n').filter(|line| !line.starts_with("@@"));
        match diff.is_empty() {
            true => Self::Named(id.into()),
            false => Self::Edit(Digest::of(String::from_iter(lines))),
        }
    }
}

/// One fault in one review.
#[derive(Clone, Copy)]
pub struct TriedFault<'a> {
    pub review: &'a Review,
    pub id: &'a str,
    killed: bool,
    patch: Option<&'a Patch>,
}

impl<'a> TriedFault<'a> {
    pub fn diff(&self) -> &'a str {
        self.patch.map_or("", |patch| &patch.diff)
    }

    pub fn key(&self) -> FaultKey {
        FaultKey::of(self.id, self.diff())
    }

    pub fn is_patch(&self) -> bool {
        self.id.starts_with(PATCH_PREFIX)
    }

    fn waiver(&self) -> Option<&'a str> {
        self.patch.filter(|_| self.is_patch())?.waived.as_deref()
    }

    fn is_settled(&self) -> bool {
        self.killed || self.waiver().is_some()
    }

    /// A patch with a diff outlives its build, or a new comment in the source would clear it.
    fn weighs_on(&self, build: &Digest) -> bool {
        let is_invalid = self.patch.is_some_and(|patch| patch.invalid);
        !self.is_settled()
            && !is_invalid
            && (self.review.build == *build || !self.diff().is_empty())
    }

    fn settles(&self, survivor: &Self) -> bool {
        let build = &survivor.review.build;
        let came_after = self.patch.is_some_and(|patch| patch.survived_on.contains(build));
        // With no diff, a kill under the same name may be of another edit.
        let is_known = !self.is_patch() || !self.diff().is_empty();
        (self.killed && is_known || self.waiver().is_some())
            && self.key() == survivor.key()
            && (self.review.build == *build && self.review.follows(survivor.review) || came_after)
    }
}

impl Review {
    pub fn digest(&self) -> Digest {
        digest_of(serde_json::json!(self))
    }

    /// Released records have no order, so among them any one may be the later.
    fn follows(&self, other: &Self) -> bool {
        match &self.earlier {
            Some(earlier) => earlier.contains(&other.digest()),
            None => other.earlier.is_none(),
        }
    }

    fn faults(&self) -> impl Iterator<Item = TriedFault<'_>> {
        self.killed.iter().map(|(id, &killed)| TriedFault {
            review: self,
            id,
            killed,
            patch: self.patches.get(id),
        })
    }

    /// A simulator, or a card of another architecture, does not speak for the spec's.
    fn is_in_scope(&self, plan: &Plan) -> bool {
        let simulated = self.runtime.is_some()
            || self.places.iter().any(|place| place.starts_with("simulated ("));
        let ran_on = |name| self.places.iter().any(|place| place.ends_with(&format!("({name})")));
        (plan.runtime.is_some() || !simulated)
            && (plan.architectures.is_empty() || plan.architectures.iter().any(ran_on))
    }

    /// It ran every mutant of the plan on this build, and all that it ran was killed or waived.
    fn clears(&self, plan: &Plan, build: &Digest, catalogue: &Digest) -> bool {
        let mut kills =
            plan.claims.iter().flat_map(|claim| &claim.kills).filter(|kill| kill.runnable);
        (&self.build, &self.catalogue, &self.backend) == (build, catalogue, &plan.backend)
            && self.is_in_scope(plan)
            && self.faults().all(|fault| fault.is_settled())
            && kills.all(|kill| self.killed.get(&kill.mutant) == Some(&true))
    }
}

fn faults_on<'a>(reviews: &'a [Review], backend: &str) -> Vec<TriedFault<'a>> {
    reviews.iter().filter(|review| review.backend == backend).flat_map(Review::faults).collect()
}

/// Returns the faults that survived a review on this back end, and still stand against the build.
pub fn survivors<'a>(reviews: &'a [Review], backend: &str, build: &Digest) -> Vec<TriedFault<'a>> {
    let all = faults_on(reviews, backend);
    let stands =
        |it: &&TriedFault| it.weighs_on(build) && !all.iter().any(|other| other.settles(it));
    all.iter().filter(stands).copied().collect()
}

/// Returns the status of the `(review)` verdict, and its detail.
pub fn check(evidence: &Evidence) -> (Status, String) {
    let plan = &evidence.plan;
    let build = &evidence.shipped.build;
    let mutate = format!("{} mutate {}", evidence.command, plan.arguments());
    let mut reviews = evidence.reviews.iter();
    let Some(review) = reviews.find(|review| review.clears(plan, build, &evidence.catalogue))
    else {
        let why = "no review of this build killed every mutant";
        return (Status::Pending, format!("{why}: have a reviewer run `{mutate} --review NAME`"));
    };
    let all = faults_on(&evidence.reviews, &plan.backend);
    let mut standing = survivors(&evidence.reviews, &plan.backend, build);
    if !plan.has(Safeguard::PatchContent) {
        standing.retain(|survivor| !all.iter().any(|it| it.killed && it.id == survivor.id));
    }
    if let Some(survivor) = standing.first() {
        let id = survivor.id;
        let again = format!("{mutate} --survivors --review NAME");
        let next = match (survivor.is_patch(), survivor.diff().is_empty()) {
            (false, _) => "add a check that kills it, and review again".into(),
            (true, false) => format!("add a check that kills it, and run `{again}`"),
            (true, true) => format!(
                "its record has no diff, so say what became of it with `{again} --waive {} REASON`",
                quote(id)
            ),
        };
        let reviewer = &survivor.review.reviewer;
        return (Status::Pending, format!("`{id}` survived the review by {reviewer}: {next}"));
    }
    let waivers = BTreeSet::from_iter(all.iter().filter_map(|it| {
        Some(format!("; {} waived `{}`: {}", it.review.reviewer, it.id, it.waiver()?))
    }));
    let places = review.places.join(", ");
    (Status::Pass, format!("by {}, on {places}{}", review.reviewer, String::from_iter(waivers)))
}
