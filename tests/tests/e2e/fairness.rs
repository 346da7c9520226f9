//! Short work beside a long prompt.

use proofmark_tests::checkpoint::SEEDED_LLAMA;
use proofmark_tests::{engine, root, run};
use serde_json::json;

#[test]
fn a_short_request_does_not_wait_for_a_long_prompt() {
    // The third arrives when the first ends. By then, the second has at least four passes to go.
    let requests = [5, 64, 5].map(|length| json!({"prompt_ids": vec![1; length], "max_tokens": 1}));
    let job = json!({"run": {"concurrency": 2, "requests": requests}}).to_string();
    let mut engine = engine();
    engine.args(["protocol", "--backend=cpu", "--prefill-chunk=16", "--model"]);
    engine.arg(root().join(SEEDED_LLAMA));
    let replies = run(&mut engine, &job).exits(0).json_lines();
    let order = replies.iter().filter_map(|reply| reply["first_token"]["index"].as_u64());
    assert_eq!(Vec::from_iter(order), [0, 2, 1], "the short request waited");
}
