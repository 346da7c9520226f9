//! Qwen3.5 writes each argument apart: a plain string as it is, and any other value as JSON.

use serde::de::IgnoredAny;
use serde_json::{Value, json};

use crate::serve::error::Checked;
use crate::serve::fields::Fields;

const ANNOTATIONS: [&str; 5] = ["title", "description", "default", "examples", "$comment"];
/// These tie an object's properties to each other, so the properties cannot be written one by one.
const JOINT_KEYWORDS: &str = "$ref allOf anyOf oneOf not if const enum patternProperties propertyNames \
    minProperties maxProperties dependencies dependentRequired dependentSchemas unevaluatedProperties";
const DEFINITIONS: [&str; 2] = ["$defs", "definitions"];
/// A definition may refer to itself, and may do so in each of many choices.
const MOST_DEPTH: usize = 4;

pub enum Spelling<'a> {
    Text,
    OneOf(Vec<&'a str>),
    Json,
}

pub fn spelling(schema: &Value) -> Spelling<'_> {
    let names = schema.as_object().into_iter().flat_map(Fields::keys).map(String::as_str);
    let has_other =
        names.filter(|it| !ANNOTATIONS.contains(it)).any(|it| it != "type" && it != "enum");
    if has_other || schema["type"] != "string" {
        return Spelling::Json;
    }
    let Some(choices) = schema.get("enum") else { return Spelling::Text };
    let choices = choices.as_array().into_iter().flatten();
    let lines =
        choices.map(|it| it.as_str().filter(|it| !it.contains('\n') && !it.starts_with('<')));
    lines
        .collect::<Option<Vec<_>>>()
        .filter(|all| !all.is_empty())
        .map_or(Spelling::Json, Spelling::OneOf)
}

/// Returns the JSON of the argument that a model wrote as `text`. `whole` is the schema of them all.
pub fn value(text: &str, name: &str, whole: Option<&Fields>) -> String {
    let schema = schema_of(whole, name);
    // The template shows earlier calls as Python prints them.
    let written = match text.trim() {
        "True" => "true",
        "False" => "false",
        "None" => "null",
        other => other,
    };
    let kinds: &[&str] = match written.chars().next() {
        Some('"') => &["string"],
        Some('{') => &["object"],
        Some('[') => &["array"],
        Some('t' | 'f') => &["boolean"],
        Some('n') => &["null"],
        _ => &["number", "integer"],
    };
    let types = whole.and_then(|whole| types(schema, whole, MOST_DEPTH));
    let is_admitted =
        |types: Vec<&str>| !types.contains(&"string") || kinds.iter().any(|it| types.contains(it));
    let is_json = matches!(spelling(schema), Spelling::Json)
        && types.is_none_or(is_admitted)
        && serde_json::from_str::<IgnoredAny>(written).is_ok();
    if is_json { written.into() } else { json!(text).to_string() }
}

/// Returns the types that a schema admits, if it names them all.
fn types<'a>(schema: &'a Value, whole: &'a Fields, depth: usize) -> Option<Vec<&'a str>> {
    let depth = depth.checked_sub(1)?;
    let of_each = |schemas: &'a Value| {
        let each = schemas.as_array()?.iter().map(|it| types(it, whole, depth));
        Some(each.collect::<Option<Vec<_>>>()?.concat())
    };
    let of_keyword = |(keyword, value): (&String, &'a Value)| match (keyword.as_str(), value) {
        ("type", Value::String(name)) => Some(vec![name.as_str()]),
        ("type", Value::Array(names)) => names.iter().map(Value::as_str).collect(),
        ("const", _) => Some(vec![type_of(value)]),
        ("enum", Value::Array(values)) => Some(values.iter().map(type_of).collect()),
        ("anyOf" | "oneOf" | "allOf", _) => of_each(value),
        ("$ref", Value::String(path)) => {
            let (group, name) = path.strip_prefix("#/")?.split_once('/')?;
            types(whole.get(group)?.get(name)?, whole, depth)
        }
        _ => None,
    };
    schema.as_object()?.iter().find_map(of_keyword)
}

fn type_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

pub struct Parameter<'a> {
    pub name: &'a str,
    pub is_required: bool,
    pub schema: &'a Value,
    /// The same, with the definitions that it may refer to.
    pub whole_schema: Fields,
}

/// Splits the schema of a tool's arguments into one for each.
pub fn of(schema: &Fields) -> Checked<Vec<Parameter<'_>>> {
    if let Some(keyword) = JOINT_KEYWORDS.split_whitespace().find(|it| schema.contains_key(*it)) {
        return Err(format!(
            "this model's format has no room for `{keyword}` at the top of a schema"
        ));
    }
    let text = json!(schema).to_string();
    let mut targets = text.split(r#""$ref":""#).skip(1);
    if targets.any(|it| DEFINITIONS.iter().all(|name| !it.starts_with(&format!("#/{name}/")))) {
        return Err("in this model's format, a `$ref` must point into `$defs`".into());
    }
    let required = schema.get("required").and_then(Value::as_array).into_iter().flatten();
    let required = Vec::from_iter(required.filter_map(Value::as_str));
    let properties = schema.get("properties").and_then(Value::as_object).into_iter().flatten();
    let mut all = Vec::from_iter(properties.map(|(name, own)| (name.as_str(), own)));
    for name in &required {
        if all.iter().all(|(known, _)| known != name) {
            all.push((name, schema.get("additionalProperties").unwrap_or(&Value::Bool(true))));
        }
    }
    if let Some((name, _)) = all.iter().find(|(name, _)| name.contains('>')) {
        return Err(format!("this model's format has no room for the name `{name}`"));
    }
    let parameter = |(name, own)| {
        let definitions = DEFINITIONS.iter().filter_map(|it| schema.get_key_value(*it));
        let mut whole_schema = Fields::from_iter(definitions.map(|(k, v)| (k.clone(), v.clone())));
        whole_schema.insert("allOf".into(), json!([own]));
        Parameter { name, is_required: required.contains(&name), schema: own, whole_schema }
    };
    Ok(all.into_iter().map(parameter).collect())
}

/// Returns the schema of one argument.
fn schema_of<'a>(schema: Option<&'a Fields>, name: &str) -> &'a Value {
    let own = || {
        let named = schema?.get("properties").and_then(|all| all.get(name));
        named.or(schema?.get("additionalProperties"))
    };
    own().unwrap_or(&Value::Null)
}
