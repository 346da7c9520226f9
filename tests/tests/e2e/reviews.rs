//! A reviewer's patch that survives stands until the same edit is killed, or waived in the open.

use std::fs;

use proofmark_tests::project::Project;
use proofmark_tests::{Ran, run};
use serde_json::Value;

use crate::toy::{CHECK, SCRIPT, SPEC, starter};

const REVIEW: &str = "mutate --review test-suite --mutant comparison-reversed";
const WITH_PATCH: &str = "--patch target/fault.diff";
const REASON: &str = "equal numbers <b>print</b> alike";

fn reviewed_project() -> Project {
    let project = starter();
    project.edit(SPEC, "format = 1", "format = 1\nreview = true");
    project.commit();
    project
}

fn write_patch(project: &Project, from: &str, to: &str) {
    project.edit(SCRIPT, from, to);
    project.write("target/fault.diff", project.git(&["diff", SCRIPT]));
    project.git(&["checkout", "--", SCRIPT]);
}

fn review(project: &Project, flags: &str) -> Ran {
    project.proofmark(format!("{REVIEW} {flags}").trim())
}

fn waive(project: &Project, flags: &str, patch: &str, reason: &str) -> Ran {
    run(project.verifier(&format!("{REVIEW} {flags} --waive {patch}")).arg(reason), "")
}

/// The starter's check has no negative number, so this fault survives it.
fn with_a_survivor() -> Project {
    let project = reviewed_project();
    write_patch(&project, "largest=$1", "largest=0");
    review(&project, WITH_PATCH).exits(1);
    project
}

#[test]
fn killing_another_patch_of_the_same_name_clears_nothing() {
    let project = with_a_survivor();
    write_patch(&project, "largest=$1", "largest=99");
    review(&project, WITH_PATCH).exits(0);
    project.proofmark("gate").exits(3).says("`patch:fault` survived");
    project.edit(CHECK, "expect 9 9", "expect -2 -5 -2\nexpect 9 9");
    review(&project, &format!("{WITH_PATCH} --survivors")).exits(0).says("3 of 3 mutants died");
    project.proofmark("gate").exits(0);
}

#[test]
fn a_new_comment_in_the_source_does_not_clear_a_survivor() {
    let project = with_a_survivor();
    let comment = || project.write(SCRIPT, project.read(SCRIPT) + "# A comment.\n");
    comment();
    review(&project, "").exits(0);
    project.proofmark("gate").exits(3).says("`patch:fault` survived");
    project.edit(CHECK, "expect 9 9", "expect -2 -5 -2\nexpect 9 9");
    review(&project, "--survivors").exits(0);
    comment();
    review(&project, "").exits(0);
    project.proofmark("gate").exits(0);
}

#[test]
fn a_waiver_shows_its_reason_in_the_record_the_verdict_and_the_reports() {
    let project = reviewed_project();
    write_patch(&project, "-gt", "-ge");
    waive(&project, &format!("{WITH_PATCH} --markdown target/out.md"), "fault", REASON)
        .exits(0)
        .says("1 of 2 mutants died")
        .says(REASON);
    assert!(project.read("target/out.md").contains("equal numbers &#60;b&#62;print"));
    let record = fs::read_dir(project.path("proofmark/reviews")).unwrap().next().unwrap().unwrap();
    let record = fs::read_to_string(record.path()).unwrap();
    assert!(record.contains(REASON) && record.contains("-ge"));
    project.commit();
    project.proofmark("gate --json").exits(0).says(REASON);
    project.proofmark("report target/proofmark/evidence/starter.cpu").exits(0);
    let page = project.read("target/proofmark/evidence/starter.cpu/report.html");
    assert!(page.contains("equal numbers &lt;b&gt;print"));
}

#[test]
fn only_a_patch_that_survives_can_be_waived_and_only_with_a_reason() {
    let project = reviewed_project();
    write_patch(&project, "largest=$1", "exit 9");
    waive(&project, WITH_PATCH, "comparison-reversed", REASON).exits(2).says("cannot be waived");
    waive(&project, WITH_PATCH, "other", REASON).exits(2).says("no `patch:other` to waive");
    waive(&project, WITH_PATCH, "fault", " ").exits(2).says("needs a reason");
    waive(&project, WITH_PATCH, "fault", REASON).exits(1).says("not waived");
}

#[test]
fn a_survivor_whose_record_has_no_diff_is_cleared_only_by_a_waiver() {
    let project = with_a_survivor();
    // The first release stored no patches.
    let path = fs::read_dir(project.path("proofmark/reviews")).unwrap().next().unwrap().unwrap();
    let mut record: Value = serde_json::from_slice(&fs::read(path.path()).unwrap()).unwrap();
    record.as_object_mut().unwrap().remove("patches");
    fs::write(path.path(), record.to_string()).unwrap();
    write_patch(&project, "largest=$1", "largest=99");
    review(&project, WITH_PATCH).exits(0);
    project.proofmark("gate").exits(3).says("its record has no diff");
    waive(&project, "--survivors", "patch:fault", "it was tried anew").exits(0);
    project.proofmark("gate --json").exits(0).says("it was tried anew");
}
