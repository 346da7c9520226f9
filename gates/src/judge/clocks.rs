//! The figures that clock samples give, inside and outside the generate intervals.

use std::fmt;

use serde::Serialize;

use crate::evidence::device::{Sample, Window};

/// Two seconds' worth, at the usual rate.
pub const MIN_SAMPLES: usize = 8;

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
        let busy_percent = mean(|s| s.busy_percent);
        let sclk_mhz = mean(|s| s.sclk_mhz);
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
        let few = Clocks::of(leg()[..7].iter(), &[]).including_load;
        assert_eq!(few.to_string(), "no figure: 7 samples, of 8 needed");
    }

    #[test]
    fn a_sample_counts_for_the_readings_that_it_has() {
        let mut samples = leg();
        samples.iter_mut().for_each(|sample| sample.busy_percent = None);
        samples[..10].iter_mut().for_each(|sample| sample.sclk_mhz = None);
        let clocks = Clocks::of(samples.iter(), &[]);
        assert_eq!(clocks.including_load.to_string(), "2900 MHz (25 samples)");
    }
}
