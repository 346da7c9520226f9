//! No command passes if something that a receipt binds changed while it ran.

use proofmark_tests::project::Project;

use crate::campaign::{self, ACCEPT, amend, install, starts};
use crate::evidence::reopen;
use crate::toy::{self, CHECK, MUTANTS, SCRIPT, SPEC};

/// The toy project's check also runs this line, in the project's root.
fn meddling(project: Project, line: &str) -> Project {
    project.write(CHECK, format!("{line}\n{}", project.read(CHECK)));
    project.commit();
    project
}

fn change_and_put_back(file: &str) -> String {
    format!("cp -p {file} target/kept; echo >>{file}; cp -p target/kept {file}")
}

#[test]
fn a_gate_does_not_pass_if_an_input_changed_even_if_it_was_put_back() {
    let project = meddling(toy::starter(), "echo >>target/largest");
    project.proofmark("gate").exits(3).says("target/largest changed while the gate ran");
    for file in ["target/largest", SCRIPT, SPEC, MUTANTS, "proofmark.toml"] {
        let project = meddling(toy::starter(), &change_and_put_back(file));
        project.proofmark("gate").exits(3).says(&format!("{file} changed while the gate ran"));
    }
}

#[test]
fn nor_do_mutate_and_red() {
    let why = "target/largest changed during the run";
    let project = toy::with_history(toy::last_number_ignored);
    let project = meddling(project, &change_and_put_back("target/largest"));
    project.proofmark("mutate --review someone").exits(3).says(why);
    project.proofmark("red starter").exits(3).says(why);
    assert_eq!(project.git(&["status", "--porcelain"]), "");
}

/// The arm `other` is started through a script.
fn launched(script: &str) -> Project {
    let project = campaign::project();
    let other = campaign::relayed("other");
    let wrapped = other.replace("command = [", r#"command = ["env", "./launch.sh", "#);
    amend(&project, &other, &wrapped);
    install(&project, "launch.sh", &format!("#!/bin/sh\n{script}\nexec \"$@\"\n"));
    project
}

#[test]
fn a_comparators_launcher_must_be_committed_and_is_bound() {
    let project = launched("");
    project.proofmark(ACCEPT).exits(3).says("launch.sh is not committed");
    assert!(starts(&project).is_empty());
    project.commit();
    project.proofmark(ACCEPT).exits(0);
    reopen(&project);
    project.edit("launch.sh", "exec", "exec nice");
    project.commit();
    project.proofmark(ACCEPT).exits(2).says("the comparator's file ./launch.sh has changed");
}

#[test]
fn a_launcher_that_changes_in_mid_series_gives_no_acceptance() {
    let project = launched("[ -e target/run/00004-leg.json.gz ] && touch launch.sh");
    project.commit();
    for _ in 0..2 {
        project.proofmark(ACCEPT).exits(1).says("launch.sh changed during the series");
    }
}
