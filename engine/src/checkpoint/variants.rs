//! Fields of `config.json` that would change the arithmetic, and that this engine does not
//! implement.

use serde_json::{Value, json};

use super::architecture::{Architecture, Experts, Window};
use super::family::Family;

/// Relatives of Llama have these.
const ABSENT: [&str; 7] = [
    "quantization_config",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "clip_qkv",
    "scale_emb",
    "scale_depth",
    "no_rope_layers",
];

/// Only a Granite has these.
const MULTIPLIERS: [&str; 4] =
    ["attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling"];

/// Attention over a window is attention over everything, for a sequence that fits in the window.
pub fn narrow_context(json: &Value, window: Window, mut context: usize) -> usize {
    let sliding = match window {
        Window::Switched => None,
        Window::Given(usual) => json.get("sliding_window").map_or(usual, Value::as_u64),
    };
    for (name, window) in [
        ("sliding_window", sliding),
        ("attention_chunk_size", json["attention_chunk_size"].as_u64()),
    ] {
        if let Some(window) = window.filter(|it| (1..context as u64).contains(it)) {
            eprintln!("warning: `{name}` is not implemented, so the context ends at {window}");
            context = window as usize;
        }
    }
    context
}

pub fn refuse(json: &Value, architecture: &Architecture) -> Result<(), String> {
    let mut implemented = vec![
        ("hidden_act", json!("silu")),
        ("attention_bias", json!(architecture.has_biases)),
        ("mlp_bias", json!(false)),
        ("use_sliding_window", json!(false)),
        ("is_causal", json!(true)),
        ("rope_interleaved", json!(false)),
        ("proofmark_quantization", json!("q4_k_m")),
    ];
    implemented.extend(ABSENT.map(|name| (name, Value::Null)));
    if architecture.experts != Some(Experts::Granite) {
        implemented.extend(MULTIPLIERS.map(|name| (name, Value::Null)));
    }
    match architecture.family {
        Family::Qwen35 => implemented.push(("attn_output_gate", json!(true))),
        _ => implemented.extend(
            [
                "partial_rotary_factor",
                "rope_parameters/partial_rotary_factor",
                "rope_scaling/partial_rotary_factor",
            ]
            .map(|path| (path, json!(1.0))),
        ),
    }
    for (path, only) in implemented {
        let Some(found) = json.pointer(&format!("/{path}")) else { continue };
        let same_number = found.is_number() && found.as_f64() == only.as_f64();
        if !found.is_null() && *found != only && !same_number {
            let name = path.replace('/', ".");
            return Err(format!("`{name}` is {found}, and this engine implements only {only}"));
        }
    }
    Ok(())
}
