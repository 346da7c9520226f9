//! Draws how `llama-quantize` is told to quantise a GGUF file.

use proofmark_protocol::Dice;
use serde::{Deserialize, Serialize};

use super::choices::{ALL_BLOCK_TYPES, HYBRID};
use super::draw::Draw;

/// The row length of llama.cpp's K-quants.
pub const K_BLOCK: usize = 256;
/// The types with such rows. The first three are the usual ones.
const K_TYPES: [&str; 8] = ["q4_k", "q5_k", "q6_k", "q2_k", "q3_k", "iq4_xs", "iq3_s", "iq3_xxs"];
/// The less usual types with blocks of 32.
const OTHER_TYPES: [&str; 5] = ["q4_0", "q4_1", "q5_1", "iq4_nl", "mxfp4"];
/// The engine joins neighbours among these into one matrix, unless their types differ.
const JOINED: [&str; 7] =
    ["attn_q.weight", "attn_k", "attn_v", "attn_qkv", "attn_gate", "ffn_gate", "ffn_up"];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Quantisation {
    mix: String,
    /// Each is a pattern of tensor names, `=` and a type. The first that matches counts.
    exceptions: Vec<String>,
}

impl Quantisation {
    pub fn of(draw: &Draw, layers: usize, hidden: usize) -> Option<Self> {
        let mut dice = draw.dice("quantisation");
        let mut exceptions = Vec::new();
        // transformers reads no Q5_0 in a Qwen3.5, and that is also the type to which Q4_K falls back.
        let (five_bits, four_bits) =
            if draw.has(HYBRID) { ("Q8_0", "Q6_K") } else { ("Q5_0", "Q4_K_M") };
        let has_all = draw.has(ALL_BLOCK_TYPES);
        let k_types = &K_TYPES[..if has_all { K_TYPES.len() } else { 3 }];
        let other_types = &OTHER_TYPES[..if has_all { OTHER_TYPES.len() } else { 0 }];
        let plain_types = ["q8_0", five_bits, "f16", "bf16"];
        let has_k_rows = hidden.is_multiple_of(K_BLOCK);
        let mix = if draw.has(("quantisation", "blocks-of-32")) {
            dice.pick(&["Q8_0", five_bits])
        } else if draw.has(("quantisation", "k-quants")) {
            // Only these rows are sure to be whole blocks. Elsewhere, Q5_K would fall back to Q5_1.
            let mut kinds = ["ffn_down"].to_vec();
            kinds.extend(has_k_rows.then(|| dice.pick(&["ffn_up", "attn_k"])));
            let mut types = k_types.iter().cycle().skip(dice.between(0, k_types.len() - 1));
            for layer in 0..layers {
                let rules = kinds.iter().zip(&mut types);
                exceptions.extend(rules.map(|(kind, it)| format!("blk.{layer}.{kind}={it}")));
            }
            dice.pick(&[four_bits, four_bits, "Q6_K"])
        } else {
            return None;
        };
        if draw.has(("type-changes", "by-tensor")) {
            let types = [&plain_types[..], other_types, if has_k_rows { k_types } else { &[] }];
            exceptions.extend(by_tensor(&mut dice, layers, &types.concat()));
        } else {
            let kind = dice.pick(&["attn_q.weight", "attn_v", "ffn_gate", "attn_output"]);
            exceptions.push(format!("{kind}={}", dice.pick(&plain_types).to_lowercase()));
            let kinds = ["attn_k", "attn_v", "ffn_up", "ffn_gate", "ffn_down"];
            for kind in kinds.into_iter().filter(|_| has_all) {
                exceptions.push(format!("{kind}={}", dice.pick(other_types)));
            }
        }
        Some(Self { mix: mix.into(), exceptions })
    }
}

/// The first of several layers keeps the mix's types, so that it says nothing of the others.
fn by_tensor(dice: &mut Dice, layers: usize, types: &[&str]) -> Vec<String> {
    let mut exceptions = Vec::new();
    for layer in usize::from(layers > 1)..layers {
        let mut shuffled = types.to_vec();
        shuffled.sort_by_cached_key(|_| dice.roll());
        let rules = JOINED.iter().zip(shuffled.iter().cycle());
        exceptions
            .extend(rules.map(|(kind, it)| format!("blk.{layer}.{kind}={it}").to_lowercase()));
    }
    exceptions
}
