//! Draws the rotary embedding's fields of a config.

use serde_json::{Value, json};

use super::choices::{GGUF, HYBRID};
use super::draw::Draw;

pub fn add(draw: &Draw, config: &mut Value) {
    let bases: &[f64] = match draw.level("rope-base") {
        "usual" => &[1e4],
        _ => &[1e5, 1.3e5, 5e5, 1e6, 5e6, 1e7],
    };
    let mut plain = json!({ "rope_theta": draw.dice("rope-base").pick(bases) });
    if draw.has(HYBRID) {
        let shares: &[f64] =
            if draw.has(("rotated", "more")) { &[0.5, 0.75, 1.0] } else { &[0.25] };
        plain["partial_rotary_factor"] = draw.dice("rotated").pick(shares).into();
    }
    let (kind, mut section) = scaling(draw);
    if draw.has(("spelling", "current")) {
        section["rope_type"] = kind.into();
        merge(&mut section, plain.clone());
        // People add a scaling by hand under its older name, which then hides the newer section.
        if kind != "default" && draw.dice("added by hand").flip() {
            config["rope_scaling"] = std::mem::replace(&mut section, plain);
        }
        config["rope_parameters"] = section;
        return;
    }
    // Before version 5, transformers kept the base outside, and once called the kind `type`.
    merge(config, plain);
    if kind != "default" {
        section[draw.dice("spelling").pick(&["rope_type", "type"])] = kind.into();
        config["rope_scaling"] = section;
    } else if draw.has(("spelling", "older")) {
        config["rope_scaling"] = Value::Null;
    }
}

fn merge(target: &mut Value, fields: Value) {
    let Value::Object(fields) = fields else { unreachable!("fields come as an object") };
    fields.into_iter().for_each(|(name, value)| target[name] = value);
}

fn scaling(draw: &Draw) -> (&'static str, Value) {
    let mut dice = draw.dice("rope-scaling");
    // Scaling slows what turns little within the original context. So that a short request shows
    // it, that context is short too, unless the request is long.
    let originals: &[usize] = match draw.level("context") {
        "short" | "blocks" => &[32, 64, 100, 256],
        _ => &[128, 512, 2048, 8192],
    };
    let mut section = json!({
        "factor": dice.pick(&[2.0, 2.5, 4.0, 8.0, 16.0, 32.0, 40.0]),
        "original_max_position_embeddings": dice.pick(originals),
    });
    // In the longest published contexts, even the slowest pair turns, and a ramp meets its clamp.
    if draw.has(("context", "long")) && draw.dice("long original").flip() {
        section["original_max_position_embeddings"] = dice.pick(&[32_768, 131_072, 262_144]).into();
    }
    match draw.level("rope-scaling") {
        "none" => return ("default", json!({})),
        "llama3" => {
            section["low_freq_factor"] = dice.pick(&[1.0, 0.5, 2.0]).into();
            section["high_freq_factor"] = dice.pick(&[4.0, 3.0, 8.0]).into();
            return ("llama3", section);
        }
        "yarn" => return ("yarn", section),
        _ => {}
    }
    section["beta_fast"] = dice.pick(&[4.0, 8.0, 16.0, 64.0]).into();
    section["beta_slow"] = dice.pick(&[0.5, 2.0, 3.0]).into();
    // llama.cpp's converter drops the last three fields.
    if draw.has(GGUF) || dice.flip() {
        section["attention_factor"] = dice.pick(&[0.9, 1.1, 1.25]).into();
    } else {
        section["mscale"] = dice.pick(&[0.707, 1.0, 1.5]).into();
        section["mscale_all_dim"] = dice.pick(&[0.5, 0.8, 1.2]).into();
    }
    if !draw.has(GGUF) {
        section["truncate"] = dice.flip().into();
        // Without a factor, the two context lengths give it.
        if draw.has(("limits", "roomy")) && dice.flip() {
            section["factor"] = Value::Null;
        }
    }
    ("yarn", section)
}
