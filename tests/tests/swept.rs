//! `proofmark sweep` and a capture, with the real oracle.

use proofmark_oracles::{Capture, Pin, Sequence};
use proofmark_tests::project::Project;
use proofmark_tests::root;

#[test]
fn a_fault_is_found_and_shrunk_and_its_case_becomes_a_spec_that_kills_it() {
    const MUTANT: &str = "llama3-ramp-missing";
    let python = root().join("target/engines/bin/python");
    assert!(python.exists(), "run .ci/engines first");
    let project = Project::workspace();
    let others = "rope-scaling=yarn,rope-scaling=tuned-yarn,context=long,vocabulary=large";
    let flags = format!("--python {} --without {others}", python.display());
    let swept = project.proofmark(&format!("sweep {flags} --mutant {MUTANT} --json")).exits(1);
    let report = swept.json_lines().remove(0);
    assert!(report["left_out"]["storage=gguf"].as_str().unwrap().contains("converter"));
    let shrunken = &report["shrunken"];
    assert_eq!(shrunken["claim"], "precise");
    let needed = serde_json::json!(["rope-scaling=llama3", "storage=safetensors"]);
    assert_eq!(shrunken["choices"], needed);

    let keep = format!("sweep --keep {} specs/kept.md", shrunken["spec"].as_str().unwrap());
    project.proofmark(&keep).exits(0);
    project.proofmark(&keep).exits(2).says("exists already");
    project.edit("specs/kept.md", "\"cpu-decode-position\"", &format!("\"{MUTANT}\""));
    std::fs::remove_dir_all(project.path("target/proofmark/sweep")).unwrap();
    project.commit();
    project.proofmark("gate specs/kept.md").exits(0).says("receipt: target");
}

#[test]
fn a_failure_that_does_not_recur_still_fails_the_sweep() {
    let project = Project::workspace();
    // It dies after its handshake, once for each line of `target/deaths`.
    project.wrap_engine(
        r#"[ -s target/deaths ] || exec "$REAL" "$@"
sed -i 1d target/deaths
"$REAL" "$@" </dev/null"#,
    );
    let python = root().join("target/engines/bin/python");
    let sweep = format!("sweep --python {} --cases 1 --shrink-steps 0", python.display());
    project.write("target/deaths", "the simplest case\n");
    project.proofmark(&sweep).exits(1).says("fails the simplest case");
    project.write("target/deaths", "the simplest case\ncase 1\n");
    project.proofmark(&format!("{sweep} --seed 1")).exits(1).says("case 1: FAIL");
    project.proofmark(&format!("{sweep} --seed 1")).exits(1).says("in an earlier run");
}

#[test]
fn the_library_captures_a_pin_by_itself_and_only_of_the_pinned_files() {
    let pinned = Pin::load(&root().join("oracles/pins/qwen3-micro.short")).unwrap().unwrap();
    let Sequence { prompt_ids, output_ids } = &pinned.truth.sequences[0];
    let request = serde_json::json!({ "prompt_ids": prompt_ids, "max_tokens": output_ids.len() });
    let folder = tempfile::tempdir().unwrap();
    let capture = |model_files| {
        Capture {
            python: &root().join("target/engines/bin/python"),
            device: "cpu",
            model: root().join("specs/fixtures/models/qwen3-micro").to_str().unwrap(),
            revision: None,
            model_files,
            requests: &[serde_json::from_value(request.clone()).unwrap()],
            workload: &pinned.manifest.workload,
            fp8_cache: false,
            command: String::new(),
        }
        .run(folder.path())
    };
    let none = Default::default();
    assert!(capture(&none).unwrap_err().to_string().contains("other model files"));
    let captured = capture(&pinned.manifest.model_files).unwrap();
    assert_eq!(captured.truth.sequences, pinned.truth.sequences[..1]);
}
