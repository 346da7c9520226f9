//! Writes a case as a spec and its workload files.

use std::collections::BTreeMap;
use std::fmt::Write;

use anyhow::Result;
use proofmark_protocol::Digest;
use serde_json::{Value, json};

use super::case::Case;
use super::claims::ORACLE;
use super::engine::Swept;
use crate::system::files;

/// Where a case's files lie, from the project's root. Its spec lies beside this folder.
#[derive(Clone)]
pub struct Folder(pub String);

impl Folder {
    pub fn spec(&self) -> String {
        format!("{}.md", self.0)
    }

    pub fn file(&self, name: &str) -> String {
        format!("{}/{name}", self.0)
    }

    pub fn workload(&self, name: &str) -> String {
        self.file(&format!("{name}.toml"))
    }

    pub fn model(&self, case: &Case) -> String {
        self.file(if case.model.storage == "gguf" { "model/model.gguf" } else { "model" })
    }
}

/// `model_files` are those that an engine reads.
pub fn spec(
    case: &Case,
    folder: &Folder,
    model_files: &BTreeMap<String, Digest>,
    engine: &Swept,
) -> Result<String> {
    let mut toml = format!("format = {}\n", files::FORMAT);
    let mut table =
        |header: &str, value: &Value| anyhow::Ok(write!(toml, "\n{header}\n{}", lines(value)?)?);
    table("[scope]", &json!({ "backends": case.claims.backends }))?;
    table("[model]", &json!({ "path": folder.model(case) }))?;
    table("[model.sha256]", &json!(model_files))?;
    table("[settings]", &case.claims.settings)?;
    let workloads = case.workloads.keys().map(|name| (name, folder.workload(name)));
    table("[workloads]", &json!(BTreeMap::from_iter(workloads)))?;
    table("[oracles]", &json!({ ORACLE: { "pin": folder.file("pin"), "workload": "pinned" } }))?;
    let mut runs = case.claims.runs.clone();
    if let Some((name, declaration)) = engine.declaration() {
        table("[comparators]", &json!({ name: declaration }))?;
        runs.values_mut().for_each(|run| run["engine"] = name.into());
    }
    table("[runs]", &json!(runs))?;
    for claim in &case.claims.claims {
        let mut claim = claim.clone();
        let (key, faults) = engine.faults(claim["check"]["rule"].as_str().unwrap_or_default());
        claim[key] = faults.into();
        table("[[claim]]", &claim)?;
    }
    let choices = String::from_iter(case.choices.iter().map(|choice| format!("\n- {choice}")));
    Ok(format!(
        "# A generated case\n\n`proofmark sweep` drew this case. It makes the simplest choices, apart from any that are listed:\n{choices}\n\n```toml\n{toml}```\n"
    ))
}

/// Returns a table as TOML, with one key on each line, and one entry of a list of tables too.
pub fn lines(table: &Value) -> Result<String> {
    let mut text = String::new();
    let mut fields = Vec::from_iter(toml::Table::try_from(table)?);
    // A reader looks for these first.
    fields.sort_by_key(|(key, _)| !["format", "id", "says"].contains(&key.as_str()));
    for (key, value) in fields {
        let is_bare = key.chars().all(|it| it.is_ascii_alphanumeric() || "-_".contains(it));
        let key = if is_bare { key } else { toml::Value::from(key).to_string() };
        match value.as_array().filter(|list| list.iter().any(toml::Value::is_table)) {
            Some(list) => {
                let entries = String::from_iter(list.iter().map(|entry| format!("  {entry},\n")));
                writeln!(text, "{key} = [\n{entries}]")?
            }
            None => writeln!(text, "{key} = {value}")?,
        }
    }
    Ok(text)
}
