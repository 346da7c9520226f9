//! A checkpoint's chat template, wherever its version of transformers or llama.cpp put it.

use std::collections::BTreeMap;

use proofmark_protocol::input::DOCUMENT_BYTES;
use serde_json::{Map, Value};

use super::{Checkpoint, Folder, Source, gguf, hub};
use crate::Result;

/// A later one overrides those before it.
const SETTINGS: [&str; 3] =
    ["special_tokens_map.json", "chat_template.json", "tokenizer_config.json"];
const TEMPLATE: &str = "chat_template.jinja";

#[derive(Default)]
pub struct ChatFiles {
    pub template: Option<String>,
    /// This maps a name such as `bos_token` to its text.
    pub tokens: BTreeMap<String, String>,
}

impl Checkpoint {
    pub fn chat_files(&self) -> Result<ChatFiles> {
        if let Source::Gguf(_, metadata) = &self.source {
            return Ok(ChatFiles::in_gguf(metadata));
        }
        if let Some((id, commit)) = self.hub_id.as_ref().zip(self.info.revision.as_ref()) {
            // A cache that was filled for `generate` may be all that there is.
            if let Err(why) = hub::fetch_also(id, commit, [TEMPLATE].iter().chain(&SETTINGS)) {
                eprintln!("warning: {why}");
            }
        }
        let mut folder = Folder::at(&self.info.folder);
        let mut files = ChatFiles::default();
        for name in SETTINGS {
            if folder.has(name) {
                files.add(&folder.json(name)?);
            }
        }
        if folder.has(TEMPLATE) {
            files.template = Some(folder.text(TEMPLATE, DOCUMENT_BYTES)?);
        }
        Ok(files)
    }
}

impl ChatFiles {
    fn add(&mut self, settings: &Map<String, Value>) {
        for (name, value) in settings {
            if name == "chat_template" {
                let mut named = value.as_array().into_iter().flatten();
                let usual =
                    named.find(|it| it["name"] == "default").map_or(value, |it| &it["template"]);
                self.template = usual.as_str().map(Into::into).or(self.template.take());
            } else if name.ends_with("_token")
                && let Some(text) = value.as_str().or(value["content"].as_str())
            {
                self.tokens.insert(name.clone(), text.into());
            }
        }
    }

    fn in_gguf(metadata: &gguf::Metadata) -> Self {
        let token = |kind: &str| {
            let id = metadata.get(&format!("tokenizer.ggml.{kind}_token_id"))?.as_u64()?;
            let text = metadata.get("tokenizer.ggml.tokens")?[id as usize].as_str()?;
            Some((format!("{kind}_token"), text.into()))
        };
        let template = metadata.get("tokenizer.chat_template").and_then(Value::as_str);
        let tokens = ["bos", "eos"].into_iter().filter_map(token).collect();
        Self { template: template.map(Into::into), tokens }
    }
}
