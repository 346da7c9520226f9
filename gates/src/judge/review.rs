//! Whether the review records of a build clear it.

use proofmark_protocol::Digest;

use crate::evidence::review::Review;
use crate::plan::Plan;

impl Review {
    /// A simulator, or a card of another architecture, does not speak for the spec's.
    fn is_in_scope(&self, plan: &Plan) -> bool {
        let simulated = self.places.iter().any(|place| place.starts_with("simulated ("));
        let ran_on = |name| self.places.iter().any(|place| place.ends_with(&format!("({name})")));
        (plan.runtime.is_some() || !simulated)
            && (plan.architectures.is_empty() || plan.architectures.iter().any(ran_on))
    }

    /// It ran every mutant of the plan on this build, and nothing that it ran survived.
    pub fn clears(&self, plan: &Plan, build: &Digest, catalogue: &Digest) -> bool {
        let mut kills =
            plan.claims.iter().flat_map(|claim| &claim.kills).filter(|kill| kill.runnable);
        (&self.build, &self.catalogue, &self.backend) == (build, catalogue, &plan.backend)
            && self.is_in_scope(plan)
            && self.killed.values().all(|killed| *killed)
            && kills.all(|kill| self.killed.contains_key(&kill.mutant))
    }
}

/// A fault that survived one of these reviews, and that none of them killed, with its reviewer.
pub fn survivor<'a>(reviews: &[&'a Review]) -> Option<(&'a String, &'a String)> {
    let killed = |id| reviews.iter().any(|review| review.killed.get(id) == Some(&true));
    let mut tried = reviews.iter().flat_map(|it| it.killed.keys().map(|id| (id, &it.reviewer)));
    tried.find(|(id, _)| !killed(*id))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn review(place: &str, killed: &[(&str, bool)]) -> Review {
        Review {
            format: 1,
            reviewer: "test-suite".into(),
            build: Digest::of(""),
            catalogue: Digest::of(""),
            backend: "hip".into(),
            places: vec![place.into()],
            killed: killed.iter().map(|&(id, killed)| (id.into(), killed)).collect(),
        }
    }

    #[test]
    fn only_a_review_on_the_specs_own_hardware_counts() {
        let plan = serde_json::json!({
            "spec": "", "digest": Digest::of(""), "backend": "hip", "architectures": ["gfx1100"], "timeout_s": 1,
            "model": {"source": "", "files": {}}, "workloads": {}, "oracles": {}, "trials": {}, "claims": [], "benches": [],
        });
        let plan = serde_json::from_value(plan).unwrap();
        let places = ["Radeon (gfx1100)", "simulated (gfx1100)", "Radeon (gfx1151)"];
        assert_eq!(places.map(|place| review(place, &[]).is_in_scope(&plan)), [true, false, false]);
    }

    #[test]
    fn a_survivor_stands_until_some_review_kills_it() {
        let [clean, survived, killed] =
            [&[("a", true)][..], &[("patch:b", false)], &[("patch:b", true)]]
                .map(|it| review("", it));
        assert_eq!(survivor(&[&clean, &survived]).unwrap().0, "patch:b");
        assert_eq!(survivor(&[&clean, &survived, &killed]), None);
    }
}
