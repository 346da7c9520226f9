//! The part of a page that a gate's evidence gives: its claims, and its mutants.

use std::collections::BTreeSet;

use maud::{Markup, html};

use super::{charts, diagnosis, section, tables, tone};
use crate::evidence::Evidence;
use crate::judge::rules::{Cause, Finding, compare_layers};
use crate::judge::unproven;
use crate::judge::verdict::Verdict;
use crate::plan::{Assertion, Claim, Role};

fn badge(word: &str) -> Markup {
    html! { span class=[tone(word)] { (word) } }
}

/// The verifier's own verdicts, such as `(review)`, have none.
fn claim_of<'e>(evidence: &'e Evidence, verdict: &Verdict) -> Option<&'e Claim> {
    evidence.plan.claims.iter().find(|claim| claim.id == verdict.claim)
}

/// Those that did not pass come first.
pub fn claims(evidence: &Evidence, verdicts: &[Verdict]) -> Markup {
    let mut verdicts = Vec::from_iter(verdicts);
    verdicts.sort_by_key(|verdict| std::cmp::Reverse(verdict.status));
    html! {
        @if !verdicts.is_empty() { h2 { "Claims" } }
        @for sentence in unproven::sentences(&evidence.unproven()) { p { (sentence) "." } }
        @for verdict in verdicts { (claim(evidence, verdict)) }
    }
}

fn claim(evidence: &Evidence, verdict: &Verdict) -> Markup {
    let judge = evidence.judge();
    let claim = claim_of(evidence, verdict);
    let diagnosis = claim.and_then(|claim| judge.diagnose(claim, &evidence.shipped));
    let errors = claim.map(|claim| judge.errors(claim, &evidence.shipped)).unwrap_or_default();
    let tapped = claim.iter().flat_map(|claim| &claim.trials).filter(|id| id.role == Role::Tapped);
    let by_layer = tapped.filter_map(|trial| {
        charts::layers(trial, &compare_layers(&judge, trial, &evidence.shipped).ok()?)
    });
    let plots = errors.iter().filter_map(charts::errors).chain(by_layer);
    html! { section {
        h3 { (badge(&verdict.status.to_string())) " " (verdict.claim) }
        @if let Some(claim) = claim { p { (claim.says) } }
        dl {
            dt { "detail" } dd.lines { (verdict.detail) }
            @if let Some(claim) = claim {
                dt { "rule" } dd { (claim.rule.name()) ", which cannot see " (claim.rule.cannot_see()) }
            }
            @if let Some(red) = &verdict.red { dt { "red before" } dd { (red) } }
            @for (name, fact) in diagnosis.iter().flat_map(diagnosis::facts) {
                dt { (name) } dd { (fact) }
            }
        }
        .charts { @for plot in plots { (plot) } }
    } }
}

pub fn mutants(evidence: &Evidence, verdicts: &[Verdict]) -> Markup {
    let ids = BTreeSet::from_iter(verdicts.iter().flat_map(|verdict| verdict.mutants.keys()));
    html! {
        (section(&tables::kill_matrix(verdicts)))
        @if !ids.is_empty() { h2 { "Mutants" } }
        @for id in ids { (mutant(evidence, verdicts, id)) }
    }
}

fn mutant(evidence: &Evidence, verdicts: &[Verdict], id: &str) -> Markup {
    let mut corruptions = evidence.plan.claims.iter().flat_map(|claim| &claim.corruptions);
    let corruption = corruptions.find(|corruption| corruption.id() == id);
    let fates = verdicts.iter().filter_map(|verdict| Some((verdict, verdict.mutants.get(id)?)));
    html! { section {
        h3 { (id) }
        @match (evidence.mutant_sources.get(id), corruption) {
            (Some(source), _) => { p { (source.fault) } (diff(&source.diff)) }
            (None, Some(corruption)) => p { (corruption.fault()) },
            (None, None) => p { "This evidence does not record its fault or its diff." },
        }
        @for (verdict, fate) in fates {
            p {
                "Under `" (verdict.claim) "`: " (badge(&fate.outcome.to_string()))
                @if let Some(assertion) = assertion(evidence, verdict, id) {
                    " by the assertion `" (assertion.name()) "`"
                }
                ". " span.quiet { (fate.detail) }
            }
        }
    } }
}

/// Returns the claim's own assertion, if that is what killed the mutant or the corruption.
fn assertion(evidence: &Evidence, verdict: &Verdict, id: &str) -> Option<Assertion> {
    let judge = evidence.judge();
    let claim = claim_of(evidence, verdict)?;
    let finding = match claim.corruptions.iter().find(|corruption| corruption.id() == id) {
        Some(corruption) => corruption.finding(&judge, claim, &evidence.shipped),
        None => judge.check(claim, evidence.mutants.get(id)?.as_ref().ok()?),
    };
    match finding {
        Finding::Broken(Cause::Assertion(assertion), _) if verdict.mutants[id].satisfies => {
            Some(assertion)
        }
        _ => None,
    }
}

fn diff(text: &str) -> Markup {
    let class = |(number, line): (usize, &str)| match line.chars().next() {
        _ if number < 2 => Some("quiet"),
        Some('+') => Some("added"),
        Some('-') => Some("removed"),
        Some('@') => Some("quiet"),
        _ => None,
    };
    html! { pre { @for line in text.lines().enumerate() { span class=[class(line)] { (line.1) "\n" } } } }
}
