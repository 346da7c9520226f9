//! Checkpoints, as different tools and versions save them.

use std::fs;
use std::os::unix::fs::symlink;

use proofmark_tests::checkpoint::Checkpoint;
use proofmark_tests::{engine, run};
use safetensors::Dtype;
use serde_json::json;

use crate::generate::generate;

const REQUEST: &str = r#"{"prompt_ids": [5, 6, 7], "max_tokens": 9}"#;
const EMBEDDING: &str = "model.embed_tokens.weight";
const HEAD: &str = "lm_head.weight";

fn output(edit: impl FnOnce(&mut Checkpoint)) -> String {
    let mut checkpoint = Checkpoint::llama();
    edit(&mut checkpoint);
    generate(checkpoint.save(Dtype::BF16, 1).path(), REQUEST, "").exits(0).stdout
}

#[test]
fn tied_embeddings_follow_transformers_whichever_tensors_are_stored() {
    let tied = |edit: fn(&mut Checkpoint)| {
        output(|checkpoint| {
            checkpoint.config["tie_word_embeddings"] = true.into();
            edit(checkpoint)
        })
    };
    assert_eq!(tied(|_| {}), output(|_| {}), "the wrong head");
    fn copy(checkpoint: &mut Checkpoint) {
        checkpoint.tensors.insert(HEAD.into(), checkpoint.tensors[EMBEDDING].clone());
    }
    let head_only = tied(|checkpoint| {
        copy(checkpoint);
        checkpoint.tensors.remove(EMBEDDING);
    });
    let headless = tied(|checkpoint| drop(checkpoint.tensors.remove(HEAD)));
    assert_eq!([tied(copy), head_only, headless], [(); 3].map(|()| output(copy)), "the wrong head");
}

#[test]
fn old_and_new_spellings_of_a_config_give_the_same_bits() {
    let spelled = |fields: serde_json::Value| {
        output(|checkpoint| {
            let config = checkpoint.config.as_object_mut().unwrap();
            config.retain(|name, _| name != "rope_theta" && name != "head_dim");
            config.extend(fields.as_object().unwrap().clone());
        })
    };
    let old = spelled(json!({"rope_theta": 5e5, "rope_scaling": null, "torch_dtype": "float16"}));
    let rope = json!({"rope_type": "default", "rope_theta": 5e5});
    assert_eq!(spelled(json!({"rope_parameters": rope, "dtype": "bfloat16", "head_dim": 32})), old);
    assert_ne!(spelled(json!({})), old);
}

#[test]
fn a_field_that_would_change_the_result_is_never_ignored() {
    for (field, value) in [
        ("is_causal", json!(false)),
        ("sliding_window", json!(4)),
        ("attention_chunk_size", json!(4)),
        ("rope_interleaved", json!(true)),
        ("final_logit_softcapping", json!(30.0)),
        ("rope_scaling", json!("linear")),
        ("rope_scaling", json!({"factor": 4.0})),
        ("rope_parameters", json!({"full_attention": {"rope_theta": 1e6}})),
        ("eos_token_id", json!("</s>")),
        ("rms_norm_eps", json!(-1.0)),
    ] {
        let mut checkpoint = Checkpoint::llama();
        checkpoint.config[field] = value;
        let ran = generate(checkpoint.save(Dtype::BF16, 1).path(), REQUEST, "");
        assert!(ran.code == Some(2) && ran.stderr.contains(field), "`{field}` was ignored");
    }
}

#[test]
fn the_hub_caches_links_are_followed_and_a_broken_one_is_an_error() {
    let (blobs, snapshot) =
        (Checkpoint::llama().save(Dtype::BF16, 2), tempfile::tempdir().unwrap());
    for blob in fs::read_dir(&blobs).unwrap().flatten() {
        symlink(blob.path(), snapshot.path().join(blob.file_name())).unwrap();
    }
    assert_eq!(generate(snapshot.path(), REQUEST, "").exits(0).stdout, output(|_| {}));
    for name in ["generation_config.json", "tokenizer.json"] {
        symlink(blobs.path().join("gone"), snapshot.path().join(name)).unwrap();
        let ran = generate(snapshot.path(), REQUEST, "");
        assert!(ran.code == Some(2) && ran.stderr.contains(name), "a broken link was passed over");
        fs::remove_file(snapshot.path().join(name)).unwrap();
    }
}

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
