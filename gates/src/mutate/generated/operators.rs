//! Small edits of the operators and constants in C-like source, such as a kernel's.

use std::ops::Range;

/// Only an operator with a space on each side is edited, which leaves out templates and pointers.
const SWAPS: [(&str, &str); 20] = [
    ("+", "-"),
    ("-", "+"),
    ("*", "+"),
    ("/", "*"),
    ("%", "/"),
    ("<", "<="),
    ("<=", "<"),
    (">", ">="),
    (">=", ">"),
    ("==", "!="),
    ("!=", "=="),
    ("&&", "||"),
    ("||", "&&"),
    ("<<", ">>"),
    (">>", "<<"),
    ("&", "|"),
    ("|", "&"),
    ("+=", "-="),
    ("-=", "+="),
    ("*=", "/="),
];

/// Returns each edit's bytes, and what replaces them.
pub fn edits(text: &str) -> Vec<(Range<usize>, String)> {
    let mut edits = Vec::new();
    let mut line_start = 0;
    for line in text.split_inclusive('\n') {
        let code = line.split("//").next().unwrap_or_default();
        let is_for_the_compiler =
            ["#", "static_assert"].iter().any(|start| code.trim_start().starts_with(start));
        if !is_for_the_compiler && !code.contains('"') {
            let moved = |range: Range<usize>| line_start + range.start..line_start + range.end;
            let found = operators(code).chain(constants(code));
            edits.extend(found.map(|(range, new)| (moved(range), new)));
        }
        line_start += line.len();
    }
    edits.sort_by_key(|(range, _)| range.start);
    edits
}

fn operators(code: &str) -> impl Iterator<Item = (Range<usize>, String)> {
    pieces(code, char::is_whitespace).filter_map(|range| {
        let (_, new) = SWAPS.iter().find(|(old, _)| **old == code[range.clone()])?;
        Some((range, new.to_string()))
    })
}

/// A whole number in decimal grows by one.
fn constants(code: &str) -> impl Iterator<Item = (Range<usize>, String)> {
    pieces(code, |it| !it.is_alphanumeric() && !"_.".contains(it)).filter_map(|range| {
        let number: u32 = code[range.clone()].parse().ok()?;
        Some((range, number.checked_add(1)?.to_string()))
    })
}

/// Returns the ranges between the separators.
fn pieces(code: &str, separates: fn(char) -> bool) -> impl Iterator<Item = Range<usize>> {
    let ends = code.match_indices(separates).chain([(code.len(), "")]);
    ends.scan(0, |start, (end, separator)| {
        Some(std::mem::replace(start, end + separator.len())..end)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_operators_and_whole_numbers_in_code_are_edited() {
        let text = "#if A > 1\nf<32>(x2 * 0.5f, *p, 0x10) // größer - 1\nasm(\"a + 1\");\nb <= 7";
        let edited = edits(text).into_iter().map(|(range, new)| format!("{}→{new}", &text[range]));
        assert_eq!(Vec::from_iter(edited), ["32→33", "*→+", "<=→<", "7→8"]);
    }
}
