//! The grammar of an answer, in llguidance's Lark: its thinking, and then its calls or its JSON.

use serde_json::json;

use super::parameters::{self, Spelling};
use super::{GRANITE_TAG, TAGS, Tool, ToolFormat, Toolset};
use crate::grammar::{self, literal};
use crate::serve::body::any_object;
use crate::serve::error::Checked;
use crate::serve::fields::Fields;
use crate::serve::message::{THINKING, Thinking};

#[derive(Default)]
struct Rules(Vec<String>);

impl Rules {
    /// Returns the name of a new rule. A lazy one ends at its first match.
    fn add(&mut self, is_lazy: bool, body: &str) -> String {
        let name = format!("rule_{}", self.0.len());
        self.0.push(format!("{name}{}: {body}", if is_lazy { "[lazy]" } else { "" }));
        name
    }

    fn json(&mut self, schema: Fields) -> Checked<String> {
        Ok(self.add(false, &grammar::json(schema)?))
    }

    fn starting_with(self, start: &str) -> String {
        format!("start: {start}\nTEXT: /(?s:.*)/\n{}\n", self.0.join("\n"))
    }
}

/// Returns nothing if the answer is free.
pub fn of_answer(
    thinking: Thinking,
    toolset: Option<&Toolset>,
    schema: Option<Fields>,
) -> Checked<Option<String>> {
    let mut rules = Rules::default();
    let answer = match (toolset, schema) {
        (Some(toolset), _) if toolset.choice.is_forced => toolset.calls(&mut rules)?,
        (Some(toolset), Some(schema)) => {
            format!("({} | {})", toolset.calls(&mut rules)?, rules.json(schema)?)
        }
        (None, Some(schema)) => rules.json(schema)?,
        (Some(toolset), None) if toolset.tools.iter().any(|tool| tool.strict == Some(true)) => {
            toolset.text_or_calls(thinking, &mut rules)?
        }
        (_, None) => return Ok(None),
    };
    let [open, close] = THINKING.map(literal);
    let gap = r"/\n{1,2}/?";
    let start = match thinking {
        Thinking::Never => answer,
        Thinking::Possible => {
            format!("({} {gap})? {answer}", rules.add(true, &format!("{open} TEXT {close}")))
        }
        Thinking::Begun => format!("{} {gap} {answer}", rules.add(true, &format!("TEXT {close}"))),
    };
    Ok(Some(rules.starting_with(&start)))
}

impl Toolset {
    fn calls(&self, rules: &mut Rules) -> Checked<String> {
        let call = self.call(rules)?;
        let more = |between: &str| match self.choice.may_be_several {
            true => format!("({} {call})*", literal(between)),
            false => String::new(),
        };
        let calls = match self.format {
            ToolFormat::Qwen3 | ToolFormat::Qwen35 => {
                format!("{} {call} {}", literal(TAGS[0]), more(&format!("\n{}", TAGS[0])))
            }
            // Its template takes only one call to a message.
            ToolFormat::Llama3 => call,
            ToolFormat::Granite => {
                format!(r#"{}? "[" {call} {} "]""#, literal(GRANITE_TAG), more(", "))
            }
        };
        Ok(rules.add(false, &calls))
    }

    fn text_or_calls(&self, thinking: Thinking, rules: &mut Rules) -> Checked<String> {
        if let Some(tag) = self.format.tag_within_text() {
            // A tag within the thinking opens no call.
            let unless_thinking = match thinking {
                Thinking::Possible => format!("& ~({} TEXT)", literal(THINKING[0])),
                _ => String::new(),
            };
            rules.0.push(format!("LEAD: (TEXT {}) {unless_thinking}", literal(tag)));
            let lead = rules.add(true, "LEAD");
            return Ok(format!("({lead} {})* TEXT", self.call(rules)?));
        }
        let openers =
            Vec::from_iter(self.format.openers().iter().map(|it| literal(it))).join(" | ");
        rules.0.push(format!(r"PROSE: TEXT & ~(/\s*/ ({openers}) TEXT)"));
        Ok(format!("(PROSE | {})", self.calls(rules)?))
    }

    /// Returns a rule for one call, without any tag that opens it.
    fn call(&self, rules: &mut Rules) -> Checked<String> {
        let each = self.tools.iter().map(|tool| {
            self.call_of(tool, rules).map_err(|why| format!("the tool `{}`: {why}", tool.name))
        });
        let each = each.collect::<Checked<Vec<_>>>()?;
        Ok(rules.add(false, &each.join(" | ")))
    }

    fn call_of(&self, tool: &Tool, rules: &mut Rules) -> Checked<String> {
        let is_held = self.choice.is_forced || tool.strict == Some(true);
        let schema = is_held.then(|| match tool.parameters.clone() {
            Some(parameters) => parameters.into_iter().chain(any_object()).collect(),
            None => any_object()
                .into_iter()
                .chain([("additionalProperties".into(), false.into())])
                .collect(),
        });
        let (before, key, after) = match self.format {
            ToolFormat::Qwen3 => ("\n", "arguments", "\n</tool_call>"),
            ToolFormat::Llama3 => ("", "parameters", ""),
            ToolFormat::Granite => ("", "arguments", ""),
            ToolFormat::Qwen35 if tool.name.contains('>') => {
                return Err("this model's format has no room for its name".into());
            }
            ToolFormat::Qwen35 => {
                let head = literal(&format!("\n<function={}>\n", tool.name));
                let tail = literal("</function>\n</tool_call>");
                return Ok(format!("{head} {} {tail}", parameter_list(schema.as_ref(), rules)?));
            }
        };
        let head = literal(&format!(r#"{before}{{"name": {}, "{key}": "#, json!(tool.name)));
        let arguments = rules.json(schema.unwrap_or_else(any_object))?;
        Ok(format!("{head} {arguments} {}", literal(&format!("}}{after}"))))
    }
}

fn parameter_list(schema: Option<&Fields>, rules: &mut Rules) -> Checked<String> {
    let text = rules.add(true, r"/\n((?s:.*)\n)?<\/parameter>/");
    let Some(schema) = schema else {
        return Ok(format!(r#"(/<parameter=[^>\n]+>/ {text} "\n")*"#));
    };
    let each = parameters::of(schema)?.into_iter().map(|parameter| {
        let value = match parameters::spelling(parameter.schema) {
            Spelling::Text => text.clone(),
            Spelling::OneOf(choices) => {
                let choices = choices.iter().map(|it| literal(&format!("\n{it}\n</parameter>")));
                format!("({})", Vec::from_iter(choices).join(" | "))
            }
            Spelling::Json => {
                format!(r#""\n" {} "\n</parameter>""#, rules.json(parameter.whole_schema)?)
            }
        };
        let head = literal(&format!("<parameter={}>", parameter.name));
        Ok(format!(r#"({head} {value} "\n"){}"#, if parameter.is_required { "" } else { "?" }))
    });
    Ok(each.collect::<Checked<Vec<_>>>()?.join(" "))
}
