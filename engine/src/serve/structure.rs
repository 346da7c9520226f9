//! What an answer is made of: its thinking and calls, and the grammar that holds it to a schema.

use std::sync::{Arc, OnceLock};

use super::chat::Template;
use super::conversation::Conversation;
use super::error::Checked;
use super::fields::Fields;
use super::message::{MessageParser, THINKING, Thinking};
use super::text;
use super::tools::{self, Toolset, lark};
use crate::grammar::{Grammar, Grammars};
use crate::request::InputProcessor;

/// A special token whose text is a mark, and so cannot be left out of the answer.
pub type Mark = (u32, &'static str);

/// Each choice of a request has a copy.
#[derive(Clone, Default)]
pub struct Structure {
    pub parser: Option<MessageParser>,
    pub grammar: Option<Grammar>,
    /// Whether the answer must be whole to be of use, so that nothing else may end it.
    pub is_forced: bool,
    pub marks: Vec<Mark>,
}

pub struct Structures {
    processor: Arc<InputProcessor>,
    pub end_tokens: Vec<u32>,
    marks: Vec<Mark>,
    /// This takes a moment to build, which a server that sees no schema is spared.
    grammars: OnceLock<Checked<Grammars>>,
}

impl Structures {
    pub fn new(processor: Arc<InputProcessor>, end_tokens: Vec<u32>) -> Self {
        let special = |mark| {
            let tokenizer = processor.tokenizer.as_ref()?;
            Some((tokenizer.token_to_id(mark).filter(|id| !text::is_text(tokenizer, *id))?, mark))
        };
        let marks = THINKING.into_iter().chain(tools::MARKS).filter_map(special).collect();
        Self { processor, end_tokens, marks, grammars: OnceLock::new() }
    }

    pub fn of_completion(&self, schema: Option<Fields>) -> Checked<Structure> {
        self.constrained(Thinking::Never, None, schema)
    }

    pub fn of_chat(
        &self,
        conversation: Conversation,
        template: &Template,
        prompt: &str,
        schema: Option<Fields>,
    ) -> Checked<Structure> {
        let Conversation { tools, tool_choice: choice, separates_reasoning, .. } = conversation;
        let has_tools = !tools.is_empty();
        if has_tools && !choice.is_forced && !template.takes_tools {
            let advice = "start the server with a --chat-template that shows them to the model";
            return Err(format!("the chat template has no use for `tools`: {advice}"));
        }
        let toolset =
            has_tools.then(|| Arc::new(Toolset { format: template.tool_format, tools, choice }));
        let thinking = if separates_reasoning { Thinking::behind(prompt) } else { Thinking::Never };
        let parser =
            MessageParser::new(thinking, toolset.clone(), schema.is_some() && !choice.is_forced);
        let allowed = if template.may_think { thinking } else { Thinking::Never };
        let mut structure = self.constrained(allowed, toolset.as_deref(), schema)?;
        if has_tools {
            structure.marks = self.marks.clone();
        } else if structure.grammar.is_none() && thinking != Thinking::Never {
            structure.marks.extend(self.marks.iter().filter(|(_, text)| THINKING.contains(text)));
        }
        Ok(Structure { parser: Some(parser), ..structure })
    }

    fn constrained(
        &self,
        thinking: Thinking,
        toolset: Option<&Toolset>,
        schema: Option<Fields>,
    ) -> Checked<Structure> {
        let is_forced = schema.is_some() || toolset.is_some_and(|it| it.choice.is_forced);
        let subject = match (&schema, toolset) {
            (Some(_), None) => "`response_format`",
            (Some(_), Some(_)) => "`response_format` or of a tool",
            (None, _) => "a tool",
        };
        let Some(lark) = lark::of_answer(thinking, toolset, schema)? else {
            return Ok(Structure::default());
        };
        let grammars = self.grammars.get_or_init(|| self.build_grammars()).as_ref()?;
        let grammar =
            grammars.compile(lark).map_err(|why| format!("the schema of {subject}: {why}"))?;
        Ok(Structure { parser: None, grammar: Some(grammar), is_forced, marks: self.marks.clone() })
    }

    fn build_grammars(&self) -> Checked<Grammars> {
        let tokenizer = self.processor.tokenizer.as_ref().ok_or("a schema needs a tokenizer")?;
        let bytes = |id| match self.marks.iter().find(|mark| mark.0 == id) {
            Some((_, mark)) => Some(mark.as_bytes().to_vec()),
            None => text::bytes(tokenizer, id).filter(|_| text::is_text(tokenizer, id)),
        };
        Grammars::new((0..self.processor.vocab as u32).map(bytes), &self.end_tokens)
    }
}
