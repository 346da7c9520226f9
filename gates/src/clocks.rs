//! Clock samples, and the figures that they give inside and outside the generate intervals.

use std::collections::BTreeSet;
use std::path::Path;
use std::{fmt, str::FromStr};

use anyhow::{Context, Result, bail, ensure};
use proofmark_protocol::input;
use serde::{Deserialize, Serialize};

use crate::files;

/// Two seconds' worth, at the usual rate.
pub const MIN_SAMPLES: usize = 8;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Sample {
    /// Seconds since the Unix epoch.
    pub timestamp: f64,
    pub busy_percent: Option<f64>,
    pub sclk_mhz: Option<f64>,
    pub device_bytes: Option<u64>,
    pub rss_bytes: u64,
}

/// In the samples' own time. It comes from the verifier's clock, never from the samples' values.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Window(pub f64, pub f64);

impl Window {
    pub fn holds(&self, time: f64) -> bool {
        (self.0..=self.1).contains(&time)
    }
}

impl FromStr for Window {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (start, end) = text.split_once("..").context("a window is START..END")?;
        let window = Self(seconds(start)?, seconds(end)?);
        ensure!(window.0 < window.1, "the window ends before it starts");
        Ok(window)
    }
}

fn seconds(text: &str) -> Result<f64> {
    let date = chrono::DateTime::parse_from_rfc3339(text.trim());
    match (text.trim().parse::<f64>(), date) {
        (Ok(seconds), _) if seconds.is_finite() => Ok(seconds),
        (_, Ok(date)) => Ok(date.timestamp_micros() as f64 / 1e6),
        _ => bail!("`{text}` is neither a number nor an RFC 3339 time with its zone"),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Mean {
    pub samples: usize,
    /// Each is absent if too few samples have it.
    pub busy_percent: Option<f64>,
    pub sclk_mhz: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Clocks {
    pub generating: Mean,
    pub including_load: Mean,
}

impl Mean {
    fn of<'a>(samples: impl Iterator<Item = &'a Sample> + Clone) -> Self {
        let mean = |field: fn(&Sample) -> Option<f64>| {
            let values = Vec::from_iter(samples.clone().filter_map(field));
            (values.len() >= MIN_SAMPLES).then(|| values.iter().sum::<f64>() / values.len() as f64)
        };
        let (busy_percent, sclk_mhz) = (mean(|s| s.busy_percent), mean(|s| s.sclk_mhz));
        let read = samples.filter(|s| s.busy_percent.or(s.sclk_mhz).is_some());
        Self { samples: read.count(), busy_percent, sclk_mhz }
    }
}

impl Clocks {
    pub fn of<'a>(samples: impl Iterator<Item = &'a Sample> + Clone, windows: &[Window]) -> Self {
        let inside = |sample: &&Sample| windows.iter().any(|w| w.holds(sample.timestamp));
        Self {
            generating: Mean::of(samples.clone().filter(inside)),
            including_load: Mean::of(samples),
        }
    }
}

impl fmt::Display for Mean {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let busy = self.busy_percent.map(|percent| format!("{percent:.1}% busy"));
        let parts =
            Vec::from_iter(busy.into_iter().chain(self.sclk_mhz.map(|s| format!("{s:.0} MHz"))));
        match parts.is_empty() {
            true => write!(f, "no figure: {} samples, of {MIN_SAMPLES} needed", self.samples),
            false => write!(f, "{} ({} samples)", parts.join(", "), self.samples),
        }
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

/// The level that amdgpu's `pp_dpm_sclk` marks with a star, as in `1: 2900Mhz *`.
pub fn current_mhz(levels: &str) -> Option<f64> {
    let line = levels.lines().find(|line| line.contains('*'))?.split_once(':')?.1;
    line.trim().split(['M', 'm']).next()?.trim().parse().ok()
}

/// A file of JSON lines, all from one boot.
pub fn read(path: &Path) -> Result<Vec<Sample>> {
    let (text, mut boots) = (files::read_data(path)?, BTreeSet::new());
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
    use super::*;

    /// A leg that loads for 10 samples and then generates for 25.
    fn leg() -> Vec<Sample> {
        Vec::from_iter((0..35).map(|at| Sample {
            timestamp: f64::from(at),
            busy_percent: Some(if at < 10 { 0.0 } else { 100.0 }),
            sclk_mhz: Some(if at < 10 { 600.0 } else { 2900.0 }),
            ..Sample::default()
        }))
    }

    #[test]
    fn load_does_not_dilute_the_generating_figure() {
        let clocks = Clocks::of(leg().iter(), &[Window(10.0, 20.0), Window(15.0, 34.0)]);
        assert_eq!(clocks.generating.to_string(), "100.0% busy, 2900 MHz (25 samples)");
        assert_eq!(clocks.including_load.to_string(), "71.4% busy, 2243 MHz (35 samples)");
    }

    #[test]
    fn idle_samples_inside_a_window_count() {
        let clocks = Clocks::of(leg().iter(), &[Window(5.0, 14.0)]);
        assert_eq!(clocks.generating.busy_percent, Some(50.0));
    }

    #[test]
    fn too_few_samples_are_no_figure() {
        let busy = |end| Clocks::of(leg().iter(), &[Window(10.0, end)]).generating.busy_percent;
        assert_eq!([busy(16.0), busy(17.0)], [None, Some(100.0)]);
    }
}
