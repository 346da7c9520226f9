//! Paired comparisons that one outlier cannot win. No IO.

use serde::Serialize;

/// The fewest for which the extremes bound the median with 95% confidence.
pub const MIN_PAIRS: usize = 6;
const ALPHA: f64 = 0.05;

pub fn median(values: &[f64]) -> f64 {
    let sorted = sorted(values);
    (sorted[(sorted.len() - 1) / 2] + sorted[sorted.len() / 2]) / 2.0
}

fn sorted(values: &[f64]) -> Vec<f64> {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted
}

/// The median of paired ratios, with the sign test's interval. It assumes no distribution.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Interval {
    pub median: f64,
    pub low: f64,
    pub high: f64,
    /// At least 0.95.
    pub confidence: f64,
}

impl Interval {
    /// `None` if there are too few ratios.
    pub fn of(ratios: &[f64]) -> Option<Self> {
        let (count, sorted) = (ratios.len(), sorted(ratios));
        // The chance that exactly, and at most, `dropped` ratios lie below the true median.
        let (mut log_chance, mut tail) = (-(count as f64) * 2f64.ln(), 0.0);
        let mut interval = None;
        for dropped in 0..count / 2 {
            tail += log_chance.exp();
            if 2.0 * tail > ALPHA {
                break;
            }
            let (low, high) = (sorted[dropped], sorted[count - 1 - dropped]);
            interval =
                Some(Self { median: median(ratios), low, high, confidence: 1.0 - 2.0 * tail });
            log_chance += ((count - dropped) as f64 / (dropped + 1) as f64).ln();
        }
        interval
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Conclusion {
    Faster,
    Slower,
    Inconclusive,
}

/// A difference counts only if it exceeds any bias that the A/A control shows.
pub fn conclude(gain: &Interval, control: &Interval) -> Conclusion {
    let bias = control.median.max(1.0 / control.median);
    if gain.low > bias {
        Conclusion::Faster
    } else if gain.high < 1.0 / bias {
        Conclusion::Slower
    } else {
        Conclusion::Inconclusive
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn around(centre: f64) -> Interval {
        Interval::of(&Vec::from_iter((0..10).map(|i| centre + (f64::from(i) - 4.5) / 1000.0)))
            .unwrap()
    }

    #[test]
    fn intervals_match_the_sign_tests_table() {
        for (count, low, high, confidence) in
            [(6, 1., 6., 0.96875), (10, 2., 9., 0.97852), (20, 6., 15., 0.95861)]
        {
            let interval = Interval::of(&Vec::from_iter((1..=count).rev().map(f64::from))).unwrap();
            assert_eq!((interval.low, interval.high), (low, high));
            assert_eq!(interval.median, f64::from(count + 1) / 2.0);
            assert!((interval.confidence - confidence).abs() < 1e-5);
        }
        assert_eq!(Interval::of(&[1.0; MIN_PAIRS - 1]), None);
    }

    #[test]
    fn one_outlier_makes_no_win() {
        let gain = Interval::of(&[0.99, 1.01, 0.99, 1.01, 1.0, 50.0]).unwrap();
        assert_eq!(conclude(&gain, &around(1.0)), Conclusion::Inconclusive);
    }

    #[test]
    fn identical_rates_are_inconclusive() {
        let level = Interval::of(&[1.0; MIN_PAIRS]).unwrap();
        assert_eq!(conclude(&level, &level), Conclusion::Inconclusive);
    }

    #[test]
    fn a_gain_must_exceed_the_controls_bias() {
        assert_eq!(conclude(&around(1.05), &around(1.0)), Conclusion::Faster);
        assert_eq!(conclude(&around(0.95), &around(1.0)), Conclusion::Slower);
        assert_eq!(conclude(&around(1.05), &around(0.94)), Conclusion::Inconclusive);
        assert_eq!(conclude(&around(0.95), &around(1.06)), Conclusion::Inconclusive);
    }
}
