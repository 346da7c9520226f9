//! GGUF files, as llama.cpp's converter and `llama-quantize` write them.

mod config;
mod header;
#[cfg(test)]
mod tests;
mod tokenizer;

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use memmap2::Mmap;
use proofmark_protocol::quant::Quant;

use self::header::{CUT_OFF, Header, Listed};
pub use self::tokenizer::tokenizer;
use super::tensor::Stored;
use super::tensor_index::{Entry, TensorIndex};
use super::{Config, EMBEDDING, FINAL_NORM, Family, HEAD, Tensor};

pub type Metadata = serde_json::Map<String, serde_json::Value>;

/// Llama 3's RoPE scaling, as a divisor for each frequency.
const DIVISORS: &str = "rope_freqs.weight";
/// The tensors of a layer, with their names in transformers.
const PARTS: [(&str, &str); 21] = [
    ("attn_norm.weight", "input_layernorm.weight"),
    ("ffn_norm.weight", "post_attention_layernorm.weight"),
    ("post_attention_norm.weight", "post_attention_layernorm.weight"),
    ("attn_q.weight", "self_attn.q_proj.weight"),
    ("attn_k.weight", "self_attn.k_proj.weight"),
    ("attn_v.weight", "self_attn.v_proj.weight"),
    ("attn_output.weight", "self_attn.o_proj.weight"),
    ("attn_q_norm.weight", "self_attn.q_norm.weight"),
    ("attn_k_norm.weight", "self_attn.k_norm.weight"),
    ("ffn_gate.weight", "mlp.gate_proj.weight"),
    ("ffn_up.weight", "mlp.up_proj.weight"),
    ("ffn_down.weight", "mlp.down_proj.weight"),
    ("attn_qkv.weight", "linear_attn.in_proj_qkv.weight"),
    ("attn_gate.weight", "linear_attn.in_proj_z.weight"),
    ("ssm_beta.weight", "linear_attn.in_proj_b.weight"),
    ("ssm_alpha.weight", "linear_attn.in_proj_a.weight"),
    ("ssm_conv1d.weight", "linear_attn.conv1d.weight"),
    ("ssm_dt.bias", "linear_attn.dt_bias"),
    ("ssm_a", "linear_attn.A_log"),
    ("ssm_norm.weight", "linear_attn.norm.weight"),
    ("ssm_out.weight", "linear_attn.out_proj.weight"),
];
/// Types are listed by their numbers in a file. A dash stands for one that is no longer in use.
const TYPE_NAMES: &str = "F32 F16 Q4_0 Q4_1 - - Q5_0 Q5_1 Q8_0 Q8_1 Q2_K Q3_K Q4_K Q5_K Q6_K Q8_K \
    IQ2_XXS IQ2_XS IQ3_XXS IQ1_S IQ4_NL IQ3_S IQ2_S IQ4_XS I8 I16 I32 I64 F64 IQ1_M BF16 - - - \
    TQ1_0 TQ2_0 - - - MXFP4 NVFP4 Q1_0 Q2_0";

pub fn open(map: Arc<Mmap>, path: &Path) -> Result<(Config, TensorIndex, Metadata), String> {
    let header = Header::read(&map)?;
    if header.metadata.get("split.count").and_then(|count| count.as_u64()) > Some(1) {
        return Err("it is one of several parts: join them with `llama-gguf-split --merge`".into());
    }
    let mut config = config::read(&header)?;
    let mut tensors = TensorIndex { path: path.into(), entries: HashMap::new() };
    let predicts = header.metadata.keys().any(|key| key.ends_with(".nextn_predict_layers"));
    for listed in header.tensors {
        let bad = |why: String| format!("the tensor `{}` {why}", listed.name);
        let Some(key) = translate(&listed.name, config.shape.layers).map_err(bad)? else {
            if predicts {
                continue;
            }
            return Err(bad("lies behind the last layer that `block_count` gives".into()));
        };
        if config.family == Family::Llama && (key.contains("q_norm") || key.contains("k_norm")) {
            return Err(bad("is not one that a llama has".into()));
        }
        let mut tensor = locate(&map, &listed).map_err(bad)?;
        if config.family == Family::Llama && (key.contains("q_proj") || key.contains("k_proj")) {
            tensor = tensor.interleaved(config.shape.head_size);
        }
        config.shape.quantized |= tensor.quant().is_some();
        let Listed { name, shape, .. } = listed;
        let entry =
            Entry { file: path.into(), name, shape, tensor: Ok(tensor), wanted: false.into() };
        if let Some(twin) = tensors.entries.insert(key, entry) {
            return Err(format!("it has the tensor `{}` twice", twin.name));
        }
    }
    if tensors.entries.contains_key(DIVISORS) {
        let frequencies = &mut config.rotary.frequencies;
        let divisors = tensors.tensor(DIVISORS, &[frequencies.len()]).map_err(|why| why.message)?;
        frequencies.iter_mut().zip(divisors.values()).for_each(|(it, divisor)| *it /= divisor);
        if !frequencies.iter().all(|it| it.is_finite() && *it > 0.0) {
            return Err(format!("the tensor `{DIVISORS}` must hold positive numbers"));
        }
    }
    Ok((config, tensors, header.metadata))
}

/// `None` for a tensor behind the last layer.
fn translate(name: &str, layers: usize) -> Result<Option<String>, String> {
    let unknown = || "is not one that this engine implements".to_owned();
    let key = match name {
        "token_embd.weight" => EMBEDDING,
        "output_norm.weight" => FINAL_NORM,
        "output.weight" => HEAD,
        DIVISORS => DIVISORS,
        _ => {
            let (layer, part) =
                name.strip_prefix("blk.").and_then(|it| it.split_once('.')).ok_or_else(unknown)?;
            if layer.parse::<usize>().map_err(|_| unknown())? >= layers {
                return Ok(None);
            }
            let (_, part) = PARTS.iter().find(|(own, _)| *own == part).ok_or_else(unknown)?;
            &format!("model.layers.{layer}.{part}")
        }
    };
    Ok(Some(key.into()))
}

fn locate(map: &Arc<Mmap>, listed: &Listed) -> Result<Tensor, String> {
    let name = TYPE_NAMES.split(' ').nth(listed.kind as usize).filter(|name| *name != "-");
    let stored = match name {
        Some("F32") => Stored::F32,
        Some("F16") => Stored::F16,
        Some("BF16") => Stored::Bf16,
        Some("Q8_0") => Stored::Quantized(Quant::Q8_0),
        Some("Q5_0") => Stored::Quantized(Quant::Q5_0),
        Some("Q4_K") => Stored::Quantized(Quant::Q4K),
        Some("Q5_K") => Stored::Quantized(Quant::Q5K),
        Some("Q6_K") => Stored::Quantized(Quant::Q6K),
        _ => {
            let name = name.map_or(listed.kind.to_string(), Into::into);
            return Err(format!(
                "has type {name}, not F32, F16, BF16, Q8_0, Q5_0, Q4_K, Q5_K or Q6_K: use a Q4_K_M, Q5_K_M, Q6_K or Q8_0 file"
            ));
        }
    };
    let tensor = Tensor::mapped(map.clone(), listed.start, stored, &listed.shape);
    if tensor.quant().is_some_and(|quant| !tensor.columns.is_multiple_of(quant.block())) {
        return Err(format!("has rows of {}, which are not whole blocks", tensor.columns));
    }
    // No type takes less than half a byte for a value, so this keeps the size from overflowing.
    let bytes = stored.row_bytes(tensor.columns.min(4 * map.len())).saturating_mul(tensor.rows);
    match listed.start.saturating_add(bytes) <= map.len() {
        true => Ok(tensor),
        false => Err(format!("does not fit: {CUT_OFF}")),
    }
}
