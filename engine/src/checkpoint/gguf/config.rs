//! A GGUF file's metadata, as the `config.json` that it was converted from.

use serde_json::{Value, json};

use super::Metadata;
use super::header::Listed;
use crate::checkpoint::Config;
use crate::checkpoint::architecture::{ARCHITECTURES, Architecture, Experts};

/// A field of `config.json`, its key below the architecture's name, and whether all files have it.
const FIELDS: [(&str, &str, bool); 19] = [
    ("num_hidden_layers", "block_count", true),
    ("max_position_embeddings", "context_length", true),
    ("hidden_size", "embedding_length", true),
    ("intermediate_size", "feed_forward_length", false),
    ("num_experts", "expert_count", false),
    ("num_experts_per_tok", "expert_used_count", false),
    ("moe_intermediate_size", "expert_feed_forward_length", false),
    ("shared_expert_intermediate_size", "expert_shared_feed_forward_length", false),
    ("num_attention_heads", "attention.head_count", true),
    ("rms_norm_eps", "attention.layer_norm_rms_epsilon", true),
    ("num_key_value_heads", "attention.head_count_kv", false),
    ("rope_theta", "rope.freq_base", false),
    ("original_max_position_embeddings", "rope.scaling.original_context_length", false),
    ("full_attention_interval", "full_attention_interval", false),
    ("linear_conv_kernel_dim", "ssm.conv_kernel", false),
    ("linear_key_head_dim", "ssm.state_size", false),
    ("linear_num_key_heads", "ssm.group_count", false),
    ("linear_num_value_heads", "ssm.time_step_rank", false),
    ("layer_types", "attention.recurrent_layers", false),
];
/// A Granite's multipliers, likewise.
const MULTIPLIERS: [(&str, &str); 4] = [
    ("attention_multiplier", "attention.scale"),
    ("embedding_multiplier", "embedding_scale"),
    ("residual_multiplier", "residual_scale"),
    ("logits_scaling", "logit_scale"),
];
/// Keys that would change the arithmetic.
const REFUSED: [&str; 7] = [
    "expert_weights_scale",
    "expert_gating_func",
    "attention.sliding_window",
    "rope.scale_linear",
    "rope.scaling.attn_factor",
    "rope.scaling.yarn_ext_factor",
    "rope.scaling.yarn_log_multiplier",
];
/// The file names one end of text, and these models may have been trained to use another.
const ENDS: [&str; 4] = ["<|endoftext|>", "<|im_end|>", "<|end_of_text|>", "<|eot_id|>"];

pub fn architecture(metadata: &Metadata) -> Result<&'static Architecture, String> {
    let name = metadata.get("general.architecture").and_then(Value::as_str).unwrap_or_default();
    ARCHITECTURES.iter().find(|it| it.in_gguf == name).ok_or_else(|| {
        let mut known = Vec::from_iter(ARCHITECTURES.iter().map(|it| it.in_gguf));
        known.dedup();
        format!("its architecture is `{name}`, not {}", known.join(", "))
    })
}

/// `tensors` are those of every part.
pub fn read(metadata: &Metadata, tensors: &[&Listed]) -> Result<Config, String> {
    let Architecture { model_type, in_gguf: architecture, experts, .. } = *architecture(metadata)?;
    let own = |key: &str| metadata.get(&format!("{architecture}.{key}"));
    let count = |key: &str| own(key).and_then(Value::as_u64);
    let dense = experts.is_none().then_some("expert_count");
    let unscaled =
        MULTIPLIERS.map(|(_, key)| key).into_iter().filter(|_| experts != Some(Experts::Granite));
    if let Some(key) = REFUSED
        .into_iter()
        .chain(dense)
        .chain(unscaled)
        .find(|key| own(key).is_some_and(|value| value != 0))
    {
        return Err(format!(
            "it sets `{architecture}.{key}`, which this engine does not implement"
        ));
    }
    // JSON has null for a NaN, which would pass for a field that is absent.
    if let Some((key, _)) =
        metadata.iter().find(|(key, it)| key.starts_with(architecture) && it.is_null())
    {
        return Err(format!("`{key}` is not a finite number"));
    }
    let shape = |name: &str| tensors.iter().find(|it| it.name == name).map(|it| &it.shape);
    let vocab = shape("token_embd.weight").and_then(|shape| shape.first());
    let mut json = json!({
        "model_type": model_type,
        "vocab_size": vocab.ok_or("the tensor `token_embd.weight` is missing")?,
        "tie_word_embeddings": shape("output.weight").is_none(),
        // llama.cpp takes this of every Qwen3 with experts, and its converter does not record it.
        "norm_topk_prob": true,
        "eos_token_id": stop_tokens(metadata),
        "linear_value_head_dim": count("ssm.inner_size").zip(count("ssm.time_step_rank"))
            .and_then(|(all, heads)| all.checked_div(heads)),
        "rope_scaling": own("rope.scaling.type").filter(|kind| *kind != "none").map(|kind| json!({
            "type": kind,
            "factor": own("rope.scaling.factor"),
            "attention_factor": own("rope.scaling.yarn_attn_factor"),
            "beta_fast": own("rope.scaling.yarn_beta_fast"),
            "beta_slow": own("rope.scaling.yarn_beta_slow"),
        })),
    });
    for (field, key, required) in FIELDS {
        match own(key) {
            Some(value) => json[field] = value.clone(),
            None if required => return Err(format!("`{architecture}.{key}` is missing")),
            None => {}
        }
    }
    for (field, key) in MULTIPLIERS.into_iter().filter(|_| experts == Some(Experts::Granite)) {
        json[field] = own(key).cloned().unwrap_or_default();
    }
    if json.get("num_key_value_heads").is_none() {
        json["num_key_value_heads"] = Value::Null;
    }
    let usual_size = || count("embedding_length")?.checked_div(count("attention.head_count")?);
    let head_size = count("attention.key_length").or_else(usual_size);
    json["head_dim"] = head_size.into();
    if let Some((rotated, size)) = count("rope.dimension_count").zip(head_size) {
        json["partial_rotary_factor"] = (rotated as f64 / size as f64).into();
    }
    // Layers that predict further tokens come last, and plain decoding does not use them.
    let extra = count("nextn_predict_layers").unwrap_or(0);
    let layers = count("block_count").unwrap_or(0).saturating_sub(extra);
    json["num_hidden_layers"] = layers.into();
    if let Some(recurrent) = json["layer_types"].as_array() {
        let kind = |it: &Value| if it == true { "linear_attention" } else { "full_attention" };
        json["layer_types"] = recurrent.iter().take(layers as usize).map(kind).collect();
    }
    let mut config = Config::parse(json)?;
    let hybrid = config.shape.hybrid.iter_mut().map(|hybrid| &mut hybrid.delta);
    for heads in config.deltas.iter_mut().flatten().chain(hybrid) {
        heads.tiled = heads.value / heads.key > 1;
    }
    Ok(config)
}

fn stop_tokens(metadata: &Metadata) -> Vec<Value> {
    let named = ["eos", "eot", "eom"].map(|name| format!("tokenizer.ggml.{name}_token_id"));
    let tokens =
        metadata.get("tokenizer.ggml.tokens").and_then(Value::as_array).into_iter().flatten();
    let ends =
        tokens.zip(0..).filter(|(token, _)| token.as_str().is_some_and(|it| ENDS.contains(&it)));
    named
        .iter()
        .filter_map(|key| metadata.get(key).cloned())
        .chain(ends.map(|(_, id)| id.into()))
        .collect()
}
