//! `proofmark conform`, on the engine and on relays that spoil one part of the protocol.

use proofmark_tests::project::Project;
use proofmark_tests::{RELEASE, Ran, root};

use crate::campaign::install;

fn conform(project: &Project, command: &str) -> Ran {
    let model = root().join("specs/fixtures/models/qwen3-micro");
    project.proofmark(&format!("conform --json --model {} -- {command}", model.display()))
}

/// Returns the first check that does not pass, and its detail.
fn first_failure(ran: Ran) -> String {
    let report = ran.exits(1).json_lines().remove(0);
    let checks = report["checks"].as_array().unwrap();
    let failed = checks.iter().find(|check| check["status"] != "PASS").unwrap();
    format!("{}: {}", failed["name"].as_str().unwrap(), failed["detail"].as_str().unwrap())
}

#[test]
fn the_engine_conforms_in_every_capability_that_is_tried() {
    let engine = RELEASE.join("proofmark-engine");
    let ran = conform(&Project::empty(), engine.to_str().unwrap());
    ran.exits(0).says("teacher-forcing").says("taps").says("sampling").says("exit");
}

#[test]
fn a_spoilt_reply_fails_the_check_that_speaks_of_it() {
    let relay = env!("CARGO_BIN_EXE_faulty-engine");
    let command = format!("{relay} {} subject", RELEASE.join("proofmark-engine").display());
    for (fault, check) in [
        ("drops", "greedy"),
        ("duplicates", "greedy"),
        ("short", "greedy"),
        ("prompt", "greedy"),
        ("wrong", "second job"),
        ("serial", "concurrency"),
    ] {
        let project = Project::empty();
        project.write("target/subject", format!("{fault} 1"));
        let failure = first_failure(conform(&project, &command));
        assert!(failure.starts_with(check), "{fault} gave {failure}");
    }
}

#[test]
fn a_traceback_keeps_its_lines_and_a_stray_print_is_quoted() {
    let project = Project::empty();
    install(
        &project,
        "dies",
        "#!/bin/sh\nprintf 'Traceback:\\n  line 7\\nKeyError\\n' >&2; exit 1",
    );
    let failure = first_failure(conform(&project, "./dies"));
    assert!(failure.contains("Traceback:\n  line 7\nKeyError"), "{failure}");
    install(&project, "prints", "#!/bin/sh\necho loading weights; cat");
    let failure = first_failure(conform(&project, "./prints"));
    assert!(failure.contains("loading weights"), "{failure}");
}
