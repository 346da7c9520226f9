//! `config.json`. A field that would change the arithmetic is either implemented or refused.

use std::num::NonZeroUsize;

use proofmark_protocol::Shape;
use proofmark_protocol::op::{DeltaHeads, Heads, Hybrid};
use serde::Deserialize;
use serde_json::Value;

use super::architecture::{ARCHITECTURES, Architecture, Experts};
use super::family::Family;
use super::mixture::{Mixture, Multipliers};
use super::rotary::Rotary;
use super::variants;

pub const MAX_HEADS: usize = 4096;
pub const MAX_HEAD_SIZE: usize = 256;
/// This is far above any real model, and low enough that no size computation overflows.
pub const MAX_DIMENSION: usize = 1 << 20;

#[derive(Clone, Debug)]
pub struct Config {
    pub model_type: &'static str,
    pub family: Family,
    /// With experts, `mlp` is the width of the dense MLP or the shared expert, if there is one.
    pub shape: Shape,
    pub mixture: Option<Mixture>,
    pub multipliers: Multipliers,
    pub has_biases: bool,
    /// For each layer, its heads if it is a Gated DeltaNet and not attention.
    pub deltas: Vec<Option<DeltaHeads>>,
    pub context: usize,
    /// This is for the stream as the engine keeps it, which [`Multipliers`] describes.
    pub epsilon: f32,
    pub rotary: Rotary,
    pub tied: bool,
    pub stop_tokens: Vec<u32>,
    pub seed: Option<u64>,
}

#[derive(Deserialize)]
struct Fields {
    num_hidden_layers: usize,
    hidden_size: usize,
    intermediate_size: Option<usize>,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    vocab_size: usize,
    max_position_embeddings: usize,
    rms_norm_eps: f32,
    #[serde(default)]
    tie_word_embeddings: bool,
    layer_types: Option<Vec<String>>,
    full_attention_interval: Option<NonZeroUsize>,
    proofmark_seed: Option<u64>,
    proofmark_quantization: Option<String>,
}

#[derive(Deserialize)]
struct DeltaFields {
    linear_num_key_heads: usize,
    linear_num_value_heads: usize,
    linear_key_head_dim: usize,
    linear_value_head_dim: usize,
    linear_conv_kernel_dim: usize,
}

impl Config {
    pub fn parse(json: Value) -> Result<Self, String> {
        let found = &json["model_type"];
        if found == "qwen3_5" || found == "qwen3_5_moe" {
            return Self::parse_nested(json);
        }
        let architecture = ARCHITECTURES.iter().find(|it| found == it.model_type).ok_or_else(|| {
            let known = Vec::from_iter(ARCHITECTURES.iter().map(|it| it.model_type)).join(", ");
            format!("unknown architecture {found}: `model_type` must be one of {known}, qwen3_5 and qwen3_5_moe")
        })?;
        let Architecture { family, has_biases, experts, .. } = *architecture;
        variants::refuse(&json, architecture)?;
        let fields = fields::<Fields>(&json)?;
        let heads = fields.num_attention_heads;
        let layers = fields.num_hidden_layers;
        check_sizes([("num_hidden_layers", layers, 1, 4096)])?;
        let mixture = experts.map(|kind| Mixture::parse(&json, kind, layers)).transpose()?;
        let mixture = mixture.filter(|it| it.dense_layers.len() < layers);
        let without_dense = mixture.as_ref().filter(|it| it.dense_layers.is_empty());
        let mlp = without_dense
            .map(|it| it.shared_width.unwrap_or(it.width))
            .or(fields.intermediate_size);
        // Each head has a KV head if the field is null, or if the usual number cannot share them out.
        let usual_kv_heads = architecture.kv_heads.filter(|usual| {
            json.get("num_key_value_heads").is_none() && heads.is_multiple_of(*usual)
        });
        let usual_size = architecture.head_size.unwrap_or(fields.hidden_size / heads.max(1));
        let usual_share = if family == Family::Qwen35 { 0.25 } else { 1.0 };
        let mut shape = Shape {
            layers,
            hidden: fields.hidden_size,
            mlp: mlp.ok_or("missing field `intermediate_size`")?,
            heads,
            kv_heads: fields.num_key_value_heads.or(usual_kv_heads).unwrap_or(heads),
            head_size: fields.head_dim.unwrap_or(usual_size),
            vocab: fields.vocab_size,
            hybrid: None,
            quantized: fields.proofmark_quantization.is_some(),
        };
        check_shape(&shape)?;
        let rotary = Rotary::parse(&json, shape.head_size, usual_share)?;
        let delta = (family == Family::Qwen35).then(|| delta_heads(&json)).transpose()?;
        shape.hybrid = delta.map(|delta| Hybrid { delta, rotated: rotary.dimensions() });
        let multipliers = match experts {
            Some(Experts::Granite) => Multipliers::parse(&json, shape.head_size)?,
            _ => Multipliers::NONE,
        };
        let mut config = Self {
            model_type: architecture.model_type,
            family,
            shape,
            mixture,
            multipliers,
            has_biases,
            deltas: deltas(&fields, delta)?,
            context: variants::narrow_context(
                &json,
                architecture.window,
                fields.max_position_embeddings.max(rotary.reach),
            ),
            epsilon: fields.rms_norm_eps / multipliers.residual.powi(2),
            rotary,
            tied: fields.tie_word_embeddings,
            stop_tokens: Vec::new(),
            seed: fields.proofmark_seed,
        };
        if !(config.epsilon.is_finite() && config.epsilon >= 0.0) {
            return Err("`rms_norm_eps` must be a number from 0 up".into());
        }
        config.add_stop_tokens(&json).map(|()| config)
    }

    /// A published Qwen3.5 has its text model's config inside that of a model that also sees.
    fn parse_nested(mut json: Value) -> Result<Self, String> {
        let model_type = format!("{}_text", json["model_type"].as_str().unwrap_or_default());
        let architecture = ARCHITECTURES.iter().find(|it| it.model_type == model_type);
        variants::refuse(&json, architecture.expect("both have a text model"))?;
        let mut text = json["text_config"].take();
        let fields = text.as_object_mut().ok_or("`text_config` is missing")?;
        fields.insert("model_type".into(), model_type.into());
        let mut config = Self::parse(text)?;
        config.tied = json["tie_word_embeddings"].as_bool().unwrap_or(config.tied);
        config.add_stop_tokens(&json).map(|()| config)
    }

    /// Either config file may give `eos_token_id`, as a number or a list.
    pub fn add_stop_tokens(&mut self, json: &Value) -> Result<(), String> {
        let field = &json["eos_token_id"];
        let ids = field.as_array().map_or(std::slice::from_ref(field), Vec::as_slice);
        for id in ids.iter().filter(|id| !id.is_null()) {
            let id = id.as_i64().ok_or("`eos_token_id` must be a token id, or a list of them")?;
            // Some tools write -1 for none.
            self.stop_tokens.extend(u32::try_from(id));
        }
        Ok(())
    }

    pub fn heads(&self) -> Heads {
        Heads { query: self.shape.heads, kv: self.shape.kv_heads, size: self.shape.head_size }
    }
}

/// An error names its field.
pub(super) fn fields<'a, T: Deserialize<'a>>(json: &'a Value) -> Result<T, String> {
    serde_path_to_error::deserialize(json).map_err(|error| error.to_string())
}

fn delta_heads(json: &Value) -> Result<DeltaHeads, String> {
    let fields = fields::<DeltaFields>(json)?;
    let heads = DeltaHeads {
        key: fields.linear_num_key_heads,
        value: fields.linear_num_value_heads,
        key_size: fields.linear_key_head_dim,
        value_size: fields.linear_value_head_dim,
        taps: fields.linear_conv_kernel_dim,
        tiled: false,
    };
    check_sizes([
        ("linear_num_key_heads", heads.key, 1, MAX_HEADS),
        ("linear_num_value_heads", heads.value, heads.key, MAX_HEADS),
        ("linear_key_head_dim", heads.key_size, 32, MAX_HEAD_SIZE),
        ("linear_value_head_dim", heads.value_size, 16, MAX_HEAD_SIZE),
        ("linear_conv_kernel_dim", heads.taps, 2, 8),
    ])
    .map(|()| heads)
}

fn deltas(fields: &Fields, heads: Option<DeltaHeads>) -> Result<Vec<Option<DeltaHeads>>, String> {
    let layers = fields.num_hidden_layers;
    let Some(kinds) = &fields.layer_types else {
        let interval = fields.full_attention_interval.map_or(4, NonZeroUsize::get);
        return Ok((1..=layers).map(|layer| heads.filter(|_| layer % interval != 0)).collect());
    };
    if kinds.len() != layers {
        return Err(format!("`layer_types` has {} entries for {layers} layers", kinds.len()));
    }
    let delta = |kind: &String| match (kind.as_str(), heads) {
        ("full_attention", _) => Ok(None),
        ("linear_attention", Some(_)) => Ok(heads),
        _ => {
            Err(format!("`layer_types` has {kind}, which is not implemented for this architecture"))
        }
    };
    kinds.iter().map(delta).collect()
}

fn check_shape(shape: &Shape) -> Result<(), String> {
    check_sizes([
        ("hidden_size", shape.hidden, 16, MAX_DIMENSION),
        ("intermediate_size", shape.mlp, 16, MAX_DIMENSION),
        ("num_key_value_heads", shape.kv_heads, 1, MAX_HEADS),
        ("num_attention_heads", shape.heads, shape.kv_heads, MAX_HEADS),
        ("head_dim", shape.head_size, 16, MAX_HEAD_SIZE),
        ("vocab_size", shape.vocab, 1, MAX_DIMENSION),
    ])
}

pub(super) fn check_sizes<const N: usize>(
    sizes: [(&str, usize, usize, usize); N],
) -> Result<(), String> {
    for (name, value, step, most) in sizes {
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
    use serde_json::json;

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
        let nested = json!({"rope_parameters": {"rope_type": "default", "rope_theta": 1000000}});
        for (extra, theta) in [(json!({}), 1e4), (json!({"rope_theta": 5e5}), 5e5), (nested, 1e6)] {
            assert_eq!(parse(extra).unwrap().rotary, Rotary::plain(theta, 32));
        }
    }

    #[test]
    fn yarn_lengthens_the_context() {
        let yarn =
            json!({"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 64});
        assert_eq!(parse(json!({"rope_scaling": yarn})).unwrap().context, 256);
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
