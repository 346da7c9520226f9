//! `proofmark bench`.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Error, Result, bail, ensure};
use proofmark_protocol::{Device, Digest, Problem, Site};
use serde::Serialize;

use super::output::Format;
use crate::evidence::acceptance::Attempt;
use crate::evidence::{Binding, Status};
use crate::hardware::{Lease, Unit};
use crate::judge::acceptance::NEVER_UNDONE;
use crate::judge::metrics::Rates;
use crate::messages::list;
use crate::plan::Bench;
use crate::project::Project;
use crate::project::attempts::{self, Attempts};
use crate::project::receipt::Receipt;
use crate::run::gather;
use crate::run::lab::Lab;
use crate::run::placement::Placement;
use crate::run::snapshot::Snapshot;
use crate::system::{files, terminal};
use crate::timing::bench;
use crate::timing::bench::{Failure, PairedRuns};

#[derive(clap::Args)]
pub struct Arguments {
    /// Spec files, or their names [default: the `default` suite]
    specs: Vec<String>,
    #[command(flatten)]
    placement: Placement,
    /// Only the bench with this id
    #[arg(long, value_name = "ID")]
    only: Option<String>,
    /// Run without a receipt. Figures are marked NOT_ACCEPTED, and there is no ratio
    #[arg(long)]
    diagnostic: bool,
    /// Time each arm alone, for a few runs. There is no ratio
    #[arg(long)]
    brief: bool,
    /// How long to wait for another run's lease
    #[arg(long, value_name = "SECONDS", default_value_t = 3600)]
    wait: u64,
}

#[derive(Serialize)]
struct Report {
    format: u32,
    spec: String,
    bench: Bench,
    device: Device,
    /// `GATED` or `NOT_ACCEPTED`.
    standing: &'static str,
    /// The digest of the evidence that unlocked it.
    evidence: Option<Digest>,
    baseline: Rates,
    candidate: Rates,
    comparison: Option<PairedRuns>,
    /// Of a brief timing: every run of the baseline, and of the candidate.
    #[serde(skip_serializing_if = "Option::is_none")]
    brief_runs: Option<[Vec<Rates>; 2]>,
}

pub fn run(arguments: &Arguments, format: Format) -> Result<Status> {
    let project = Project::find()?;
    let selected = |bench: &&Bench| arguments.only.as_ref().is_none_or(|id| *id == bench.id);
    let mut labs = Vec::new();
    for spec in project.select(&arguments.specs, None)? {
        let lab = Lab::open(&project, &spec, &arguments.placement)?;
        if lab.plan.benches.iter().any(|bench| selected(&bench)) {
            // A lock is reported before any wait, and looked for again after it.
            (!arguments.diagnostic).then(|| unlock(&lab)).transpose()?;
            labs.push(lab);
        }
    }
    ensure!(
        !labs.is_empty(),
        "the selection matches no [[bench]]: add one to the spec, or use `new` with --switch. Only an \
         engine that the verifier starts can be timed"
    );
    let mut reports = Vec::new();
    for lab in &labs {
        let lease = lease(lab, arguments)?;
        let snapshot = Snapshot::take(std::slice::from_ref(lab))?;
        let receipt = (!arguments.diagnostic).then(|| unlock(lab)).transpose()?;
        for bench in lab.plan.benches.iter().filter(selected) {
            let started = attempts::now();
            let report = report(lab, bench, receipt.as_ref(), &lease.unit, arguments.brief);
            snapshot.require_unchanged()?;
            let report = match report.map_err(Error::downcast) {
                Ok(report) => report,
                Err(Ok(Failure(why))) => {
                    let failure = format!("in the bench `{}`, {why}", bench.id);
                    receipt.iter().try_for_each(|it| remember(lab, it, &started, &failure))?;
                    bail!(Problem::failed(failure));
                }
                Err(Err(error)) => return Err(error),
            };
            let now = SystemTime::now().duration_since(UNIX_EPOCH)?.as_millis();
            let spec = project.spec_name(&report.spec);
            let name = format!("bench/{spec}.{}.{now}.json", lab.plan.backend);
            files::write_json(&project.output().join(name), &report)?;
            reports.push(report);
        }
    }
    format.print(&reports, |reports| reports.iter().for_each(print))?;
    Ok(Status::Pass)
}

fn lease(lab: &Lab, arguments: &Arguments) -> Result<Lease, Problem> {
    // A simulated device runs on the CPU.
    let backend = if lab.plan.runtime.is_some() { "cpu" } else { &lab.plan.backend };
    let unit = Unit::find(backend, arguments.placement.device.unwrap_or(0))?;
    Lease::take(unit, Duration::from_secs(arguments.wait))
}

fn remember(lab: &Lab, receipt: &Receipt, started: &str, failure: &str) -> Result<()> {
    Attempts::on(lab.project, &receipt.statement().binding, &lab.plan.backend)?
        .save_failure(started, failure)
}

fn unlock(lab: &Lab) -> Result<Receipt> {
    let project = lab.project;
    let plan = &lab.plan;
    // This comes first, since no gate can then earn the receipt that the other reasons ask for.
    if let Ok(binding) = lab.binding() {
        require_no_failure(lab, &binding)?;
    }
    let receipt = Receipt::of(project, plan);
    let receipt = receipt.map_err(|why| bench::locked(lab, &format!("{why:#}")))?;
    if let Some(assurance) = receipt.evidence().plan.predates().first() {
        return Err(bench::locked(
            lab,
            &format!("the receipt is older than the check that {assurance}"),
        ));
    }
    if let Some(what) = receipt.voided_by(&lab.binding()?) {
        return Err(bench::locked(lab, &format!("{what} has changed since the receipt")));
    }
    let simulated = receipt.statement().device.site == Site::Simulated;
    ensure!(
        !simulated,
        Problem::absent("the receipt is of a simulated device, which unlocks no speed figure")
    );
    if let Some(why) = gather::lapse(lab, receipt.evidence())? {
        return Err(bench::locked(lab, &why));
    }
    Ok(receipt)
}

fn require_no_failure(lab: &Lab, binding: &Binding) -> Result<()> {
    let attempts = Attempts::on(lab.project, binding, &lab.plan.backend)?;
    for Attempt { started, failure, .. } in attempts.refreshed(lab.project)? {
        if let Some(failure) = failure {
            bail!(Problem::absent(format!(
                "the bench is locked, since the attempt of {started} failed: {failure}. Next: {NEVER_UNDONE}"
            )));
        }
    }
    Ok(())
}

fn report(
    lab: &Lab,
    bench: &Bench,
    receipt: Option<&Receipt>,
    unit: &Unit,
    is_brief: bool,
) -> Result<Report> {
    let mut brief_runs = None;
    let (device, [baseline, candidate], comparison) = match receipt {
        _ if is_brief => {
            let (device, runs) = bench::briefly(lab, bench, receipt, unit)?;
            (device, brief_runs.insert(runs).each_ref().map(|runs| Rates::medians(runs)), None)
        }
        Some(receipt) => {
            let (rates, comparison) = bench::compare(lab, bench, receipt, unit)?;
            (receipt.statement().device.clone(), rates, Some(comparison))
        }
        None => bench::diagnose(lab, bench).map(|(device, rates)| (device, rates, None))?,
    };
    Ok(Report {
        format: files::FORMAT,
        spec: lab.plan.spec.clone(),
        bench: bench.clone(),
        device,
        standing: if receipt.is_some() { "GATED" } else { "NOT_ACCEPTED" },
        evidence: receipt.map(|receipt| receipt.statement().evidence.clone()),
        baseline,
        candidate,
        comparison,
        brief_runs,
    })
}

fn print(report: &Report) {
    let Report { spec, bench, device, standing, .. } = report;
    println!("\n{}", terminal::plain(&format!("{spec}: {} on {device}", bench.id)));
    let arms = [(&bench.baseline, &report.baseline), (&bench.candidate, &report.candidate)];
    let rows = arms.map(|(name, rates)| {
        let [aggregate, decode] =
            [rates.aggregate_tok_s, rates.decode_tok_s].map(|rate| format!("{rate:.1}"));
        [
            name.name.clone(),
            aggregate,
            decode,
            format!("{:.1}", rates.first_token_ms),
            standing.to_string(),
        ]
    });
    terminal::print(
        ["arm", "aggregate tok/s", "request decode tok/s", "first token ms", "standing"],
        rows,
    );
    let switches = list(&bench.switches);
    println!(
        "  {}",
        terminal::plain(&format!("switches: {switches}; witness: `{}`", bench.witness))
    );
    if let Some(PairedRuns { conclusion, gain, control, .. }) = &report.comparison {
        let conclusion = format!("{conclusion:?}").to_lowercase();
        println!(
            "  {conclusion}: {:.3}x, {:.0}% interval {:.3} to {:.3}, from {} pairs; A/A control {:.3}x ({:.3} to {:.3})",
            gain.median,
            gain.confidence * 100.0,
            gain.low,
            gain.high,
            bench.pairs,
            control.median,
            control.low,
            control.high,
        );
    }
}
