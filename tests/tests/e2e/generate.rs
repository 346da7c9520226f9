//! `proofmark-engine generate`.

use std::fs;
use std::path::Path;

use half::{bf16, f16};
use proofmark_tests::checkpoint::{Checkpoint, SEEDED_LLAMA};
use proofmark_tests::{Ran, engine, root, run};
use safetensors::Dtype;
use serde_json::{Value, json};

const TWO: &str =
    "{\"prompt_ids\": [5, 6, 7], \"max_tokens\": 40}\n{\"prompt_ids\": [9], \"max_tokens\": 3}\n";

pub fn generate(model: &Path, requests: &str, flags: &str) -> Ran {
    let mut engine = engine();
    engine.args(["generate", "--json", "--requests=/dev/stdin", "--model"]).arg(root().join(model));
    let backend = (!flags.contains("--backend")).then_some("--backend=cpu");
    run(engine.args(backend).args(flags.split_whitespace()), requests)
}

fn seeded(requests: &str, flags: &str) -> Ran {
    generate(Path::new(SEEDED_LLAMA), requests, flags)
}

#[test]
fn results_come_in_request_order_with_the_contracts_fields() {
    let lines = seeded(TWO, "--concurrency 2").exits(0).json_lines();
    let mut fields: Vec<&String> = lines[0].as_object().unwrap().keys().collect();
    fields.sort();
    assert_eq!(fields, ["finish_reason", "index", "logprobs", "output_ids", "prompt_ids", "text"]);
    for (index, (line, count)) in lines.iter().zip([40, 3]).enumerate() {
        assert_eq!((&line["index"], &line["finish_reason"]), (&json!(index), &json!("length")));
        assert_eq!(
            ["output_ids", "logprobs"].map(|f| line[f].as_array().unwrap().len()),
            [count; 2]
        );
    }
}

#[test]
fn single_sharded_and_f32_files_give_the_seeded_models_bits() {
    let expected = seeded(TWO, "").exits(0).stdout;
    for (dtype, shards) in [(Dtype::BF16, 1), (Dtype::BF16, 3), (Dtype::F32, 2)] {
        let model = Checkpoint::llama().save(dtype, shards);
        assert_eq!(generate(model.path(), TWO, "").exits(0).stdout, expected);
    }
}

#[test]
fn threads_do_not_change_a_bit() {
    assert_eq!(
        seeded(TWO, "--threads 1").exits(0).stdout,
        seeded(TWO, "--threads 3").exits(0).stdout
    );
}

#[test]
fn a_request_file_may_have_a_byte_order_mark_crlf_and_blank_lines() {
    let windows = format!("\u{feff}{}", TWO.trim().replace('\n', "\r\n\r\n"));
    assert_eq!(seeded(&windows, "").exits(0).stdout, seeded(TWO, "").exits(0).stdout);
}

#[test]
fn forcing_the_greedy_tokens_changes_nothing_and_others_are_less_likely() {
    let free = seeded(TWO, "").exits(0).json_lines().remove(0);
    let forced = |ids: &Value| {
        seeded(&json!({"prompt_ids": [5, 6, 7], "forced_ids": ids}).to_string(), "")
            .exits(0)
            .json_lines()
            .remove(0)
    };
    assert_eq!(forced(&free["output_ids"]), free);
    let other = forced(&json!([1, 2]));
    assert_eq!(other["output_ids"], json!([1, 2]));
    assert!(other["logprobs"][0].as_f64() < free["logprobs"][0].as_f64());
}

#[test]
fn a_forced_request_is_as_long_as_its_tokens() {
    let request = json!({"prompt_ids": [5], "forced_ids": vec![7; 200]});
    let lines = seeded(&request.to_string(), "").exits(0).json_lines();
    assert_eq!(lines[0]["output_ids"], request["forced_ids"]);
}

#[test]
fn a_request_gets_its_own_probes_beside_others_that_want_none() {
    let probed = json!({"prompt_ids": [9], "max_tokens": 3, "probe_ids": [[1], [2], [3]]});
    let probes = |requests: &str, index: usize| {
        seeded(requests, "--concurrency 4").exits(0).json_lines()[index]["probes"].clone()
    };
    let alone = probes(&probed.to_string(), 0);
    assert!(!alone.is_null());
    assert_eq!(probes(&format!("{TWO}{probed}\n"), 2), alone);
}

#[test]
fn wide_weights_keep_their_bits_at_f32_precision() {
    let logprobs = |checkpoint: &Checkpoint, dtype| {
        let model = checkpoint.save(dtype, 1);
        generate(model.path(), TWO, "--precision f32").json_lines().remove(0)["logprobs"].take()
    };
    let mut checkpoint = Checkpoint::llama();
    // The norms stay as they are, so any difference comes from the matrices.
    for (_, values) in checkpoint.tensors.values_mut().filter(|(shape, _)| shape.len() == 2) {
        values.iter_mut().for_each(|value| *value = f16::from_f32(*value * 1.001).to_f32());
    }
    let wide = logprobs(&checkpoint, Dtype::F32);
    assert_eq!(logprobs(&checkpoint, Dtype::F16), wide, "weights were misread");
    for (_, values) in checkpoint.tensors.values_mut() {
        values.iter_mut().for_each(|value| *value = bf16::from_f32(*value).to_f32());
    }
    assert_ne!(logprobs(&checkpoint, Dtype::F32), wide, "weights were misread");
}

#[test]
fn a_request_stops_where_its_end_tokens_say() {
    let free = seeded(TWO, "").exits(0).json_lines().remove(0)["output_ids"].take();
    let (end, never) = (&free[2], json!(1000));
    let plain = json!({"prompt_ids": [5, 6, 7], "max_tokens": 5});
    for (in_config, in_generation_config, request, flags, ending) in [
        (end, &never, &plain, "", ("stop", 3)),
        (&never, &json!([never, end]), &plain, "", ("stop", 3)),
        (end, end, &json!({"prompt_ids": [5, 6, 7], "max_tokens": 3}), "", ("stop", 3)),
        (end, end, &json!({"prompt_ids": [5, 6, 7], "max_tokens": 2}), "", ("length", 2)),
        (end, end, &json!({"prompt_ids": [5, 6, 7], "forced_ids": [end, 1]}), "", ("length", 2)),
        (end, end, &plain, "--ignore-eos", ("length", 5)),
    ] {
        let mut checkpoint = Checkpoint::llama();
        checkpoint.config["eos_token_id"] = in_config.clone();
        let model = checkpoint.save(Dtype::BF16, 1);
        fs::write(
            model.path().join("generation_config.json"),
            json!({"eos_token_id": in_generation_config}).to_string(),
        )
        .unwrap();
        let line =
            generate(model.path(), &request.to_string(), flags).exits(0).json_lines().remove(0);
        let found =
            (line["finish_reason"].as_str().unwrap(), line["output_ids"].as_array().unwrap().len());
        assert_eq!(found, ending, "a wrong ending for {request}");
    }
}

#[test]
fn text_goes_through_the_checkpoints_tokenizer() {
    let model = Checkpoint::llama().save(Dtype::BF16, 1);
    let start = json!({"id": 0, "content": "<s>", "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false});
    let template = json!([{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]);
    let tokenizer = json!({
        "added_tokens": [start],
        "truncation": {"max_length": 2, "strategy": "LongestFirst", "stride": 0},
        "pre_tokenizer": {"type": "Whitespace"},
        "post_processor": {
            "type": "TemplateProcessing", "single": template, "pair": template,
            "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}},
        },
        "model": {"type": "WordLevel", "unk_token": "red", "vocab": {"<s>": 0, "red": 1, "grün": 2, "blue": 3}},
    });
    fs::write(model.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
    let request = json!({"prompt": "blue grün red", "forced_ids": [2, 0, 3]}).to_string();
    let line = generate(model.path(), &request, "").exits(0).json_lines().remove(0);
    assert_eq!(
        (&line["prompt_ids"], &line["text"]),
        (&json!([0, 3, 2, 1]), &json!("grün blue")),
        "wrong text"
    );
}

#[test]
fn bad_requests_name_their_cause() {
    for (request, flags, code, cause) in [
        (json!({"prompt_ids": vec![1; 1020]}), "", 2, "model's context of 1024"),
        (json!({"prompt_ids": [1]}), "--kv-tokens 64", 2, "raise --kv-tokens"),
        (json!({"prompt_ids": [1001]}), "", 2, "outside the vocabulary"),
        (json!({"prompt_ids": []}), "", 2, "prompt is empty"),
        (json!({"prompt": "text"}), "", 2, "no tokenizer.json"),
        (json!({"prompt_ids": [1], "max_token": 1}), "", 2, ":1: unknown field `max_token`"),
        (json!({"prompt_ids": [1], "max_tokens": u64::MAX}), "", 2, "context"),
        (json!({"prompt_ids": [1]}), "--concurrency 3 --slots 2", 2, "--slots"),
        (json!({"prompt_ids": [1], "temperature": -0.5}), "", 2, "temperature -0.5"),
        (json!({"prompt_ids": [1], "temperature": 1, "top_p": 0}), "", 2, "`top_p` is 0"),
        (json!({"prompt_ids": [1], "top_p": 1.5}), "", 2, "`top_p` is 1.5"),
    ] {
        assert_eq!(seeded(&request.to_string(), flags).exits(code).says(cause).stdout, "");
    }
}

#[test]
fn bad_checkpoints_name_their_cause() {
    let refused = |edit: fn(&mut Checkpoint), damage: fn(&Path), cause| {
        let mut checkpoint = Checkpoint::llama();
        edit(&mut checkpoint);
        let model = checkpoint.save(Dtype::BF16, 2);
        damage(model.path());
        generate(model.path(), TWO, "").exits(2).says(cause);
    };
    refused(|c| c.config["model_type"] = json!("mamba"), |_| {}, "unknown architecture \"mamba\"");
    refused(
        |c| c.config["intermediate_size"] = json!(320),
        |_| {},
        "[352, 192], but config.json implies [320, 192]",
    );
    refused(|c| drop(c.tensors.remove("lm_head.weight")), |_| {}, "`lm_head.weight` is missing");
    refused(
        |_| {},
        |folder| fs::remove_file(folder.join("config.json")).unwrap(),
        "config.json: No such file",
    );
    refused(
        |_| {},
        |folder| fs::remove_file(folder.join("model-1.safetensors")).unwrap(),
        "model-1.safetensors",
    );
    let cut = |folder: &Path| {
        fs::File::options()
            .write(true)
            .open(folder.join("model-0.safetensors"))
            .unwrap()
            .set_len(9999)
            .unwrap();
    };
    refused(|_| {}, cut, "model-0.safetensors: not a whole safetensors file");
    generate(Path::new("no/such/folder"), TWO, "").exits(2).says("neither a folder nor a hub id");
}

#[test]
fn a_gpu_that_is_not_there_is_never_replaced_by_the_cpu() {
    for flags in
        ["--backend hip --device 999", "--backend cuda --device 999", "--backend auto --device 999"]
    {
        assert_eq!(seeded(TWO, flags).exits(3).stdout, "");
    }
    seeded(TWO, "--backend hip --precision f32").exits(2).says("--backend cpu");
    run(engine().args(["kernels", "--arch", "gfx950"]), "")
        .exits(2)
        .says("unknown architecture `gfx950`");
}
