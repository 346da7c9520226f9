//! A checkpoint's chat templates, wherever its version of transformers or llama.cpp put them.

use std::collections::BTreeMap;

use proofmark_protocol::input::DOCUMENT_BYTES;
use serde_json::{Map, Value};

use super::tokenizer_config::TokenizerConfig;
use super::{Checkpoint, Folder, Source, gguf};
use crate::Result;

/// A processor keeps its template here. The tokenizer's own overrides it.
const PROCESSOR_TEMPLATE: &str = "chat_template.json";
const TEMPLATE: &str = "chat_template.jinja";
const TOOL_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";

#[derive(Default)]
pub struct ChatFiles {
    pub template: Option<String>,
    /// A chat that has tools takes this one, if there is one.
    pub tool_template: Option<String>,
    /// This maps a name such as `bos_token` to its text.
    pub tokens: BTreeMap<String, String>,
}

impl Checkpoint {
    pub fn chat_files(&self) -> Result<ChatFiles> {
        if let Source::Gguf(_, metadata) = &self.source {
            return Ok(ChatFiles::in_gguf(metadata));
        }
        self.fetch_also(&[TEMPLATE, TOOL_TEMPLATE, PROCESSOR_TEMPLATE]);
        let mut folder = Folder::at(&self.info.folder);
        let config = TokenizerConfig::read(&mut folder, self.config.model_type)?;
        let tokens = config.named_tokens().map(|(name, token)| (name, token.content)).collect();
        let mut files = ChatFiles { tokens, ..ChatFiles::default() };
        if folder.has(PROCESSOR_TEMPLATE) {
            files.add(&folder.json(PROCESSOR_TEMPLATE)?);
        }
        files.add(&config.settings);
        if folder.has(TEMPLATE) {
            files.template = Some(folder.text(TEMPLATE, DOCUMENT_BYTES)?);
            files.tool_template = None;
        }
        if folder.has(TOOL_TEMPLATE) {
            files.tool_template = Some(folder.text(TOOL_TEMPLATE, DOCUMENT_BYTES)?);
        }
        Ok(files)
    }
}

impl ChatFiles {
    fn add(&mut self, settings: &Map<String, Value>) {
        let Some(templates) = settings.get("chat_template") else { return };
        let named = |name: &str| {
            let listed =
                templates.as_array().and_then(|all| all.iter().find(|it| it["name"] == name));
            listed.map_or(&templates[name], |it| &it["template"]).as_str()
        };
        let usual = templates.as_str().or(named("default"));
        self.template = usual.map(Into::into).or(self.template.take());
        self.tool_template = named("tool_use").map(Into::into);
    }

    fn in_gguf(metadata: &gguf::Metadata) -> Self {
        let token = |(name, kind): (&str, &str)| {
            let id = metadata.get(&format!("tokenizer.ggml.{kind}_token_id"))?.as_u64()?;
            let text = metadata.get("tokenizer.ggml.tokens")?[id as usize].as_str()?;
            Some((format!("{name}_token"), text.into()))
        };
        let text = |key: &str| metadata.get(key).and_then(Value::as_str).map(Into::into);
        let kinds = [("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding")];
        Self {
            template: text("tokenizer.chat_template"),
            tool_template: text("tokenizer.chat_template.tool_use"),
            tokens: kinds.into_iter().filter_map(token).collect(),
        }
    }
}
