//! Paired comparisons that one outlier cannot win. No IO.

use serde::Serialize;

/// The fewest for which the extremes bound the median with 95% confidence.
pub const MIN_PAIRS: usize = 6;
const ALPHA: f64 = 0.05;

/// NaN for no values.
pub fn median(values: &[f64]) -> f64 {
    let sorted = sorted(values);
    if sorted.is_empty() {
        return f64::NAN;
    }
    (sorted[(sorted.len() - 1) / 2] + sorted[sorted.len() / 2]) / 2.0
}

/// By nearest rank. There must be a value.
pub fn percentile(values: &[f64], percent: usize) -> f64 {
    sorted(values)[(values.len() * percent).div_ceil(100) - 1]
}

/// The arms of one round. Rounds alternate in direction, so that drift favours none.
pub fn order(round: usize, arms: usize) -> impl Iterator<Item = usize> {
    (0..arms).map(move |place| if round.is_multiple_of(2) { place } else { arms - 1 - place })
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
    /// Whether the ratio is shown to be at least this.
    pub fn reaches(&self, ratio: f64) -> bool {
        self.low >= ratio
    }

    /// `None` if there are too few ratios, or one is not a number.
    pub fn of(ratios: &[f64]) -> Option<Self> {
        if !ratios.iter().all(|ratio| ratio.is_finite()) {
            return None;
        }
        let count = ratios.len();
        let sorted = sorted(ratios);
        // The chance that exactly, and at most, `dropped` ratios lie below the true median.
        let mut log_chance = -(count as f64) * 2f64.ln();
        let mut tail = 0.0;
        let mut interval = None;
        for dropped in 0..count / 2 {
            tail += log_chance.exp();
            if 2.0 * tail > ALPHA {
                break;
            }
            let low = sorted[dropped];
            let high = sorted[count - 1 - dropped];
            interval =
                Some(Self { median: median(ratios), low, high, confidence: 1.0 - 2.0 * tail });
            log_chance += ((count - dropped) as f64 / (dropped + 1) as f64).ln();
        }
        interval
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Difference {
    Faster,
    Slower,
    Inconclusive,
}

/// A difference counts only if it exceeds any bias that the A/A control shows.
pub fn conclude(gain: &Interval, control: &Interval) -> Difference {
    let bias = control.median.max(1.0 / control.median);
    if gain.low > bias {
        Difference::Faster
    } else if gain.high < 1.0 / bias {
        Difference::Slower
    } else {
        Difference::Inconclusive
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

    /// Uniform in (0, 1), by SplitMix64.
    fn uniform(state: &mut u64) -> f64 {
        *state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let x = (*state ^ *state >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((x ^ x >> 31) as f64 + 0.5) / 2f64.powi(64)
    }

    /// The shares of 4,000 series that `accept` and `bench` call a win. Each run has 1% noise. A
    /// hostile machine also drifts by up to 1% a run, and halves or doubles one run in ten.
    fn wins(gain: f64, pairs: usize, hostile: bool) -> [f64; 2] {
        let mut state = pairs as u64;
        let mut wins = [0.0; 2];
        for _ in 0..4000 {
            let mut random = || uniform(&mut state);
            let drift = if hostile { 0.99 + 0.02 * random() } else { 1.0 };
            let mut level = 1.0;
            let mut series = |gains: &[f64]| {
                let mut rates = vec![Vec::new(); gains.len()];
                for arm in (0..pairs).flat_map(|round| order(round, gains.len())) {
                    let normal = (0..12).map(|_| random()).sum::<f64>() - 6.0;
                    let outlier = [0.5, 2.0].get((20.0 * random()) as usize).filter(|_| hostile);
                    level *= drift;
                    rates[arm]
                        .push(gains[arm] * level * (1.0 + 0.01 * normal) * outlier.unwrap_or(&1.0));
                }
                Vec::from_iter(rates.iter().map(|arm| {
                    let ratios = arm.iter().zip(&rates[1]).map(|(rate, base)| rate / base);
                    Interval::of(&Vec::from_iter(ratios)).unwrap()
                }))
            };
            wins[0] += f64::from(series(&[gain, 1.0])[0].reaches(1.0));
            let bench = series(&[1.0, 1.0, gain]);
            wins[1] += f64::from(conclude(&bench[2], &bench[0]) == Difference::Faster);
        }
        wins.map(|wins| wins / 4000.0)
    }

    #[test]
    fn equal_arms_rarely_win_under_drift_and_outliers() {
        for (pairs, hostile) in [(6, true), (10, true), (20, true), (6, false), (20, false)] {
            let shares = wins(1.0, pairs, hostile);
            assert!(shares.iter().all(|share| *share <= 0.05), "{pairs} pairs: {shares:?}");
        }
    }

    #[test]
    fn a_gain_of_five_percent_is_found_under_one_percent_noise() {
        for pairs in [6, 10, 20] {
            let shares = wins(1.05, pairs, false);
            assert!(shares.iter().all(|share| *share >= 0.95), "{pairs} pairs: {shares:?}");
        }
    }

    #[test]
    fn a_rate_that_is_not_a_number_gives_no_interval() {
        assert_eq!(Interval::of(&[1.0, 1.0, 1.0, 1.0, 1.0, f64::INFINITY]), None);
        assert_eq!(percentile(&[4.0, 1.0, 3.0, 2.0], 51), 3.0);
    }

    #[test]
    fn a_median_is_the_middle_value_and_a_percentile_the_nearest_rank() {
        assert_eq!([median(&[9.0, 1.0, 4.0]), median(&[9.0, 1.0, 4.0, 3.0])], [4.0, 3.5]);
        assert!(median(&[]).is_nan());
        let values = Vec::from_iter((1..=10).map(f64::from));
        assert_eq!([1, 50, 90, 91].map(|percent| percentile(&values, percent)), [1., 5., 9., 10.]);
    }

    #[test]
    fn rounds_alternate_in_direction() {
        let rounds = [0, 1, 2].map(|round| Vec::from_iter(order(round, 3)));
        assert_eq!(rounds, [[0, 1, 2], [2, 1, 0], [0, 1, 2]]);
    }

    #[test]
    fn a_gain_that_only_equals_the_bias_is_inconclusive() {
        let exactly = |ratio| Interval::of(&[ratio; MIN_PAIRS]).unwrap();
        for control in [2.0, 0.5] {
            let found =
                [2.01, 2.0, 0.5, 0.49].map(|gain| conclude(&exactly(gain), &exactly(control)));
            let neither = Difference::Inconclusive;
            assert_eq!(found, [Difference::Faster, neither, neither, Difference::Slower]);
        }
    }

    #[test]
    fn one_outlier_makes_no_win() {
        let gain = Interval::of(&[0.99, 1.01, 0.99, 1.01, 1.0, 50.0]).unwrap();
        assert_eq!(conclude(&gain, &around(1.0)), Difference::Inconclusive);
        assert!(!gain.reaches(1.0) && gain.reaches(0.99));
    }

    #[test]
    fn identical_rates_are_inconclusive() {
        let level = Interval::of(&[1.0; MIN_PAIRS]).unwrap();
        assert_eq!(conclude(&level, &level), Difference::Inconclusive);
    }

    #[test]
    fn a_gain_must_exceed_the_controls_bias() {
        assert_eq!(conclude(&around(1.05), &around(1.0)), Difference::Faster);
        assert_eq!(conclude(&around(0.95), &around(1.0)), Difference::Slower);
        assert_eq!(conclude(&around(1.05), &around(0.94)), Difference::Inconclusive);
        assert_eq!(conclude(&around(0.95), &around(1.06)), Difference::Inconclusive);
    }
}
