//! Which of a repository's GGUF files a tag such as `Q4_K_M` names. No IO.

use std::path::{Component, Path};

use crate::checkpoint::gguf::parts;

/// GGUF files whose names start so go with a model, and are not one. Nor is a projector for images.
const COMPANIONS: [&str; 2] = ["imatrix", "mtp-"];
const PROJECTOR: &str = "mmproj";
/// Unsloth's own mixes have this before the name of a usual one.
const DYNAMIC: &str = "ud-";

/// Returns the file, or its first part. The error follows the repository's name in a sentence.
pub fn choose(files: &[String], tag: Option<&str>) -> Result<String, String> {
    let models = Vec::from_iter(files.iter().filter(|name| is_model(name)));
    if models.is_empty() {
        return Err("has no GGUF model, and no safetensors beside a config.json".into());
    }
    let has = |tag: &str, name: &str| has_tag(&name.to_lowercase(), &tag.to_lowercase());
    let mut found =
        Vec::from_iter(models.iter().filter(|name| tag.is_none_or(|tag| has(tag, name))));
    let is_usual = |name: &str| tag.is_some_and(|tag| !has(&format!("{DYNAMIC}{tag}"), name));
    if found.iter().any(|name| is_usual(name)) {
        found.retain(|name| is_usual(name));
    }
    let problem = match (&found[..], tag) {
        ([name], _) => return Ok(name.to_string()),
        ([], Some(tag)) => format!("has no GGUF model `{tag}`"),
        (_, Some(tag)) => format!("has several GGUF models `{tag}`"),
        (_, None) => "has several GGUF models".into(),
    };
    let list = String::from_iter(models.iter().map(|name| format!("\n  {}", name.escape_debug())));
    Err(format!("{problem}. Put the type or the name of one after a colon, as in `:Q4_K_M`:{list}"))
}

fn is_model(name: &str) -> bool {
    let is_inside = Path::new(name).components().all(|it| matches!(it, Component::Normal(_)));
    let lower = name.rsplit('/').next().unwrap_or(name).to_lowercase();
    let is_companion =
        lower.contains(PROJECTOR) || COMPANIONS.iter().any(|it| lower.starts_with(it));
    is_inside
        && name.ends_with(".gguf")
        && !is_companion
        && parts::names(name).first().is_some_and(|it| it == name)
}

/// The tag must stand by itself, so that `F16` does not name a `BF16` file.
fn has_tag(name: &str, tag: &str) -> bool {
    name.match_indices(tag).any(|(at, _)| {
        let before = name[..at].chars().next_back();
        let after = name[at + tag.len()..].chars().next();
        before.is_none_or(|it| "-._/".contains(it)) && after.is_none_or(|it| "-.".contains(it))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tag_names_one_model_or_the_models_are_listed() {
        let files = [
            "README.md",
            "mmproj-F16.gguf",
            "imatrix_unsloth.gguf",
            "../m-Q2_K.gguf",
            "m-Q4_K_M.gguf",
            "m-UD-Q4_K_M.gguf",
            "m-UD-Q4_K_XL.gguf",
            "m.q6_k.gguf",
            "m-Q6_K_L.gguf",
            "BF16/m-BF16-00002-of-00002.gguf",
            "BF16/m-BF16-00001-of-00002.gguf",
        ]
        .map(String::from);
        for (tag, name) in [
            ("q4_k_m", "m-Q4_K_M.gguf"),
            ("UD-Q4_K_M", "m-UD-Q4_K_M.gguf"),
            ("Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
            ("Q6_K", "m.q6_k.gguf"),
            ("m-Q6_K_L.gguf", "m-Q6_K_L.gguf"),
            ("BF16", "BF16/m-BF16-00001-of-00002.gguf"),
        ] {
            assert_eq!(choose(&files, Some(tag)).as_deref(), Ok(name));
        }
        for tag in [None, Some("F16"), Some("Q2_K"), Some("m")] {
            assert_eq!(choose(&files, tag).unwrap_err().lines().count(), 7, "{tag:?}");
        }
        assert_eq!(choose(&files[..5], None).as_deref(), Ok("m-Q4_K_M.gguf"));
        assert!(choose(&files[..4], None).unwrap_err().contains("no GGUF model"));
    }
}
