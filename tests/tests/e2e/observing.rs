//! What the engine tells a client that is timing it.

use proofmark_tests::{engine, lacks, root, run};
use serde_json::json;

const MODEL: [&str; 2] = ["--backend=cpu", "--model=specs/fixtures/models/qwen3-micro"];

#[test]
fn a_streamed_job_announces_each_token_once_and_before_its_completion() {
    let lengths = [5, 1, 9];
    let requests = lengths.map(|count| json!({"prompt_ids": [1, 2], "max_tokens": count}));
    let job = json!({"run": {"concurrency": 2, "ignore_eos": true, "stream": true, "requests": requests}});
    let ran = run(engine().arg("protocol").args(MODEL).current_dir(root()), &job.to_string());
    let hello = ran.json_lines().remove(0);
    if !hello["hello"]["capabilities"].as_array().unwrap().contains(&json!("token-stream")) {
        lacks("token-stream", "its handshake does not list it");
    }
    let mut announced = [0; 3];
    let mut at_completion = [0; 3];
    for reply in ran.exits(0).json_lines() {
        let later = reply["tokens"]["indices"].as_array().into_iter().flatten();
        for index in later.chain([&reply["first_token"]["index"]]).filter_map(|i| i.as_u64()) {
            announced[index as usize] += 1;
        }
        if let Some(index) = reply["completion"]["index"].as_u64() {
            at_completion[index as usize] = announced[index as usize];
        }
    }
    assert_eq!([announced, at_completion], [lengths; 2], "tokens announced");
}

#[test]
fn kernel_times_count_every_launch_with_prefill_and_decode_apart() {
    let request = json!({"prompt_ids": [1, 2, 3], "max_tokens": 4}).to_string();
    let flags = ["--requests=/dev/stdin", "--ignore-eos", "--json"];
    let mut profile = engine();
    let lines = run(profile.arg("profile").args(MODEL).args(flags).current_dir(root()), &request);
    let lines = lines.exits(0).json_lines();
    let picks = lines.iter().filter(|line| line["kernel"] == "pick");
    let picks = Vec::from_iter(picks.map(|line| json!([line["phase"], line["launches"]])));
    assert_eq!(picks, [json!(["prefill", 1]), json!(["decode", 3])], "launches timed");
    assert!(lines.iter().all(|line| line["total_us"].as_f64() > Some(0.0)), "launches timed");
}
