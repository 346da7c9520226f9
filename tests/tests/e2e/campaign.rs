//! A small acceptance of one relayed engine against another, for the tests that stage faults.

use std::time::Duration;

use proofmark_tests::project::Project;
use proofmark_tests::{RELEASE, command, run};
use serde_json::Value;

pub const SPEC: &str = "campaign.md";
pub const ACCEPT: &str = "accept campaign.md --out target/run";
/// The gate starts a relayed arm twice: to run freely, and to be forced on its own tokens.
pub const GATE_STARTS: usize = 2;

/// The tables that every spec here starts with.
pub const HEAD: &str = r#"```toml
format = 1
timeout_s = 300
scope.backends = ["cpu"]
model.path = "specs/fixtures/models/qwen3-micro"
model.sha256."config.json" = "706f4a44aaa9c33a110068d227e635b52053cba8109b6c99558553cd1535ed53"
settings = { slots = 4, kv-tokens = 512 }
workloads.short = "specs/fixtures/workloads/scenarios/short.toml"
oracles.transformers = { pin = "oracles/pins/qwen3-micro.short", workload = "short" }
"#;

/// A comparator and its run, qualified by the prefix rule.
pub fn comparator(name: &str, keys: &str, concurrency: usize) -> String {
    format!(
        r#"
[comparators.{name}]
graphs = true
{keys}
[runs.{name}]
engine = "{name}"
workload = "short"
concurrency = {concurrency}
[[claim]]
id = "{name}"
says = "It agrees with the oracle."
check = {{ rule = "prefix", oracle = "transformers", runs = ["{name}"], least_positions = 20 }}
corruptions = ["swapped-token", "shifted-row", "dropped-request"]
"#
    )
}

/// Its fault is named in `target/NAME`.
pub fn relayed(name: &str) -> String {
    let (relay, engine) = (env!("CARGO_BIN_EXE_faulty-engine"), RELEASE.join("proofmark-engine"));
    let command = format!("command = [{relay:?}, {engine:?}, \"{name}\"]");
    comparator(name, &format!("adapter = \"protocol\"\nversion = \"1.0\"\n{command}"), 4)
}

pub fn with_spec(tables: &str) -> Project {
    let project = Project::workspace();
    project.write(SPEC, format!("{HEAD}{tables}\n```\n"));
    project.commit();
    project
}

/// No machine is so erratic as to miss this ratio.
pub const ACCEPTANCE: &str = r#"
[accept]
workload = "short"
concurrencies = [1, 4]
candidate = "subject"
pairs = 6
[[accept.against]]
run = "other"
at_least = 0.0001
"#;

pub fn project() -> Project {
    with_spec(&(relayed("subject") + &relayed("other") + ACCEPTANCE))
}

pub fn amend(project: &Project, from: &str, to: &str) {
    project.edit(SPEC, from, to);
    project.commit();
}

/// Another process makes the program, since a file that this one has written can be "busy".
pub fn install(project: &Project, name: &str, script: &str) {
    project.write("target/draft", script);
    run(command("install").args(["-D", "target/draft", name]).current_dir(project.path("")), "")
        .exits(0);
}

/// Gives the subject a fault, from its leg of this number on.
pub fn stage(project: &Project, fault: &str, leg: usize) {
    project.write("target/subject", format!("{fault} {}", GATE_STARTS + leg));
}

/// What `verify` recomputes, which must exit with `code`.
#[track_caller]
pub fn verified(project: &Project, code: i32) -> Value {
    project.proofmark("verify target/run --json").exits(code).json_lines().remove(0)
}

/// The process ids of the subject's starts.
pub fn starts(project: &Project) -> Vec<String> {
    let log = std::fs::read_to_string(project.path("target/subject.starts")).unwrap_or_default();
    log.lines().map(Into::into).collect()
}

/// The limit only keeps a failure from hanging the suite.
#[track_caller]
pub fn eventually(mut holds: impl FnMut() -> bool) {
    let waited = (0..60_000)
        .position(|_| holds() || (std::thread::sleep(Duration::from_millis(10)), false).1);
    assert!(waited.is_some(), "it never came to hold");
}
