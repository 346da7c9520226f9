//! A model that answers every prompt with the same pieces of text, a token for each.

use std::fs;

use safetensors::Dtype;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::checkpoint::Checkpoint;
use crate::server::{END, byte_model, spell};

const FIRST_PIECE: usize = END as usize + 1;

/// No two pieces may be alike, and none a single byte. One of the form `<|…|>` is a special token.
pub fn scripted_model(template: &str, pieces: &[&str]) -> TempDir {
    let mut checkpoint = Checkpoint::llama();
    let hidden = checkpoint.config["hidden_size"].as_u64().unwrap() as usize;
    let vocab = FIRST_PIECE + pieces.len();
    checkpoint.config["vocab_size"] = vocab.into();
    checkpoint.config["max_position_embeddings"] = 4096.into();
    for (name, (shape, values)) in &mut checkpoint.tensors {
        values.fill(if shape.len() == 1 { 1.0 } else { 0.0 });
        if name.contains("embed_tokens") || name.contains("lm_head") {
            *shape = vec![vocab, hidden];
            *values = vec![0.0; vocab * hidden];
        }
    }
    // The layers add nothing. A token's embedding is its step of the script, and the head gives the next.
    let mut set = |name: &str, token: usize, step: usize, value: f32| {
        checkpoint.tensors.get_mut(name).unwrap().1[token * hidden + step] = value;
    };
    for token in 0..vocab {
        set("model.embed_tokens.weight", token, (token + 1).saturating_sub(FIRST_PIECE), 1.0);
    }
    for (step, token) in (FIRST_PIECE..vocab).chain([END as usize]).enumerate() {
        set("lm_head.weight", token, step, 8.0);
    }
    let model = checkpoint.save(Dtype::BF16, 1);

    let bytes = byte_model();
    let text = fs::read_to_string(bytes.path().join("tokenizer.json")).unwrap();
    let mut tokenizer: Value = serde_json::from_str(&text).unwrap();
    let mut specials = tokenizer["added_tokens"].as_array().unwrap().clone();
    for special in &specials {
        tokenizer["model"]["vocab"][special["content"].as_str().unwrap()] = special["id"].clone();
    }
    for (id, piece) in (FIRST_PIECE..).zip(pieces) {
        tokenizer["model"]["vocab"][String::from_iter(piece.bytes().map(spell))] = id.into();
        if piece.starts_with("<|") {
            let like = specials[0].clone();
            specials.push(crate::server::with(like, json!({ "id": id, "content": piece })));
        }
    }
    tokenizer["added_tokens"] = specials.into();
    let settings = json!({ "chat_template": template, "eos_token": "</s>" });
    fs::write(model.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
    fs::write(model.path().join("tokenizer_config.json"), settings.to_string()).unwrap();
    model
}
