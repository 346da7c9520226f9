//! A ceiling on every bound, so that no shape gives one that cannot fail.
//!
//! A derived bound is a worst case. It grows with the length of a sum and with each step of a
//! recurrence, until it can be infinite. Rounding errors mostly cancel, so a sound engine stays far
//! below the ceiling, and zeros or garbage do not.

use super::approx::Approx;
use super::reference::{Expected, Rounding};

/// Of a value's size, or of its row's root mean square if that is larger.
const MOST_ERROR: f64 = 1.0 / 16.0;

pub fn lower_bounds(name: &str, expected: &mut Expected, rounding: Rounding) {
    let is_fp8 = rounding.fp8_cache && matches!(name, "keys" | "values");
    for row in expected.values_mut() {
        let squares: f64 = row.iter().map(|it| it.value * it.value).sum();
        // A pick's row holds a token's id, which is no measure of its log-probabilities.
        let scale = if name == "picks" { 0.0 } else { (squares / row.len() as f64).sqrt() };
        for Approx { value, error } in row {
            let ceiling = Approx { value: *value, error: MOST_ERROR * value.abs().max(scale) };
            let ceiling = if is_fp8 { ceiling.rounded_to_fp8() } else { ceiling };
            // This takes the ceiling in place of a bound that is NaN, too.
            *error = error.min(ceiling.error);
        }
    }
}
