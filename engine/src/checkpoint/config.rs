//! `config.json`. A field that would change the arithmetic is either implemented or refused.

use proofmark_protocol::Shape;
use proofmark_protocol::op::Heads;
use serde::Deserialize;
use serde_json::{Value, json};

pub const MAX_HEAD_SIZE: usize = 256;
/// Far above any real model, and low enough that no size computation overflows.
const MAX_DIMENSION: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Family {
    Llama,
    Qwen3,
}

#[derive(Clone, Debug)]
pub struct Config {
    pub family: Family,
    pub shape: Shape,
    pub context: usize,
    pub epsilon: f32,
    pub theta: f32,
    pub tied: bool,
    pub stop_tokens: Vec<u32>,
    pub seed: Option<u64>,
}

#[derive(Deserialize)]
struct Fields {
    num_hidden_layers: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    vocab_size: usize,
    max_position_embeddings: usize,
    rms_norm_eps: f32,
    #[serde(default)]
    tie_word_embeddings: bool,
    proofmark_seed: Option<u64>,
}

impl Config {
    pub fn parse(json: Value) -> Result<Self, String> {
        let family = match json["model_type"].as_str() {
            Some("llama") => Family::Llama,
            Some("qwen3") => Family::Qwen3,
            _ => {
                let found = &json["model_type"];
                return Err(format!(
                    "unknown architecture {found}: `model_type` must be llama or qwen3"
                ));
            }
        };
        refuse_variants(&json)?;
        let fields = Fields::deserialize(&json).map_err(|error| error.to_string())?;
        let heads = fields.num_attention_heads;
        let head_size = fields.head_dim.unwrap_or(match family {
            Family::Llama => fields.hidden_size / heads.max(1),
            Family::Qwen3 => 128,
        });
        let shape = Shape {
            layers: fields.num_hidden_layers,
            hidden: fields.hidden_size,
            mlp: fields.intermediate_size,
            heads,
            kv_heads: fields.num_key_value_heads.unwrap_or(heads),
            head_size,
            vocab: fields.vocab_size,
        };
        check_shape(&shape)?;
        let theta = ["/rope_parameters/rope_theta", "/rope_scaling/rope_theta", "/rope_theta"]
            .iter()
            .find_map(|path| json.pointer(path).filter(|theta| !theta.is_null()))
            .map_or(Some(10_000.0), Value::as_f64)
            .filter(|theta| *theta > 0.0)
            .ok_or("`rope_theta` must be a positive number")?;
        let mut config = Self {
            family,
            shape,
            context: fields.max_position_embeddings,
            epsilon: fields.rms_norm_eps,
            theta: theta as f32,
            tied: fields.tie_word_embeddings,
            stop_tokens: Vec::new(),
            seed: fields.proofmark_seed,
        };
        config.add_stop_tokens(json);
        Ok(config)
    }

    /// Either config file may give `eos_token_id`, as a number or a list.
    pub fn add_stop_tokens(&mut self, json: Value) {
        let field = &json["eos_token_id"];
        let ids = field.as_array().map_or(std::slice::from_ref(field), Vec::as_slice);
        self.stop_tokens.extend(ids.iter().filter_map(|id| u32::try_from(id.as_u64()?).ok()));
    }

    pub fn heads(&self) -> Heads {
        Heads { query: self.shape.heads, kv: self.shape.kv_heads, size: self.shape.head_size }
    }
}

fn refuse_variants(json: &Value) -> Result<(), String> {
    let implemented = [
        ("hidden_act", json!("silu")),
        ("attention_bias", json!(false)),
        ("mlp_bias", json!(false)),
        ("use_sliding_window", json!(false)),
        ("partial_rotary_factor", json!(1.0)),
        ("quantization_config", Value::Null),
        ("rope_scaling/type", json!("default")),
        ("rope_scaling/rope_type", json!("default")),
        ("rope_parameters/rope_type", json!("default")),
        ("rope_parameters/partial_rotary_factor", json!(1.0)),
    ];
    for (path, only) in implemented {
        let Some(found) = json.pointer(&format!("/{path}")) else { continue };
        let same_number = found.is_number() && found.as_f64() == only.as_f64();
        if !found.is_null() && *found != only && !same_number {
            let name = path.replace('/', ".");
            return Err(format!("`{name}` is {found}, and this engine implements only {only}"));
        }
    }
    let mut layer_types = json["layer_types"].as_array().into_iter().flatten();
    match layer_types.find(|kind| *kind != "full_attention") {
        Some(kind) => Err(format!("`layer_types` has {kind}; only full attention is implemented")),
        None => Ok(()),
    }
}

fn check_shape(shape: &Shape) -> Result<(), String> {
    let dimensions = [
        ("num_hidden_layers", shape.layers, 1, 4096),
        ("hidden_size", shape.hidden, 16, MAX_DIMENSION),
        ("intermediate_size", shape.mlp, 16, MAX_DIMENSION),
        ("num_key_value_heads", shape.kv_heads, 1, 4096),
        ("num_attention_heads", shape.heads, shape.kv_heads, 4096),
        ("head_dim", shape.head_size, 16, MAX_HEAD_SIZE),
        ("vocab_size", shape.vocab, 1, MAX_DIMENSION),
    ];
    for (name, value, step, most) in dimensions {
        if value == 0 || value > most || !value.is_multiple_of(step) {
            return Err(format!(
                "`{name}` is {value}, and must be a positive multiple of {step}, at most {most}"
            ));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(extra: Value) -> Result<Config, String> {
        let mut config = json!({
            "model_type": "llama", "num_hidden_layers": 1, "hidden_size": 64,
            "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 9,
            "max_position_embeddings": 64, "rms_norm_eps": 1e-5,
        });
        config.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
        Config::parse(config)
    }

    #[test]
    fn both_spellings_of_the_rope_base_are_read() {
        assert_eq!(parse(json!({})).unwrap().theta, 10_000.0);
        assert_eq!(parse(json!({"rope_theta": 5e5})).unwrap().theta, 5e5);
        let nested = json!({"rope_parameters": {"rope_type": "default", "rope_theta": 1000000}});
        assert_eq!(parse(nested).unwrap().theta, 1e6);
    }

    #[test]
    fn stop_tokens_are_a_number_or_a_list() {
        assert_eq!(parse(json!({"eos_token_id": 2})).unwrap().stop_tokens, [2]);
        assert_eq!(parse(json!({"eos_token_id": [2, 5]})).unwrap().stop_tokens, [2, 5]);
    }

    #[test]
    fn what_is_not_implemented_is_refused_by_name() {
        for (extra, name) in [
            (json!({"model_type": "mamba"}), "mamba"),
            (json!({"attention_bias": true}), "attention_bias"),
            (json!({"rope_scaling": {"rope_type": "dynamic"}}), "rope_scaling.rope_type"),
            (json!({"quantization_config": {"bits": 4}}), "quantization_config"),
            (json!({"layer_types": ["sliding_attention"]}), "layer_types"),
            (json!({"num_key_value_heads": 0}), "num_key_value_heads"),
            (json!({"num_key_value_heads": 3}), "num_attention_heads"),
        ] {
            assert!(parse(extra).unwrap_err().contains(name), "{name}");
        }
    }
}
