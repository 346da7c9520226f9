//! Gathers a gate's evidence: the shipped engine's trials, then its mutants'.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;

use anyhow::Result;
use proofmark_protocol::Digest;

use super::lab::Lab;
use super::snapshot::Snapshot;
use super::{comparator_files, mutants};
use crate::evidence::{Evidence, Status};
use crate::judge::receipt::Statement;
use crate::judge::rules::Finding;
use crate::plan::Claim;
use crate::project::builds::MutantBuilds;
use crate::system::files;

/// The evidence that needs no engine to run.
pub fn before_trials(lab: &Lab) -> Result<Evidence> {
    let project = lab.project;
    let plan = &lab.plan;
    let engine = lab.project.engine()?;
    let mut sources = plan.sources();
    let mut red = BTreeMap::new();
    let mut reviews = BTreeMap::new();
    for claim in &plan.claims {
        if let Some(record) = project.red_record(plan, claim)? {
            sources.push(project.relative(&project.red_record_path(plan, claim)));
            red.insert(claim.id.clone(), record);
        }
    }
    if plan.review {
        reviews = project.reviews(&engine.build)?;
    }
    sources.extend(reviews.keys().cloned());
    sources.retain(|source| project.root.join(source).exists());
    Ok(Evidence {
        format: files::FORMAT,
        verifier: Some(crate::system::version::this_verifier()),
        command: project.command().into(),
        plan: plan.clone(),
        oracles: lab.oracles.clone(),
        engine_binary: Digest::of_file(&project.root.join(&engine.path))?,
        catalogue: project.catalogue.digest.clone(),
        uncommitted: project
            .uncommitted(&sources)?
            .or_else(|| comparator_files::uncommitted(project, plan)),
        changed: None,
        shipped: lab.observations(&engine),
        control: None,
        mutants: BTreeMap::new(),
        red,
        reviews: reviews.into_values().collect(),
    })
}

/// Returns what would now keep a gate from its receipt, even if every trial went as in `gate`.
pub fn lapse(lab: &Lab, gate: &Evidence) -> Result<Option<String>> {
    let now = Evidence {
        shipped: gate.shipped.clone(),
        control: gate.control.clone(),
        mutants: gate.mutants.clone(),
        ..before_trials(lab)?
    };
    let verdicts = now.verdicts();
    Ok(match verdicts.iter().find(|verdict| verdict.status != Status::Pass) {
        Some(open) => {
            Some(format!("`{}` is now {}, since {}", open.claim, open.status, open.detail))
        }
        None => Statement::issue(&now, verdicts, Digest::of("")).err(),
    })
}

pub fn gather(lab: &Lab, jobs: NonZeroUsize) -> Result<Evidence> {
    let project = lab.project;
    let plan = &lab.plan;
    let snapshot = Snapshot::take(std::slice::from_ref(lab))?;
    let engine = lab.shipped()?;
    let mut evidence = before_trials(lab)?;
    let mut killers: BTreeMap<&str, Vec<&Claim>> = BTreeMap::new();
    for claim in &plan.claims {
        eprintln!("{}: checking {}", plan.spec, claim.id);
        if let Finding::Holds(_) = lab.decide_shipped(claim, &engine, &mut evidence.shipped)? {
            for kill in claim.kills.iter().filter(|kill| kill.runnable) {
                killers.entry(&kill.mutant).or_default().push(claim);
            }
        }
    }
    if !killers.is_empty() {
        let builds = MutantBuilds::get(project, |id| killers.contains_key(id))?;
        let killers = Vec::from_iter(killers);
        let results = mutants::in_parallel(&killers, jobs, |(id, claims)| {
            eprintln!("{}: mutant {id}", plan.spec);
            let result = match builds.mutants.get(*id) {
                Some(Ok(binary)) => Ok(mutants::run(lab, builds.subject(id, binary), claims)?),
                Some(Err(why)) => Err(why.clone()),
                None => Err("it was not built".into()),
            };
            Ok((id.to_string(), result))
        });
        evidence.mutants = results?.into_iter().collect();
        let used = evidence.mutants.values().flatten().flat_map(|mutant| mutant.trials.keys());
        evidence.control =
            builds.woven.map(|woven| mutants::control(lab, &woven, used)).transpose()?;
    }
    evidence.changed = snapshot.changed();
    if evidence.changed.is_none() && evidence.uncommitted.is_none() {
        evidence.uncommitted = before_trials(lab)?.uncommitted;
    }
    Ok(evidence)
}
