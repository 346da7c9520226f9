//! What a release stored still opens whole, and gets the verdict that it earned.

use std::fs;
use std::path::PathBuf;

use proofmark_protocol::{Digest, list_files};
use proofmark_tests::project::Project;
use proofmark_tests::root;
use serde_json::Value;

fn sample(name: &str) -> PathBuf {
    root().join("tests/released/0.1.0").join(name)
}

/// Copies the files of a sample's folder to `target` in the project.
fn unpack(project: &Project, folder: &str, target: &str) {
    for name in list_files(&sample(folder), &["."]).unwrap() {
        project.write(&format!("{target}/{name}"), fs::read(sample(folder).join(name)).unwrap());
    }
}

fn stored_project() -> Project {
    let project = Project::empty();
    unpack(&project, "project", ".");
    project.commit();
    project
}

fn stored_json(name: &str) -> Value {
    serde_json::from_slice(&fs::read(sample(name)).unwrap()).unwrap()
}

#[test]
fn the_samples_are_as_the_release_wrote_them() {
    let digest = Digest::of_tree(root(), &["tests/released/0.1.0", "examples/h100-balanced"]);
    assert_eq!(digest.unwrap().short(), "a57caae79245");
}

#[test]
fn a_stored_project_passes_with_its_specs_pins_red_record_and_review() {
    let project = stored_project();
    let report = project.proofmark("gate --json").exits(0).json_lines().remove(0);
    let specs = report["specs"].as_array().unwrap();
    assert!(specs.len() == 2 && specs.iter().all(|spec| spec["receipt"].is_string()));
    let verdicts = specs[1]["verdicts"].as_array().unwrap();
    assert_eq!(verdicts[0]["red"], "wrong answer for 2 5 9: 5");
    assert!(verdicts.iter().any(|verdict| verdict["detail"] == "by test-suite, on cpu (commands)"));
    project.proofmark("gate proofmark/race.md").exits(0).says(" receipt: ");
    project.proofmark("oracle calibrate smollm2").exits(0).says("band mean 0.105");
}

#[test]
fn a_stored_receipt_verifies_with_the_verdicts_that_it_earned() {
    let project = Project::empty();
    for name in ["evidence/starter", "evidence/race"] {
        unpack(&project, name, name);
        let verified = project.proofmark(&format!("verify {name} --json")).exits(0).json_lines();
        let receipt = stored_json(&format!("{name}/receipt.json"));
        for (field, stored) in receipt.as_object().unwrap() {
            assert_eq!(verified[0][field], *stored, "`{field}` of {name}");
        }
        project.proofmark(&format!("report {name}")).exits(0);
    }
}

#[test]
fn a_stored_acceptance_verifies_with_the_verdict_that_it_earned() {
    let project = Project::empty();
    for folder in ["evidence/acceptance", "../../../examples/h100-balanced"] {
        let name = folder.rsplit('/').next().unwrap();
        unpack(&project, folder, name);
        let verified = project.proofmark(&format!("verify {name} --json")).exits(0).json_lines();
        let stored = &stored_json(&format!("{folder}/00027-verdict.json"))["verdict"];
        assert_eq!(verified[0]["verdict"], "ACCEPTED");
        assert_eq!(verified[0]["chain"], stored["chain"]);
        project.proofmark(&format!("report {name}")).exits(0);
    }
}

#[test]
fn stored_shards_merge() {
    let project = Project::empty();
    unpack(&project, "shards", ".");
    let merged = project.proofmark("mutate --merge shard-1.json shard-2.json --json").exits(0);
    let row = &merged.json_lines()[0]["rows"][0];
    for (field, stored) in stored_json("shards/shard-1.json")["rows"][0].as_object().unwrap() {
        assert_eq!(row[field], *stored, "`{field}`");
    }
}

#[test]
fn a_stored_bundle_gates() {
    let project = Project::empty();
    unpack(&project, "project", ".");
    unpack(&project, "bundle", ".");
    project.proofmark("gate starter").exits(0).says(" receipt: ");
}

#[test]
fn no_fact_of_a_stored_receipt_can_be_edited() {
    let project = Project::empty();
    for (name, from, to) in [
        ("race", "mean 0.381", "mean 0.981"),
        ("race", "`second (free", "`first (free"),
        ("race", "\"satisfies\": true", "\"satisfies\": false"),
        ("race", "\"format\": 1", "\"format\": 1, \"speed-up\": 3"),
        ("starter", "by test-suite", "by another"),
        ("starter", "wrong answer", "right answer"),
    ] {
        unpack(&project, &format!("evidence/{name}"), name);
        project.edit(&format!("{name}/receipt.json"), from, to);
        project.proofmark(&format!("verify {name}")).exits(1).says("receipt.json was altered");
    }
}

#[test]
fn no_figure_of_a_stored_acceptance_can_be_edited_even_with_its_manifest() {
    const VERDICT: &str = "run/00027-verdict.json";
    let project = Project::empty();
    unpack(&project, "evidence/acceptance", "run");
    let digest = || Digest::of(project.read(VERDICT)).to_string();
    let honest = digest();
    project.edit(VERDICT, "must be at least ", "must be at least 1");
    project.edit("run/manifest.json", &honest, &digest());
    project.proofmark("verify run").exits(1).says("verdict.json was altered");
}
