//! GGUF files, as llama.cpp's converter and `llama-quantize` write them.

mod config;
mod header;
pub mod parts;
#[cfg(test)]
mod tests;
mod tokenizer;

use std::collections::HashMap;
use std::sync::Arc;

use memmap2::Mmap;

use self::header::{CUT_OFF, Listed};
use self::parts::Part;
pub use self::tokenizer::tokenizer;
use super::quant::{BlockType, TYPES};
use super::tensor::Stored;
use super::tensor_index::{Entry, TensorIndex};
use super::{Config, EMBEDDING, FINAL_NORM, Family, Folder, HEAD, Tensor};

pub type Metadata = serde_json::Map<String, serde_json::Value>;

/// Llama 3's RoPE scaling, as a divisor for each frequency.
const DIVISORS: &str = "rope_freqs.weight";
/// The tensors of a layer, with their names in transformers.
const PARTS: [(&str, &str); 33] = [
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
    ("attn_q.bias", "self_attn.q_proj.bias"),
    ("attn_k.bias", "self_attn.k_proj.bias"),
    ("attn_v.bias", "self_attn.v_proj.bias"),
    ("ffn_gate_inp.weight", "mlp.gate.weight"),
    ("ffn_gate_exps.weight", "mlp.experts.gate_proj"),
    ("ffn_up_exps.weight", "mlp.experts.up_proj"),
    ("ffn_gate_up_exps.weight", "mlp.experts.gate_up_proj"),
    ("ffn_down_exps.weight", "mlp.experts.down_proj"),
    ("ffn_gate_inp_shexp.weight", "mlp.shared_expert_gate.weight"),
    ("ffn_gate_shexp.weight", "mlp.shared_expert.gate_proj.weight"),
    ("ffn_up_shexp.weight", "mlp.shared_expert.up_proj.weight"),
    ("ffn_down_shexp.weight", "mlp.shared_expert.down_proj.weight"),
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

/// `name` is that of the file, or of any of its parts.
pub fn open(folder: &mut Folder, name: &str) -> crate::Result<(Config, TensorIndex, Metadata)> {
    let parts = parts::open(folder, name)?;
    index(parts).map_err(|why| folder.bad(name, why))
}

fn index(mut parts: Vec<Part>) -> Result<(Config, TensorIndex, Metadata), String> {
    let metadata = std::mem::take(&mut parts[0].header.metadata);
    let all = || {
        parts.iter().flat_map(|part| part.header.tensors.iter().map(move |listed| (part, listed)))
    };
    let architecture = config::architecture(&metadata)?;
    let mut config = config::read(&metadata, &Vec::from_iter(all().map(|(_, listed)| listed)))?;
    let mut tensors = TensorIndex { path: parts[0].path.clone(), entries: HashMap::new() };
    let predicts = metadata.keys().any(|key| key.ends_with(".nextn_predict_layers"));
    for (part, listed) in all() {
        let within =
            if parts.len() > 1 { format!(" of {}", part.path.display()) } else { String::new() };
        let bad = |why: String| format!("the tensor `{}`{within} {why}", listed.name);
        let Some(key) = translate(&listed.name, config.shape.layers).map_err(bad)? else {
            if predicts {
                continue;
            }
            return Err(bad("lies behind the last layer that `block_count` gives".into()));
        };
        let is_head_norm = key.contains("q_norm") || key.contains("k_norm");
        if config.family == Family::Llama && is_head_norm
            || key.ends_with("_proj.bias") && !config.has_biases
        {
            return Err(bad(format!("is not one that a {} has", architecture.in_gguf)));
        }
        let mut tensor = locate(&part.map, listed).map_err(bad)?;
        let is_rotated = key.contains("self_attn.q_proj") || key.contains("self_attn.k_proj");
        if is_rotated && architecture.is_interleaved_in_gguf() {
            tensor = tensor.interleaved(config.shape.head_size);
        }
        config.shape.quantized |= tensor.quant().is_some();
        let entry = Entry {
            file: part.path.clone(),
            name: listed.name.clone(),
            shape: listed.shape.clone(),
            tensor: Ok(tensor),
            wanted: false.into(),
        };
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
    Ok((config, tensors, metadata))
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
        _ => Stored::Quantized(name.and_then(BlockType::named).ok_or_else(|| {
            let name = name.map_or(listed.kind.to_string(), Into::into);
            let known = Vec::from_iter(TYPES.iter().map(|it| it.name)).join(", ");
            format!("has type {name}: use a file that has only F32, F16, BF16, {known}")
        })?),
    };
    let tensor = Tensor::mapped(map.clone(), listed.start, stored, &listed.shape);
    if tensor.quant().is_some_and(|quant| !tensor.columns.is_multiple_of(quant.block())) {
        return Err(format!("has rows of {}, which are not whole blocks", tensor.columns));
    }
    // No type takes less than two bits for a value, so this keeps the size from overflowing.
    let bytes = stored.row_bytes(tensor.columns.min(8 * map.len())).saturating_mul(tensor.rows);
    match listed.start.saturating_add(bytes) <= map.len() {
        true => Ok(tensor),
        false => Err(format!("does not fit: {CUT_OFF}")),
    }
}
