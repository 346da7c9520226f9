//! A receipt speaks for one spec's last gate, and says only what its evidence gives.

use proofmark_tests::project::Project;

use crate::toy::{CHECK, SPEC, starter};

const EVIDENCE: &str = "target/proofmark/evidence/starter.cpu";
const NAMESAKE: &str = "drafts/starter.md";

/// Returns the evidence folder.
fn gate(project: &Project, spec: &str, code: i32) -> String {
    let report = project.proofmark(&format!("gate {spec} --json")).exits(code).json_lines();
    report[0]["specs"][0]["evidence"].as_str().unwrap().into()
}

/// Adds a spec, in no suite, that has the starter's file name and fails.
fn add_namesake(project: &Project) {
    project.write("drafts/check.sh", project.read(CHECK).replace("expect 9 9", "expect 8 9"));
    project.write(NAMESAKE, project.read(SPEC).replace(CHECK, "drafts/check.sh"));
    project.commit();
}

fn list(project: &Project, specs: &[&str]) {
    project.git(&["checkout", "--", "proofmark.toml"]);
    let listed = format!("[\"{SPEC}\"]");
    project.edit("proofmark.toml", &listed, &serde_json::json!(specs).to_string());
}

#[test]
fn specs_of_one_file_name_keep_their_evidence_apart_in_a_suite_or_out_of_one() {
    let project = starter();
    add_namesake(&project);
    let failed = gate(&project, NAMESAKE, 1);
    assert_eq!(gate(&project, SPEC, 0), EVIDENCE);
    project.proofmark(&format!("verify {failed}")).exits(1).says("there is no receipt");
    project.proofmark(&format!("verify {EVIDENCE}")).exits(0).says(SPEC);

    list(&project, &[SPEC, NAMESAKE]);
    let passed = gate(&project, SPEC, 0);
    let folders = || [gate(&project, SPEC, 0), gate(&project, NAMESAKE, 1)];
    assert!(passed != failed && folders() == [&*passed, &*failed]);
    list(&project, &[]);
    assert_eq!(folders(), [&*passed, &*failed]);
    std::fs::remove_dir_all(project.path(".git")).unwrap();
    assert_eq!(folders(), [&*passed, &*failed]);

    project.write(NAMESAKE, "A page that is no spec takes no name.");
    assert_eq!(gate(&project, &format!("./drafts/../{SPEC}"), 0), EVIDENCE);
}

#[test]
fn a_failed_gate_withdraws_the_receipt_that_the_spec_earned_under_another_name() {
    let project = starter();
    gate(&project, SPEC, 0);
    add_namesake(&project);
    list(&project, &[SPEC, NAMESAKE]);
    project.write(CHECK, project.read("drafts/check.sh"));
    gate(&project, SPEC, 1);
    project.proofmark(&format!("verify {EVIDENCE}")).exits(3).says("there is no receipt");
}

#[test]
fn a_receipt_names_the_verifier_that_wrote_it() {
    let project = starter();
    gate(&project, SPEC, 0);
    let version = project.proofmark("--version").exits(0).stdout;
    let (name, build) = version.split_once("(build ").unwrap();
    let verify = || project.proofmark(&format!("verify {EVIDENCE}"));
    verify().exits(0).says(&format!("Written by {name}(build {}", &build[..12]));
    project.edit(&format!("{EVIDENCE}/receipt.json"), &build[..12], "0123456789ab");
    verify().exits(1).says("receipt.json was altered");
}
