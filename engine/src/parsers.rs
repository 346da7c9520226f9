//! Each parser of the engine, as a function from bytes to whether it accepts them.

use crate::backend::gpu::compiler::Compiled;
use crate::backend::gpu::launch_plan::LaunchPlan;
use crate::backend::gpu::usage;
use crate::backend::host;
use crate::checkpoint::{Checkpoint, Config};
use crate::model::Model;
use crate::request::{InputProcessor, OutputOptions};
use crate::runner::footprint::DryRun;
use crate::serve::jinja::Jinja;
use crate::serve::{body, fields, responses};
use crate::settings::{Allowance, Dtype};

pub type Parser = (&'static str, fn(&[u8]) -> bool);

const CONFIG: &[u8] = br#"{"model_type": "llama", "num_hidden_layers": 1, "hidden_size": 16,
    "intermediate_size": 16, "num_attention_heads": 1, "vocab_size": 1, "rms_norm_eps": 0,
    "max_position_embeddings": 9, "tie_word_embeddings": true}"#;

pub const ALL: &[Parser] = &[
    ("config", |bytes| serde_json::from_slice(bytes).is_ok_and(|json| Config::parse(json).is_ok())),
    ("gguf", |bytes| {
        open(&[("it.gguf", bytes)], "it.gguf").is_some_and(|mut checkpoint| {
            let loads = Model::load(&mut DryRun::new(|_| Dtype::Bf16), &checkpoint, 1).is_ok();
            loads & checkpoint.chat_files().is_ok() & checkpoint.tokenizer(None).is_ok()
        })
    }),
    ("safetensors", |bytes| {
        open(&[("config.json", CONFIG), ("model.safetensors", bytes)], ".")
            .is_some_and(|checkpoint| checkpoint.gains("model.norm.weight", 16).is_ok())
    }),
    ("shard-index", |bytes| {
        let empty = b"\x02\0\0\0\0\0\0\0{}";
        let index = ("model.safetensors.index.json", bytes);
        open(&[("config.json", CONFIG), index, ("1.safetensors", empty)], ".").is_some()
    }),
    ("chat-template", |bytes| Jinja::compile(&String::from_utf8_lossy(bytes)).is_ok()),
    ("meminfo", |bytes| host::figure(&String::from_utf8_lossy(bytes), "MemAvailable:").is_some()),
    ("plan", |bytes| LaunchPlan::empty("sm_90").add(&String::from_utf8_lossy(bytes)).is_ok()),
    ("request", |bytes| {
        let processor =
            InputProcessor { tokenizer: None, vocab: 99, model_context: 99, context: 64 };
        serde_json::from_slice(bytes)
            .is_ok_and(|it| processor.accept(0, it, OutputOptions::default()).is_ok())
    }),
    ("completion-body", |bytes| fields::read(bytes).and_then(|it| body::parse(it, false)).is_ok()),
    ("chat-body", |bytes| fields::read(bytes).and_then(|it| body::parse(it, true)).is_ok()),
    ("response-body", |bytes| {
        fields::read(bytes)
            .and_then(responses::as_chat)
            .and_then(|it| body::parse(it, true))
            .is_ok()
    }),
    ("allowance", |bytes| String::from_utf8_lossy(bytes).parse::<Allowance>().is_ok()),
    ("compiler-report", |bytes| {
        let compiled = Compiled { code: bytes.into(), log: String::from_utf8_lossy(bytes).into() };
        usage::amd(String::new(), &compiled.code)
            .or(usage::nvidia(String::new(), &compiled))
            .is_some()
    }),
];

fn open(contents: &[(&str, &[u8])], model: &str) -> Option<Checkpoint> {
    let folder = tempfile::tempdir().unwrap();
    contents
        .iter()
        .for_each(|(name, bytes)| std::fs::write(folder.path().join(name), bytes).unwrap());
    Checkpoint::open(folder.path().join(model).to_str()?, "main").ok()
}
