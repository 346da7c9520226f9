//! Reads a file of clock samples that another program wrote.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use proofmark_protocol::input;
use serde::Deserialize;

use crate::evidence::device::{Sample, Window};
use crate::hardware::amdgpu::current_mhz;
use crate::system::files;

/// Parses `START..END`.
pub fn window(text: &str) -> Result<Window> {
    let (start, end) = text.split_once("..").context("a window is START..END")?;
    let window = Window(seconds(start)?, seconds(end)?);
    ensure!(window.0 < window.1, "the window ends before it starts");
    Ok(window)
}

fn seconds(text: &str) -> Result<f64> {
    // This takes a zone with or without its colon, as `date` and Python write it.
    let date = text.trim().parse::<chrono::DateTime<chrono::FixedOffset>>();
    match (text.trim().parse::<f64>(), date) {
        (Ok(seconds), _) if seconds.is_finite() => Ok(seconds),
        (_, Ok(date)) => Ok(date.timestamp_micros() as f64 / 1e6),
        _ => bail!(
            "`{text}` is neither a number nor a time with its zone, such as 2026-01-01T12:00:00Z"
        ),
    }
}

#[derive(Deserialize)]
struct Line {
    timestamp: serde_json::Value,
    boot_id: Option<String>,
    busy_percent: Option<f64>,
    sclk_mhz: Option<f64>,
    sclk_raw: Option<String>,
}

/// A file of JSON lines, all from one boot.
pub fn read(path: &Path) -> Result<Vec<Sample>> {
    let text = files::read_data(path)?;
    let mut boots = BTreeSet::new();
    let mut sample = |text: &str| {
        ensure!(text.trim_start().starts_with('{'), "each line must be one whole JSON object");
        let line: Line = serde_json::from_str(text)?;
        boots.extend(line.boot_id);
        ensure!(boots.len() <= 1, "this sample is of another boot: fold each boot apart");
        let sclk_mhz = line.sclk_mhz.or_else(|| current_mhz(&line.sclk_raw?));
        let sound = line.busy_percent.is_none_or(|busy| (0.0..=100.0).contains(&busy));
        ensure!(sound && sclk_mhz.is_none_or(|mhz| mhz >= 0.0), "a reading is out of range");
        let timestamp = seconds(line.timestamp.to_string().trim_matches('"'))?;
        Ok(Sample { timestamp, busy_percent: line.busy_percent, sclk_mhz, ..Sample::default() })
    };
    input::filled_lines(&text)
        .map(|(line, at)| sample(line).with_context(|| format!("{}:{at}", path.display())))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::seconds;

    #[test]
    fn a_zone_is_needed_and_may_be_written_in_any_usual_way() {
        for time in ["00:00:10Z", "00:00:10+0000", "01:30:10+0130", "01:00:10.0+01:00"] {
            for separator in ['T', ' '] {
                assert_eq!(seconds(&format!("2026-01-01{separator}{time}")).unwrap(), 1767225610.0);
            }
        }
        assert!(seconds("2026-01-01T00:00:10").is_err());
    }
}
