//! The forms that a model comes in, besides a plain folder.

use proofmark_tests::checkpoint::Checkpoint;
use proofmark_tests::{Ran, engine, root, run};
use safetensors::Dtype;
use serde_json::json;

const GGUF: &str = "specs/fixtures/models/gguf/qwen3.gguf";

fn generate(model: impl AsRef<std::ffi::OsStr>, request: &str, flags: &[&str]) -> Ran {
    let mut command = engine();
    command.args(["generate", "--backend=cpu", "--json", "--ignore-eos", "--max-tokens=6"]);
    command.args(["--requests=/dev/stdin", "--model"]).arg(model).args(flags);
    run(command.current_dir(root()), request)
}

#[test]
fn a_published_qwen35_gives_what_its_text_model_gives() {
    let answer = |checkpoint: &Checkpoint| {
        generate(checkpoint.save(Dtype::BF16, 2).path(), r#"{"prompt_ids":[1,2,3,4,5]}"#, &[])
    };
    let text = Checkpoint::qwen35();
    let nested = text.tensors.clone().into_iter();
    let nested = nested.map(|(name, it)| (name.replacen("model.", "model.language_model.", 1), it));
    let unused = ["model.visual.blocks.0.norm1.bias", "mtp.norm.weight"];
    let mut published = Checkpoint {
        config: json!({ "model_type": "qwen3_5", "text_config": text.config, "vision_config": {} }),
        tensors: nested
            .chain(unused.map(|name| (name.into(), (vec![1], vec![f32::NAN]))))
            .collect(),
    };
    assert_eq!(answer(&published).exits(0).stdout, answer(&text).exits(0).stdout);
    published.config["quantization_config"] = json!({ "quant_method": "fp8" });
    answer(&published).exits(2).says("`quantization_config`");
}

#[test]
fn a_gguf_file_brings_its_tokenizer_unless_another_is_given() {
    let request = r#"{"prompt":"the gate<|endoftext|>"}"#;
    let own = generate(GGUF, request, &[]).exits(0).json_lines().remove(0);
    let ids = own["prompt_ids"].as_array().unwrap();
    assert!(ids.len() == 3 && ids[2] == 0, "{own}");

    let folder = tempfile::tempdir().unwrap();
    let (file, model) = (
        folder.path().join("tokenizer.json"),
        json!({ "type": "WordLevel", "vocab": { "?": 7 }, "unk_token": "?" }),
    );
    let flags = ["--tokenizer", file.to_str().unwrap()];
    generate(GGUF, request, &flags).exits(2).says("tokenizer.json");
    std::fs::write(&file, json!({ "model": model }).to_string()).unwrap();
    assert_eq!(generate(GGUF, request, &flags).exits(0).json_lines()[0]["prompt_ids"], json!([7]));
}

#[test]
fn a_gguf_file_that_is_cut_off_or_absent_is_bad_input() {
    let folder = tempfile::tempdir().unwrap();
    let (file, request) = (folder.path().join("model.gguf"), r#"{"prompt_ids":[1]}"#);
    generate(&file, request, &[]).exits(2).says("model.gguf");
    std::fs::write(&file, &std::fs::read(root().join(GGUF)).unwrap()[..100_000]).unwrap();
    generate(&file, request, &[]).exits(2).says("model.gguf").says("cut off");
}

#[test]
fn weights_that_the_config_has_no_use_for_get_a_warning() {
    let mut checkpoint = Checkpoint::llama();
    let warnings = |it: &Checkpoint| {
        generate(it.save(Dtype::BF16, 1).path(), r#"{"prompt_ids": [1]}"#, &[]).exits(0).stderr
    };
    assert!(!warnings(&checkpoint).contains("warning"));
    checkpoint.config["num_hidden_layers"] = 1.into();
    assert!(warnings(&checkpoint).contains("no use for `model.layers.1."), "there was no warning");
}

#[test]
fn a_gate_and_an_up_projection_of_different_types_both_stay_packed() {
    let mut profile = engine();
    profile.args(["profile", "--backend=cpu", "--json", "--requests=/dev/stdin", "--model", GGUF]);
    let ran = run(profile.current_dir(root()), r#"{"prompt_ids":[1,2,3],"max_tokens":1}"#);
    let lines = ran.exits(0).json_lines();
    let kernels = lines.iter().map(|line| line["kernel"].as_str().unwrap());
    // A product's name has its shape, and then its type if it is packed.
    let products = Vec::from_iter(kernels.filter(|name| name.contains('x')));
    assert!(products.iter().any(|name| name.ends_with("Q5K")), "{products:?}");
    assert!(products.iter().all(|name| name.ends_with('K')), "{products:?}");
}
