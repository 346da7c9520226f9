//! Commands that are printed for users to run.

pub fn quote(word: &str) -> String {
    let plain =
        !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "/._-".contains(c));
    if plain { word.into() } else { format!("'{}'", word.replace('\'', r"'\''")) }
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
