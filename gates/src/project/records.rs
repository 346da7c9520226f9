//! Where a project keeps its red-before and review records.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result};
use proofmark_protocol::{Digest, list_files};

use super::Project;
use crate::evidence::red::RedRecord;
use crate::evidence::review::Review;
use crate::plan::{Claim, Plan};
use crate::system::files;

impl Project {
    /// Returns where the claim's record lies, or else where it will. A record stays where it is
    /// when its spec gains or loses a namesake, and is never taken for that of another spec.
    pub fn red_record_path(&self, plan: &Plan, claim: &Claim) -> PathBuf {
        let folder = self.root.join(&self.config.red_records);
        let path = |name: &String| folder.join(format!("{name}.{}.json", claim.id));
        let [short, long] = self.spec_names(&plan.spec);
        let is_alone = self.spec_name(&plan.spec) == short;
        let record = files::read_json::<RedRecord>(&path(&short));
        let owner = record.ok().and_then(|record| self.listed_spec(&record.spec).ok());
        let owns_short =
            owner.map_or(is_alone, |owner| self.real_path(&owner) == self.real_path(&plan.spec));
        path(if owns_short && !path(&long).exists() { &short } else { &long })
    }

    pub fn red_record(&self, plan: &Plan, claim: &Claim) -> Result<Option<RedRecord>> {
        let path = self.red_record_path(plan, claim);
        (claim.red.is_some() && path.exists()).then(|| files::read_json(&path)).transpose()
    }

    pub fn write_review(&self, review: &Review) -> Result<PathBuf> {
        let folder =
            self.config.reviews.as_ref().context("proofmark.toml names no `reviews` folder")?;
        let content = Digest::of(serde_json::to_vec(review)?);
        let name = format!("{}.{}.json", review.build.short(), content.short());
        let path = self.root.join(folder).join(name);
        files::write_json(&path, review).map(|()| path)
    }

    /// Returns the reviews of one build, and those of others that hold patches, by their paths.
    pub fn reviews(&self, build: &Digest) -> Result<BTreeMap<String, Review>> {
        let folder = self.config.reviews.iter().filter(|folder| self.root.join(folder).exists());
        let mut reviews = BTreeMap::new();
        for path in list_files(&self.root, &Vec::from_iter(folder))? {
            let review: Review = files::read_json(&self.root.join(&path))?;
            let matters = review.build == *build || !review.patches.is_empty();
            reviews.extend(matters.then_some((path, review)));
        }
        Ok(reviews)
    }
}
