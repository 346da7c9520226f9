//! The engine's side of the protocol.

use proofmark_tests::checkpoint::Checkpoint;
use proofmark_tests::{engine, run};
use safetensors::Dtype;
use serde_json::json;

#[test]
fn a_request_that_fails_midway_announces_one_first_token() {
    let mut checkpoint = Checkpoint::llama();
    let (shape, embedding) = checkpoint.tensors.get_mut("model.embed_tokens.weight").unwrap();
    embedding[7 * shape[1]] = f32::NAN;
    let model = checkpoint.save(Dtype::BF16, 1);
    let requests = [7, 8].map(|first| json!({"prompt_ids": [1, 2], "forced_ids": [first, 3, 4]}));
    let job = json!({"run": {"concurrency": 2, "requests": requests}}).to_string();

    let mut engine = engine();
    let replies =
        run(engine.args(["protocol", "--backend=cpu", "--model"]).arg(model.path()), &job);
    let replies = replies.exits(0).json_lines();
    let endings: Vec<_> =
        replies.iter().filter_map(|reply| reply["completion"]["finish_reason"].as_str()).collect();
    assert_eq!(endings, ["error", "length"]);
    let announced = replies.iter().filter(|reply| reply["first_token"]["index"] == 0).count();
    assert_eq!(announced, 1, "first tokens announced");
}
