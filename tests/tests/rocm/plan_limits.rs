//! What a launch plan may ask of a device, on the simulated runtimes.

use proofmark_tests::{command, engine, root, run};
use serde_json::{Value, json};

/// The words of a refusal, a phase, a tiling within that limit, and one past it.
type Limit = (&'static str, &'static str, Value, Value);

/// Returns why the engine refuses a plan with this tiling, if it does.
fn refusal(architecture: &str, phase: &str, weights: &str, tiling: &Value) -> Option<String> {
    let product =
        json!({"phase": phase, "rows": 16, "outputs": 16, "inputs": 256, "weights": weights});
    let header = json!({"format": 1, "architecture": architecture});
    let plan = tempfile::NamedTempFile::new().unwrap();
    let line = json!({"product": product, "tiling": tiling});
    std::fs::write(&plan, format!("{header}\n{line}\n")).unwrap();
    let mut engine = engine();
    engine.args("protocol --slots=1 --kv-tokens=32 --prefill-chunk=1".split(' '));
    engine.args(["--model=specs/fixtures/models/qwen3-micro", "--plan"]).arg(plan.path());
    match architecture {
        "gfx1100" => engine.arg("--backend=hip"),
        "sm_90" => engine.arg("--backend=cuda"),
        _ => engine.args(["--backend=cuda", "--device=1"]),
    };
    engine.env("ROCM_PATH", "target/hip-sim").env("CUDA_PATH", "target/cuda-sim");
    let ran = run(engine.current_dir(root()), "");
    (ran.code != Some(0)).then(|| ran.exits(2).stderr)
}

fn assert_limits(architecture: &str, weights: &str, limits: impl IntoIterator<Item = Limit>) {
    for (limit, phase, within, past) in limits {
        let refused = refusal(architecture, phase, weights, &within);
        assert_eq!(refused, None, "the limit of {limit} refuses {within}");
        let why = refusal(architecture, phase, weights, &past).unwrap_or_default();
        assert!(why.contains(limit), "the limit of {limit} does not refuse {past}: {why}");
    }
}

fn direct(waves: [u8; 2], tiles: [u8; 2], depth: u8) -> Value {
    json!({"staged": false, "waves": waves, "tiles": tiles, "depth": depth, "ahead": 0, "lead": 0})
}

fn staged(waves: [u8; 2], tiles: [u8; 2], depth: u8) -> Value {
    with("staged", direct(waves, tiles, depth))
}

fn least() -> Value {
    direct([1, 1], [1, 1], 2)
}

fn with(field: &str, mut tiling: Value) -> Value {
    tiling[field] = true.into();
    tiling
}

#[test]
fn a_tiling_may_reach_each_limit_and_not_pass_it() {
    run(&mut command(root().join("tests/hip-sim/build.sh")), "").exits(0);
    let limits = [
        ("no waves", "prefill", least(), direct([0, 1], [1, 1], 2)),
        ("no tiles", "prefill", least(), direct([1, 1], [1, 0], 2)),
        ("depth", "prefill", least(), direct([1, 1], [1, 1], 1)),
        ("depth", "prefill", staged([1, 1], [1, 1], 31), staged([1, 1], [1, 1], 33)),
        ("is staged", "decode", least(), with("staged", least())),
        ("pipelined", "prefill", least(), with("pipelined", least())),
        ("matrix unit", "prefill", least(), with("matrix_unpacks", least())),
        ("too many waves", "decode", direct([2, 1], [1, 1], 2), direct([3, 1], [1, 1], 2)),
        ("too many waves", "prefill", direct([4, 4], [1, 1], 2), direct([3, 6], [1, 1], 2)),
        ("registers", "prefill", staged([1, 1], [4, 4], 5), staged([1, 1], [3, 6], 2)),
        ("registers", "prefill", direct([1, 1], [3, 1], 8), direct([1, 1], [2, 1], 11)),
        // The stages and the scales take exactly 64 KiB, and then the stages alone do.
        ("shared memory", "prefill", staged([1, 8], [5, 2], 3), staged([2, 2], [4, 4], 4)),
        ("shared memory", "decode", direct([1, 1], [6, 1], 2), direct([1, 1], [7, 1], 2)),
    ];
    assert_limits("gfx1100", "q4_k", limits);
}

#[test]
fn nvidia_has_limits_of_its_own() {
    run(command(root().join("tests/hip-sim/build.sh")).arg("cuda"), "").exits(0);
    let pipelined = |tiles, depth| with("pipelined", staged([1, 8], tiles, depth));
    let unpacking = |tiling| with("matrix_unpacks", tiling);
    let quantized = [
        ("for BF16 weights", "prefill", pipelined([2, 1], 4), staged([1, 8], [2, 1], 4)),
        ("matrix unit", "prefill", unpacking(least()), unpacking(pipelined([2, 1], 4))),
    ];
    assert_limits("sm_90", "q4_k", quantized);
    let plain = [
        ("are BF16", "decode", least(), unpacking(least())),
        ("pipelined", "prefill", pipelined([2, 1], 4), pipelined([2, 1], 3)),
        ("pipelined", "prefill", pipelined([16, 1], 4), pipelined([18, 1], 4)),
        ("pipelined", "prefill", pipelined([10, 2], 4), pipelined([12, 2], 4)),
        (
            "pipelined",
            "prefill",
            pipelined([4, 2], 4),
            with("pipelined", direct([1, 8], [4, 2], 4)),
        ),
        // Of 227 KiB, a pipelined product keeps one for its barriers.
        ("shared memory", "prefill", pipelined([6, 1], 16), pipelined([6, 1], 17)),
        ("shared memory", "prefill", pipelined([2, 1], 22), pipelined([2, 1], 23)),
    ];
    assert_limits("sm_90", "bf16", plain);
    let older = [
        ("pipelined", "prefill", staged([1, 8], [2, 1], 4), pipelined([2, 1], 4)),
        ("shared memory", "prefill", staged([2, 2], [2, 2], 5), staged([2, 2], [2, 2], 6)),
    ];
    assert_limits("sm_80", "bf16", older);
}
