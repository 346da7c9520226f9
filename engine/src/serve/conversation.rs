//! A chat's messages and tools, from the form that clients send to the one that templates expect.

use serde::Deserialize;
use serde_json::{Value, json};

use super::error::Checked;
use super::fields::{Fields, take};
use super::tools::{Tool, ToolChoice};

pub struct Conversation {
    /// Only a message that has tool calls may have a null `content`.
    pub messages: Vec<Fields>,
    /// For the template. They hold the `tools`, just as they were given.
    pub variables: Fields,
    /// Those that the answer may call.
    pub tools: Vec<Tool>,
    pub tool_choice: ToolChoice,
    pub separates_reasoning: bool,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Typed<T> {
    Function { function: T },
}

#[derive(Deserialize)]
struct Named {
    name: String,
}

impl Conversation {
    pub fn take(fields: &mut Fields) -> Checked<Self> {
        let mut messages: Vec<Fields> = take(fields, "messages")?.unwrap_or_default();
        if messages.is_empty() {
            return Err("`messages` is missing or empty".into());
        }
        for (index, message) in messages.iter_mut().enumerate() {
            flatten(message).map_err(|why| format!("`messages[{index}]`: {why}"))?;
        }
        let mut variables = Fields::new();
        if let Some(effort) = take::<String>(fields, "reasoning_effort")? {
            variables.insert("enable_thinking".into(), (effort != "none").into());
            variables.insert("reasoning_effort".into(), effort.into());
        }
        variables.extend(take::<Fields>(fields, "chat_template_kwargs")?.unwrap_or_default());
        let given = fields.get("tools").filter(|tools| **tools != json!([]));
        variables.extend(given.map(|tools| ("tools".into(), tools.clone())));
        let (tools, tool_choice) = callable_tools(fields)?;
        let separates_reasoning = take(fields, "separate_reasoning")?.unwrap_or(true);
        Ok(Self { messages, variables, tools, tool_choice, separates_reasoning })
    }
}

fn callable_tools(fields: &mut Fields) -> Checked<(Vec<Tool>, ToolChoice)> {
    let typed: Vec<Typed<Tool>> = take(fields, "tools")?.unwrap_or_default();
    let mut tools = Vec::from_iter(typed.into_iter().map(|Typed::Function { function }| function));
    let may_be_several = take(fields, "parallel_tool_calls")?.unwrap_or(true);
    let mut choice = ToolChoice { is_forced: false, may_be_several };
    let given = fields.shift_remove("tool_choice").unwrap_or("auto".into());
    match (given.as_str(), Typed::deserialize(&given)) {
        (Some("auto"), _) => {}
        (Some("none"), _) => tools.clear(),
        (Some("required"), _) if tools.is_empty() => {
            return Err("`tool_choice` needs `tools`".into());
        }
        (Some("required"), _) => choice.is_forced = true,
        (_, Ok(Typed::Function { function: Named { name } })) => {
            tools.retain(|tool| tool.name == name);
            if tools.is_empty() {
                return Err(format!(
                    "`tool_choice` names `{name}`, which is not among the `tools`"
                ));
            }
            choice = ToolChoice { is_forced: true, may_be_several: false };
        }
        _ => return Err("`tool_choice` must be auto, none, required or a function".into()),
    }
    for (index, tool) in tools.iter().enumerate() {
        if tool.name.is_empty() {
            return Err("one of the `tools` has an empty `name`".into());
        } else if tools[..index].iter().any(|earlier| earlier.name == tool.name) {
            return Err(format!("two `tools` have the name `{}`", tool.name));
        }
    }
    Ok((tools, choice))
}

/// Templates expect a message's content to be one text, and a call's arguments to be an object.
fn flatten(message: &mut Fields) -> Result<(), &'static str> {
    message.retain(|name, value| !value.is_null() && (name != "tool_calls" || *value != json!([])));
    let role = message.get_mut("role").filter(|role| role.is_string()).ok_or("it has no `role`")?;
    if role == "developer" {
        *role = "system".into();
    }
    if let Some(calls) = message.get_mut("tool_calls") {
        let malformed = "`tool_calls` must list calls, each with a `function` that has a `name`";
        for call in calls.as_array_mut().ok_or(malformed)? {
            let function = call.get_mut("function").filter(|it| it["name"].is_string());
            let arguments = &mut function.ok_or(malformed)?["arguments"];
            // Arguments that a model got wrong stay the text that they are.
            let read = arguments.as_str().map(|text| if text.is_empty() { "{}" } else { text });
            if let Some(Ok(object)) =
                read.or(arguments.is_null().then_some("{}")).map(serde_json::from_str)
            {
                *arguments = Value::Object(object);
            }
        }
        if message.entry("content").or_insert(Value::Null).is_null() {
            return Ok(());
        }
    }
    if message["role"] == "user" && !message.contains_key("content") && message.len() > 1 {
        return Err("it has no `content`");
    }
    let content = message.entry("content").or_insert("".into());
    if let Some(parts) = content.as_array() {
        let texts =
            parts.iter().map(|part| part["text"].as_str().filter(|_| part["type"] == "text"));
        *content = texts.collect::<Option<Vec<_>>>().map(|texts| texts.join("\n")).into();
    }
    if content.is_string() { Ok(()) } else { Err("only text is implemented as `content`") }
}
