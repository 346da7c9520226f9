//! A mutation report as text, as Markdown for a pull request, and as JUnit XML.

use super::{Report, Row};
use crate::evidence::Status;
use crate::judge::statistics::median;
use crate::judge::verdict::Outcome;
use crate::system::terminal;
use crate::system::terminal::plain;

fn mark(outcome: Outcome) -> char {
    match outcome {
        Outcome::Killed => 'K',
        Outcome::KilledByAnother => 'g',
        Outcome::Crashed => 'C',
        Outcome::TimedOut => 'T',
        Outcome::Survived => '-',
        Outcome::NeverFired => 'n',
        Outcome::Invalid | Outcome::NotRun => '?',
    }
}

fn ran(report: &Report) -> impl Iterator<Item = &Row> + Clone {
    report.rows.iter().filter(|row| row.status.is_some())
}

fn subtle(row: &Row) -> &'static str {
    row.subtle.map_or("", |subtle| if subtle { "yes" } else { "no" })
}

/// Everything known about one row, a fact to a line.
fn story(row: &Row) -> Vec<String> {
    let mut lines = vec![row.fault.clone(), row.detail.clone()];
    lines.extend(row.waived.as_ref().map(|reason| format!("waived: {reason}")));
    if let Some(d) = &row.divergence {
        let gap = d.gap.map(|gap| format!(", gap {gap:.3} nat")).unwrap_or_default();
        let batch = d
            .batch
            .map(|[live, padded]| format!(", {live} live rows of {padded}"))
            .unwrap_or_default();
        let tokens = format!("token {} for {}", d.mutant_token, d.shipped_token);
        lines.push(format!(
            "first divergence: {}, request {}, position {}: {tokens}{gap}{batch}",
            d.trial, d.request, d.position
        ));
    }
    lines.extend(row.without_named.as_ref().map(|others| match others.is_empty() {
        true => "without its named checks, it survives".into(),
        false => format!("without its named checks, it is caught by {}", others.join(", ")),
    }));
    lines.push(format!("reproduce: {}", row.reproduce));
    lines.extend(row.diff.lines().map(String::from));
    lines.iter().filter(|line| !line.is_empty()).map(|line| plain(line)).collect()
}

fn summary(report: &Report) -> Vec<String> {
    let mut outcomes: Vec<Outcome> = report.rows.iter().map(|row| row.outcome).collect();
    outcomes.sort();
    let counts = Vec::from_iter(
        outcomes.chunk_by(|a, b| a == b).map(|same| format!("{} {}", same.len(), same[0])),
    );
    let mut lines = Vec::new();
    if !counts.is_empty() {
        let died = |row: &&Row| row.status == Some(Status::Pass) && row.waived.is_none();
        let passed = ran(report).filter(died).count();
        let places = Vec::from_iter(report.places.iter().cloned()).join(", ");
        lines.push(format!(
            "{passed} of {} mutants died as required, on {places}: {}.",
            ran(report).count(),
            counts.join(", ")
        ));
    }
    let waiver = |row: &Row| Some(format!("{} is waived: {}", row.id, row.waived.as_ref()?));
    lines.extend(report.rows.iter().filter_map(waiver));
    let seconds =
        Vec::from_iter(ran(report).filter(|row| !row.cells.is_empty()).map(|row| row.seconds));
    if !seconds.is_empty() {
        let subtle = ran(report).filter(|row| row.subtle == Some(true)).count();
        lines.push(format!(
            "{subtle} left the first 16 greedy tokens unchanged. The median took {:.2} s.",
            median(&seconds)
        ));
    }
    let idle = Vec::from_iter(report.idle_checks().into_iter().cloned());
    lines.extend(
        (!idle.is_empty())
            .then(|| format!("Checks that killed nothing here: {}.", idle.join(", "))),
    );
    lines.extend(
        report.control_failures.iter().map(|failure| format!("No kill counts, since {failure}.")),
    );
    if let Some(tally) = &report.cargo_mutants {
        let caught = tally.caught;
        let hung = tally.timed_out;
        let viable = tally.viable();
        let unviable = tally.unviable;
        let each = tally.seconds / (viable + unviable).max(1) as f64;
        lines.push(format!("cargo-mutants: of {viable} viable, {caught} were caught and {hung} timed out; {unviable} unviable; {each:.1} s each."));
        lines.extend(tally.missed.iter().map(|mutant| format!("Missed: {mutant}")));
    }
    lines.iter().map(|line| plain(line)).collect()
}

/// The details of every row are long, so by default only those of a failure or of a lone row show.
pub fn text(report: &Report, details: bool) {
    let lone = ran(report).count() == 1;
    for row in ran(report).filter(|row| details || lone || row.status != Some(Status::Pass)) {
        println!("{}: {}\n  {}\n", plain(&row.id), row.outcome, story(row).join("\n  "));
    }
    if !report.rows.is_empty() {
        let label = |index: usize| char::from(b'a' + (index % 26) as u8);
        let columns = String::from_iter((0..report.checks.len()).map(label));
        let rows = ran(report).map(|row| {
            let cells = report
                .checks
                .iter()
                .map(|check| row.cells.get(check).map_or('.', |fate| mark(fate.outcome)));
            [row.id.clone(), cells.collect(), row.outcome.to_string(), subtle(row).into()]
        });
        terminal::print(["mutant", &columns, "outcome", "subtle"], rows);
        println!(
            "\n  K killed, C crashed, T timed out, g only a guard failed, - missed, n never fired, . not run"
        );
        report
            .checks
            .iter()
            .enumerate()
            .for_each(|(index, check)| println!("  {} {}", label(index), plain(check)));
    }
    println!("\n{}\n{}", summary(report).join("\n"), report.status);
}

/// Every punctuation mark becomes an entity, which is inert in Markdown, HTML and XML alike.
fn escape(text: &str) -> String {
    let safe = |c: char| c.is_alphanumeric() || " \n,.-/".contains(c);
    text.chars()
        .map(|c| if safe(c) { c.to_string() } else { format!("&#{};", u32::from(c)) })
        .collect()
}

pub fn markdown(report: &Report) -> String {
    let mut page = format!("## Mutants: {}\n\n", report.status);
    page.extend(summary(report).iter().map(|line| format!("- {}\n", escape(line))));
    for row in ran(report).filter(|row| row.status != Some(Status::Pass)) {
        page += &format!(
            "\n### {}: {}\n\n<pre>{}</pre>\n",
            escape(&plain(&row.id)),
            row.outcome,
            escape(&story(row).join("\n"))
        );
    }
    page += "\n<details><summary>Kill matrix</summary>\n\n| Mutant | Outcome | Caught by | Subtle |\n|---|---|---|---|\n";
    for row in ran(report) {
        let catchers = row
            .cells
            .iter()
            .filter(|(_, fate)| fate.outcome.caught())
            .map(|(check, _)| check.as_str());
        let [id, catchers] =
            [&row.id, &Vec::from_iter(catchers).join(", ")].map(|text| escape(&plain(text)));
        page += &format!("| {id} | {} | {catchers} | {} |\n", row.outcome, subtle(row));
    }
    page + "\n</details>\n"
}

pub fn junit(report: &Report) -> String {
    let case = |name: &str, status, message: String, lines: Vec<String>, seconds: f64| {
        let body = match status {
            Some(Status::Pass) => "system-out".into(),
            Some(_) => format!("failure message=\"{message}\""),
            None => "skipped".into(),
        };
        let name = escape(&plain(name));
        let tag = body.split(' ').next().unwrap_or_default();
        let text = escape(&lines.join("\n"));
        format!(
            "  <testcase classname=\"mutants\" name=\"{name}\" time=\"{seconds:.3}\"><{body}>{text}</{tag}></testcase>\n"
        )
    };
    let rows = report
        .rows
        .iter()
        .map(|row| case(&row.id, row.status, row.outcome.to_string(), story(row), row.seconds));
    // This one carries the controls and the generated mutants, which belong to no row.
    let whole =
        case("the whole run", Some(report.status), report.status.to_string(), summary(report), 0.0);
    let cases: String = rows.chain([whole]).collect();
    let [tests, failures, skipped] =
        ["<testcase", "<failure", "<skipped"].map(|tag| cases.matches(tag).count());
    format!(
        "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n\
         <testsuite name=\"proofmark mutate\" tests=\"{tests}\" failures=\"{failures}\" skipped=\"{skipped}\">\n{cases}</testsuite>\n"
    )
}
