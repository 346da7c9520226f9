//! What a config means by the fields that it leaves out.

use std::fs;

use proofmark_tests::{engine, run};
use serde_json::json;

/// The figures are those of transformers 5.17's config classes.
#[test]
fn a_silent_config_has_the_defaults_of_its_architecture() {
    for (model_type, kv_heads, head_size, window) in [
        ("llama", 64, 16, None),
        ("mistral", 8, 16, Some(4096)),
        ("qwen2", 32, 16, None),
        ("qwen3", 32, 128, None),
        ("qwen3_5_text", 4, 256, None),
        ("granitemoe", 64, 16, None),
        ("qwen3_moe", 4, 16, None),
        ("qwen3_5_moe_text", 2, 256, None),
    ] {
        let mut config = json!({
            "model_type": model_type, "proofmark_seed": 1, "num_hidden_layers": 1, "hidden_size": 1024,
            "intermediate_size": 16, "num_attention_heads": 64, "vocab_size": 16, "max_position_embeddings": 5000,
            "linear_num_key_heads": 1, "linear_num_value_heads": 1, "linear_key_head_dim": 32,
            "linear_value_head_dim": 32, "linear_conv_kernel_dim": 4, "num_experts": 2, "num_experts_per_tok": 1,
            "rms_norm_eps": 1e-6, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16,
        });
        // A Qwen's window counts only with `use_sliding_window`.
        if model_type.starts_with("qwen") {
            config["sliding_window"] = 8.into();
        }
        let model = tempfile::tempdir().unwrap();
        fs::write(model.path().join("config.json"), config.to_string()).unwrap();
        let ran =
            run(engine().args(["protocol", "--backend=cpu", "--model"]).arg(model.path()), "");
        let shape = &ran.json_lines()[0]["hello"]["model"]["shape"];
        let end =
            ran.stderr.split_once("the context ends at ").map(|(_, rest)| rest.lines().next());
        assert_eq!(
            (&shape["kv_heads"], &shape["head_size"], end.flatten().and_then(|it| it.parse().ok())),
            (&json!(kv_heads), &json!(head_size), window),
            "{model_type} has another default: {ran:?}"
        );
    }
}
