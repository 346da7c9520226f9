//! `proofmark sweep` and a capture, with the real oracle.

use proofmark_oracles::{Capture, CaptureJob, Pin, Sequence, Worker};
use proofmark_protocol::{Digest, Request};
use proofmark_tests::project::Project;
use proofmark_tests::{command, root, run};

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

/// It exits 0 if widening the experts a layer at a time changes no bit, in BF16 or in Q4_K_M.
const WIDEN_IN_TURN: &str = "
import capture, torch, transformers
torch.set_grad_enabled(False)
for quantisation in (None, 'q4_k_m'):
    config = transformers.Qwen3MoeConfig(
        vocab_size=64, hidden_size=256, moe_intermediate_size=256, num_hidden_layers=2, num_experts=5,
        num_experts_per_tok=2, num_attention_heads=4, proofmark_seed=1, proofmark_quantization=quantisation)
    whole, widened = (capture.load_seeded(config, torch.float32, 'cpu', it) for it in (False, True))
    assert widened.num_parameters() < whole.num_parameters() / 2
    ids = torch.arange(9)[None]
    assert all(whole(ids).logits.equal(widened(ids).logits) for _ in range(2))
";

#[test]
fn experts_that_are_widened_a_layer_at_a_time_give_the_same_bits() {
    let mut python = command(root().join("target/engines/bin/python"));
    run(python.args(["-B", "-c", WIDEN_IN_TURN]).current_dir(root().join("oracles/python")), "")
        .exits(0);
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

/// Counts the nudged runs that are further than `nats` from the FP32 run, for a case of `tests/sensitive`.
fn nudged_runs_beyond(name: &str, nats: f64) -> usize {
    let text = std::fs::read(root().join(format!("tests/sensitive/{name}.json"))).unwrap();
    let case: serde_json::Value = serde_json::from_slice(&text).unwrap();
    let requests: Vec<Request> = serde_json::from_value(case["requests"].clone()).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let model = folder.path().join("model");
    let mut worker = Worker::start_batch(&root().join("target/engines/bin/python")).unwrap();
    let job = serde_json::json!({ "folder": model, "recipe": case["recipe"], "llama_cpp": null });
    worker.save_model(job).unwrap();
    let job = CaptureJob {
        device: "cpu",
        model: &worker.locate(model.to_str().unwrap(), None).unwrap(),
        revision: None,
        requests: &requests,
        workload: &Digest::of(name),
        fp8_cache: case["fp8_cache"] == true,
        nudged_runs: 16,
        with_names: false,
        command: String::new(),
    };
    let captured = job.run(&mut worker, &folder.path().join("pin")).unwrap();
    let errors = captured.nudged.iter().map(|run| captured.pin.truth.deviation(run).unwrap().max);
    errors.filter(|error| *error > nats).count()
}

/// Two of a router's logits all but tie in FP32, and BF16 happens to put them well apart. The other expert moves a
/// log-probability by 0.75 nat.
#[test]
fn a_nudged_run_breaks_a_tie_that_only_fp32_has() {
    assert!(nudged_runs_beyond("near-tie", 0.6) >= 1);
}

/// An FP8 cache moves one log-probability by 0.8 nat in BF16, and by 1.2 in FP32.
#[test]
fn nudged_runs_round_a_cache_as_an_engine_with_more_precision_does() {
    assert!(nudged_runs_beyond("fp8-cache", 1.1) >= 3);
}

#[test]
fn on_the_cpu_a_case_with_no_sound_band_is_judged_by_its_layers() {
    let python = root().join("target/engines/bin/python");
    let project = Project::workspace();
    let others = "mlp-kind=dense,experts=few,storage=gguf,context=long,vocabulary=large";
    let sweep = format!("sweep --python {} --without {others} --cases 2 --json", python.display());
    let drawn = project.proofmark(&format!("{sweep} --list")).exits(0).json_lines().remove(0);
    let report = project.proofmark(&sweep).exits(0).json_lines().remove(0);
    let mut specs = String::new();
    for index in 0..2 {
        let case = &report["cases"][index];
        assert_eq!(case["choices"], drawn[index]["choices"], "it was drawn again");
        specs += &std::fs::read_to_string(project.path(case["spec"].as_str().unwrap())).unwrap();
    }
    let claims = |id| specs.matches(&format!("id = \"{id}\"")).count();
    assert_eq!([claims("precise"), claims("invariant")], [2, 2]);
    let banded = claims("distributional") + claims("prefix");
    assert!(banded < 2, "both have a band");
    assert_eq!(banded + claims("layers"), 2, "a case does not meet the oracle in BF16");
}
