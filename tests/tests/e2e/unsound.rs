//! Models and requests that cannot be run as they are, beside others that only look so.

use std::fs;

use proofmark_tests::checkpoint::Checkpoint;
use proofmark_tests::{Ran, root};
use safetensors::Dtype;
use serde_json::{Value, json};

use crate::generate::generate;

const REQUEST: &str = r#"{"prompt_ids": [5, 6, 7], "max_tokens": 9}"#;
const GGUF: &str = "specs/fixtures/models/gguf/qwen3.gguf";
/// GGUF's numbers for the types of a value.
const U16: u32 = 2;
const U32: u32 = 4;
const TEXT: u32 = 8;

fn with_fields(mut checkpoint: Checkpoint, fields: &Value) -> Ran {
    checkpoint.config.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    generate(checkpoint.save(Dtype::BF16, 1).path(), REQUEST, "")
}

#[track_caller]
fn assert_refused(ran: Ran, words: &str) {
    assert!(ran.code == Some(2) && ran.stderr.contains(words), "not refused for {words}: {ran:?}");
}

#[test]
fn a_config_or_a_tensor_that_cannot_be_run_is_refused_by_name() {
    let yarn = |name: &str, value: f64| {
        let mut section = json!({"rope_type": "yarn", "factor": 2.0});
        section[name] = value.into();
        json!({ "rope_scaling": section })
    };
    for (fields, words) in [
        (json!({"num_hidden_layers": 0}), "`num_hidden_layers` is 0"),
        (json!({"num_hidden_layers": 4097}), "`num_hidden_layers` is 4097"),
        (json!({"hidden_size": 24}), "`hidden_size` is 24"),
        (json!({"intermediate_size": 64}), "but config.json implies [64, 32]"),
        (json!({"rope_theta": 0}), "`rope_theta` must be a positive number"),
        (json!({"partial_rotary_factor": 0.01}), "turns 0 of 32"),
        (json!({"partial_rotary_factor": 0.16}), "turns 5 of 32"),
        (json!({"partial_rotary_factor": 2}), "turns 64 of 32"),
        (json!({"rope_scaling": {"rope_type": "linear", "factor": 2}}), "is \"linear\""),
        (
            json!({"rope_parameters": {"rope_theta": 7.0}, "rope_scaling": {"rope_type": "default"}}),
            "transformers ignores `rope_parameters.rope_theta`",
        ),
        (json!({"rope_scaling": {"spin": 2}}), "`rope_scaling.spin` is not implemented"),
        (yarn("attention_factor", 0.0), "must be positive"),
        (yarn("attention_factor", -1.0), "must be positive"),
    ] {
        assert_refused(with_fields(Checkpoint::qwen35(), &fields), words);
    }
    let half = json!({"partial_rotary_factor": 0.5});
    assert_refused(with_fields(Checkpoint::llama(), &half), "`partial_rotary_factor` is 0.5");

    let mut turned = Checkpoint::qwen35();
    turned.tensors.get_mut("model.layers.0.linear_attn.conv1d.weight").unwrap().0 = vec![96, 4, 1];
    assert_refused(with_fields(turned, &json!({})), "has shape [96, 4, 1]");
}

#[test]
fn what_changes_nothing_is_neither_refused_nor_warned_of() {
    let plain = with_fields(Checkpoint::llama(), &json!({})).exits(0).stdout;
    let assert_plain = |ran: Ran| {
        let is_plain = ran.stdout == plain && !ran.stderr.contains("warning");
        assert!(is_plain, "a sound model was taken amiss: {ran:?}");
    };
    for fields in [json!({"partial_rotary_factor": 1}), json!({"rope_scaling": {"factor": 1.0}})] {
        assert_plain(with_fields(Checkpoint::llama(), &fields));
    }
    let mut older = Checkpoint::llama();
    for name in ["model.layers.0.self_attn.rotary_emb.inv_freq", "score.weight"] {
        older.tensors.insert(name.into(), (vec![1], vec![1.0]));
    }
    let folder = older.save(Dtype::BF16, 1);
    fs::write(folder.path().join("model.safetensors.index.json"), "left over").unwrap();
    assert_plain(generate(folder.path(), REQUEST, ""));

    // The request has 12 tokens, which only the stretched context holds.
    let yarn = json!({"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 4});
    let fields = json!({"max_position_embeddings": 4, "rope_scaling": yarn});
    let ran = with_fields(Checkpoint::llama(), &fields);
    assert!(ran.code == Some(0), "a sound model was taken amiss: {ran:?}");
}

fn gguf_text(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

/// Runs the GGUF fixture with more metadata: each entry is a key, a type and a value's bytes.
fn with_metadata(entries: &[(&str, u32, &[u8])]) -> Ran {
    const COUNT: std::ops::Range<usize> = 16..24;
    const ALIGNMENT: usize = 32;
    let entry =
        |key, kind: u32, value: &[u8]| [&gguf_text(key), &kind.to_le_bytes()[..], value].concat();
    let mut added =
        Vec::from_iter(entries.iter().flat_map(|(key, kind, it)| entry(key, *kind, it)));
    // One more entry keeps the tensors aligned.
    let unfilled = added.len() + entry("filler", TEXT, &gguf_text("")).len();
    let filler = " ".repeat(unfilled.next_multiple_of(ALIGNMENT) - unfilled);
    added.extend(entry("filler", TEXT, &gguf_text(&filler)));
    with_edit(|file| {
        let count = u64::from_le_bytes(file[COUNT].try_into().unwrap()) + 1 + entries.len() as u64;
        file.splice(COUNT, count.to_le_bytes().into_iter().chain(added));
    })
}

fn with_edit(edit: impl FnOnce(&mut Vec<u8>)) -> Ran {
    let mut file = fs::read(root().join(GGUF)).unwrap();
    edit(&mut file);
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("model.gguf"), file).unwrap();
    generate(&folder.path().join("model.gguf"), REQUEST, "")
}

#[test]
fn a_gguf_file_is_refused_only_for_metadata_that_matters() {
    let plain = with_edit(|_| {}).exits(0).stdout;
    let widths = [(0, 1), (1, 1), (U16, 2), (3, 2), (10, 8), (11, 8), (12, 8)];
    let mut harmless = Vec::from(widths.map(|(kind, bytes)| ("note", kind, &[1; 8][..bytes])));
    harmless.extend([("split.count", U16, &[1, 0][..]), ("qwen3.expert_count", U32, &[0; 4])]);
    assert!(with_metadata(&harmless).stdout == plain, "a sound file was taken amiss");

    assert_refused(with_metadata(&[("split.count", U16, &[2, 0])]), "one of 2 parts");
    assert_refused(with_metadata(&[("qwen3.expert_count", U32, &[8, 0, 0, 0])]), "expert_count");
    let renamed = |from: &'static str, to: &'static str| {
        with_edit(|file| {
            let at = file.windows(from.len()).position(|it| it == from.as_bytes()).unwrap();
            file[at..at + to.len()].copy_from_slice(to.as_bytes());
        })
    };
    assert_refused(renamed("qwen3.context_length", "qwen4"), "`qwen3.context_length` is missing");
    assert_refused(with_edit(|file| file[8..16].fill(0x7f)), "tensors, and the limit is");
    assert_refused(with_edit(|file| file.truncate(file.len() - 40)), "cut off");
}

#[test]
fn a_top_p_outside_its_range_is_refused() {
    let model = Checkpoint::qwen35().save(Dtype::BF16, 1);
    for top_p in [0.0, 1.5] {
        let request = json!({"prompt_ids": [1], "max_tokens": 1, "temperature": 1, "top_p": top_p});
        assert_refused(generate(model.path(), &request.to_string(), ""), "`top_p` is");
    }
}
