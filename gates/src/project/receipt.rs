//! A gate's evidence folder, and the receipt that it bears out.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use proofmark_protocol::{Digest, Problem};

use super::Project;
use crate::evidence::{Binding, Evidence, Status};
use crate::judge::receipt::{Statement, first_change};
use crate::judge::verdict::Verdict;
use crate::judge::wording::Wording;
use crate::plan::Plan;
use crate::system::files;
use crate::system::version::this_verifier;

pub const EVIDENCE: &str = "evidence.json";

pub const RECEIPT: &str = "receipt.json";

/// A statement that its evidence bears out. Only [`Receipt::verify`] makes one.
pub struct Receipt {
    statement: Statement,
    evidence: Evidence,
}

impl Receipt {
    pub fn folder(project: &Project, plan: &Plan) -> PathBuf {
        folder_named(project, plan, &project.spec_name(&plan.spec))
    }

    /// Returns the receipt that the last gate of this very spec earned, in the same place.
    pub fn of(project: &Project, plan: &Plan) -> Result<Self> {
        let folder = Self::folder(project, plan);
        let receipt = Self::verify(&folder)?;
        let gated = &receipt.evidence.plan;
        let key = |plan: &Plan| {
            (project.real_path(&plan.spec), plan.backend.clone(), plan.runtime.clone())
        };
        let why = format!("the receipt in {} is for {}", folder.display(), gated.arguments());
        ensure!(key(gated) == key(plan), Problem::absent(why));
        Ok(receipt)
    }

    /// Removes the spec's receipt, and any that it earned before a namesake came or went.
    pub fn withdraw(project: &Project, plan: &Plan) -> Result<()> {
        files::remove(&Self::folder(project, plan).join(RECEIPT))?;
        for name in project.spec_names(&plan.spec) {
            let path = folder_named(project, plan, &name).join(RECEIPT);
            let is_own =
                |old: Statement| project.real_path(&old.spec) == project.real_path(&plan.spec);
            if files::read_json(&path).is_ok_and(is_own) {
                files::remove(&path)?;
            }
        }
        Ok(())
    }

    /// Needs nothing but the folder.
    pub fn verify(folder: &Path) -> Result<Self> {
        let receipt = folder.join(RECEIPT);
        let evidence = folder.join(EVIDENCE);
        ensure!(
            receipt.exists(),
            Problem::absent(format!("there is no receipt in {}", folder.display()))
        );
        let stored: serde_json::Value = files::read_json(&receipt)?;
        let digest = Digest::of_file(&evidence)?;
        ensure!(
            stored["evidence"] == digest.to_string(),
            Problem::failed(format!("{} was altered", evidence.display()))
        );
        let evidence: Evidence = files::read_json(&evidence)?;
        let again = Statement::issue(&evidence, evidence.verdicts(), digest)
            .map_err(|why| Problem::failed(format!("the evidence earns no receipt: {why}")))?;
        let altered =
            format!("{} was altered: it is not what its evidence gives", receipt.display());
        let wording = Wording::between(evidence.verifier.as_ref(), &this_verifier());
        ensure!(again.bears_out(&stored, &evidence.plan, wording), Problem::failed(altered));
        Ok(Self { statement: again, evidence })
    }

    pub fn statement(&self) -> &Statement {
        &self.statement
    }

    pub fn evidence(&self) -> &Evidence {
        &self.evidence
    }

    /// The first thing that is no longer as the receipt has it.
    pub fn voided_by<'a>(&'a self, now: &'a Binding) -> Option<&'a String> {
        first_change(&self.statement.binding, now)
    }
}

/// A gate that failed, or is pending. No digest vouches for its evidence, and it unlocks nothing.
pub struct Unpassed {
    pub evidence: Evidence,
    pub verdicts: Vec<Verdict>,
}

impl Unpassed {
    pub const CAVEAT: &str =
        "These verdicts are recomputed from evidence.json, which no digest vouches for.";

    /// Returns nothing for a folder that has a receipt or no evidence, or whose verdicts all pass.
    /// Only [`Receipt::verify`] may speak of a pass.
    pub fn read(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(EVIDENCE);
        if folder.join(RECEIPT).exists() || !path.exists() {
            return Ok(None);
        }
        let evidence: Evidence = files::read_json(&path).map_err(|why| {
            let folder = folder.display();
            Problem::absent(format!("there is no receipt in {folder}, and {why:#}: run the gate"))
        })?;
        let gate = Self { verdicts: evidence.verdicts(), evidence };
        Ok((gate.status() != Status::Pass).then_some(gate))
    }

    pub fn status(&self) -> Status {
        Status::worst(self.verdicts.iter().map(|verdict| verdict.status))
    }
}

fn folder_named(project: &Project, plan: &Plan, name: &str) -> PathBuf {
    let place = plan.runtime.as_ref().unwrap_or(&plan.backend);
    project.output().join("evidence").join(format!("{name}.{place}"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::judge::verdict::tests::{evidence, issue};

    #[test]
    fn a_receipt_verifies_until_it_or_what_it_binds_changes() {
        let folder = tempfile::tempdir().unwrap();
        let evidence = evidence([]);
        let verify = || {
            Receipt::verify(folder.path())
                .map_err(|why| why.downcast::<Problem>().unwrap().exit_code())
        };
        assert_eq!(verify().err(), Some(3));
        let mut statement = issue(&evidence).unwrap();
        files::write_compact_json(&folder.path().join(EVIDENCE), &evidence).unwrap();
        files::write_json(&folder.path().join(RECEIPT), &statement).unwrap();
        let receipt = verify().unwrap();

        let mut now = statement.binding.clone();
        assert_eq!((now.len(), receipt.voided_by(&now)), (5, None));
        now.insert("the spec".into(), Digest::of("edited"));
        assert_eq!(receipt.voided_by(&now).unwrap(), "the spec");

        statement.verdicts.pop();
        files::write_json(&folder.path().join(RECEIPT), &statement).unwrap();
        assert_eq!(verify().err(), Some(1));
    }
}
