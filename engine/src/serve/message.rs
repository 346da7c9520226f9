//! Parts a chat's answer into thinking, content and tool calls, as its text comes.
//!
//! Text that may begin a mark is held back, so a stream and a whole answer are parted alike. Calls
//! are read once the answer has ended.

use std::sync::Arc;

use super::tools::{Call, Toolset};

pub const THINKING: [&str; 2] = ["<think>", "</think>"];

#[derive(Clone, Copy, PartialEq)]
pub enum Thinking {
    Never,
    /// The answer may open it.
    Possible,
    /// The prompt has opened it.
    Begun,
}

impl Thinking {
    pub fn behind(prompt: &str) -> Self {
        match THINKING.map(|mark| prompt.trim_end().ends_with(mark)) {
            [true, _] => Self::Begun,
            [_, true] => Self::Never,
            _ => Self::Possible,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Opening,
    /// The white space behind a tag of the thinking is dropped.
    BeforeThinking,
    Thinking,
    AfterThinking,
    /// It is not yet known whether the rest is calls.
    Answering,
    Content,
    Calls,
}

#[derive(Default)]
pub struct Message {
    pub reasoning: String,
    pub content: String,
    pub calls: Vec<Call>,
}

#[derive(Clone)]
pub struct MessageParser {
    stage: Stage,
    held: String,
    toolset: Option<Arc<Toolset>>,
    /// With this tag, a call may begin within the content.
    tag: Option<&'static str>,
}

impl MessageParser {
    /// Content that `is_json` may hold any tag within its strings.
    pub fn new(thinking: Thinking, toolset: Option<Arc<Toolset>>, is_json: bool) -> Self {
        let stage = match thinking {
            Thinking::Never => Stage::Answering,
            Thinking::Possible => Stage::Opening,
            Thinking::Begun => Stage::BeforeThinking,
        };
        let tag = toolset.as_ref().filter(|_| !is_json).and_then(|it| it.format.tag_within_text());
        Self { stage, held: String::new(), toolset, tag }
    }

    pub fn is_thinking(&self) -> bool {
        matches!(self.stage, Stage::BeforeThinking | Stage::Thinking)
    }

    /// Returns what can be sent now.
    pub fn push(&mut self, text: &str, is_last: bool) -> Message {
        self.held += text;
        let mut message = Message::default();
        while let Some(stage) = self.advance(&mut message, is_last) {
            self.stage = stage;
        }
        message
    }

    /// Returns the next stage, or nothing if this one needs more text.
    fn advance(&mut self, message: &mut Message, is_last: bool) -> Option<Stage> {
        match self.stage {
            Stage::Opening if self.starts_with(&THINKING[..1], is_last)? => {
                self.skip(THINKING[0]);
                Some(Stage::BeforeThinking)
            }
            Stage::Opening => Some(Stage::Answering),
            Stage::BeforeThinking => self.skip("").then_some(Stage::Thinking),
            Stage::Thinking => {
                self.send_until(THINKING[1], &mut message.reasoning, is_last)?;
                self.skip(THINKING[1]);
                Some(Stage::AfterThinking)
            }
            Stage::AfterThinking => self.skip("").then_some(Stage::Answering),
            Stage::Answering => {
                let openers = self.toolset.as_ref().map_or(&[][..], |it| it.format.openers());
                Some(if self.starts_with(openers, is_last)? {
                    Stage::Calls
                } else {
                    Stage::Content
                })
            }
            Stage::Content => match self.tag {
                Some(tag) => {
                    self.send_until(tag, &mut message.content, is_last).map(|()| Stage::Calls)
                }
                None => {
                    message.content.extend(self.held.drain(..));
                    None
                }
            },
            Stage::Calls => {
                let (calls, text) = self.toolset.as_ref().filter(|_| is_last)?.read(&self.held);
                message.calls = calls;
                message.content += &text;
                None
            }
        }
    }

    /// Whether one of the marks follows any white space, once that is known.
    fn starts_with(&self, marks: &[&str], is_last: bool) -> Option<bool> {
        let text = self.held.trim_start();
        let has_begun = marks.iter().any(|mark| text.starts_with(mark));
        (has_begun || is_last || marks.iter().all(|mark| !mark.starts_with(text)))
            .then_some(has_begun)
    }

    /// Drops white space and then the mark, and says whether any text is left.
    fn skip(&mut self, mark: &str) -> bool {
        self.held.drain(..self.held.len() - self.held.trim_start().len() + mark.len());
        !self.held.is_empty()
    }

    /// Sends the text before the mark, but for its last white space. Returns something if the mark has come.
    fn send_until(&mut self, mark: &str, sent: &mut String, is_last: bool) -> Option<()> {
        let found = self.held.find(mark);
        let begun = (1..mark.len()).rev().find(|length| self.held.ends_with(&mark[..*length]));
        let end = match found {
            None if is_last => self.held.len(),
            _ => {
                self.held[..found.unwrap_or(self.held.len() - begun.unwrap_or(0))].trim_end().len()
            }
        };
        sent.extend(self.held.drain(..end));
        found.map(drop)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::serve::tools::{ToolChoice, ToolFormat};

    const CALL: &str = r#"{"name": "f", "arguments": {}}"#;
    const PIECES: [&str; 12] = [
        "<think>",
        "</think>",
        "<tool_call>",
        "</tool_call>",
        CALL,
        "\n",
        " ",
        "é",
        "<",
        "[",
        "]",
        "<t",
    ];

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn character_by_character_it_parts_as_it_does_whole(
            pieces in prop::collection::vec(prop::sample::select(&PIECES[..]), 0..9),
            format in prop::sample::select(&[ToolFormat::Qwen3, ToolFormat::Llama3, ToolFormat::Granite][..]),
            has_begun: bool,
        ) {
            let tools = vec![serde_json::from_str(r#"{"name": "f"}"#).unwrap()];
            let choice = ToolChoice { is_forced: false, may_be_several: true };
            let toolset = Arc::new(Toolset { format, tools, choice });
            let thinking = if has_begun { Thinking::Begun } else { Thinking::Possible };
            let mut parser = MessageParser::new(thinking, Some(toolset), false);
            let text = pieces.concat();
            let whole = parser.clone().push(&text, true);
            let mut parts = Vec::from_iter(text.chars().map(|it| parser.push(&it.to_string(), false)));
            parts.push(parser.push("", true));
            prop_assert_eq!(&String::from_iter(parts.iter().map(|it| &*it.reasoning)), &whole.reasoning);
            prop_assert_eq!(&String::from_iter(parts.iter().map(|it| &*it.content)), &whole.content);
            prop_assert_eq!(parts.last().unwrap().calls.len(), whole.calls.len());
            let is_plain = !has_begun && !text.trim_start().starts_with(THINKING[0]) && whole.calls.is_empty();
            prop_assert!(!is_plain || whole.content == text, "nothing is lost");
        }
    }
}
