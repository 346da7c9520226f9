//! `first-run`, on the CPU with a tiny model.

use proofmark_tests::project::Project;
use proofmark_tests::{Ran, command, run};
use serde_json::Value;

use crate::campaign::{amend, install, with_spec};

const SECRET: &str = "hf_0123456789abcdef";
const UNLISTED: &str = "nobody-asked-for-this";

/// The CPU has no plan, so a script stands in for the tuner.
fn project(tuner: &str) -> Project {
    let relay = env!("CARGO_BIN_EXE_faulty-engine");
    let project = with_spec(&crate::bench::tables().replace(relay, "target/engine"));
    let script =
        format!("#!/bin/sh\n[ \"$3\" = tune ] || exec {relay} \"$@\"\necho \"$*\" >&2\n{tuner}\n");
    install(&project, "target/engine", &script);
    project
}

/// Runs it, and unpacks its file into `target/first-run`.
fn first_run(project: &Project, flags: &str) -> Ran {
    let mut verifier = project.verifier(&format!("first-run --spec campaign.md{flags}"));
    verifier.env("HF_TOKEN", SECRET).env("UNLISTED", UNLISTED).env("HSA_XNACK", "0");
    let ran = run(
        verifier
            .env("XDG_CACHE_HOME", project.path("target/cache"))
            .env("ROCR_VISIBLE_DEVICES", ""),
        "",
    );
    let unpack = ["-xzf", "proofmark/first-run.tar.gz"];
    run(command("tar").args(unpack).current_dir(project.path("target")), "").exits(0);
    ran.says("first-run.tar.gz to the project")
}

fn packed(project: &Project, name: &str) -> String {
    project.read(&format!("target/first-run/{name}"))
}

/// Returns a field of each entry of a list in the summary.
fn summary(project: &Project, list: &str, field: &str) -> Vec<Value> {
    let summary: Value = serde_json::from_str(&packed(project, "summary.json")).unwrap();
    summary[list].as_array().unwrap().iter().map(|entry| entry[field].clone()).collect()
}

#[test]
fn one_file_holds_the_machine_the_plan_a_receipt_that_verifies_and_gated_figures() {
    let plans = "$XDG_CACHE_HOME/proofmark/plans";
    let project = project(&format!(
        "mkdir -p {plans}; echo tuned >{plans}/gfx1151.jsonl; echo \"key $HF_TOKEN\" >&2; exec sleep 600"
    ));
    first_run(&project, " --tune-seconds 5").exits(0).says("stopped after 5 s");
    assert_eq!(summary(&project, "steps", "name"), ["device", "tune", "gate", "time"]);
    assert_eq!(summary(&project, "figures", "arm"), ["eager", "subject"]);
    assert_eq!(summary(&project, "figures", "standing"), ["GATED"; 2]);
    assert!(
        summary(&project, "figures", "aggregate_tok_s").iter().all(|it| it.as_f64() > Some(0.0))
    );
    project.proofmark("verify target/first-run/evidence").exits(0);
    assert_eq!(packed(&project, "plans/gfx1151.jsonl"), "tuned\n");
    let log = packed(&project, "tune.log");
    assert!(log.contains("--graph=on") && log.contains("key [a secret]"), "{log}");
    assert!(packed(&project, "machine.json").contains(r#""HSA_XNACK": "0""#));
    let search = ["-r", "-e", SECRET, "-e", UNLISTED];
    run(command("grep").args(search).arg(project.path("target/first-run")), "").exits(1);
}

#[test]
fn a_gate_that_fails_is_packed_and_no_figure_is_gated() {
    let project = project("exit 3");
    project.write("target/subject", "wrong 1");
    let ran = first_run(&project, "").exits(1).says("the claim `subject`");
    assert_eq!(summary(&project, "steps", "status"), ["PASS", "PASS", "FAIL", "PENDING"]);
    assert_eq!(summary(&project, "figures", "standing"), ["NOT_ACCEPTED"; 2]);
    assert!(!ran.stdout.contains("GATED") && !packed(&project, "bench.json").contains("GATED"));
    project.proofmark("verify target/first-run/evidence").exits(1);
}

#[test]
fn neither_a_tuner_that_fails_nor_a_gate_without_a_receipt_is_a_pass() {
    let project = project("echo 'error: a tiling changed the logits' >&2; exit 1");
    project.edit("xtask/Cargo.toml", "[package]", "[package] ");
    first_run(&project, "").exits(1).says("a tiling changed the logits").says("is not committed");
    assert_eq!(summary(&project, "steps", "status"), ["PASS", "FAIL", "PENDING", "PENDING"]);
    assert_eq!(summary(&project, "figures", "standing"), ["NOT_ACCEPTED"; 2]);
}

#[test]
fn a_machine_without_the_gpu_is_still_described() {
    let project = project("");
    amend(&project, "[\"cpu\"]", "[\"hip\"]");
    first_run(&project, "").exits(3).says("no AMD GPU is visible");
    assert_eq!(summary(&project, "steps", "status"), ["PENDING"]);
    assert!(packed(&project, "machine.json").contains("MemTotal"));
    project.proofmark("first-run --spec strix-campaign").exits(2).says("has no [[bench]]");
}
