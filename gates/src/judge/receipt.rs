//! What a passing gate is bound to, and the statement that its evidence earns.

use std::collections::{BTreeMap, BTreeSet};

use proofmark_protocol::{Device, Digest, Settings};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::unproven::Unproven;
use super::verdict::{Outcome, Verdict};
use super::wording::Wording;
use crate::evidence::{Binding, Evidence, Oracles, Status, Verifier};
use crate::plan::{Plan, Rule, Safeguard, TrialId};

#[cfg(test)]
mod tests;

pub fn binding(
    plan: &Plan,
    oracles: &Oracles,
    binary: &Digest,
    build: &Digest,
    catalogue: &Digest,
) -> Binding {
    let fixed = [
        ("the engine binary", binary),
        ("the engine's source", build),
        ("the spec", &plan.digest),
        ("the mutant catalogue", catalogue),
    ];
    let mut binding: Binding = fixed.map(|(name, digest)| (name.into(), digest.clone())).into();
    for (name, workload) in &plan.workloads {
        binding.insert(format!("the workload `{name}`"), workload.digest.clone());
    }
    for (name, digest) in &plan.model.files {
        binding.insert(format!("the model's {name}"), digest.clone());
    }
    for (name, digest) in plan.check_files() {
        binding.insert(format!("the check in {name}"), digest.clone());
    }
    for (name, digest) in &plan.comparator_files {
        binding.insert(format!("the comparator's file {name}"), digest.clone());
    }
    for (name, oracle) in &plan.text_oracles {
        binding.insert(format!("the text pin `{name}`, with its model's files"), oracle.digest());
    }
    for (name, pinned) in oracles {
        binding.insert(format!("the pin `{name}`"), pinned.pin.digest.clone());
        if let Some(Ok(band)) = pinned.ratified.as_ref().map(serde_json::to_vec) {
            binding.insert(format!("the band of `{name}`"), Digest::of(band));
        }
    }
    binding
}

/// The content of `receipt.json`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Statement {
    pub format: u32,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub verifier: Option<Verifier>,
    pub spec: String,
    pub device: Device,
    pub binding: Binding,
    /// As the engine resolved them, by trial.
    pub settings: BTreeMap<TrialId, Settings>,
    /// `source` if its faults were edits of the engine's source, `corruptions` if they were edits
    /// of another engine's replies, or `source and corruptions`.
    pub mutant_kind: String,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub unproven: Unproven,
    pub verdicts: Vec<Verdict>,
    pub evidence: Digest,
}

impl Statement {
    /// Whether a stored receipt says what this statement does, and no more.
    pub fn bears_out(&self, stored: &Value, plan: &Plan, wording: Wording) -> bool {
        let Ok(mut read) = Self::deserialize(stored) else { return false };
        if !is_within(stored, &json!(read)) {
            return false;
        }
        for (stored, today) in read.verdicts.iter_mut().zip(&self.verdicts) {
            reword(stored, today, if is_quotation(plan, today) { Wording::Same } else { wording });
        }
        json!(read) == json!(self)
    }

    /// Returns the statement that the evidence earns, or why it earns none.
    pub fn issue(
        evidence: &Evidence,
        verdicts: Vec<Verdict>,
        file: Digest,
    ) -> Result<Self, String> {
        if Status::worst(verdicts.iter().map(|verdict| verdict.status)) != Status::Pass {
            return Err("not every claim passed".into());
        }
        if let Some(why) = &evidence.uncommitted {
            return Err(why.clone());
        }
        distinct_prompts(&evidence.plan, |id| prompt_lengths(evidence, id))?;
        let Evidence { plan, oracles, engine_binary, catalogue, shipped, .. } = evidence;
        let settings = (shipped.trials.iter()).filter_map(|(name, seen)| {
            Some((name.clone(), seen.identity.as_ref()?.hello.settings.clone()))
        });
        let kind = match plan.claims.iter().filter(|claim| !plan.can_mutate(claim)).count() {
            0 => "source",
            count if count == plan.claims.len() => "corruptions",
            _ => "source and corruptions",
        };
        Ok(Self {
            format: evidence.format,
            verifier: evidence.verifier.clone(),
            spec: plan.spec.clone(),
            device: shipped.device().ok_or("no trial named its device")?,
            binding: binding(plan, oracles, engine_binary, &shipped.build, catalogue),
            settings: settings.collect(),
            mutant_kind: kind.into(),
            unproven: evidence.unproven(),
            verdicts,
            evidence: file,
        })
    }
}

/// Whether `whole` has every field that `part` has, at any depth.
fn is_within(part: &Value, whole: &Value) -> bool {
    match (part, whole) {
        (Value::Object(part), Value::Object(whole)) => {
            part.iter().all(|(key, part)| whole.get(key).is_some_and(|it| is_within(part, it)))
        }
        (Value::Array(part), Value::Array(whole)) => {
            part.iter().zip(whole).all(|(part, whole)| is_within(part, whole))
        }
        _ => part == whole,
    }
}

/// A command's lines and a reviewer's name are not the verifier's to reword.
fn is_quotation(plan: &Plan, verdict: &Verdict) -> bool {
    let claim = plan.claims.iter().find(|claim| claim.id == verdict.claim);
    claim.map_or(verdict.claim == "(review)", |claim| claim.rule == Rule::Command)
}

/// Puts today's words in place of each stored sentence that agrees with them.
fn reword(stored: &mut Verdict, today: &Verdict, wording: Wording) {
    let update = |stored: &mut String, today: &String| {
        if wording.agree(stored, today) {
            stored.clone_from(today);
        }
    };
    update(&mut stored.detail, &today.detail);
    if let (Some(stored), Some(today)) = (&mut stored.red, &today.red) {
        update(stored, today);
    }
    for (stored, today) in stored.mutants.values_mut().zip(today.mutants.values()) {
        // A crash's detail ends in the engine's own last words.
        let last_words = today.detail.split_once(": ").map_or("", |(_, words)| words);
        if today.outcome != Outcome::Crashed || stored.detail.ends_with(last_words) {
            update(&mut stored.detail, &today.detail);
        }
    }
}

pub fn first_change<'a>(then: &'a Binding, now: &'a Binding) -> Option<&'a String> {
    then.keys().chain(now.keys()).find(|name| then.get(*name) != now.get(*name))
}

fn prompt_lengths(evidence: &Evidence, id: &TrialId) -> Option<BTreeSet<usize>> {
    Some(evidence.shipped.job(id)?.completions.iter().map(|it| it.prompt_ids.len()).collect())
}

/// Twins hide state that is swapped between them. So each engine's highest concurrency needs a run
/// in which that many prompts all have different lengths.
pub fn distinct_prompts(
    plan: &Plan,
    prompt_lengths: impl Fn(&TrialId) -> Option<BTreeSet<usize>>,
) -> Result<(), String> {
    let mut widest = BTreeMap::new();
    for (name, trial) in &plan.trials {
        let Some((load, lengths)) = trial.load().zip(prompt_lengths(name)) else { continue };
        let run = (load.concurrency, lengths.len());
        let known = widest.entry(plan.engine(trial).name).or_insert(run);
        *known = run.max(*known);
    }
    let overall = widest.values().max();
    for (engine, run @ (concurrency, lengths)) in &widest {
        let counts = plan.has(Safeguard::EveryEngine) || engine.is_none() || Some(run) == overall;
        if counts && lengths < concurrency {
            return Err(format!(
                "concurrency {concurrency} needs as many prompts of unequal lengths, and its runs have {lengths}"
            ));
        }
    }
    Ok(())
}
