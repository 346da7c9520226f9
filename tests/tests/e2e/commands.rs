//! A command check's word counts only as far as the verifier can bear it out.

use proofmark_tests::project::Project;
use serde_json::Value;

use crate::toy::{CHECK, MUTANTS, SCRIPT, SPEC, last_number_ignored, starter, with_history};

/// It takes a missing answer for a wrong one.
const NAIVE: &str = r#"[ "$(sh "$PROOFMARK_ENGINE" 2 5 9)" = 9 ] || { echo wrong answer; exit 1; }
echo all answers right
"#;
const RECORD: &str = "proofmark/red/starter.largest.json";

fn mutant_exits_at_once(project: &Project, status: u8) {
    project.edit(MUTANTS, "\"-gt\"", "\"largest=$1\"");
    project.edit(MUTANTS, "\"-lt\"", &format!("\"exit {status}\""));
}

#[test]
fn a_naive_check_kills_a_wrong_engine_and_not_a_dead_one() {
    let project = starter();
    project.write(CHECK, NAIVE);
    project.proofmark("gate").exits(0);
    project.proofmark("mutate").exits(0);
    mutant_exits_at_once(&project, 7);
    for verb in ["gate", "mutate"] {
        project.proofmark(verb).exits(1).says("crashed").says("the engine exited with status 7");
    }
}

#[test]
fn an_old_engine_that_died_is_not_red_under_a_naive_check() {
    let project = with_history(|project| project.write(SCRIPT, "exit 2"));
    project.write(CHECK, NAIVE);
    project.proofmark("red starter").exits(1).says("failed by a crash");
    assert!(!project.path(RECORD).exists());
}

#[test]
fn a_naive_checks_red_record_must_show_that_the_engine_ran() {
    let project = with_history(last_number_ignored);
    project.write(CHECK, NAIVE);
    project.proofmark("red starter").exits(0);
    project.proofmark("gate").exits(0);
    // The first release stored only the check's exit code and output.
    let mut record: Value = serde_json::from_str(&project.read(RECORD)).unwrap();
    let answer = &mut record["series"]["trials"]["largest (command)"]["outcome"]["Ok"]["command"];
    answer.as_object_mut().unwrap().retain(|field, _| field == "exit_code" || field == "output");
    project.write(RECORD, record.to_string());
    project
        .proofmark("gate")
        .exits(3)
        .says("nothing shows that this one ran")
        .says("--claim largest");
}

#[test]
fn a_failure_is_pending_if_the_check_never_starts_the_engine() {
    let project = starter();
    let reads = r#"grep -q -e -gt "$PROOFMARK_ENGINE" || { echo wrong answer; exit 1; }"#;
    project.write(CHECK, format!("{reads}\necho all answers right"));
    project.proofmark("gate").exits(3).says("did not start $PROOFMARK_ENGINE");
}

#[test]
fn a_strict_project_takes_the_starters_check_and_refuses_a_naive_one() {
    let project = starter();
    project.edit("proofmark.toml", "format = 1", "format = 1\nstrict_commands = true");
    project.proofmark("gate").exits(0);
    mutant_exits_at_once(&project, 0);
    project.proofmark("gate").exits(1).says("crashed");
    project.write(CHECK, NAIVE);
    project.proofmark("gate").exits(1).says("for an engine that exits 0 at once");
}

#[test]
fn a_check_can_show_that_the_old_engine_lacked_a_capability() {
    let project = with_history(|project| project.write(SCRIPT, "echo unknown verb; exit 2"));
    let absent = r#""absent", capability = "largest""#;
    project.edit(SPEC, r#""regression", reason = "command-failed""#, absent);
    let check = project.read(CHECK);
    let lacks = "{ echo 'it lacks the capability `largest`'; exit 3; }";
    project.write(CHECK, format!("sh \"$PROOFMARK_ENGINE\" 1 || {lacks}\n{check}"));
    project.proofmark("red starter").exits(1).says("a dead engine gets this too");
    project.write(CHECK, format!("sh \"$PROOFMARK_ENGINE\" 1 | grep unknown && {lacks}\n{check}"));
    project.proofmark("red starter").exits(0);
    project.proofmark("gate").exits(0);
}

#[test]
fn a_check_is_told_where_to_run_and_its_receipt_names_no_unseen_device() {
    let project = starter();
    project.edit(SPEC, "[\"cpu\"]", "[\"hip\"]");
    project.edit(MUTANTS, "[\"cpu\"]", "[\"hip\"]");
    let told = "right on $PROOFMARK_BACKEND:$PROOFMARK_DEVICE:$PROOFMARK_RUNTIME:${LIBRARY-}";
    project.edit(CHECK, "right", told);
    let runtime = "[runtimes.fake]\nbackend = 'hip'\nsetup = ['true']\nenvironment.LIBRARY = 'x'\n";
    project.write("proofmark.toml", project.read("proofmark.toml") + runtime);
    project.commit();
    project.proofmark("gate --runtime fake --json").exits(0).says("right on hip:0:fake:x");
    project.proofmark("gate --device 1 --json").exits(0).says("right on hip:1::");
    let receipt = project.read("target/proofmark/evidence/starter.hip/receipt.json");
    assert!(
        receipt.contains("the verifier saw no device") && receipt.contains("\"site\": \"cpu\"")
    );
    project.edit(SPEC, "[scope]", "[scope]\narchitectures = [\"gfx1100\"]");
    project.proofmark("gate --json").exits(2).says("no check here can tell");
}
