//! Whether a drawn case's band can judge an engine. Only the oracle's runs decide that.

use anyhow::Result;
use proofmark_oracles::{Band, Calibration, Captured, Deviation, TOP};

/// The one held-out run rounds much as the band's own runs do, and so misses a position that turns
/// one rounding into a large error. The band must also admit runs that round otherwise, this many
/// in each precision.
pub const NUDGED_RUNS: usize = 16;
/// One more run exceeds the mean of 32 by this many of their standard deviations about once in a
/// thousand times, by Student's t.
pub const TAIL_DEVIATIONS: f64 = 3.5;

/// Returns the reasons for which the pin's band cannot judge an engine.
pub fn objections(captured: &Captured, has_fp8_cache: bool) -> Result<Vec<String>> {
    let Captured { pin, nudged, .. } = captured;
    let Calibration { band, mut objections, .. } = pin.calibrate()?;
    // A choice that the pin does not score fails, so the band must not reach that far down.
    let depth = |row: &[f32]| f64::from(row[0] - row[TOP - 1]);
    if pin.truth.top_logprobs.0.chunks(TOP).any(|row| band.admits_gap(depth(row))) {
        objections.push(format!("it admits a choice beyond the {TOP} likeliest tokens"));
    }
    let admitted = |run| pin.truth.deviation(run).filter(|it| band.admits(it));
    match nudged.iter().map(admitted).collect::<Option<Vec<_>>>() {
        None => objections.push("the oracle fails it once it rounds a little otherwise".into()),
        Some(runs) if has_fp8_cache && !runs.is_empty() && !admits_tail(&band, &runs) => {
            objections.push("the oracle would fail it now and then".into());
        }
        Some(_) => {}
    }
    Ok(objections)
}

/// An FP8 cache makes most of the error, however precise the engine. So an engine is one more of
/// the nudged runs, and would be the worst of them in one case of 33.
fn admits_tail(band: &Band, runs: &[Deviation]) -> bool {
    let tail = |statistic: fn(&Deviation) -> f64| tail_of(runs.iter().map(statistic));
    let (mean, p99, max) = (tail(|it| it.mean), tail(|it| it.p99), tail(|it| it.max));
    band.admits(&Deviation { mean, p99, max, ..runs[0] })
}

/// Takes the errors to be log-normal.
fn tail_of(errors: impl Iterator<Item = f64>) -> f64 {
    let logarithms = Vec::from_iter(errors.map(f64::ln));
    let count = logarithms.len() as f64;
    let mean = logarithms.iter().sum::<f64>() / count;
    let variance = logarithms.iter().map(|it| (it - mean).powi(2)).sum::<f64>() / (count - 1.0);
    (mean + TAIL_DEVIATIONS * variance.sqrt()).exp()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_band_that_admits_every_run_is_unsound_if_their_spread_reaches_past_it() {
        let band: Band = serde_json::from_value(json!({ "mean": 1, "p99": 1, "max": 1 })).unwrap();
        let run =
            |[mean, p99, max]: [f64; 3]| Deviation { mean, p99, max, gap: 0.0, worst_position: 0 };
        for statistic in 0..3 {
            // Their geometric mean is 0.5, and each is a standard deviation from the next.
            let spread_by = |factor: f64| {
                [0.5 / factor, 0.5, 0.5 * factor].map(|error| {
                    let mut errors = [0.5; 3];
                    errors[statistic] = error;
                    run(errors)
                })
            };
            // 2 to the power of 1 / 3.5 is 1.219.
            assert!(admits_tail(&band, &spread_by(1.21)));
            assert!(!admits_tail(&band, &spread_by(1.23)));
        }
    }
}
