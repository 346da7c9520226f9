//! Launch plans, on the simulated runtime.

use proofmark_tests::{Ran, command, engine, root, run};

fn simulated(arguments: &str, plan: &std::path::Path, input: &str) -> Ran {
    let mut engine = engine();
    engine.args(arguments.split(' ')).arg("--plan").arg(plan);
    engine.args(
        "--backend=hip --slots=2 --kv-tokens=256 --model=specs/fixtures/models/qwen3-micro"
            .split(' '),
    );
    run(engine.env("ROCM_PATH", "target/hip-sim").current_dir(root()), input)
}

#[test]
fn tune_fills_a_plan_that_the_engine_then_uses_and_names() {
    run(&mut command(root().join("tests/hip-sim/build.sh")), "").exits(0);
    let folder = tempfile::tempdir().unwrap();
    let plan = folder.path().join("plan.jsonl");
    let job = r#"{"run": {"concurrency": 1, "requests": [{"prompt_ids": [1], "max_tokens": 3}]}}"#;
    let tune_and_run = |search: &str| {
        simulated(&format!("tune --json --rounds 0 {search}"), &plan, "").exits(0);
        let replies = simulated("protocol --graph off", &plan, job).exits(0).json_lines();
        let planned = replies.last().unwrap()["done"]["counters"]["planned_passes"].clone();
        (replies[0]["hello"]["settings"]["plan.sha256"].clone(), planned)
    };
    let (first, planned) = tune_and_run("--phase prefill --rows 5");
    assert_eq!(planned, 1, "no plan was made for the prompt");
    let (second, planned) = tune_and_run("--phase decode");
    assert!(planned == 3 && first != second, "no plan was made for both phases");

    simulated("tune --phase decode --rows 3", &plan, "").exits(2).says("--rows names no batch");
    simulated("protocol --device 1", &plan, "").exits(2).says("it is for gfx1100, not gfx1200");
}
