//! `proofmark gate`.

use std::cmp::Reverse;
use std::num::NonZeroUsize;
use std::path::Path;

use anyhow::Result;
use proofmark_protocol::{Device, Digest};
use serde::Serialize;

use super::output::{
    Format, Ruled, print_blind_spots, print_diagnosis, print_unproven, print_verdicts,
};
use super::red;
use super::targets::Targets;
use crate::evidence::Status;
use crate::judge::acceptance::NEVER_UNDONE;
use crate::judge::diagnosis::Diagnosis;
use crate::judge::receipt::Statement;
use crate::judge::unproven::Unproven;
use crate::messages::quote;
use crate::project::Project;
use crate::project::attempts::Attempts;
use crate::project::receipt::{EVIDENCE, RECEIPT, Receipt};
use crate::run::gather::gather;
use crate::run::lab::Lab;
use crate::run::mutants::in_parallel;
use crate::run::red::{Replay, replay};
use crate::system::{files, terminal};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    targets: Targets,
    /// Also replay the red-before records that were added or changed since this commit
    #[arg(long, value_name = "REF")]
    base: Option<String>,
    /// Mutants to run at once. Each loads the model
    #[arg(long, default_value = "1")]
    jobs: NonZeroUsize,
    /// Specs to gate at once. Each runs its own --jobs mutants
    #[arg(long, default_value = "1", value_name = "JOBS")]
    spec_jobs: NonZeroUsize,
}

#[derive(Serialize)]
struct Report {
    status: Status,
    specs: Vec<SpecReport>,
    replays: Vec<Replay>,
    next: String,
}

#[derive(Serialize)]
struct SpecReport {
    spec: String,
    status: Status,
    backend: String,
    device: Option<Device>,
    #[serde(skip)]
    place: String,
    verdicts: Vec<Ruled>,
    unproven: Unproven,
    diagnoses: Vec<Diagnosis>,
    evidence: String,
    receipt: Option<String>,
    no_receipt: Option<String>,
    /// A suite's folder may hold dozens of specs, so each that passes gets one line.
    #[serde(skip)]
    is_brief: bool,
}

pub fn run(arguments: &Arguments, format: Format) -> Result<Status> {
    let project = Project::find()?;
    let labs = arguments.targets.open(&project)?;
    let replays = match &arguments.base {
        Some(base) => {
            replay(&project, &project.git().changed_since(base, &project.config.red_records)?)?
        }
        None => Vec::new(),
    };
    let is_one_of_many = |lab: &Lab| labs.len() > 1 && project.is_listed_by_folder(&lab.plan.spec);
    let specs = in_parallel(&labs, arguments.spec_jobs, |lab| {
        gate(lab, &replays, arguments.jobs, is_one_of_many(lab))
    })?;
    let statuses =
        specs.iter().map(|spec| spec.status).chain(replays.iter().map(|replay| replay.status));
    let report =
        Report { status: Status::worst(statuses), next: next_step(&labs, &specs), specs, replays };
    format.print(&report, print)?;
    Ok(report.status)
}

fn gate(
    lab: &Lab,
    replays: &[Replay],
    jobs: NonZeroUsize,
    is_one_of_many: bool,
) -> Result<SpecReport> {
    let project = lab.project;
    let plan = &lab.plan;
    let folder = Receipt::folder(project, plan);
    let _lock = files::lock(&folder.join(".lock"))?;
    // Whatever this run finds, an older pass no longer speaks for the spec.
    Receipt::withdraw(project, plan)?;
    let evidence = gather(lab, jobs)?;
    files::write_compact_json(&folder.join(EVIDENCE), &evidence)?;

    let verdicts = evidence.verdicts();
    let mut statement =
        Statement::issue(&evidence, verdicts.clone(), Digest::of_file(&folder.join(EVIDENCE))?);
    if replays.iter().any(|replay| replay.spec == plan.spec && replay.status != Status::Pass) {
        statement = Err("a red-before record did not replay".into());
    }
    if let Ok(Statement { binding, .. }) = &statement {
        let earlier = Attempts::on(project, binding, &plan.backend)?.refreshed(project)?;
        if let Some((started, failure)) =
            earlier.into_iter().find_map(|it| Some((it.started, it.failure?)))
        {
            statement = Err(format!("the attempt of {started} failed: {failure}; {NEVER_UNDONE}"));
        }
    }
    if let Ok(statement) = &statement {
        files::write_json(&folder.join(RECEIPT), statement)?;
    }
    let status = Status::worst(verdicts.iter().map(|verdict| verdict.status));
    Ok(SpecReport {
        spec: plan.spec.clone(),
        status,
        backend: plan.backend.clone(),
        device: evidence.shipped.device(),
        place: evidence.shipped.place(),
        verdicts: Ruled::all(&plan.claims, &verdicts),
        unproven: evidence.unproven(),
        diagnoses: evidence.diagnoses(),
        evidence: project.relative(&folder),
        receipt: statement.is_ok().then(|| project.relative(&folder.join(RECEIPT))),
        no_receipt: statement.err(),
        is_brief: is_one_of_many && status == Status::Pass,
    })
}

fn next_step(labs: &[Lab], specs: &[SpecReport]) -> String {
    let pairs = || labs.iter().zip(specs);
    let command =
        |verb, lab: &Lab| format!("{} {verb} {}", lab.project.command(), lab.plan.arguments());
    let unfinished = pairs().filter(|(_, spec)| spec.receipt.is_none() && !spec.is_brief);
    if let Some((lab, spec)) = unfinished.min_by_key(|(_, spec)| Reverse(spec.status)) {
        let first = if spec.status == Status::Pass {
            "see to the reason after `no receipt` above"
        } else {
            "see to the claims above"
        };
        return format!("{first}, then run {}", command("gate", lab));
    }
    if let Some((lab, _)) = pairs().find(|(lab, _)| lab.plan.accept.is_some()) {
        return command("accept", lab);
    }
    match pairs().find(|(lab, _)| !lab.plan.benches.is_empty()) {
        Some((lab, _)) => command("bench", lab),
        None => {
            let project = labs[0].project;
            let is_in_root = std::env::current_dir().is_ok_and(|here| here == project.root);
            let start = if is_in_root { Path::new("") } else { &project.root };
            let folder = start.join(&specs[0].evidence);
            format!("{} verify {}", project.command(), quote(&folder.to_string_lossy()))
        }
    }
}

/// The specs that did not pass come last, where the end of a log shows them.
fn print(report: &Report) {
    let (passed, others): (Vec<_>, Vec<_>) =
        report.specs.iter().partition(|spec| spec.status == Status::Pass);
    let (brief, detailed): (Vec<_>, Vec<_>) = passed.into_iter().partition(|spec| spec.is_brief);
    print_blind_spots(report.specs.iter().flat_map(|spec| &spec.verdicts));
    detailed.into_iter().for_each(print_in_full);
    if !brief.is_empty() {
        print_briefly(&brief);
    }
    others.into_iter().for_each(print_in_full);
    if !report.replays.is_empty() {
        println!("\nred-before replays");
        red::print(&report.replays);
    }
    println!("\n{}. Next: {}", terminal::painted(report.status), report.next);
}

fn print_in_full(spec: &SpecReport) {
    println!("\n{} on {}", spec.spec, terminal::plain(&spec.place));
    print_verdicts(&spec.verdicts);
    print_unproven(&spec.unproven);
    match (&spec.receipt, &spec.no_receipt) {
        (Some(path), _) => println!("  receipt: {path}"),
        (None, why) => println!("  no receipt: {}", why.as_deref().unwrap_or_default()),
    }
    spec.diagnoses.iter().for_each(print_diagnosis);
}

fn print_briefly(specs: &[&SpecReport]) {
    println!("\nThese also pass:");
    let row = |spec: &&SpecReport| {
        let fates = spec.verdicts.iter().flat_map(|it| it.verdict.mutants.values());
        let kills = fates.filter(|fate| fate.satisfies).count();
        let first =
            spec.verdicts.first().map(|it| format!("{}: {}", it.verdict.claim, it.verdict.detail));
        let [claims, kills] = [spec.verdicts.len(), kills].map(|count| count.to_string());
        let receipt = if spec.receipt.is_some() { "yes" } else { "no" };
        [spec.spec.clone(), claims, kills, receipt.into(), first.unwrap_or_default()]
    };
    terminal::print(["spec", "claims", "kills", "receipt", "first claim"], specs.iter().map(row));
}
