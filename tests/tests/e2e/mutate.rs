//! `proofmark mutate`.

use proofmark_tests::project::Project;
use serde_json::{Value, json};

use crate::toy::{CHECK, MUTANTS, SCRIPT, SPEC, starter};

fn add_mutant(project: &Project, id: &str, backend: &str, anchor: &str, replacement: &str) {
    let fields = json!({"id": id, "fault": "<b>|&", "backends": [backend], "file": SCRIPT, "anchor": anchor, "replacement": replacement});
    let lines = fields.as_object().unwrap().iter().map(|(key, value)| format!("{key} = {value}\n"));
    project.write(MUTANTS, project.read(MUTANTS) + "[[mutant]]\n" + &String::from_iter(lines));
    project.edit(SPEC, "kills = [", &format!("kills = [\"{id}\", "));
}

/// The starter, with a second check, and a mutant for each way in which one can end.
fn menagerie() -> Project {
    let project = starter();
    project.edit(SPEC, "format = 1", "format = 1\ntimeout_s = 2");
    add_mutant(&project, "crashes", "cpu", "largest=$1", "exit 9");
    add_mutant(&project, "hangs", "cpu", "largest=$1", "exec sleep 3");
    add_mutant(&project, "survives", "cpu", "-gt", "-ge");
    add_mutant(&project, "stale-anchor", "cpu", "smallest", "largest");
    add_mutant(&project, "elsewhere", "hip", "-gt", "-eq");
    add_mutant(&project, "starts-at-zero", "cpu", "largest=$1", "largest=0");
    let negative = r#"
```toml
[[claim]]
id = "negative"
says = "Negative numbers count."
kills = ["comparison-reversed"]
[claim.check]
rule = "command"
run = ["sh", "-c", 'n=$(sh "$PROOFMARK_ENGINE" -5 -2) || exit 9; echo "got $n."; test "$n" = -2 || { echo wrong; exit 1; }']
files = ["proofmark/starter.md"]
passes = "got -2."
fails = "wrong"
```"#;
    project.write(SPEC, project.read(SPEC) + negative);
    project.commit();
    project
}

fn outcomes(report: &Value) -> Value {
    let rows = report["rows"].as_array().unwrap().iter();
    rows.map(|row| (row["id"].as_str().unwrap(), row["outcome"].clone())).collect()
}

#[test]
fn outcomes_stay_apart_and_the_tree_stays_as_it_was() {
    let project = menagerie();
    let ran = project
        .proofmark("mutate --json --jobs 2 --junit target/out.xml --markdown target/out.md")
        .exits(1);
    let expected = json!({
        "comparison-reversed": "killed", "starts-at-zero": "killed_by_another", "crashes": "crashed",
        "hangs": "timed_out", "survives": "survived", "stale-anchor": "invalid", "elsewhere": "not_run",
    });
    assert_eq!(outcomes(&ran.json_lines()[0]), expected);
    assert_eq!(project.git(&["status", "--porcelain"]), "");
    assert!(project.read("target/out.xml").contains("tests=\"8\" failures=\"6\" skipped=\"1\""));
    for page in ["target/out.xml", "target/out.md"].map(|path| project.read(path)) {
        assert!(page.contains("&#60;b&#62;&#124;&#38;") && !page.contains("<b>"));
    }
    project.proofmark("mutate --mutant elsewhere").exits(3).says("fires only on hip");
    project.proofmark("mutate --mutant survive").exits(2).says("did you mean `survives`?");
}

#[test]
fn detector_removal_says_what_else_catches_a_mutant() {
    let project = menagerie();
    project
        .proofmark("mutate --mutant starts-at-zero --detector-removal")
        .exits(1)
        .says("it is caught by starter/negative");
    let alone = starter()
        .proofmark("mutate --detector-removal")
        .exits(0)
        .says("without its named checks, it survives");
    alone
        .says("+  if [ \"$number\" -lt")
        .says(&format!("reproduce: proofmark mutate {SPEC} --mutant comparison-reversed"));
}

#[test]
fn a_patch_is_tried_against_every_check() {
    let project = menagerie();
    let patch = |from, to| {
        project.edit(SCRIPT, from, to);
        project.write("target/fault.diff", format!("My own fault.\n{}", project.git(&["diff"])));
        project.git(&["checkout", "--", "."]);
        project.proofmark("mutate --patch target/fault.diff")
    };
    patch("largest=$1", "largest=-1")
        .exits(0)
        .says("My own fault.")
        .says("Checks that killed nothing here: starter/largest.");
    patch("-gt", "-ge").exits(1).says("no check caught it");
    project.write("target/fault.diff", "not a diff");
    project.proofmark("mutate --patch target/fault.diff").exits(1).says("does not apply");
}

#[test]
fn in_diff_picks_the_mutants_of_changed_files() {
    let project = starter();
    project.write("README.md", "text");
    project.proofmark("mutate --in-diff HEAD").exits(2).says("matches no mutant");
    project.write(SCRIPT, project.read(SCRIPT) + "# changed\n");
    project.proofmark("mutate --in-diff HEAD").exits(0).says("1 of 1 mutants died");
}

#[test]
fn a_merge_needs_every_shard_of_one_run() {
    let project = starter();
    add_mutant(&project, "first-wins", "cpu", "largest=$number", ":");
    let shard = |part: &str, file: &str| {
        project.write(
            file,
            project.proofmark(&format!("mutate --json --shard {part}")).exits(0).stdout,
        )
    };
    shard("1/2", "a");
    shard("2/2", "b");
    project.proofmark("mutate --merge b a").exits(0).says("2 of 2 mutants died");
    project.proofmark("mutate --merge a").exits(2).says("each of 2 shards once, and has 1/2");
    project.proofmark("mutate --merge a a").exits(2).says("has 1/2, 1/2");
    project.write(SCRIPT, project.read(SCRIPT) + "# changed\n");
    shard("2/2", "b");
    project.proofmark("mutate --merge a b").exits(2).says("shard 2 is of another run");
}

#[test]
fn a_killed_run_resumes() {
    let project = starter();
    add_mutant(&project, "first-wins", "cpu", "largest=$number", ": first");
    // The check kills the verifier that started it, the first time that it meets the second mutant.
    let trap =
        "if grep -q first \"$PROOFMARK_ENGINE\" && mkdir target/once; then kill -9 $PPID; fi\n";
    project.write(CHECK, trap.to_owned() + &project.read(CHECK));
    project.commit();
    assert_eq!(project.proofmark("mutate").code, None);
    assert_eq!(project.git(&["status", "--porcelain"]), "");
    project
        .proofmark("mutate")
        .exits(0)
        .says("comparison-reversed: kept from the interrupted run")
        .says("first-wins: killed");
    assert!(!project.proofmark("mutate").exits(0).stderr.contains("kept"));
}

/// The starter, with a mutant that must survive, and whose first run breaks the machine. The check
/// then fails, whatever the engine does, until `target/broken` is removed.
fn with_a_machine_that_breaks(on_the_next_mutant: &str) -> Project {
    let project = starter();
    add_mutant(&project, "a-harmless-one", "cpu", "largest=$1", "largest=$1 # harmless");
    let trap = format!(
        r#"if grep -q harmless "$PROOFMARK_ENGINE" && mkdir target/once; then mkdir target/broken; fi
if grep -q -e -lt "$PROOFMARK_ENGINE" && mkdir target/twice; then {on_the_next_mutant}; fi
if test -d target/broken; then echo wrong answer; exit 1; fi
"#
    );
    project.write(CHECK, trap + &project.read(CHECK));
    project.commit();
    project
}

#[test]
fn a_resumed_run_drops_a_kill_that_no_good_control_followed() {
    let project = with_a_machine_that_breaks("kill -9 $PPID");
    assert_eq!(project.proofmark("mutate").says("a-harmless-one: killed").code, None);
    std::fs::remove_dir(project.path("target/broken")).unwrap();
    project.proofmark("mutate").exits(1).says("a-harmless-one: survived");
}

#[test]
fn a_gate_counts_no_kill_by_a_machine_that_broke() {
    with_a_machine_that_breaks(":").proofmark("gate").exits(1).says("the woven build differs");
}

#[test]
fn no_kill_counts_if_a_control_fails() {
    let project = starter();
    // Once it has failed, this check fails for ever.
    project.edit(CHECK, "exit 1", "mkdir -p target/spoilt; exit 1");
    project.write(CHECK, "test ! -d target/spoilt || exit 1\n".to_owned() + &project.read(CHECK));
    project.proofmark("mutate").exits(1).says("the control run after differed");
    project.proofmark("mutate").exits(1).says("does not hold with no mutant");
}

#[test]
fn a_real_mutant_shows_where_its_tokens_diverge() {
    let report = Project::workspace()
        .proofmark("mutate llama-seeded --mutant frozen-position --json")
        .exits(0)
        .json_lines();
    let (row, divergence) = (&report[0]["rows"][0], &report[0]["rows"][0]["divergence"]);
    assert_eq!(
        (&row["subtle"], &divergence["trial"]),
        (&json!(false), &json!("llama-seeded/graph-c8"))
    );
    assert_ne!(divergence["shipped_token"], divergence["mutant_token"]);
    assert!(divergence["gap"].as_f64().unwrap() > 0.0 && divergence["batch"][1] == 8);
}

#[test]
fn a_check_that_never_reaches_its_mutant_kills_nothing() {
    let project = Project::workspace();
    // Both runs of this check are eager.
    project.edit(
        "specs/models/qwen3-seeded.md",
        "[\"shared-block-table\", ",
        "[\"shared-block-table\", \"cpu-launch-deleted\", ",
    );
    project.proofmark("gate qwen3-seeded").exits(1).says("`cpu-launch-deleted` never fired");
}
