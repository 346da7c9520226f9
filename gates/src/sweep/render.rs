//! Writes a case as a spec and its workload files.

use std::collections::BTreeMap;

use anyhow::Result;
use proofmark_protocol::Digest;
use serde_json::{Value, json};

use super::case::Case;
use super::claims::ORACLE;
use super::engine::Swept;
use crate::spec::write;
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

    pub fn generation_pin(&self) -> String {
        self.file("generation.json")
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
        |header: &str, value: &Value| write::table(header, value).map(|text| toml += &text);
    table("[scope]", &json!({ "backends": case.claims.backends }))?;
    table("[model]", &json!({ "path": folder.model(case) }))?;
    table("[model.sha256]", &json!(model_files))?;
    table("[settings]", &case.claims.settings)?;
    let workloads = case.workloads.keys().map(|name| (name, folder.workload(name)));
    table("[workloads]", &json!(BTreeMap::from_iter(workloads)))?;
    table("[oracles]", &json!({ ORACLE: { "pin": folder.file("pin"), "workload": "pinned" } }))?;
    if case.workloads.contains_key("served") {
        let oracle = json!({ "pin": folder.generation_pin(), "workload": "served" });
        table("[text_oracles]", &json!({ ORACLE: oracle }))?;
    }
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
