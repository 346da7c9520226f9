//! Gathers a gate's evidence: the shipped engine's trials, then its mutants'.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;

use anyhow::Result;
use proofmark_mutations::Mutant;
use proofmark_protocol::Digest;

use super::lab::Lab;
use super::snapshot::Snapshot;
use super::{comparator_files, mutants};
use crate::evidence::{Evidence, MutantSource, Status};
use crate::judge::receipt::Statement;
use crate::judge::rules::Finding;
use crate::plan::Claim;
use crate::project::attempts;
use crate::project::builds::MutantBuilds;
use crate::project::diffs::catalogue_diff;
use crate::system::files;

const MODEL_CONFIG: &str = "config.json";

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
        started: Some(attempts::now()),
        seeded: None,
        command: project.command().into(),
        plan: plan.clone(),
        oracles: lab.oracles.clone(),
        engine_binary: project.engine_digest()?,
        catalogue: project.catalogue.digest.clone(),
        uncommitted: project
            .uncommitted(&sources)?
            .or_else(|| comparator_files::uncommitted(project, plan)),
        changed: None,
        shipped: lab.observations(&engine),
        control: None,
        mutants: BTreeMap::new(),
        mutant_sources: BTreeMap::new(),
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
    lab.forewarn(&evidence);
    let has_failed = lab.screen(&engine, &mut evidence.shipped)?;
    for claim in plan.claims.iter().filter(|_| !has_failed) {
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
    // After the trials, since an engine may fetch its own model.
    evidence.seeded = is_seeded(lab);
    evidence.mutant_sources = mutant_sources(lab);
    evidence.changed = snapshot.changed();
    if evidence.changed.is_none() && evidence.uncommitted.is_none() {
        evidence.uncommitted = before_trials(lab)?.uncommitted;
    }
    Ok(evidence)
}

fn is_seeded(lab: &Lab) -> Option<bool> {
    let model = &lab.plan.model;
    if !model.files.contains_key(MODEL_CONFIG) {
        return (!model.files.is_empty()).then_some(false);
    }
    let folder = lab.project.root.join(lab.project.model_folder(model).ok()?);
    let config = files::read_text(&folder.join(MODEL_CONFIG)).ok()?;
    let config: serde_json::Value = serde_json::from_str(&config).ok()?;
    Some([&config, &config["text_config"]].iter().any(|it| !it["proofmark_seed"].is_null()))
}

fn mutant_sources(lab: &Lab) -> BTreeMap<String, MutantSource> {
    let kills = lab.plan.claims.iter().flat_map(|claim| &claim.kills);
    let mutants = kills.filter_map(|kill| lab.project.catalogue.mutants.get(&kill.mutant));
    let source = |mutant: &Mutant| {
        let diff = catalogue_diff(lab.project, mutant);
        (mutant.id.clone(), MutantSource { fault: mutant.fault.clone(), diff })
    };
    mutants.map(source).collect()
}
