//! Text for the terminal: tables, and the colours of verdicts.

use clap::builder::styling::AnsiColor;

/// Control characters become spaces, so that an engine's words cannot drive the terminal.
pub fn plain(text: &str) -> String {
    text.chars().map(|c| if c.is_control() { ' ' } else { c }).collect()
}

/// In its colour, if it is a verdict.
pub fn painted(word: impl ToString) -> String {
    let word = plain(&word.to_string());
    let colour = match word.as_str() {
        "PASS" | "ACCEPTED" | "GATED" | "found" => AnsiColor::Green,
        "PENDING" | "missing" => AnsiColor::Yellow,
        "FAIL" | "NOT_ACCEPTED" | "error:" => AnsiColor::Red,
        _ => return word,
    };
    let style = colour.on_default().bold();
    format!("{style}{word}{style:#}")
}

pub fn print<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) {
    print_rows(&header.map(String::from), rows.into_iter().map(Vec::from).collect());
}

pub fn print_rows(header: &[String], mut rows: Vec<Vec<String>>) {
    rows.insert(0, header.into());
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths = Vec::from_iter((0..header.len()).filter_map(width));
    for row in &rows {
        let cell = |(cell, width): (&String, &usize)| {
            format!("  {}{}", painted(cell), " ".repeat(width.saturating_sub(cell.chars().count())))
        };
        println!("{}", String::from_iter(row.iter().zip(&widths).map(cell)).trim_end());
    }
}
