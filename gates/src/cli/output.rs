//! How a verb prints its result: as text, or as JSON.

use std::collections::BTreeSet;
use std::io::Write;

use serde::Serialize;

use crate::judge::diagnosis::Diagnosis;
use crate::judge::unproven::{self, Unproven};
use crate::judge::verdict::{Outcome, Verdict};
use crate::plan::{Claim, Rule};
use crate::report;
use crate::system::{streams, terminal};

#[derive(Clone, Copy)]
pub struct Format {
    pub json: bool,
}

impl Format {
    pub fn print<T: Serialize>(self, result: &T, as_text: impl FnOnce(&T)) -> anyhow::Result<()> {
        if self.json {
            // Past the filter for colour, so that every character of a text stays.
            let written = writeln!(std::io::stdout(), "{}", serde_json::to_string(result)?);
            streams::note("standard output", written);
        } else {
            as_text(result);
        }
        Ok(())
    }
}

/// A verdict, with the rule that gave it. The verifier's own verdicts, such as `(review)`, have none.
#[derive(Serialize)]
pub struct Ruled {
    #[serde(flatten)]
    pub verdict: Verdict,
    rule: Option<&'static str>,
    cannot_see: Option<&'static str>,
}

impl Ruled {
    pub fn all(claims: &[Claim], verdicts: &[Verdict]) -> Vec<Self> {
        let ruled = |verdict: &Verdict| {
            let rule =
                claims.iter().find(|claim| claim.id == verdict.claim).map(|claim| claim.rule);
            let verdict = verdict.clone();
            Self { verdict, rule: rule.map(Rule::name), cannot_see: rule.map(Rule::cannot_see) }
        };
        verdicts.iter().map(ruled).collect()
    }
}

/// Says, once for each rule, what passes it.
pub fn print_blind_spots<'v>(verdicts: impl IntoIterator<Item = &'v Ruled>) {
    let spots =
        verdicts.into_iter().filter_map(|it| Some([it.rule?.into(), it.cannot_see?.into()]));
    println!();
    terminal::print(["rule", "what it cannot see"], BTreeSet::from_iter(spots));
}

pub fn print_unproven(unproven: &Unproven) {
    unproven::sentences(unproven).for_each(|it| println!("  {}.", terminal::plain(&it)));
}

pub fn print_verdicts(verdicts: &[Ruled]) {
    let rows = verdicts.iter().map(|Ruled { verdict, rule, .. }| {
        let fates = verdict.mutants.values().filter(|fate| fate.outcome != Outcome::NotRun);
        let mutants = match fates.clone().count() {
            0 => "-".into(),
            run => {
                format!("{}/{run}", fates.filter(|fate| fate.satisfies).count())
            }
        };
        let red = if verdict.red.is_some() { "yes" } else { "-" };
        [
            verdict.claim.clone(),
            verdict.status.to_string(),
            rule.unwrap_or("-").into(),
            mutants,
            red.into(),
            verdict.detail.clone(),
        ]
    });
    terminal::print(["claim", "verdict", "rule", "mutants", "red", "detail"], rows);
}

pub fn print_diagnosis(diagnosis: &Diagnosis) {
    println!("\n  The claim `{}` failed.", terminal::plain(&diagnosis.claim));
    for (name, fact) in report::diagnosis::facts(diagnosis) {
        println!("    {name:<9}  {}", terminal::plain(&fact));
    }
}

pub fn print_predated(predates: &[&str]) {
    if !predates.is_empty() {
        println!("\nThis evidence is older than some checks, so it does not show that:");
        predates.iter().for_each(|assurance| println!("  {assurance}"));
    }
}
