//! Writes the TOML of a spec or a workload, laid out as a person would.

use std::fmt::Write;

use anyhow::Result;
use serde_json::Value;

/// Returns a header and its table, with a blank line before them.
pub fn table(header: &str, table: &Value) -> Result<String> {
    Ok(format!("\n{header}\n{}", lines(table)?))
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
