//! The classes for which transformers keeps only the vocabulary of tokenizer.json, and builds the rest anew.

use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokenizers::normalizers::NFC;
use tokenizers::{DecoderWrapper, ModelWrapper, PreTokenizerWrapper, Tokenizer};

const END_OF_TEXT: &str = "<|endoftext|>";
/// Combining marks, which only Qwen3.5 counts as letters.
pub const MARKS: &str = r"\p{M}";

#[derive(Clone, Copy, PartialEq)]
pub enum Class {
    Llama,
    Gpt2,
    Qwen2,
    Qwen35,
}

impl Class {
    /// Picks as `AutoTokenizer` does, by the type of the model in the tokenizer's folder and the `name` in its config.
    pub fn of(model_type: &str, name: Option<&str>) -> Option<Self> {
        let is_qwen35 = model_type.starts_with("qwen3_5");
        match (model_type, name.map(|name| name.trim_end_matches("Fast"))) {
            ("qwen2", _) | ("qwen3" | "qwen3_moe", None) => Some(Self::Qwen2),
            ("mistral" | "granitemoe", _) => None,
            // The published files name Qwen2's class by mistake, which would cut words at their marks.
            // transformers 5.17 does so, and 5.27 no longer does.
            (_, None | Some("Qwen2Tokenizer")) if is_qwen35 => Some(Self::Qwen35),
            (_, Some("LlamaTokenizer")) => Some(Self::Llama),
            (_, Some("GPT2Tokenizer")) => Some(Self::Gpt2),
            (_, Some("Qwen2Tokenizer")) => Some(Self::Qwen2),
            (_, Some("Qwen3_5Tokenizer")) => Some(Self::Qwen35),
            _ => None,
        }
    }

    /// Returns the named tokens that it has where the config is silent.
    pub fn default_tokens(self) -> [(&'static str, &'static str); 3] {
        match self {
            Self::Llama => [("bos_token", "<s>"), ("eos_token", "</s>"), ("unk_token", "<unk>")],
            Self::Gpt2 => ["bos_token", "eos_token", "unk_token"].map(|name| (name, END_OF_TEXT)),
            _ => ["eos_token", "unk_token", "pad_token"].map(|name| (name, END_OF_TEXT)),
        }
    }

    /// A vocabulary that is not of the class's kind is left alone, since transformers would garble its text.
    pub fn rebuild(self, tokenizer: &mut Tokenizer, is_spaced: Option<bool>, legacy: Option<bool>) {
        let ModelWrapper::BPE(model) = tokenizer.get_model() else { return };
        if model.byte_fallback != (self == Self::Llama) {
            return;
        }
        if model.ignore_merges {
            let mut merging = model.clone();
            merging.ignore_merges = false;
            tokenizer.with_model(merging);
        }
        let is_spaced = is_spaced.unwrap_or(self == Self::Llama);
        let bytes = byte_level(is_spaced, true);
        let (splitting, decoder) = match self {
            Self::Llama => {
                let scheme = match legacy {
                    _ if !is_spaced => "never",
                    Some(true) => "always",
                    _ => "first",
                };
                let splitting = json!({
                    "type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false,
                });
                (splitting, sentencepiece_decoder(is_spaced))
            }
            Self::Gpt2 => (bytes.clone(), bytes),
            Self::Qwen2 => (words("", "", is_spaced), bytes),
            Self::Qwen35 => (words(MARKS, "", is_spaced), bytes),
        };
        tokenizer.with_normalizer(matches!(self, Self::Qwen2 | Self::Qwen35).then_some(NFC));
        tokenizer.with_pre_tokenizer(Some(part::<PreTokenizerWrapper>(&splitting)));
        tokenizer.with_decoder(Some(part::<DecoderWrapper>(&decoder)));
    }
}

/// Describes the step between text and bytes. With `splits`, it also cuts words as GPT-2 does.
pub fn byte_level(is_spaced: bool, splits: bool) -> Value {
    json!({ "type": "ByteLevel", "add_prefix_space": is_spaced, "trim_offsets": false, "use_regex": splits })
}

/// Describes the pre-tokenizer of Qwen and Llama 3. `marks` count as letters, and `digits` says how many go together.
pub fn words(marks: &str, digits: &str, is_spaced: bool) -> Value {
    let pattern = format!(
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[\p{{L}}{marks}]+|\p{{N}}{digits}| ?[^\s\p{{L}}{marks}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    );
    json!({ "type": "Sequence", "pretokenizers": [
        { "type": "Split", "pattern": { "Regex": pattern }, "behavior": "Isolated", "invert": false },
        byte_level(is_spaced, false),
    ] })
}

pub fn sentencepiece_decoder(is_spaced: bool) -> Value {
    json!({ "type": "Sequence", "decoders": [
        { "type": "Replace", "pattern": { "String": "▁" }, "content": " " },
        { "type": "ByteFallback" },
        { "type": "Fuse" },
        { "type": "Strip", "content": " ", "start": u8::from(is_spaced), "stop": 0 },
    ] })
}

fn part<T: DeserializeOwned>(description: &Value) -> T {
    serde_json::from_str(&description.to_string()).expect("it is a part of a tokenizer")
}
