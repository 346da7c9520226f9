//! Chooses the strongest rules that an engine's handshake allows.

use proofmark_protocol::capability;
use serde_json::{Map, Value, json};

use super::draft::{Draft, ORACLE, RUN};
use crate::plan::{Rule, strongest_forced_rule};

const F32_RUN: &str = "f32";

/// Returns claims about all of the runs, and adds any run that one needs. They name no faults yet.
pub fn strongest(draft: &Draft, runs: &mut Map<String, Value>) -> Vec<Value> {
    let hello = draft.hello.as_ref();
    let has = |name| hello.is_some_and(|hello| hello.capabilities.contains(name));
    let forced_rule = hello.and_then(strongest_forced_rule);
    let mut names = Vec::from_iter(runs.keys().cloned());
    names.sort_by_key(|name| name != RUN);
    let claim = |rule: &str, says: &str, runs: &[String]| json!({ "id": rule, "says": says, "check": { "rule": rule, "oracle": ORACLE, "runs": runs } });
    let precise =
        |runs| claim("precise", "In F32, every pinned log-probability is the oracle's.", runs);
    if forced_rule.is_none() {
        let mut prefix = claim(
            "prefix",
            "The engine agrees with the oracle until a near-tie parts them.",
            &names,
        );
        prefix["check"]["least_positions"] = draft.facts.sure_positions.max(1).into();
        let says = "It scores the oracle's output as closely as the oracle's own BF16 runs do.";
        let can_score = has(capability::PROMPT_SCORING) && draft.facts.can_score;
        return [prefix]
            .into_iter()
            .chain(can_score.then(|| claim("scored", says, &names)))
            .collect();
    }
    if forced_rule == Some(Rule::Precise) && !draft.has_full_interface() {
        return vec![precise(&names)];
    }
    let says = "The engine is as close to the oracle as the oracle's own BF16 runs.";
    let mut claims = vec![claim("distributional", says, &names)];
    let f32_run = [F32_RUN.into()];
    if draft.has_full_interface() && draft.is_on_the_cpu() {
        let mut run = runs[RUN].clone();
        run["settings"] = json!({ "precision": "f32" });
        runs.insert(F32_RUN.into(), run);
        claims.push(precise(&f32_run));
    }
    claims
}
