//! Tool calls, in the formats in which models write them. `read` finds the calls in an answer, and
//! `lark` describes the answers that hold only right ones.

pub mod lark;
mod parameters;
mod read;

use serde::Deserialize;

use super::fields::Fields;

const TAGS: [&str; 2] = ["<tool_call>", "</tool_call>"];
const PYTHON_TAG: &str = "<|python_tag|>";
const GRANITE_TAG: &str = "<|tool_call|>";
/// A tokenizer may have any of these as a special token, which is otherwise left out of the text.
pub const MARKS: [&str; 4] = [TAGS[0], TAGS[1], PYTHON_TAG, GRANITE_TAG];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ToolFormat {
    /// `<tool_call>{"name": …, "arguments": …}</tool_call>`, as in Qwen2.5, Qwen3 and Granite 4.
    Qwen3,
    /// `<tool_call><function=…><parameter=…>…</parameter></function></tool_call>`
    Qwen35,
    /// The whole answer is `{"name": …, "parameters": …}`.
    Llama3,
    /// The whole answer is `<|tool_call|>[{"name": …, "arguments": …}]`, as in Granite 3.
    Granite,
}

impl ToolFormat {
    pub fn of_template(source: &str) -> Self {
        let has = |marks: &[&str]| marks.iter().all(|mark| source.contains(mark));
        if has(&["<function=", "<parameter="]) {
            Self::Qwen35
        } else if has(&[GRANITE_TAG]) {
            Self::Granite
        } else if has(&["<|start_header_id|>", "ipython"]) && !has(&TAGS[..1]) {
            Self::Llama3
        } else {
            Self::Qwen3
        }
    }

    /// Returns the texts with which calls begin. Small models leave out or misspell their family's tag.
    pub fn openers(self) -> &'static [&'static str] {
        match self {
            Self::Qwen3 | Self::Qwen35 => &TAGS[..1],
            Self::Llama3 => &[PYTHON_TAG, "{"],
            Self::Granite => &[GRANITE_TAG, TAGS[0], "["],
        }
    }

    /// Returns the tag with which a call may begin behind other text.
    pub fn tag_within_text(self) -> Option<&'static str> {
        matches!(self, Self::Qwen3 | Self::Qwen35).then_some(TAGS[0])
    }
}

#[derive(Deserialize)]
pub struct Tool {
    pub name: String,
    parameters: Option<Fields>,
    /// Whether even a call that is not forced must fit the parameters.
    strict: Option<bool>,
}

#[derive(Clone, Copy)]
pub struct ToolChoice {
    pub is_forced: bool,
    pub may_be_several: bool,
}

/// The tools that an answer may call. There is at least one.
pub struct Toolset {
    pub format: ToolFormat,
    pub tools: Vec<Tool>,
    pub choice: ToolChoice,
}

pub struct Call {
    pub id: String,
    pub name: String,
    /// The text of a JSON object.
    pub arguments: String,
}
