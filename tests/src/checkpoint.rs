//! Small models, written out as safetensors files that tests can damage.

use std::collections::BTreeMap;
use std::fs;

use half::{bf16, f16};
use proofmark_protocol::Seeded;
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};
use tempfile::TempDir;

pub const SEEDED_LLAMA: &str = "specs/fixtures/models/llama-tiny";

pub struct Checkpoint {
    pub config: Value,
    pub tensors: BTreeMap<String, (Vec<usize>, Vec<f32>)>,
}

impl Checkpoint {
    pub fn llama() -> Self {
        let text =
            fs::read_to_string(crate::root().join(SEEDED_LLAMA).join("config.json")).unwrap();
        let mut config: Value = serde_json::from_str(&text).unwrap();
        let seed =
            config.as_object_mut().unwrap().remove("proofmark_seed").unwrap().as_u64().unwrap();
        let size = |name: &str| config[name].as_u64().unwrap() as usize;
        let (hidden, mlp, vocab) =
            (size("hidden_size"), size("intermediate_size"), size("vocab_size"));
        let [queries, keys] =
            ["num_attention_heads", "num_key_value_heads"].map(|n| size(n) * size("head_dim"));

        let mut tensors = BTreeMap::new();
        let mut add = |name: &str, shape: &[usize], spread: f64| {
            let name = format!("{name}.weight");
            let make = if shape.len() == 1 { Seeded::positive } else { Seeded::centred };
            let seeded = make(seed, &name, spread);
            let values = (0..shape.iter().product()).map(|index| seeded.value(index)).collect();
            tensors.insert(name, (shape.to_vec(), values));
        };
        add("model.embed_tokens", &[vocab, hidden], 0.02);
        add("lm_head", &[vocab, hidden], 0.02);
        add("model.norm", &[hidden], 2.5 / (0.02 * (hidden as f64).sqrt()));
        for layer in 0..size("num_hidden_layers") {
            for norm in ["input_layernorm", "post_attention_layernorm"] {
                add(&format!("model.layers.{layer}.{norm}"), &[hidden], 1.0);
            }
            for (part, rows, columns) in [
                ("self_attn.q", queries, hidden),
                ("self_attn.k", keys, hidden),
                ("self_attn.v", keys, hidden),
                ("self_attn.o", hidden, queries),
                ("mlp.gate", mlp, hidden),
                ("mlp.up", mlp, hidden),
                ("mlp.down", hidden, mlp),
            ] {
                add(
                    &format!("model.layers.{layer}.{part}_proj"),
                    &[rows, columns],
                    1.0 / (columns as f64).sqrt(),
                );
            }
        }
        Self { config, tensors }
    }

    /// A Qwen3.5 with one layer of each kind, as transformers saves a text model.
    pub fn qwen35() -> Self {
        let config = json!({
            "model_type": "qwen3_5_text", "num_hidden_layers": 2, "hidden_size": 32,
            "layer_types": ["linear_attention", "full_attention"], "intermediate_size": 32,
            "num_attention_heads": 1, "head_dim": 32, "linear_conv_kernel_dim": 4,
            "linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 32,
            "linear_value_head_dim": 16, "vocab_size": 32, "max_position_embeddings": 64,
            "rms_norm_eps": 1e-6, "tie_word_embeddings": true,
        });
        let groups: [(&[usize], &str); 8] = [
            (
                &[32, 32],
                "embed_tokens 0.linear_attn.in_proj_z 0.linear_attn.out_proj \
                0.mlp.gate_proj 0.mlp.up_proj 0.mlp.down_proj 1.mlp.gate_proj 1.mlp.up_proj \
                1.mlp.down_proj 1.self_attn.k_proj 1.self_attn.v_proj 1.self_attn.o_proj",
            ),
            (
                &[32],
                "norm 0.input_layernorm 0.post_attention_layernorm 1.input_layernorm \
                1.post_attention_layernorm 1.self_attn.q_norm 1.self_attn.k_norm",
            ),
            (&[64, 32], "1.self_attn.q_proj"),
            (&[96, 32], "0.linear_attn.in_proj_qkv"),
            (&[96, 1, 4], "0.linear_attn.conv1d"),
            (&[2, 32], "0.linear_attn.in_proj_a 0.linear_attn.in_proj_b"),
            (&[2], "0.linear_attn.A_log 0.linear_attn.dt_bias"),
            (&[16], "0.linear_attn.norm"),
        ];
        let mut tensors = BTreeMap::new();
        for (shape, parts) in groups {
            for part in parts.split(' ') {
                let layers = if part.contains('.') { "layers." } else { "" };
                let name =
                    format!("model.{layers}{part}{}", if shape == [2] { "" } else { ".weight" });
                let seeded = Seeded::centred(1, &name, 0.3);
                let values = (0..shape.iter().product()).map(|index| seeded.value(index)).collect();
                tensors.insert(name, (shape.to_vec(), values));
            }
        }
        Self { config, tensors }
    }

    pub fn save(&self, dtype: Dtype, shards: usize) -> TempDir {
        let folder = tempfile::tempdir().unwrap();
        let write = |name: &str, bytes: &[u8]| fs::write(folder.path().join(name), bytes).unwrap();
        write("config.json", self.config.to_string().as_bytes());
        let encode = |value: &f32| match dtype {
            Dtype::BF16 => bf16::from_f32(*value).to_le_bytes().to_vec(),
            Dtype::F16 => f16::from_f32(*value).to_le_bytes().to_vec(),
            _ => value.to_le_bytes().to_vec(),
        };
        let mut weight_map = BTreeMap::new();
        for shard in 0..shards {
            let file = if shards == 1 {
                "model.safetensors".into()
            } else {
                format!("model-{shard}.safetensors")
            };
            let own = || self.tensors.iter().skip(shard).step_by(shards);
            let data: Vec<Vec<u8>> =
                own().map(|(_, (_, values))| values.iter().flat_map(encode).collect()).collect();
            let views = own().zip(&data).map(|((name, (shape, _)), data)| {
                weight_map.insert(name, file.clone());
                (name, TensorView::new(dtype, shape.clone(), data).unwrap())
            });
            let serialized = safetensors::serialize(views, None).unwrap();
            write(&file, &serialized);
        }
        if shards > 1 {
            write(
                "model.safetensors.index.json",
                json!({ "weight_map": weight_map }).to_string().as_bytes(),
            );
        }
        folder
    }
}
