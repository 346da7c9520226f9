//! Checkpoints, as different tools and versions save them.

use std::fs;
use std::os::unix::fs::symlink;

use proofmark_tests::checkpoint::Checkpoint;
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
