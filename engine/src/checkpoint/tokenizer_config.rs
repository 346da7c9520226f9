//! What transformers adds to a tokenizer.json from the files beside it.

use std::collections::BTreeMap;

use proofmark_protocol::input::DOCUMENT_BYTES;
use serde::Deserialize;
use serde_json::{Map, Value};
use tokenizers::{AddedToken, Tokenizer};

use super::Folder;
use super::tokenizer_class::Class;
use crate::Result;

const CONFIG: &str = "tokenizer_config.json";
/// These two count only where the config has no `added_tokens_decoder`.
const SPECIAL_TOKENS: &str = "special_tokens_map.json";
const ADDED_TOKENS: &str = "added_tokens.json";
pub const FILES: [&str; 3] = [CONFIG, SPECIAL_TOKENS, ADDED_TOKENS];
/// New tokens get their ids in this order, and those with other names follow.
const USUAL_NAMES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

pub struct TokenizerConfig {
    pub settings: Map<String, Value>,
    /// By their ids.
    listed: BTreeMap<u32, AddedToken>,
    class: Option<Class>,
}

/// Reads a token that is given as its text, or with its flags.
fn token(given: &Value, is_special: bool) -> Option<AddedToken> {
    let flag = |name: &str| given[name].as_bool();
    let is_special = is_special || flag("special") == Some(true);
    let content = given.as_str().or(given["content"].as_str())?;
    let token = AddedToken::from(content, is_special)
        .normalized(flag("normalized").unwrap_or(!is_special))
        .single_word(flag("single_word") == Some(true));
    Some(token.lstrip(flag("lstrip") == Some(true)).rstrip(flag("rstrip") == Some(true)))
}

impl TokenizerConfig {
    pub fn read(folder: &mut Folder, model_type: &str) -> Result<Self> {
        let mut optional = |name| match folder.has(name) {
            true => {
                // Python writes a limit that is no limit so, which is not JSON.
                let text = folder.text(name, DOCUMENT_BYTES)?.replace("\": Infinity", "\": null");
                serde_json::from_str::<Map<String, Value>>(&text)
                    .map_err(|why| folder.bad(name, why))
            }
            false => Ok(Map::new()),
        };
        let mut settings = optional(CONFIG)?;
        let listed = match settings.shift_remove("added_tokens_decoder") {
            Some(listed) => BTreeMap::<u32, Value>::deserialize(listed)
                .map_err(|why| folder.bad(CONFIG, format!("`added_tokens_decoder`: {why}")))?,
            None => {
                settings.extend(optional(SPECIAL_TOKENS)?);
                let ids = optional(ADDED_TOKENS)?.into_iter();
                ids.filter_map(|(text, id)| Some((id.as_u64()? as u32, text.into()))).collect()
            }
        };
        let name = settings.get("tokenizer_class").and_then(Value::as_str);
        let class = Class::of(model_type, name);
        for (name, token) in class.iter().flat_map(|class| class.default_tokens()) {
            settings.entry(name).or_insert(token.into());
        }
        let mut config = Self { settings, listed: BTreeMap::new(), class };
        let specials = Vec::from_iter(config.special_tokens().map(|token| token.content));
        let named = Vec::from_iter(config.named_tokens().map(|(_, token)| token.content));
        for (id, given) in listed {
            // Only added_tokens.json gives a bare text, and has no flag of its own.
            let marked = if given.is_string() { &specials } else { &named };
            let is_marked = token(&given, false).is_some_and(|it| marked.contains(&it.content));
            config.listed.extend(token(&given, is_marked).map(|token| (id, token)));
        }
        Ok(config)
    }

    /// Returns the tokens that a chat template knows by a name, such as `bos_token`.
    pub fn named_tokens(&self) -> impl Iterator<Item = (String, AddedToken)> {
        let usual = USUAL_NAMES.iter().filter_map(|name| self.settings.get_key_value(*name));
        let is_other = |name: &str| name.ends_with("_token") && !USUAL_NAMES.contains(&name);
        let others = self.settings.iter().filter(move |(name, _)| is_other(name));
        let extra = self.settings.get("extra_special_tokens").and_then(Value::as_object);
        let all = usual.chain(others).chain(extra.into_iter().flatten());
        all.filter_map(|(name, given)| Some((name.clone(), token(given, true)?)))
    }

    fn special_tokens(&self) -> impl Iterator<Item = AddedToken> {
        let lists = ["extra_special_tokens", "additional_special_tokens"];
        let lists = lists.into_iter().filter_map(|name| self.settings.get(name)?.as_array());
        let named = self.named_tokens().map(|(_, token)| token);
        named.chain(lists.flatten().filter_map(|given| token(given, true)))
    }

    fn flag(&self, name: &str) -> Option<bool> {
        self.settings.get(name)?.as_bool()
    }

    pub fn apply(&self, tokenizer: &mut Tokenizer) {
        if let Some(class) = self.class {
            class.rebuild(tokenizer, self.flag("add_prefix_space"), self.flag("legacy"));
        }
        let own = tokenizer.get_added_tokens_decoder();
        let is_new = |token: &&AddedToken| own.values().all(|it| it != *token);
        let mut added = Vec::from_iter(self.listed.values().filter(is_new).cloned());
        for token in self.special_tokens() {
            if own.values().chain(&added).all(|known| known.content != token.content) {
                added.push(token);
            }
        }
        if !added.is_empty() {
            tokenizer.add_tokens(&added);
        }
        tokenizer.set_encode_special_tokens(self.flag("split_special_tokens") == Some(true));
    }
}
