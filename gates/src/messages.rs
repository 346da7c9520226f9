//! Pieces of the messages that users read: quoted commands, and suggestions for a misspelt name.

/// Returns the text as one word of a shell command.
pub fn quote(word: &str) -> String {
    let plain =
        !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "/._-".contains(c));
    if plain { word.into() } else { format!("'{}'", word.replace('\'', r"'\''")) }
}

/// Returns the words as one command that a shell takes.
pub fn command(words: &[String]) -> String {
    Vec::from_iter(words.iter().map(|word| quote(word))).join(" ")
}

/// Returns the names with commas between them, or "nothing".
pub fn list(names: impl IntoIterator<Item = impl std::fmt::Display>) -> String {
    let names = Vec::from_iter(names.into_iter().map(|name| format!("`{name}`")));
    if names.is_empty() { "nothing".into() } else { names.join(", ") }
}

/// The nearest of `known` to `word`, or else all of them.
pub fn suggest(word: &str, known: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    let known: Vec<String> = known.into_iter().map(|name| name.as_ref().into()).collect();
    match known.iter().min_by_key(|name| strsim::damerau_levenshtein(word, name)) {
        Some(name) if strsim::damerau_levenshtein(word, name) <= 1 + word.len() / 4 => {
            format!("did you mean `{name}`?")
        }
        Some(_) => format!("the choices are {}", known.join(", ")),
        None => "declare it first".into(),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn text_stays_one_word() {
        assert_eq!(
            ["a/b.md", "$(x) y", "it's"].map(super::quote),
            ["a/b.md", "'$(x) y'", r"'it'\''s'"]
        );
    }
}
