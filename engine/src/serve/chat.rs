//! Turns a conversation into a prompt, by the model's chat template.

use std::collections::BTreeMap;
use std::path::Path;

use proofmark_protocol::{Problem, input};
use serde_json::Value;

use super::conversation::Conversation;
use super::error::Checked;
use super::fields::Fields;
use super::jinja::Jinja;
use super::message::THINKING;
use super::tools::ToolFormat;
use crate::Result;
use crate::checkpoint::{ChatFiles, Checkpoint};
use crate::request::InputProcessor;

const ROLES: [&str; 4] = ["system", "user", "assistant", "tool"];

/// A template, and what its text shows of how the model answers.
pub struct Template {
    jinja: Jinja,
    pub tool_format: ToolFormat,
    pub takes_tools: bool,
    pub may_think: bool,
}

impl Template {
    fn new(source: &str) -> Checked<Self> {
        let jinja = Jinja::compile(source)?;
        Ok(Self {
            takes_tools: jinja.reads("tools"),
            jinja,
            tool_format: ToolFormat::of_template(source),
            may_think: THINKING.iter().any(|mark| source.contains(mark)),
        })
    }
}

pub struct Chat {
    /// The error says why this model cannot chat.
    template: Checked<Template>,
    tool_template: Option<Checked<Template>>,
    tokens: BTreeMap<String, String>,
    /// The tokenizer's end token, which the config may not list.
    pub end_of_turn: Option<u32>,
}

impl Chat {
    /// Only a template that was `given` has to be usable, since completions need none.
    pub fn open(
        checkpoint: &Checkpoint,
        given: Option<&Path>,
        processor: &InputProcessor,
    ) -> Result<Self> {
        let ChatFiles { template, tool_template, tokens } = checkpoint.chat_files()?;
        let template = match given {
            Some(path) => {
                let text = input::text(path, input::DOCUMENT_BYTES).map_err(|why| why.to_string());
                let bad = |why| Problem::bad_input(format!("{}: {why}", path.display()));
                Ok(text.and_then(|text| Template::new(&text)).map_err(bad)?)
            }
            None => (template.ok_or("the model has no chat template".into()))
                .and_then(|text| Template::new(&text))
                .map_err(|why| format!("{why}: start the server with --chat-template FILE"))
                .inspect_err(|why| eprintln!("warning: chats will be refused, since {why}")),
        };
        let tool_template = tool_template.filter(|_| given.is_none()).map(|it| Template::new(&it));
        let end = processor.tokenizer.as_ref().zip(tokens.get("eos_token"));
        let end_of_turn = end.and_then(|(all, end)| all.token_to_id(end));
        Ok(Self { template, tool_template, end_of_turn, tokens })
    }

    /// Returns the prompt, and the template that made it.
    pub fn render(&self, conversation: &Conversation) -> Checked<(String, &Template)> {
        let (prompt, template) = self.render_messages(conversation)?;
        // Some templates have roles of their own, and most skip one that they do not know.
        let is_skipped = |message: &Fields| {
            let content = message["content"].as_str().unwrap_or_default().trim();
            ROLES.iter().all(|role| message["role"] != *role) && !prompt.contains(content)
        };
        match conversation.messages.iter().position(is_skipped) {
            Some(index) => Err(format!(
                "`messages[{index}]`: the chat template has no use for the role {}: give one of {}",
                conversation.messages[index]["role"],
                ROLES.join(", ")
            )),
            None => Ok((prompt, template)),
        }
    }

    fn render_messages(&self, conversation: &Conversation) -> Checked<(String, &Template)> {
        let variables = conversation.variables.clone();
        let for_tools = self.tool_template.as_ref().filter(|_| variables.contains_key("tools"));
        let template = for_tools.unwrap_or(&self.template).as_ref()?;
        let mut context = Fields::from_iter(
            self.tokens.clone().into_iter().map(|(name, text)| (name, text.into())),
        );
        context.extend(["tools", "documents"].map(|name| (name.into(), Value::Null)));
        context.insert("add_generation_prompt".into(), true.into());
        context.extend(variables);
        let mut render = |messages: Vec<Fields>| {
            context.insert("messages".into(), messages.into());
            template.jinja.render(&context)
        };
        let mut messages = conversation.messages.clone();
        let as_given = render(messages.clone());
        if messages.iter().all(|message| message["content"].is_string()) {
            return Ok((as_given?, template));
        }
        // Some templates know a call by its null content. Others fail on that, or print it.
        let nulls = messages.iter_mut().map(|it| &mut it["content"]).filter(|it| it.is_null());
        nulls.for_each(|content| *content = "".into());
        let nones = |text: &str| text.matches("None").count();
        let text = match (as_given, render(messages)) {
            (Ok(as_given), Ok(as_blank)) if nones(&as_given) > nones(&as_blank) => as_blank,
            (as_given, as_blank) => as_given.or(as_blank)?,
        };
        Ok((text, template))
    }
}
