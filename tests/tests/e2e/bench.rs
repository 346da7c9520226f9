//! What locks a bench, on two arms of an installed engine that the prefix rule qualifies.

use std::fs::File;

use proofmark_tests::project::Project;

use crate::campaign::{amend, eventually, relayed, starts, with_spec};

const GATE: &str = "gate campaign.md";
const BENCH: &str = "bench campaign.md";

/// Two arms of an installed Proofmark engine, and a bench of them.
pub fn tables() -> String {
    let tables = relayed("subject")
        .replace("\"protocol\"", "\"proofmark\"")
        .replace("concurrency = 4", "concurrency = 4\nsettings.graph = \"on\"")
        .replace("runs = [", "runs = [\"eager\", ");
    let bench = r#"
[runs.eager]
engine = "subject"
workload = "short"
concurrency = 4
settings.graph = "off"
[[bench]]
id = "graph"
baseline = "eager"
candidate = "subject"
switches = ["graph"]
counter = "graph_replays"
pairs = 6
"#;
    tables + bench
}

fn gated() -> Project {
    let project = with_spec(&tables());
    project.proofmark(GATE).exits(0).says("  receipt: ");
    project
}

#[test]
fn an_uncommitted_file_locks_the_bench_and_so_does_anothers_lease() {
    let project = gated();
    project.edit("xtask/Cargo.toml", "[package]", "[package] ");
    project.proofmark(BENCH).exits(3).says("xtask/Cargo.toml is not committed");
    project.commit();
    let lease = File::open("/sys/devices/system/cpu").unwrap();
    eventually(|| lease.try_lock().is_ok());
    project.proofmark(&format!("{BENCH} --wait 0")).exits(3).says("is leased by");
    drop(lease);
    project.proofmark(BENCH).exits(0).says("GATED");
}

#[test]
fn a_bench_that_failed_stays_locked_even_by_a_new_gate_until_an_input_changes() {
    let project = gated();
    for (fault, why) in [("wrong", "no near-tie"), ("dies", "SIGABRT")] {
        project.write("target/subject", format!("{fault} 1"));
        project.proofmark(BENCH).exits(1).says(why);
        project.write("target/subject", "");
        project.proofmark(GATE).exits(0);
        let started = starts(&project).len();
        project.proofmark(BENCH).exits(3).says("the bench is locked").says(why);
        assert_eq!(starts(&project).len(), started);
        amend(&project, "```toml", "The machine was at fault.\n\n```toml");
        project.proofmark(GATE).exits(0);
    }
    project.proofmark(BENCH).exits(0);
}

#[test]
fn a_review_that_no_longer_clears_the_build_locks_the_bench() {
    let project = crate::toy::starter();
    let example = project.read(crate::toy::SPEC);
    let claim = &example[example.find("[[claim]]").unwrap()..];
    let arms = project.read("proofmark/engine.md").replace("concurrency = 1", "concurrency = 4");
    let bench = "[[bench]]\nid = \"graph\"\nbaseline = \"eager-c1\"\ncandidate = \"graph-c4\"\n\
        switches = [\"graph\"]\ncounter = \"graph_replays\"\npairs = 6";
    let arms = arms.replace(r#", "hip", "cuda""#, "");
    let arms = arms.replace("format = 1", "format = 1\nreview = true");
    project.write("campaign.md", format!("{arms}\n```toml\n{bench}\n{claim}"));
    project.commit();
    project.proofmark("mutate campaign.md --review first").exits(0);
    project.commit();
    project.proofmark(GATE).exits(0).says("  receipt: ");
    let head = project.read(crate::toy::SCRIPT);
    let [first, second] = [0, 1].map(|at| head.lines().nth(at).unwrap());
    let file = crate::toy::SCRIPT;
    let diff = format!("--- a/{file}\n+++ b/{file}\n@@ -1,2 +1,3 @@\n {first}\n+true\n {second}\n");
    project.write("target/harmless.diff", diff);
    project.proofmark("mutate campaign.md --review second --patch target/harmless.diff").exits(1);
    project.commit();
    project.proofmark(BENCH).exits(3).says("`(review)` is now PENDING");
}

#[test]
fn a_receipt_unlocks_nothing_once_the_engine_reports_another_runtime() {
    let project = gated();
    project.write("target/subject", "upgraded 1");
    for bench in [BENCH, "bench campaign.md --brief"] {
        project.proofmark(bench).exits(3).says("the bench is locked").says("differs in `runtime`");
    }
}
