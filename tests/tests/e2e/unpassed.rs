//! What `gate`, `verify` and `report` show of a gate that failed, or is pending.

use proofmark_tests::project::Project;

use crate::campaign::with_spec;
use crate::toy::{CHECK, last_number_ignored, starter, with_history};

const FOLDER: &str = "target/proofmark/evidence/starter.cpu";

fn verify(project: &Project) -> proofmark_tests::Ran {
    project.proofmark(&format!("verify {FOLDER}"))
}

#[test]
fn verify_and_report_give_a_gates_verdicts_and_exit_code_and_no_receipt() {
    let failed = starter();
    failed.edit(CHECK, "expect 9 9", "expect 8 9");
    for (project, code, status) in
        [(failed, 1, "FAIL"), (with_history(last_number_ignored), 3, "PENDING")]
    {
        let gated = project.proofmark("gate --json").exits(code).json_lines().remove(0);
        verify(&project).exits(code).says(&format!("{status}, so there is no receipt"));
        let verified = project.proofmark(&format!("verify {FOLDER} --json")).exits(code);
        let verified = verified.json_lines().remove(0);
        for field in ["status", "verdicts", "diagnoses", "no_receipt"] {
            assert_eq!(verified[field], gated["specs"][0][field], "{field}");
        }
        assert!(verified.get("binding").is_none());

        project.proofmark(&format!("report {FOLDER}")).exits(code).says("no receipt");
        let page = project.read(&format!("{FOLDER}/report.html"));
        assert!(page.contains(&format!("<title>{status}: ")) && page.contains("It began on 20"));
        assert!(!page.contains("Bound to"));
    }
}

#[test]
fn evidence_without_its_receipt_never_passes() {
    let project = starter();
    project.proofmark("gate").exits(0);
    project.proofmark(&format!("report {FOLDER}")).exits(0);
    assert!(project.read(&format!("{FOLDER}/report.html")).contains("+++ b/proofmark/example/"));

    std::fs::remove_file(project.path(&format!("{FOLDER}/receipt.json"))).unwrap();
    verify(&project).exits(3).says("there is no receipt");
    project.proofmark(&format!("report {FOLDER}")).exits(3).says("there is no receipt");
    project.write(&format!("{FOLDER}/evidence.json"), "{");
    verify(&project).exits(3).says("there is no receipt").says("evidence.json");
}

#[test]
fn a_failed_claim_names_its_first_bad_position_and_its_commands() {
    let project = with_spec(
        r#"
runs.rounded = { workload = "short", concurrency = 1 }
runs.wide = { workload = "short", concurrency = 1, settings = { precision = "f32" } }
[[claim]]
id = "same"
says = "Rounding changes no bit."
check = { rule = "exact", compare = "logits", runs = ["wide", "rounded"] }
kills = ["shared-block-table"]
"#,
    );
    let gated = project.proofmark("gate campaign.md").exits(1);
    let report = project.proofmark("gate campaign.md --json").json_lines().remove(0);
    let folder = report["specs"][0]["evidence"].as_str().unwrap();
    let verified = project.proofmark(&format!("verify {folder}")).exits(1);
    for ran in [gated, verified] {
        ran.says("position 0 of request 0, in `rounded`")
            .says("prefill: ")
            .says("cargo xtask gate campaign.md")
            .says("cargo xtask explain campaign.md --claim same");
    }
}
