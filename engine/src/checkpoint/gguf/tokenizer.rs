//! The tokenizer in a GGUF file, rebuilt as a `tokenizer.json`.

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::{Value, json};
use tokenizers::Tokenizer;

use super::Metadata;
use crate::checkpoint::tokenizer_class::{self, MARKS, sentencepiece_decoder, words};

/// Token types.
const UNKNOWN: u8 = 2;
const CONTROL: u8 = 3;
const USER_DEFINED: u8 = 4;

struct Fields<'a>(&'a Metadata);

impl<'a> Fields<'a> {
    fn get<T: Deserialize<'a>>(&self, name: &str) -> Result<Option<T>, String> {
        let key = format!("tokenizer.ggml.{name}");
        self.0.get(&key).map(T::deserialize).transpose().map_err(|why| format!("`{key}`: {why}"))
    }

    fn require<T: Deserialize<'a>>(&self, name: &str) -> Result<T, String> {
        self.get(name)?.ok_or(format!("`tokenizer.ggml.{name}` is missing"))
    }
}

pub fn tokenizer(metadata: &Metadata) -> Result<Option<Tokenizer>, String> {
    let fields = Fields(metadata);
    let tokens: Vec<&str> = fields.get("tokens")?.unwrap_or_default();
    let ids: HashMap<&str, usize> = tokens.iter().copied().zip(0..).collect();
    let (mut json, usually_begins) = match fields.get("model")? {
        None | Some("none") => return Ok(None),
        Some("gpt2") => byte_level(&fields)?,
        Some("llama") => (sentencepiece(&fields, &tokens, &ids)?, true),
        Some(other) => return Err(format!("its tokenizer is `{other}`, not gpt2 or llama")),
    };
    json["model"]["vocab"] = json!(ids);
    let kinds: Vec<u8> = fields.get("token_type")?.unwrap_or_default();
    let added =
        tokens.iter().zip(kinds).filter(|(_, kind)| (UNKNOWN..=USER_DEFINED).contains(kind));
    json["added_tokens"] = added
        .map(|(token, kind)| {
            json!({
                "id": ids[token], "content": token, "special": kind <= CONTROL,
                "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
            })
        })
        .collect();
    json["post_processor"] = frame(&fields, &tokens, usually_begins)?;
    json.to_string().parse().map(Some).map_err(|why| format!("its tokenizer is unusable ({why})"))
}

/// Also returns whether such a tokenizer starts a text with a token of its own by default.
fn byte_level(fields: &Fields) -> Result<(Value, bool), String> {
    let bytes = tokenizer_class::byte_level(false, true);
    let name: &str = fields.require("pre")?;
    let is_llama = ["llama-bpe", "llama3", "llama-v3"].contains(&name);
    let splitting = match name {
        "gpt-2" => bytes.clone(),
        "smollm" | "refact" | "starcoder" => {
            let digits = json!({ "type": "Digits", "individual_digits": true });
            json!({ "type": "Sequence", "pretokenizers": [digits, bytes] })
        }
        "qwen2" | "deepseek-r1-qwen" => words("", "", false),
        "qwen35" => words(MARKS, "", false),
        _ if is_llama => words("", "{1,3}", false),
        _ => return Err(format!("its pre-tokenizer `{name}` is not one that this engine knows")),
    };
    let merges: Vec<&str> = fields.require("merges")?;
    let json = json!({
        "model": { "type": "BPE", "merges": merges, "ignore_merges": is_llama },
        "pre_tokenizer": splitting,
        "decoder": bytes,
    });
    Ok((json, is_llama))
}

/// SentencePiece joins the neighbours that make the best-scoring token, which is a list of merges.
fn sentencepiece(
    fields: &Fields,
    tokens: &[&str],
    ids: &HashMap<&str, usize>,
) -> Result<Value, String> {
    const LONGEST_PIECE: usize = 256;
    let mut ranked = Vec::from_iter(fields.require::<Vec<f32>>("scores")?.into_iter().zip(tokens));
    ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
    let cuts = ranked.iter().flat_map(|(_, token)| {
        token.char_indices().skip(1).take(LONGEST_PIECE).map(|(at, _)| token.split_at(at))
    });
    let merges = cuts.filter(|(left, right)| ids.contains_key(left) && ids.contains_key(right));
    let spaced = fields.get("add_space_prefix")?.unwrap_or(true);
    let spaces = json!({ "type": "Replace", "pattern": { "String": " " }, "content": "▁" });
    let prefix = spaced.then(|| json!({ "type": "Prepend", "prepend": "▁" }));
    Ok(json!({
        "model": { "type": "BPE", "merges": Vec::from_iter(merges), "byte_fallback": true },
        "normalizer": { "type": "Sequence", "normalizers": Vec::from_iter(prefix.into_iter().chain([spaces])) },
        "decoder": sentencepiece_decoder(spaced),
    }))
}

/// The tokens that go around a text.
fn frame(fields: &Fields, tokens: &[&str], usually_begins: bool) -> Result<Value, String> {
    let mut special = json!({});
    let mut mark = |name: &str, usual: bool| -> Result<Option<Value>, String> {
        if !fields.get(&format!("add_{name}_token"))?.unwrap_or(usual) {
            return Ok(None);
        }
        let id: usize = fields.require(&format!("{name}_token_id"))?;
        let token =
            tokens.get(id).ok_or(format!("its {name} token {id} is outside its vocabulary"))?;
        special[name] = json!({ "id": name, "ids": [id], "tokens": [token] });
        Ok(Some(json!({ "SpecialToken": { "id": name, "type_id": 0 } })))
    };
    let text = json!({ "Sequence": { "id": "A", "type_id": 0 } });
    let pieces = [mark("bos", usually_begins)?, Some(text), mark("eos", false)?];
    let pieces = Vec::from_iter(pieces.into_iter().flatten());
    Ok(
        json!({ "type": "TemplateProcessing", "single": pieces, "pair": pieces, "special_tokens": special }),
    )
}
