//! Syntax that MiniJinja lacks, rewritten as syntax that it has.

use minijinja::machinery;
use minijinja::syntax::SyntaxConfig;
use serde_json::{Value, json};

pub fn rewritten(source: &str, syntax: &SyntaxConfig) -> String {
    let mut source = without_generation_blocks(&source.replace("\r\n", "\n"));
    let mut edits = Vec::new();
    if let Ok(tree) = machinery::parse(&source, "", syntax.clone()) {
        find_formatting(&json!(tree), &source, &mut edits);
    }
    edits.sort_unstable();
    for (at, length, text) in edits.into_iter().rev() {
        source.replace_range(at..at + length, text);
    }
    source
}

/// Lists the edits that turn each `'%s' % x` into `'%s' | interpolate(x)`.
fn find_formatting(node: &Value, source: &str, edits: &mut Vec<(usize, usize, &'static str)>) {
    let end = |node: &Value| Some(node["inner"][1]["end_offset"].as_u64()? as usize);
    let operation = &node["inner"][0];
    if operation["op"] == "Rem"
        && operation["left"]["inner"][0]["value"].is_string()
        && let Some((format_end, end)) = end(&operation["left"]).zip(end(node))
        && let Some(gap) = source[format_end..].find('%')
    {
        edits.extend([(format_end + gap, 1, "| interpolate("), (end, 0, ")")]);
    }
    let fields = node.as_object().into_iter().flat_map(|fields| fields.values());
    let children = node.as_array().into_iter().flatten().chain(fields);
    children.for_each(|child| find_formatting(child, source, edits));
}

/// They mark text for training, and render as their content.
fn without_generation_blocks(source: &str) -> String {
    let pieces = source.split_inclusive("%}").map(|piece| {
        let (text, tag) = piece.split_at(piece.rfind("{%").unwrap_or(piece.len()));
        let tag = match tag.trim_matches(|c: char| !c.is_alphanumeric()) {
            "generation" => tag.replace("generation", "if true"),
            "endgeneration" => tag.replace("generation", "if"),
            _ => tag.into(),
        };
        text.to_owned() + &tag
    });
    pieces.collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_the_tags_of_a_generation_block_change() {
        let source =
            "generation {%generation%} endgeneration {%- endgeneration -%}{% if generation %}";
        let plain = "generation {%if true%} endgeneration {%- endif -%}{% if generation %}";
        assert_eq!(super::without_generation_blocks(source), plain);
    }
}
