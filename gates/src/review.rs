//! Review records: who ran which mutants on one build, and with what result.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result};
use proofmark_protocol::{Digest, list_files};
use serde::{Deserialize, Serialize};

use crate::files;
use crate::plan::Plan;
use crate::project::Project;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Review {
    pub format: u32,
    /// As the reviewer gave it. Nothing checks who that is.
    pub reviewer: String,
    /// The digest of the engine's build inputs.
    pub build: Digest,
    pub catalogue: Digest,
    pub backend: String,
    pub places: Vec<String>,
    /// Whether each mutant that ran, the reviewer's own patches too, was killed as required.
    pub killed: BTreeMap<String, bool>,
}

impl Review {
    pub fn write(&self, project: &Project) -> Result<PathBuf> {
        let folder =
            project.config.reviews.as_ref().context("proofmark.toml names no `reviews` folder")?;
        let content = Digest::of(serde_json::to_vec(self)?);
        let path = project.root.join(folder).join(format!(
            "{}.{}.json",
            self.build.short(),
            content.short()
        ));
        files::write_json(&path, self).map(|()| path)
    }

    /// By path, the reviews of one build.
    pub fn load_all(project: &Project, build: &Digest) -> Result<BTreeMap<String, Self>> {
        let folder =
            project.config.reviews.iter().filter(|folder| project.root.join(folder).exists());
        let mut reviews = BTreeMap::new();
        for path in list_files(&project.root, &Vec::from_iter(folder))? {
            let review: Self = files::read_json(&project.root.join(&path))?;
            reviews.extend((review.build == *build).then_some((path, review)));
        }
        Ok(reviews)
    }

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
            format: files::FORMAT,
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
        let project = Project::open(&PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("..")).unwrap();
        let plan = crate::spec::compile(&project, "specs/gfx1100-graphs.md", None).unwrap();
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
