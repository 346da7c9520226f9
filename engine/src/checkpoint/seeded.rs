//! The tensors of a seeded model. `oracles/python/checkpoint.py` has the same recipe.

use proofmark_protocol::quant::Quant;
use proofmark_protocol::{Problem, Seeded};

use super::{Config, EMBEDDING, FINAL_NORM, Family, HEAD, Tensor};
use crate::Result;

/// The embeddings' deviation, and the logit deviation that the final norm aims for. With these a
/// model neither repeats itself nor hides a fault.
const EMBEDDING_DEVIATION: f64 = 0.02;
const LOGIT_DEVIATION: f64 = 2.5;
/// A Qwen3.5 turns a quarter of the dimensions in a quarter of its layers. Only with sharp
/// attention and quiet recurrent layers does a wrong position stand out from BF16's noise.
const HYBRID_QUERY_GAIN: f64 = 4.0;
const DELTA_GAIN: f64 = 0.25;
const TAP_DEVIATION: f64 = 2.0;
/// As in a trained model, the last expert that is chosen then has little weight.
const ROUTER_DEVIATION: f64 = 2.0;
const BIAS_DEVIATION: f64 = 0.5;

pub fn tensor(config: &Config, seed: u64, name: &str, shape: &[usize]) -> Result<Tensor> {
    let &[rows, columns] = shape else {
        return Ok(Tensor::seeded(vector(config, seed, name, shape[0]), None, 1, shape[0]));
    };
    let (deviation, quant) = match name {
        EMBEDDING | HEAD => (EMBEDDING_DEVIATION, Some(Quant::Q6K)),
        _ if name.contains("conv1d") => (TAP_DEVIATION, None),
        _ if name.ends_with("gate.weight") => (ROUTER_DEVIATION / (columns as f64).sqrt(), None),
        _ => (1.0 / (columns as f64).sqrt(), Some(q4_k_m(name, config.shape.layers))),
    };
    let quant = quant.filter(|_| config.shape.quantized);
    if quant.is_some_and(|quant| !columns.is_multiple_of(quant.block())) {
        let why = format!(
            "`proofmark_quantization` needs widths that are multiples of 256, not {columns}"
        );
        return Err(Problem::bad_input(why));
    }
    Ok(Tensor::seeded(Seeded::centred(seed, name, deviation), quant, rows, columns))
}

fn vector(config: &Config, seed: u64, name: &str, width: usize) -> Seeded {
    let positive = |mean| Seeded::positive(seed, name, mean);
    let hybrid = config.family == Family::Qwen35;
    let mean = match name {
        // States then last from under one token to over a hundred.
        _ if name.ends_with("A_log") => return Seeded { offset: -0.75, ..positive(6.0) },
        _ if name.contains("linear_attn") => return positive(DELTA_GAIN),
        _ if name.ends_with(".bias") => return Seeded::centred(seed, name, BIAS_DEVIATION),
        FINAL_NORM => LOGIT_DEVIATION / (EMBEDDING_DEVIATION * (width as f64).sqrt()),
        _ if hybrid && name.contains("q_norm") => HYBRID_QUERY_GAIN,
        _ => 1.0,
    };
    // Its norms add 1 to these.
    Seeded { offset: if hybrid { 2.0 - 2.0 / mean } else { 2.0 } as f32, ..positive(mean) }
}

/// The type that `llama-quantize` gives a layer's matrix.
fn q4_k_m(name: &str, layers: usize) -> Quant {
    let layer = name.split('.').find_map(|part| part.parse().ok()).unwrap_or(0);
    let favoured = !(layers / 8..7 * layers / 8).contains(&layer) || (layer - layers / 8) % 3 == 2;
    let sensitive = name.contains(".v_proj") || name.contains(".down_proj");
    if favoured && sensitive { Quant::Q6K } else { Quant::Q4K }
}
