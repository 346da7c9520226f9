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

/// A last cell may have several lines, such as a traceback. The later ones go below its row.
pub fn print_rows(header: &[String], mut rows: Vec<Vec<String>>) {
    rows.insert(0, header.into());
    let rests = Vec::from_iter(rows.iter_mut().map(|row| {
        let last = row.last_mut()?;
        Some(last.split_off(last.find('\n')?))
    }));
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths = Vec::from_iter((0..header.len()).filter_map(width));
    for (row, rest) in rows.iter().zip(rests) {
        let cell = |(cell, width): (&String, &usize)| {
            format!("  {}{}", painted(cell), " ".repeat(width.saturating_sub(cell.chars().count())))
        };
        println!("{}", String::from_iter(row.iter().zip(&widths).map(cell)).trim_end());
        for line in rest.iter().flat_map(|rest| rest.lines().skip(1)) {
            println!("    | {}", plain(line));
        }
    }
}
