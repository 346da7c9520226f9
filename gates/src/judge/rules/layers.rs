//! The layers rule: no part of the model stands above the oracle's own noise on the same input.

use super::{Cause, Checked, Finding, Judge, exact, fail, guard};
use crate::evidence::Observations;
use crate::judge::layers::{Comparison, Precision};
use crate::plan::{Assertion, Compare, Role, TrialId};

pub fn check(judge: &Judge, trials: &[TrialId], observations: &Observations) -> Checked<String> {
    let mut comparisons = Vec::new();
    for name in trials.iter().filter(|name| name.role == Role::Tapped) {
        let comparison = compare(judge, name, observations)?;
        if let Some((place, excess)) = comparison.first_fault() {
            return fail(Assertion::LayerWrong, format!("`{name}`, {place}: {excess}"));
        }
        // The taps speak for the engine that users run only if that gives the same logits.
        let pair = [name.in_role(Role::Free), name.clone()];
        exact::check(judge, Compare::Logits, &pair, observations).map_err(|found| match found {
            Finding::Broken(Cause::Assertion(_), why) => {
                Finding::Broken(Cause::Guard, format!("tapping changed the run: {why}"))
            }
            other => other,
        })?;
        comparisons.push(comparison);
    }
    guard(!comparisons.is_empty(), || "the check has no tapped trial".into())?;
    let places = comparisons.iter().flat_map(|comparison| &comparison.places);
    let median = places.clone().map(|it| it.median_ratio).fold(0.0, f64::max);
    let worst = places.map(|it| it.worst_ratio).fold(0.0, f64::max);
    let rows: usize = comparisons.iter().map(|comparison| comparison.rows).sum();
    Ok(format!(
        "{rows} rows; the worst part has {median:.2} of the oracle's own error, and the worst row {worst:.2}"
    ))
}

pub fn compare(judge: &Judge, name: &TrialId, observations: &Observations) -> Checked<Comparison> {
    let broken = |why: &str| Finding::Broken(Cause::Guard, format!("`{name}`: {why}"));
    let answer = judge.job(name, observations)?;
    let layers = answer.layers.as_ref().ok_or_else(|| broken("its taps were not measured"))?;
    for completion in answer.completions.iter().filter(|it| !it.output_ids.is_empty()) {
        let index = completion.index;
        let is_covered = layers.spans.iter().any(|it| it.request == index && it.covers(completion));
        guard(is_covered, || format!("`{name}` lacks some taps of request {index}"))?;
    }
    let precision = observations.hello(name).and_then(|hello| Precision::of(&hello.settings));
    Comparison::of(layers, precision).map_err(|why| broken(&why))
}
