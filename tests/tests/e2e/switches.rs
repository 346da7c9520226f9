//! An A/B run of a comparator's own variable or flag.

use proofmark_tests::project::Project;

use crate::campaign::{amend, install, relayed, with_spec};

const GATE: &str = "gate campaign.md";
const BENCH: &str = "bench campaign.md";

/// The engine logs a line if it is given `FAST`. `switch` is how the second run differs.
fn project(switch: &str, bench: &str) -> Project {
    let comparator = relayed("usual").replace("command = [", "command = [\"./logging\", ");
    let project = with_spec(&format!(
        r#"{}
[runs.switched]
engine = "usual"
workload = "short"
concurrency = 4
{switch}
[[bench]]
id = "own"
baseline = "usual"
candidate = "switched"
pairs = 6
{bench}"#,
        comparator.replace(r#"runs = ["usual"]"#, r#"runs = ["usual", "switched"]"#)
    ));
    install(&project, "logging", "#!/bin/sh\n[ \"$FAST\" = 1 ] && echo fast path >&2\nexec \"$@\"");
    project.commit();
    project
}

#[test]
fn a_variable_is_timed_only_if_its_log_line_shows_in_one_arm() {
    let project = project("environment.FAST = \"1\"", "switches = [\"FAST\"]\nlog = \"fast path\"");
    project.proofmark(GATE).exits(0);
    project.proofmark(BENCH).exits(0).says("GATED").says("FAST");
    amend(&project, "FAST = \"1\"", "FAST = \"yes\"");
    project.proofmark(GATE).exits(3).says("in the gate, the switch had no effect");
    project.proofmark(BENCH).exits(3).says("locked");
}

#[test]
fn a_flag_is_timed_only_if_the_settings_that_it_changes_are_declared_too() {
    let bench = "switches = [\"--graph\"]\ncounter = \"graph_replays\"";
    let project = project("flags = { \"--graph\" = \"off\" }", bench);
    project.proofmark(GATE).exits(0);
    project.proofmark(BENCH).exits(1).says("the arms resolved to differ in");
    amend(&project, "[\"--graph\"]", "[\"--graph\", \"graph\"]");
    project.proofmark(GATE).exits(0);
    project.proofmark(BENCH).exits(0).says("GATED").says("--graph");
}

#[test]
fn a_switch_needs_its_name_and_a_witness_before_anything_runs() {
    let switch = "environment.FAST = \"1\"";
    for (bench, why) in [
        ("switches = [\"FAST\"]", "nothing shows that the switches took effect"),
        ("switches = [\"graph\"]\nlog = \"fast\"", "the arms differ in"),
        ("switches = [\"FAST\"]\nmetric = \"fast\"", "only a server has metrics"),
    ] {
        let project = project(switch, bench);
        project.proofmark(GATE).exits(2).says(why);
        assert!(!project.path("target/usual.starts").exists());
    }
}

#[test]
fn without_a_version_or_inputs_any_committed_file_may_be_the_engines_code() {
    let project = project("environment.FAST = \"1\"", "switches = [\"FAST\"]\nlog = \"fast path\"");
    let edited = |text: &str| {
        project.write("imported.py", text);
        project.commit();
        project.proofmark(BENCH)
    };
    project.write("imported.py", "healthy");
    amend(&project, "version = \"1.0\"\n", "");
    project.proofmark(GATE).exits(0);
    edited("faulty").exits(3).says("imported.py has changed since the receipt");
    amend(&project, "graphs = true", "inputs = [\"logging\"]");
    project.proofmark(GATE).exits(0);
    edited("not one of its inputs").exits(0);
}
