//! The whole chain on the real engine: gate, receipt, verify, bench and bundle.

use proofmark_tests::project::Project;
use proofmark_tests::{command, run};

pub const SPEC: &str = "specs/models/llama-seeded.md";
const BENCH: &str = "bench llama-seeded";
const EVIDENCE: &str = "target/proofmark/evidence/llama-seeded.cpu";

/// The seeded Llama spec, with a bench.
pub fn project() -> Project {
    let project = Project::workspace();
    let bench = r#"
```toml
[runs.eager-c8]
workload = "mixed"
concurrency = 8
settings = { graph = "off" }

[[claim]]
id = "arms"
says = "Both arms give the same tokens."
check = { rule = "exact", compare = "tokens", runs = ["eager-c8", "graph-c8"] }
kills = ["frozen-token"]

[[bench]]
id = "graph"
baseline = "eager-c8"
candidate = "graph-c8"
switches = ["graph"]
counter = "graph_replays"
pairs = 6
```
"#;
    project.write(SPEC, project.read(SPEC) + bench);
    project.commit();
    project
}

#[test]
fn a_receipt_unlocks_the_bench_until_anything_that_it_binds_changes() {
    let project = project();
    project.proofmark(BENCH).exits(3).says("there is no receipt");
    let diagnostic =
        project.proofmark(&format!("{BENCH} --diagnostic --json")).exits(0).json_lines();
    assert_eq!(diagnostic[0][0]["standing"], "NOT_ACCEPTED");
    assert!(diagnostic[0][0]["comparison"].is_null());

    project
        .proofmark("gate llama-seeded")
        .exits(0)
        .says(&format!("Next: cargo xtask bench {SPEC}"));
    project.write("README.md", "A change to the docs voids nothing.");
    project.commit();
    let result = project.proofmark(&format!("{BENCH} --json")).exits(0).json_lines();
    let [low, median, high] = ["low", "median", "high"]
        .map(|end| result[0][0]["comparison"]["gain"][end].as_f64().unwrap());
    assert!(0.0 < low && low <= median && median <= high);

    for (file, from, to, why) in [
        (SPEC, "# A seeded", "# One seeded", "the spec has changed"),
        ("specs/fixtures/workloads/mixed.toml", "= 64", "= 63", "the workload `mixed` has changed"),
        (
            "specs/fixtures/models/llama-tiny/config.json",
            "seed\": 2",
            "seed\": 3",
            "config.json has SHA-256",
        ),
        (
            "oracles/pins/llama-tiny.mixed/pin.json",
            "\"cpu\"",
            "\"gpu\"",
            "the pin `transformers` has changed",
        ),
        (
            "mutations/catalogue/cpu.toml",
            "ten times",
            "10 times",
            "the mutant catalogue has changed",
        ),
        ("engine/src/lib.rs", "inference", "Inference", "the engine's source has changed"),
    ] {
        project.edit(file, from, to);
        project.commit();
        project.proofmark(BENCH).exits(3).says(why);
        project.git(&["reset", "--quiet", "--hard", "HEAD~"]);
    }
    // A copy binds the very same digests, and is still another spec.
    project.write("specs/copy.md", project.read(SPEC));
    std::os::unix::fs::symlink(
        project.path(EVIDENCE),
        project.path("target/proofmark/evidence/copy.cpu"),
    )
    .unwrap();
    project.proofmark("bench specs/copy.md").exits(3).says(&format!("is for {SPEC}"));
    project.wrap_engine(r#"exec "$REAL" "$@""#);
    project.proofmark(BENCH).exits(3).says("the engine binary has changed");
}

#[test]
fn verify_recomputes_a_receipt_and_names_what_was_altered() {
    let project = project();
    let verify = || project.proofmark(&format!("verify {EVIDENCE}"));
    project.proofmark("gate llama-seeded").exits(0);
    verify().exits(0);
    let [receipt, evidence] = ["receipt", "evidence"].map(|name| format!("{EVIDENCE}/{name}.json"));
    let (honest_receipt, honest_evidence) = (project.read(&receipt), project.read(&evidence));

    project.edit(&receipt, "\"site\": \"cpu\"", "\"site\": \"physical\"");
    verify().exits(1).says("receipt.json was altered");
    project.write(&receipt, &honest_receipt);
    project.write(&evidence, honest_evidence.replace("\"fired\":true", "\"fired\":false"));
    verify().exits(1).says("evidence.json was altered");
    // Even with the digest mended, the verdicts come from the evidence and not from the receipt.
    let [old, new] = [honest_evidence, project.read(&evidence)]
        .map(|text| proofmark_protocol::Digest::of(text).to_string());
    project.edit(&receipt, &old, &new);
    verify().exits(1).says("earns no receipt");
}

#[test]
fn an_uncommitted_tree_runs_its_checks_and_loses_its_receipt() {
    let project = project();
    project.proofmark("gate llama-seeded").exits(0).says("  receipt: ");
    project.edit(SPEC, "# A seeded", "# One seeded");
    project
        .proofmark("gate llama-seeded")
        .exits(0)
        .says(&format!("no receipt: {SPEC} is not committed"));
    assert!(!project.path(EVIDENCE).join("receipt.json").exists());
    project.proofmark("bundle").exits(3).says("needs a clean commit");
    std::fs::remove_dir_all(project.path(".git")).unwrap();
    project.proofmark("gate llama-seeded").exits(0).says("git has no commit");
}

#[test]
fn a_bundle_gates_without_git_or_cargo() {
    let project = project();
    project.proofmark("bundle").exits(0);
    let gate = || {
        let mut gate = command(project.path("target/bundle/bin/proofmark"));
        run(
            gate.args(["gate", "llama-seeded"])
                .env_clear()
                .current_dir(project.path("target/bundle")),
            "",
        )
    };
    gate().exits(0).says("  receipt: ").says("Next: bin/proofmark bench");
    project.edit(&format!("target/bundle/{SPEC}"), "# A seeded", "# One seeded");
    gate().exits(0).says("is not as it was bundled");
    project.proofmark("bundle").exits(2).says("holds evidence");
}
