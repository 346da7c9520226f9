//! Two arms of one binary must differ in their declared switches, and in nothing else.

use std::collections::BTreeSet;

use proofmark_protocol::{Settings, Summary};

use super::{Checked, guard};
use crate::messages::list;
use crate::plan::{Engine, Plan, TrialId, Witness, differences};

/// Returns the settings in which two starts of an engine differ. A server sizes its cache by what
/// is free, which varies from start to start.
pub fn changed<'s>(engine: &Engine, [a, b]: [&'s Settings; 2]) -> BTreeSet<&'s String> {
    let mut changed = differences(a, b);
    changed.retain(|name| engine.has_full_interface() || *name != "kv-tokens");
    changed
}

/// `resolved` are the settings in the arms' handshakes.
pub fn alone_differ(
    plan: &Plan,
    arms: [&TrialId; 2],
    resolved: [&Settings; 2],
    switches: &[String],
) -> Checked<()> {
    let [first, second] = arms.map(|arm| &plan.trials[arm]);
    let mut differing = changed(&plan.engine(first), resolved);
    differing
        .extend(differences(resolved[0], resolved[1]).iter().filter(|it| switches.contains(it)));
    differing.extend(first.own_switches(second));
    guard(differing == BTreeSet::from_iter(switches), || {
        format!("the arms resolved to differ in {}, not in {}", list(&differing), list(switches))
    })
}

pub fn took_effect(witness: &Witness, summaries: [&Summary; 2]) -> Checked<()> {
    let [a, b] = summaries.map(|summary| summary.count(&witness.to_string()));
    guard((a == 0) != (b == 0), || format!("the switch had no effect: `{witness}` was {a} and {b}"))
}
