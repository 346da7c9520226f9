//! `proofmark verify`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use proofmark_protocol::{Device, Problem};
use serde::Serialize;

use super::accept;
use super::output::{
    Format, Ruled, print_blind_spots, print_diagnosis, print_predated, print_unproven,
    print_verdicts,
};
use crate::evidence::{Status, Verifier};
use crate::judge::acceptance::Assessment;
use crate::judge::diagnosis::Diagnosis;
use crate::judge::receipt::Statement;
use crate::judge::wording::Wording;
use crate::project::receipt::{Receipt, Unpassed};
use crate::system::terminal::{painted, plain};
use crate::system::version::this_verifier;
use crate::timing::accept::{Folder, MANIFEST};

#[derive(clap::Args)]
pub struct Arguments {
    /// An evidence folder that `accept` or `gate` wrote
    folder: PathBuf,
}

/// A folder whose verdict follows from its files, which match every digest that it holds.
pub enum Verified {
    Acceptance(Box<Folder>, Box<Assessment>),
    Gate(Box<Receipt>),
    Unpassed(Box<Unpassed>),
}

impl Verified {
    pub fn read(path: &Path) -> Result<Self> {
        ensure!(path.is_dir(), "{} is not a folder", path.display());
        let folder = Folder::read(path)?;
        if !path.join(MANIFEST).exists() {
            return Ok(match Unpassed::read(path)? {
                Some(gate) => Self::Unpassed(Box::new(gate)),
                None => Self::Gate(Box::new(Receipt::verify(path)?)),
            });
        }
        let (assessment, _) = folder.journal.assess().context("the folder holds no acceptance")?;
        let recorded = folder.journal.conclusion.as_ref();
        let again = &assessment.conclusion;
        let why =
            format!("the last verdict.json was altered: its evidence gives {}", again.verdict);
        let wording = Wording::between(assessment.verifier.as_ref(), &this_verifier());
        let agrees = recorded.is_none_or(|recorded| recorded.agrees_with(again, wording));
        ensure!(agrees, Problem::failed(why));
        Ok(Self::Acceptance(Box::new(folder), Box::new(assessment)))
    }
}

#[derive(Serialize)]
struct ReceiptReport<'a> {
    #[serde(flatten)]
    statement: &'a Statement,
    predates: &'a [&'static str],
}

/// It has no binding and no digest, so nothing can read it as a receipt.
#[derive(Serialize)]
struct UnpassedReport<'a> {
    status: Status,
    spec: &'a str,
    backend: &'a str,
    device: Option<Device>,
    verdicts: Vec<Ruled>,
    diagnoses: Vec<Diagnosis>,
    no_receipt: &'static str,
    predates: Vec<&'static str>,
}

pub fn run(arguments: &Arguments, format: Format) -> Result<Status> {
    match Verified::read(&arguments.folder)? {
        Verified::Acceptance(folder, assessment) => {
            eprintln!("Every file is as it was written, and this verdict is recomputed from them.");
            accept::show(&folder.path, &assessment, format)
        }
        Verified::Gate(receipt) => {
            let predates = receipt.evidence().plan.predates();
            let statement = receipt.statement();
            format.print(&ReceiptReport { statement, predates: &predates }, |_| {
                println!("{}", plain(&format!("{} on {}", statement.spec, statement.device)));
                let verdicts = Ruled::all(&receipt.evidence().plan.claims, &statement.verdicts);
                print_verdicts(&verdicts);
                print_unproven(&statement.unproven);
                print_blind_spots(&verdicts);
                println!("{}", plain(&Verifier::credit(statement.verifier.as_ref())));
                print_predated(&predates);
                println!("The evidence bears the receipt out.");
            })?;
            Ok(Status::Pass)
        }
        Verified::Unpassed(gate) => show_unpassed(&gate, format),
    }
}

fn show_unpassed(gate: &Unpassed, format: Format) -> Result<Status> {
    let evidence = &gate.evidence;
    let report = UnpassedReport {
        status: gate.status(),
        spec: &evidence.plan.spec,
        backend: &evidence.plan.backend,
        device: evidence.shipped.device(),
        verdicts: Ruled::all(&evidence.plan.claims, &gate.verdicts),
        diagnoses: evidence.diagnoses(),
        no_receipt: "not every claim passed",
        predates: evidence.plan.predates(),
    };
    format.print(&report, |report| {
        println!("{}", plain(&format!("{} on {}", report.spec, evidence.shipped.place())));
        print_verdicts(&report.verdicts);
        report.diagnoses.iter().for_each(print_diagnosis);
        println!("\n{}", plain(&Verifier::credit(evidence.verifier.as_ref())));
        print_predated(&report.predates);
        println!("{}, so there is no receipt. {}", painted(report.status), Unpassed::CAVEAT);
    })?;
    Ok(report.status)
}
