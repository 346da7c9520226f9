//! Renders a chat template, in the Jinja that transformers sets up.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::Path;

use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, Error, ErrorKind};
use proofmark_protocol::{Problem, input};
use serde_json::{Map, Value};

use crate::Result;
use crate::checkpoint::{ChatFiles, Checkpoint};
use crate::request::InputProcessor;

const NAME: &str = "chat template";
/// Instructions for one rendering. A real template takes a few hundred for each message.
const FUEL: u64 = 50_000_000;

type Checked<T> = std::result::Result<T, String>;

pub struct Chat {
    /// The error says why this model cannot chat.
    template: Checked<Environment<'static>>,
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
        let ChatFiles { template, tokens } = checkpoint.chat_files()?;
        let template = match given {
            Some(path) => {
                let text = input::text(path, input::DOCUMENT_BYTES).map_err(|why| why.to_string());
                let bad = |why| Problem::bad_input(format!("{}: {why}", path.display()));
                Ok(text.and_then(|text| compile(&text)).map_err(bad)?)
            }
            None => (template.ok_or("the model has no chat template".into()))
                .and_then(|text| compile(&text))
                .map_err(|why| format!("{why}: start the server with --chat-template FILE"))
                .inspect_err(|why| eprintln!("warning: chats will be refused, since {why}")),
        };
        let end = processor.tokenizer.as_ref().zip(tokens.get("eos_token"));
        Ok(Self { template, end_of_turn: end.and_then(|(all, end)| all.token_to_id(end)), tokens })
    }

    pub fn render(
        &self,
        messages: Vec<Map<String, Value>>,
        variables: Map<String, Value>,
    ) -> Checked<String> {
        let mut context =
            Map::from_iter(self.tokens.clone().into_iter().map(|(name, text)| (name, text.into())));
        context.extend(["tools", "documents"].map(|name| (name.into(), Value::Null)));
        context.insert("add_generation_prompt".into(), true.into());
        context.extend(variables);
        context.insert("messages".into(), messages.into());
        let template = self.template.as_ref()?.get_template(NAME);
        (template.and_then(|template| template.render(Serde(context))))
            .map_err(|why| format!("the chat template refuses these messages: {why}"))
    }
}

pub fn compile(source: &str) -> Checked<Environment<'static>> {
    let failure = |why: String| Error::new(ErrorKind::InvalidOperation, why);
    let mut environment = Environment::new();
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_function("raise_exception", move |why: String| Err::<(), _>(failure(why)));
    environment.add_function("strftime_now", move |format: String| {
        let mut text = String::new();
        let written = write!(text, "{}", chrono::Utc::now().format(&format));
        written.map(|()| text).map_err(|_| failure(format!("`{format}` is no time format")))
    });
    let source = without_generation_blocks(&source.replace("\r\n", "\n"));
    let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
    let added = syntax.and_then(|syntax| {
        environment.set_syntax(syntax);
        environment.add_template_owned(NAME, source)
    });
    added.map(|()| environment).map_err(|why| format!("the chat template is unusable ({why})"))
}

/// They mark text for training, and render as their content.
fn without_generation_blocks(source: &str) -> String {
    let pieces = source.split_inclusive("%}").map(|piece| {
        let (text, tag) = piece.split_at(piece.rfind("{%").unwrap_or(piece.len()));
        let tag = match tag.trim_matches(|c: char| !c.is_alphanumeric()) {
            "generation" => tag.replace("generation", "if true"),
            "endgeneration" => tag.replace("generation", "if"),
            _ => tag.into(),
        };
        text.to_owned() + &tag
    });
    pieces.collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_the_tags_of_a_generation_block_change() {
        let source =
            "generation {%generation%} endgeneration {%- endgeneration -%}{% if generation %}";
        let plain = "generation {%if true%} endgeneration {%- endif -%}{% if generation %}";
        assert_eq!(super::without_generation_blocks(source), plain);
    }
}
