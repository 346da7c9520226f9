//! The simulated runtime, with one call failing or with a malformed operation.

use std::process::Command;

use proofmark_tests::malformed_ops::{Case, ON_ANY_BACK_END, assert_refused, speaker};
use proofmark_tests::server::{Server, json_of};
use proofmark_tests::{Ran, command, engine, root, run, run_unguarded};
use serde_json::{Value, json};

/// A job that captures, grows its scratch and its cache, and captures again.
fn job(failing: &str, run: fn(&mut Command, &str) -> Ran) -> Ran {
    let requests = [
        json!({"prompt_ids": [1], "max_tokens": 3}),
        json!({"prompt_ids": vec![2; 65], "max_tokens": 1}),
    ];
    let events = [json!({"step": 1, "action": {"grow_cache": 1}})];
    let job = json!({"run": {"concurrency": 1, "requests": requests, "events": events}});
    let mut engine = engine();
    engine.args("protocol --backend=hip --graph=on --slots=1 --kv-tokens=96 --model=specs/fixtures/models/qwen3-micro".split(' '));
    engine
        .env("ROCM_PATH", "target/hip-sim")
        .env("PROOFMARK_SIM_FAIL", failing)
        .current_dir(root());
    run(&mut engine, &job.to_string())
}

#[test]
fn every_call_can_fail_cleanly() {
    run(&mut command(root().join("tests/hip-sim/build.sh")), "").exits(0);
    let unsupported = job("hipStreamBeginCapture:1:801", run);
    assert!(
        unsupported.code == Some(3) && unsupported.stderr.contains("--graph off"),
        "an unclean failure: {unsupported:?}"
    );
    for call in 1.. {
        // The engine has been seen to run, so a death without a word is now an unclean failure.
        let ran = job(&call.to_string(), run_unguarded);
        if !ran.stderr.contains("simulated HIP: failing") {
            assert_eq!(ran.code, Some(0), "an unclean failure: {ran:?}");
            assert!(call > 200, "the job made only {call} calls");
            return;
        }
        // The simulator exits with a code of its own if anything leaks. A release cannot stop the
        // engine, so its failure is a warning.
        let reported = match ran.code {
            Some(0) => ran.stderr.contains("warning: during teardown, HIP could not"),
            code => code == Some(1) && ran.stderr.contains("error: HIP could not"),
        };
        assert!(reported, "an unclean failure of call {call}: {ran:?}");
    }
}

#[test]
fn a_device_that_gets_one_value_a_little_wrong_is_not_trusted() {
    run(&mut command(root().join("tests/hip-sim/build.sh")), "").exits(0);
    for (download, test) in [("1", "the matrix tile"), ("2", "a graph replay")] {
        let mut engine = speaker("hip");
        engine.arg("--graph=on").env("ROCM_PATH", "target/hip-sim");
        let ran = run(engine.env("PROOFMARK_SIM_FLAW", download), "");
        let is_refused = ran.stderr.contains(&format!("fails the known-answer test of {test}"));
        assert!(ran.code == Some(1) && is_refused, "a flawed device was trusted: {ran:?}");
    }
}

#[test]
fn a_model_that_cannot_fit_the_device_is_refused_with_its_sizes_before_it_loads() {
    run(&mut command(root().join("tests/hip-sim/build.sh")), "").exits(0);
    let mut engine = engine();
    engine
        .args("protocol --backend=hip --model=specs/fixtures/models/qwen3-30b-a3b-q4km".split(' '));
    engine
        .env("ROCM_PATH", "target/hip-sim")
        .env("PROOFMARK_SIM_MEMORY", "16000000000")
        .current_dir(root());
    run(&mut engine, "")
        .exits(3)
        .says("too little memory for the weights: 18")
        .says("16000 are free");
}

#[test]
fn a_servers_cache_sizes_itself_to_the_contexts_and_to_a_share_of_the_free_memory() {
    run(&mut command(root().join("tests/hip-sim/build.sh")), "").exits(0);
    assert_cache_sizes("hip");
    run(command(root().join("tests/hip-sim/build.sh")).arg("cuda"), "").exits(0);
    assert_cache_sizes("cuda");
}

fn assert_cache_sizes(backend: &str) {
    const RESERVE_BYTES: u64 = 2 << 30;
    const TOKEN_BYTES: u64 = 512;
    let config = root().join("specs/fixtures/models/qwen3-micro/config.json");
    let mut config: Value = serde_json::from_slice(&std::fs::read(config).unwrap()).unwrap();
    config["max_position_embeddings"] = 32_000.into();
    let kv_tokens = |is_apu: bool, spare_tokens: u64| {
        let model = tempfile::tempdir().unwrap();
        std::fs::write(model.path().join("config.json"), config.to_string()).unwrap();
        let free = RESERVE_BYTES + spare_tokens * TOKEN_BYTES;
        let mut engine = engine();
        engine.env("ROCM_PATH", root().join("target/hip-sim"));
        engine.env("CUDA_PATH", root().join("target/cuda-sim"));
        engine.env("PROOFMARK_SIM_MEMORY", free.to_string());
        engine.envs(is_apu.then_some(("PROOFMARK_SIM_APU", "1")));
        let server = Server::from_command(engine, model, &format!("--backend={backend} --slots=2"));
        let info = json_of(server.request("GET", "/info").call().unwrap());
        info["settings"]["kv-tokens"].as_str().unwrap().parse::<u64>().unwrap()
    };
    let [apu, discrete] = [true, false];
    assert_eq!(kv_tokens(discrete, 1_000_000), 2 * 32_000);
    assert_eq!(kv_tokens(discrete, 0), 8192);
    // The weights take the room of some 400 tokens.
    assert!((53_000..54_000).contains(&kv_tokens(discrete, 60_000)));
    assert!((14_500..15_000).contains(&kv_tokens(apu, 60_000)));
}

/// The CPU runs these shapes, and a GPU's tiles cannot hold them.
const ON_A_GPU: &[Case] = &[
    ("decode embed", "width", "48", "multiples of 32"),
    ("decode embed", "width", "32768", "embeddings at most"),
    ("decode gated", "product/outputs", "48", "multiples of 32"),
    ("decode residual", "product/outputs", "16", "multiples of 32"),
    ("decode residual", "product/inputs", "48", "multiples of 32"),
    ("decode rope", "heads/size", "48", "multiples of 32"),
    ("decode attend", "heads/size", "16", "multiples of 32"),
    ("decode attend", "heads/size", "160", "multiples of 64"),
    ("decode attend", "heads/query", "17", "at most 16 query heads"),
    ("decode delta", "heads/value", "3", "multiples of 32"),
    ("decode gather", "width", "48", "multiples of 32"),
];

#[test]
fn a_malformed_op_never_reaches_the_device() {
    run(&mut command(root().join("tests/hip-sim/build.sh")), "").exits(0);
    let mut engine = speaker("hip");
    assert_refused(
        engine.env("ROCM_PATH", "target/hip-sim"),
        &[ON_ANY_BACK_END, ON_A_GPU].concat(),
    );
}
