//! One self-contained HTML page. The templates escape everything that they are given.

mod charts;
mod claims;
pub mod diagnosis;
mod provenance;
pub mod tables;
#[cfg(test)]
mod tests;

use maud::{DOCTYPE, Markup, PreEscaped, html};

use self::tables::Table;
use crate::evidence::{Binding, Evidence, Verifier};
use crate::judge::acceptance::{Assessment, Journal};
use crate::judge::verdict::Verdict;
use crate::plan::{Acceptance, PlannedLevel};
use crate::project::receipt::{Receipt, Unpassed};

fn tone(word: &str) -> Option<&'static str> {
    match word {
        "PASS" | "ACCEPTED" | "killed" => Some("good"),
        "PENDING" => Some("open"),
        "FAIL" | "NOT_ACCEPTED" | "survived" | "never fired" | "invalid" => Some("bad"),
        _ => None,
    }
}

fn section(table: &Table) -> Markup {
    html! {
        @if !table.rows.is_empty() {
            h2 { (table.title) }
            .scroll { table {
                tr { @for name in &table.header { th scope="col" { (name) } } }
                @for row in &table.rows { tr { @for cell in row { td class=[tone(cell)] { (cell) } } } }
            } }
        }
    }
}

fn gallery(title: &str, charts: impl Iterator<Item = Markup>) -> Markup {
    let charts = Vec::from_iter(charts);
    html! { @if !charts.is_empty() { h2 { (title) } .charts { @for chart in charts { (chart) } } } }
}

fn predated(predates: &[&str]) -> Markup {
    html! { @if !predates.is_empty() {
        p { "This evidence is older than some checks, so it does not show that:" }
        ul { @for assurance in predates { li { (assurance) } } }
    } }
}

fn page(spec: &str, verdict: &str, body: Markup, binding: Option<&Binding>) -> String {
    let rows =
        binding.into_iter().flatten().map(|(name, digest)| vec![name.clone(), digest.to_string()]);
    let header = vec!["input".into(), "SHA-256".into()];
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { (verdict) ": " (spec) }
                style { (PreEscaped(include_str!("style.css"))) }
            }
            body {
                h1 { span class=[tone(verdict)] { (verdict) } " " (spec) }
                (body)
                (section(&Table { title: "Bound to".into(), header, rows: rows.collect() }))
            }
        }
    };
    page.into_string()
}

pub fn gate(receipt: &Receipt) -> String {
    let statement = receipt.statement();
    let body = gate_body(receipt.evidence(), &statement.verdicts);
    page(&statement.spec, "PASS", body, Some(&statement.binding))
}

/// It shows no binding, since only a receipt has one.
pub fn unpassed(gate: &Unpassed) -> String {
    let body = html! {
        p { strong { "This gate earned no receipt." } " " (Unpassed::CAVEAT) }
        (gate_body(&gate.evidence, &gate.verdicts))
    };
    page(&gate.evidence.plan.spec, &gate.status().to_string(), body, None)
}

fn gate_body(evidence: &Evidence, verdicts: &[Verdict]) -> Markup {
    html! {
        p { "A gate on " (evidence.shipped.place()) ". It makes no claim about speed." }
        p {
            (provenance::when(evidence.started.as_deref())) " "
            (provenance::weights(&evidence.plan.model, evidence.seeded)) " "
            (Verifier::credit(evidence.verifier.as_ref()))
        }
        (predated(&evidence.plan.predates()))
        (claims::claims(evidence, verdicts))
        (claims::mutants(evidence, verdicts))
    }
}

pub fn acceptance(journal: &Journal, assessment: &Assessment) -> String {
    let conclusion = &assessment.conclusion;
    let start = journal.start.as_ref();
    let gate = journal.gates.last();
    let accept = start.and_then(|start| start.plan.accept.as_ref());
    let timed = accept.into_iter().flat_map(Acceptance::timed_workloads);
    let workloads = timed.filter_map(|name| start?.plan.workloads.get(name));
    let levels = accept.map(Acceptance::levels).unwrap_or_default();
    let body = html! {
        p { (conclusion.reason) ". Next: " (conclusion.next) "." }
        @for workload in workloads {
            p {
                "Workload: " (workload.path)
                @if let Some(version) = workload.version { ", version " (version) }
                ", " (workload.digest.short()) "."
            }
        }
        p {
            (provenance::when(provenance::series_start(journal).as_deref())) " "
            @if let Some(start) = start {
                (provenance::weights(&start.plan.model, gate.and_then(|gate| gate.evidence.seeded))) " "
            }
            (Verifier::credit(assessment.verifier.as_ref()))
        }
        (predated(&assessment.predates))
        (section(&tables::chain(conclusion)))
        (section(&tables::earlier(&assessment.earlier)))
        @if let Some(gate) = gate { (claims::claims(&gate.evidence, &assessment.claims)) }
        (gallery("Paired throughput", assessment.comparisons.iter().map(charts::paired)))
        @for table in tables::figures(assessment) { (section(&table)) }
        (gallery("Occupancy through the first round", assessment.figures.iter().map(charts::occupancy)))
        (gallery("Clock series, with the generate windows shaded", journal.legs.iter().filter_map(charts::clocks)))
        (section(&tables::legs(journal)))
        (section(&tables::outputs(journal)))
        (traces(journal, &levels))
        @if let Some(gate) = gate { (claims::mutants(&gate.evidence, &assessment.claims)) }
    };
    page(&assessment.spec, &conclusion.verdict.to_string(), body, start.map(|start| &start.binding))
}

fn traces(journal: &Journal, levels: &[PlannedLevel]) -> Markup {
    html! {
        @for leg in &journal.legs { @for (level, planned) in leg.levels.iter().zip(levels) { @if let Some(trace) = &level.trace {
            @let title = format!("{} under the profiler, which is no throughput", planned.of(&leg.turn.arm));
            @match &trace.attribution {
                Ok(attribution) => (section(&tables::kernels(&title, attribution))),
                Err(gaps) => { h2 { (title) } p { "Incomplete, so not attributed: " (gaps.join("; ")) } }
            }
            @for warning in &trace.warnings { p { (warning) } }
        } } }
    }
}
