//! The capabilities that an engine's handshake must list before it is given a trial.

use proofmark_protocol::{Hello, capability};

use super::{Compare, PREFIX_CACHE, Plan, Role, Rule, TrialId, Work};

/// Returns the strongest rule that an engine allows as it has started, if it can be forced.
pub fn strongest_forced_rule(hello: &Hello) -> Option<Rule> {
    let is_f32 = hello.settings.get("precision").is_some_and(|it| it == "f32");
    let rule = if is_f32 { Rule::Precise } else { Rule::Distributional };
    hello.capabilities.contains(capability::TEACHER_FORCING).then_some(rule)
}

impl Plan {
    pub fn capabilities_for(&self, id: &TrialId) -> Vec<&'static str> {
        let job = match &self.trials[id].work {
            Work::Job(job) => job,
            Work::Ops => return vec![capability::OPS],
            Work::Cases(cases) if cases.rule == Rule::Softmax => return vec![capability::SAMPLING],
            Work::Cases(_) | Work::Command(_) => return Vec::new(),
        };
        let mut claims = self.claims.iter().filter(|claim| claim.trials.contains(id));
        let compares_logits = claims.any(|claim| {
            matches!(claim.rule, Rule::Exact(Compare::Logits | Compare::State) | Rule::Layers)
        });
        let needs = [
            (compares_logits, capability::LOGIT_DIGESTS),
            (matches!(id.role, Role::ForcedBy(_) | Role::Retraced), capability::TEACHER_FORCING),
            (matches!(id.role, Role::Scoring(_)), capability::PROMPT_SCORING),
            (job.state, capability::STEP_STATE),
            (!self.workloads[&job.workload].events.is_empty(), capability::EVENTS),
            (self.trials[id].settings.contains_key(PREFIX_CACHE), capability::PREFIX_CACHE),
            (job.taps.is_some(), capability::TAPS),
        ];
        needs.into_iter().filter_map(|(is_needed, name)| is_needed.then_some(name)).collect()
    }
}
