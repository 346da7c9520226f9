//! A small repository that is not in Rust, going through the whole chain with command checks.

use proofmark_tests::project::Project;
use proofmark_tests::run;

pub const SPEC: &str = "proofmark/starter.md";
pub const SCRIPT: &str = "proofmark/example/largest.sh";
pub const CHECK: &str = "proofmark/example/check.sh";
pub const MUTANTS: &str = "proofmark/mutants/starter.toml";

pub fn starter() -> Project {
    let project = Project::empty();
    project.proofmark("init").exits(0);
    project.edit("proofmark.toml", "\"proofmark/engine.md\", ", "");
    project.commit();
    project
}

/// Commits `bug` with the claim, then the fix with a `red` that names the first commit.
pub fn with_history(bug: impl Fn(&Project)) -> Project {
    let project = starter();
    bug(&project);
    let before = project.commit();
    project.git(&["checkout", "HEAD~", "--", "."]);
    let red = format!(
        "red = {{ kind = \"regression\", reason = \"command-failed\", before = \"{before}\" }}\nkills ="
    );
    project.edit(SPEC, "kills =", &red);
    project.commit();
    project
}

pub fn last_number_ignored(project: &Project) {
    project.edit(SCRIPT, "\"$@\"", "\"$1\" \"$2\"");
}

#[test]
fn the_starter_passes_as_it_is_and_overwrites_nothing() {
    let project = Project::empty();
    project.proofmark("init").exits(0);
    project.proofmark("gate").exits(0).says("no receipt");
    project.write(CHECK, "mine");
    project.proofmark("init").exits(2).says("exists already");
    assert_eq!(project.read(CHECK), "mine");
}

#[test]
fn a_regression_goes_through_red_before_and_mutants_to_a_receipt() {
    let project = with_history(last_number_ignored);
    project.proofmark("gate").exits(3).says("there is no red-before record");
    project.proofmark("red starter").exits(0).says("wrong answer for 2 5 9: 5");
    project.proofmark("gate").exits(0).says("starter.largest.json is not committed");
    project.commit();
    project.proofmark("gate --base HEAD~").exits(0).says("red-before replays").says("  receipt: ");
    project.proofmark("verify target/proofmark/evidence/starter.cpu").exits(0);
    project.proofmark("red --all").exits(0);
    project.proofmark("red --newest").exits(0);

    project.edit(CHECK, "expect 9 9 2 5", "");
    project.proofmark("gate").exits(3).says("the check has changed since its red-before record");
}

#[test]
fn a_spec_that_has_moved_is_found_by_its_old_path_and_its_record_still_replays() {
    let project = with_history(last_number_ignored);
    project.proofmark("red starter").exits(0);
    project.commit();
    project.git(&["mv", SPEC, "proofmark/example/starter.md"]);
    project.edit("proofmark.toml", SPEC, "proofmark/example/starter.md");
    project.commit();
    project.proofmark(&format!("gate {SPEC}")).exits(0).says("proofmark/example/starter.md on cpu");
    project.proofmark("red --all").exits(0);
    project.proofmark("gate elsewhere/starter.md").exits(2).says("there is no spec");
}

#[test]
fn two_specs_of_one_file_name_keep_their_own_records_and_columns() {
    let project = with_history(|project| {
        project.write("other/starter.md", project.read(SPEC));
        last_number_ignored(project);
    });
    project.proofmark("red starter").exits(0).says("red/starter.largest.json");
    let record = project.read("proofmark/red/starter.largest.json");
    project.write("other/starter.md", project.read(SPEC));
    project.edit("proofmark.toml", "default = [", "default = [\"other/starter.md\", ");
    project.proofmark(&format!("gate {SPEC}")).exits(0);
    project.proofmark("gate other/starter.md").exits(3).says("there is no red-before record");
    project.proofmark("red other/starter.md").exits(0);
    assert_eq!(project.read("proofmark/red/starter.largest.json"), record);
    project.proofmark("gate").exits(0);
    let report = project.proofmark("mutate --json").exits(0).json_lines().remove(0);
    assert_eq!(report["rows"][0]["cells"].as_object().unwrap().len(), 2);
}

#[test]
fn a_shallow_clone_gates_but_cannot_replay() {
    let project = with_history(last_number_ignored);
    project.proofmark("red starter").exits(0);
    project.commit();
    let clone = Project::empty();
    clone.git(&[
        "fetch",
        "--quiet",
        "--depth=1",
        &format!("file://{}", project.path("").display()),
    ]);
    clone.git(&["checkout", "--quiet", "--force", "FETCH_HEAD"]);
    clone.proofmark("gate").exits(0).says("  receipt: ");
    clone.proofmark("red --all").exits(3).says("git fetch --unshallow");
}

#[test]
fn only_the_declared_assertion_is_red() {
    let refused = |bug: fn(&Project), why| {
        let project = with_history(bug);
        project.proofmark("red starter").exits(1).says(why);
        assert!(!project.path("proofmark/red").exists());
    };
    refused(|_| {}, "already passed before the fix");
    refused(|project| project.write(SCRIPT, "exit 7"), "failed by a crash");
    refused(|project| project.edit("proofmark.toml", "mkdir", "false"), "it does not build");
    let unclaimed = |project: &Project| {
        last_number_ignored(project);
        project.edit(SPEC, "id = \"largest\"", "id = \"other\"");
    };
    refused(unclaimed, "not committed before its fix");
}

#[test]
fn a_mutant_that_changes_nothing_is_not_counted() {
    let project = starter();
    project.edit(MUTANTS, "\"-lt\"", "\" -gt\"");
    project.proofmark("gate").exits(1).says("invalid: its replacement changes nothing");
    project.edit(MUTANTS, "anchor = \"-gt\"", "anchor = 'if [ \"$number\" -ge'");
    project.proofmark("gate").exits(1).says("the nearest is line 3");
}

#[test]
fn a_mutant_that_does_not_build_leaves_no_old_binary_to_be_scored() {
    let project = starter();
    project.edit("proofmark.toml", "mkdir", "sh -n proofmark/example/largest.sh && mkdir");
    project.proofmark("gate").exits(0);
    project.edit(MUTANTS, "\"-lt\"", "\"((\"");
    project.proofmark("gate").exits(1).says("invalid: it does not build");
}

#[test]
fn a_command_is_given_a_fresh_build() {
    let project = starter();
    project.proofmark("gate").exits(0);
    last_number_ignored(&project);
    project.proofmark("gate").exits(1).says("wrong answer");
}

#[test]
fn a_check_that_ran_nothing_or_cannot_fail_does_not_pass() {
    let project = starter();
    project.write(CHECK, "echo 0 tests ran");
    project.proofmark("gate").exits(1).says("without printing `all answers right`");
    project.write(CHECK, "echo all answers right");
    project.proofmark("gate").exits(1).says("also passes with an engine that exits at once");
    project.write(CHECK, "sh \"$PROOFMARK_ENGINE\" 1 && echo all answers right");
    project.proofmark("gate").exits(1).says("`comparison-reversed` survived");
    project.write(CHECK, "echo there is no GPU; exit 3");
    project.proofmark("gate").exits(3).says("there is no GPU");
    project.proofmark("gate --suite nothing").exits(2).says("no suite `nothing`");
    project.edit("proofmark.toml", &format!("[\"{SPEC}\"]"), "[]");
    project.proofmark("gate").exits(2).says("selects no spec");
}

#[test]
fn specs_that_are_gated_at_once_each_keep_their_own_verdict() {
    let project = starter();
    project.write("proofmark/blind.sh", "sh \"$PROOFMARK_ENGINE\" 1 && echo all answers right");
    project.write("proofmark/blind.md", project.read(SPEC).replace(CHECK, "proofmark/blind.sh"));
    project.commit();
    let ran = project.proofmark(&format!("gate --json --spec-jobs 2 proofmark/blind.md {SPEC}"));
    let report: serde_json::Value = serde_json::from_str(&ran.exits(1).stdout).unwrap();
    for (index, spec, status) in [(0, "proofmark/blind.md", "FAIL"), (1, SPEC, "PASS")] {
        assert_eq!(report["specs"][index]["spec"], spec);
        assert_eq!(report["specs"][index]["status"], status);
        assert_eq!(report["specs"][index]["receipt"].is_string(), status == "PASS");
    }
}

#[test]
fn a_spec_that_requires_a_review_is_pending_until_this_build_has_one() {
    let project = starter();
    project.edit(SPEC, "format = 1", "format = 1\nreview = true");
    project.commit();
    project.proofmark("gate").exits(3).says("--review NAME");
    project.proofmark("mutate --review test-suite").exits(0);
    project.commit();
    project.proofmark("gate").exits(0).says("by test-suite").says("  receipt: ");
    project.write(SCRIPT, project.read(SCRIPT) + "# changed\n");
    project.commit();
    project.proofmark("gate").exits(3).says("no review of this build");
}

#[test]
fn a_project_in_a_subfolder_of_its_repository_records_red() {
    let project = Project::empty();
    project.write("sub/.gitignore", "/target\n");
    let within = |arguments| run(project.verifier(arguments).current_dir(project.path("sub")), "");
    let [script, spec] = [SCRIPT, SPEC].map(|name| format!("sub/{name}"));
    within("init").exits(0);
    let healthy = project.read(&script);
    project.edit(&script, "\"$@\"", "\"$1\" \"$2\"");
    // Today's compiler refuses this, since it looks like a demand that is left out.
    let page = project.read(&spec);
    project.write(&spec, format!("{page}\n```text\nkills = [\"x\"]\n```\n"));
    let before = project.commit();
    project.write(&script, healthy);
    let red = format!(
        "red = {{ kind = \"regression\", reason = \"command-failed\", before = \"{before}\" }}\nkills ="
    );
    project.write(&spec, page.replace("kills =", &red));
    project.commit();
    within("red starter").exits(0).says("wrong answer for 2 5 9");
}
