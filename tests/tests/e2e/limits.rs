//! Input that is too large or poisoned, and machines that are too small.

use std::fs::{self, File};
use std::path::Path;

use proofmark_tests::checkpoint::{Checkpoint, SEEDED_LLAMA};
use proofmark_tests::project::Project;
use proofmark_tests::{engine, root, run};
use safetensors::Dtype;

use crate::generate::generate;
use crate::toy::{SPEC, starter};

const REQUEST: &str = r#"{"prompt_ids": [0, 1, 2], "max_tokens": 2}"#;

/// It takes no room on the disk.
fn inflate(path: &Path) {
    File::create(path).unwrap().set_len(1 << 40).unwrap();
}

#[test]
fn a_checkpoint_past_a_limit_is_refused_unread() {
    let refused = |name: &str, damage: &dyn Fn(&Path), cause| {
        let model = Checkpoint::llama().save(Dtype::BF16, 1);
        damage(&model.path().join(name));
        generate(model.path(), REQUEST, "").exits(2).says(name).says(cause);
    };
    let holding = |bytes: Vec<u8>| move |path: &Path| fs::write(path, &bytes).unwrap();
    refused("config.json", &inflate, "over the limit of 64 MiB");
    refused("tokenizer.json", &inflate, "over the limit of 1024 MiB");
    refused("config.json", &holding(vec![b'['; 100_000]), "recursion limit");
    refused("config.json", &holding(vec![0xff, 0xfe, b'{', 0]), "line 1 is not UTF-8");
    refused("model.safetensors", &holding(vec![0x7f; 99]), "header too large");
    refused("model.safetensors", &holding(b"version https://git-lfs".into()), "git lfs pull");
    refused("model.safetensors", &|path| fs::remove_file(path).unwrap(), "or a GGUF file");
}

#[test]
fn an_endless_protocol_line_is_refused_by_both_sides() {
    let mut protocol = engine();
    protocol.args(["protocol", "--backend=cpu", "--model"]).arg(root().join(SEEDED_LLAMA));
    let said = protocol.stdin(File::open("/dev/zero").unwrap()).output().unwrap();
    assert!(String::from_utf8_lossy(&said.stderr).contains("a line is over the limit of 256 MiB"));
    let project = Project::workspace();
    project.wrap_engine("exec cat /dev/zero");
    project.proofmark("gate rope-yarn").exits(1).says("a line is over the limit of 256 MiB");
}

#[test]
fn a_spec_past_a_limit_is_refused() {
    let project = starter();
    project.edit(SPEC, "format = 1", &format!("format = {}", "[".repeat(100_000)));
    project.proofmark("gate").exits(2).says("recurs");
    inflate(&project.path(SPEC));
    project.proofmark("gate").exits(2).says("over the limit of 64 MiB");
}

#[test]
fn a_nan_weight_is_an_error_in_whichever_tensor_it_lies() {
    for name in Checkpoint::qwen35().tensors.keys() {
        // An FP8 cache saturates, and could hide an infinite value.
        let worst = if name.contains("v_proj") { f32::INFINITY } else { f32::NAN };
        for (poison, flags) in [(f32::NAN, ""), (worst, "--kv-dtype fp8")] {
            let mut checkpoint = Checkpoint::qwen35();
            checkpoint.tensors.get_mut(name).unwrap().1[0] = poison;
            let ran = generate(checkpoint.save(Dtype::BF16, 1).path(), REQUEST, flags);
            assert!(
                matches!(ran.code, Some(1 | 2)) && ran.stderr.contains("NaN"),
                "{poison} in {name} went unnoticed: {ran:?}"
            );
        }
    }
}

#[test]
fn too_little_memory_is_found_before_any_is_taken() {
    let refused = |from: &str, to: &str, flags, advice| {
        let config = fs::read_to_string(root().join(SEEDED_LLAMA).join("config.json")).unwrap();
        let (model, deep) = (tempfile::tempdir().unwrap(), "\"num_hidden_layers\": 4096");
        let config = config.replace("\"num_hidden_layers\": 2", deep).replace(from, to);
        fs::write(model.path().join("config.json"), config).unwrap();
        generate(model.path(), REQUEST, flags).exits(3).says("too little memory").says(advice);
    };
    refused("352", "1048576", "", "quantised");
    refused("352", "16", "--kv-tokens 16000000", "--kv-tokens");
}

#[test]
fn a_folder_that_cannot_be_written_is_named_and_nothing_is_left_half_done() {
    // A file in a folder's place stops even the superuser.
    let project = Project::empty();
    project.write("proofmark", "mine");
    project.proofmark("init").exits(2).says("cannot write ./proofmark/");
    assert!(project.read("proofmark") == "mine" && !project.path("proofmark.toml").exists());

    let project = starter();
    project.proofmark("gate").exits(0);
    let (evidence, receipt) = ("target/proofmark/evidence/starter.cpu", || {
        project.read("target/proofmark/evidence/starter.cpu/receipt.json")
    });
    let before = receipt();
    project
        .proofmark(&format!("report {evidence} --out {SPEC}/page.html"))
        .exits(2)
        .says("cannot write");
    assert_eq!(receipt(), before);

    let mut download = engine();
    download
        .env_clear()
        .env("HF_HOME", project.path(SPEC))
        .env("HF_ENDPOINT", crate::hub::serve(project.path(""), |_| {}));
    let revision = format!("--revision={}", "0".repeat(40));
    download.env("HF_TOKEN", "secret").args([
        "generate",
        "--backend=cpu",
        "--model=owner/tiny",
        "--prompt=x",
        &revision,
    ]);
    run(&mut download, "").exits(3).says("set HF_HOME");
}
