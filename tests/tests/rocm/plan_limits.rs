//! What a launch plan may ask of a device, on the simulated runtime.

use proofmark_tests::{command, engine, root, run};
use serde_json::{Value, json};

/// Returns why the engine refuses a plan with this tiling, if it does.
fn refusal(phase: &str, weights: &str, tiling: &Value) -> Option<String> {
    let product =
        json!({"phase": phase, "rows": 16, "outputs": 16, "inputs": 256, "weights": weights});
    let header = json!({"format": 1, "architecture": "gfx1100"});
    let plan = tempfile::NamedTempFile::new().unwrap();
    let line = json!({"product": product, "tiling": tiling});
    std::fs::write(&plan, format!("{header}\n{line}\n")).unwrap();
    let mut engine = engine();
    engine.args("protocol --backend=hip --slots=1 --kv-tokens=32 --prefill-chunk=1".split(' '));
    engine.args(["--model=specs/fixtures/models/qwen3-micro", "--plan"]).arg(plan.path());
    let ran = run(engine.env("ROCM_PATH", "target/hip-sim").current_dir(root()), "");
    (ran.code != Some(0)).then(|| ran.exits(2).stderr)
}

#[test]
fn a_tiling_may_reach_each_limit_and_not_pass_it() {
    run(&mut command(root().join("tests/hip-sim/build.sh")), "").exits(0);
    let tiling = |staged: bool, waves: [u8; 2], tiles: [u8; 2], depth: u8| json!({"staged": staged, "waves": waves, "tiles": tiles, "depth": depth, "ahead": 0, "lead": 0});
    let direct = |waves, tiles, depth| tiling(false, waves, tiles, depth);
    let staged = |waves, tiles, depth| tiling(true, waves, tiles, depth);
    let least = direct([1, 1], [1, 1], 2);
    let with = |field: &str| {
        let mut tiling = least.clone();
        tiling[field] = true.into();
        tiling
    };
    for (limit, phase, within, past) in [
        ("no waves", "prefill", least.clone(), direct([0, 1], [1, 1], 2)),
        ("no tiles", "prefill", least.clone(), direct([1, 1], [1, 0], 2)),
        ("depth", "prefill", least.clone(), direct([1, 1], [1, 1], 1)),
        ("depth", "prefill", staged([1, 1], [1, 1], 31), staged([1, 1], [1, 1], 33)),
        ("is staged", "decode", least.clone(), with("staged")),
        ("pipelined", "prefill", least.clone(), with("pipelined")),
        ("matrix unit", "prefill", least.clone(), with("matrix_unpacks")),
        ("too many waves", "decode", direct([2, 1], [1, 1], 2), direct([3, 1], [1, 1], 2)),
        ("too many waves", "prefill", direct([4, 4], [1, 1], 2), direct([3, 6], [1, 1], 2)),
        ("registers", "prefill", staged([1, 1], [4, 4], 5), staged([1, 1], [3, 6], 2)),
        ("registers", "prefill", direct([1, 1], [3, 1], 8), direct([1, 1], [2, 1], 11)),
        // The stages and the scales take exactly 64 KiB, and then the stages alone do.
        ("shared memory", "prefill", staged([1, 8], [5, 2], 3), staged([2, 2], [4, 4], 4)),
        ("shared memory", "decode", direct([1, 1], [6, 1], 2), direct([1, 1], [7, 1], 2)),
    ] {
        assert_eq!(refusal(phase, "q4_k", &within), None, "the limit of {limit} refuses {within}");
        let why = refusal(phase, "q4_k", &past).unwrap_or_default();
        assert!(why.contains(limit), "the limit of {limit} does not refuse {past}: {why}");
    }
}
