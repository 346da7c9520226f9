//! Finds the calls in the end of an answer. What is no whole call of a given tool stays text.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use serde_json::{Deserializer, json};

use super::{Call, GRANITE_TAG, PYTHON_TAG, TAGS, Tool, ToolFormat, Toolset, parameters};
use crate::serve::answer::new_id;

/// The arguments keep their text, so that no number loses a digit.
#[derive(Deserialize)]
struct JsonCall {
    name: String,
    #[serde(alias = "parameters")]
    arguments: Option<Box<RawValue>>,
}

/// Reads the JSON at the start of a text, and returns the rest too.
fn leading<T: DeserializeOwned>(text: &str) -> Option<(T, &str)> {
    let mut values = Deserializer::from_str(text).into_iter();
    Some((values.next()?.ok()?, &text[values.byte_offset()..]))
}

fn after<'a>(text: &'a str, mark: &str) -> Option<&'a str> {
    text.trim_start().strip_prefix(mark)
}

fn call(tool: &Tool, arguments: String) -> Call {
    Call { id: new_id("call_"), name: tool.name.clone(), arguments }
}

impl Toolset {
    /// `text` starts with an opener, or with white space before one. Returns the other text too.
    pub fn read(&self, text: &str) -> (Vec<Call>, String) {
        let (mut calls, mut rest) = match self.format {
            ToolFormat::Qwen3 | ToolFormat::Qwen35 => self.tagged(text),
            ToolFormat::Llama3 => self.in_a_row(text),
            ToolFormat::Granite => self.listed(text).unwrap_or_default(),
        };
        if calls.is_empty() {
            rest = text.into();
        } else if rest.trim().is_empty() {
            rest.clear();
        }
        calls.truncate(if self.choice.may_be_several { usize::MAX } else { 1 });
        (calls, rest)
    }

    fn tool(&self, name: &str) -> Option<&Tool> {
        self.tools.iter().find(|tool| tool.name == name)
    }

    fn checked(&self, written: JsonCall) -> Option<Call> {
        let text = written.arguments.as_deref().map_or("{}", RawValue::get);
        // Some models write the object within a string.
        let text = serde_json::from_str(text).unwrap_or_else(|_| text.to_owned());
        let is_object = serde_json::from_str::<&RawValue>(&text).ok()?.get().starts_with('{');
        Some(call(self.tool(&written.name).filter(|_| is_object)?, text))
    }

    fn json_call<'a>(&self, text: &'a str) -> Option<(Call, &'a str)> {
        let (written, rest) = leading(text)?;
        Some((self.checked(written)?, rest))
    }

    fn function_call<'a>(&self, text: &'a str) -> Option<(Call, &'a str)> {
        let (name, mut rest) = after(text, "<function=")?.split_once('>')?;
        let tool = self.tool(name)?;
        let mut entries = Vec::new();
        while let Some(parameter) = after(rest, "<parameter=") {
            let (name, written) = parameter.split_once('>')?;
            let end = if written.starts_with('\n') { "\n</parameter>" } else { "</parameter>" };
            let (written, later) = written.split_once(end)?;
            let written = written.strip_prefix('\n').unwrap_or(written);
            let value = parameters::value(written, name, tool.parameters.as_ref());
            entries.push(format!("{}: {value}", json!(name)));
            rest = later;
        }
        Some((call(tool, format!("{{{}}}", entries.join(", "))), after(rest, "</function>")?))
    }

    fn tagged(&self, mut text: &str) -> (Vec<Call>, String) {
        let mut calls = Vec::new();
        let mut others = String::new();
        while let Some((before, inside)) = text.split_once(TAGS[0]) {
            let read = match self.format {
                ToolFormat::Qwen35 => self.function_call(inside),
                _ => self.json_call(inside),
            };
            // A model may end its turn without the last tag.
            let closed = read.and_then(|(call, rest)| {
                Some((call, after(rest, TAGS[1]).or(rest.trim().is_empty().then_some(""))?))
            });
            others += before;
            match closed {
                Some((call, rest)) => {
                    calls.push(call);
                    text = rest;
                }
                None => {
                    others += TAGS[0];
                    text = inside;
                }
            }
        }
        (calls, others + text)
    }

    fn in_a_row(&self, text: &str) -> (Vec<Call>, String) {
        let mut text = after(text, PYTHON_TAG).unwrap_or(text);
        let mut calls = Vec::new();
        while let Some((call, rest)) = self.json_call(text) {
            calls.push(call);
            text = after(rest, ";").unwrap_or(rest);
        }
        (calls, text.into())
    }

    fn listed(&self, text: &str) -> Option<(Vec<Call>, String)> {
        let list = after(text, GRANITE_TAG).or(after(text, TAGS[0])).unwrap_or(text);
        let (written, rest) = leading::<Vec<JsonCall>>(list)?;
        let calls = written.into_iter().map(|call| self.checked(call)).collect::<Option<_>>()?;
        Some((calls, after(rest, TAGS[1]).unwrap_or(rest).into()))
    }
}
