//! A true value, with a bound on how far an F32 computation of it can stray.
//!
//! Bounds follow from the number formats and the lengths of sums. None is measured or tuned.

use std::ops::{Add, Mul, Neg, Sub};

/// One F32 step. Matrix units may truncate, so this is a whole unit in the last place.
pub const UNIT: f64 = f32::EPSILON as f64;
/// Rounding to the nearest BF16.
const BF16_UNIT: f64 = 1.0 / 256.0;
/// Units allowed for a library or hardware function.
const FUNCTION_UNITS: f64 = 4.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Approx {
    pub value: f64,
    pub error: f64,
}

impl Approx {
    pub fn exact(value: impl Into<f64>) -> Self {
        Self { value: value.into(), error: 0.0 }
    }

    /// Allows a further relative error.
    pub fn loosen(self, relative: f64) -> Self {
        Self { error: self.error + relative * (self.value.abs() + self.error), ..self }
    }

    pub fn rounded(self, to_bf16: bool) -> Self {
        if to_bf16 { self.loosen(BF16_UNIT) } else { self }
    }

    /// Half a step of E4M3, whose steps are never finer than 2^-9. It must not saturate.
    pub fn rounded_to_fp8(self) -> Self {
        let magnitude = self.value.abs() + self.error;
        Self { error: self.error + fp8_step(magnitude) / 2.0, ..self }
    }

    /// `function` must be monotonic across the interval.
    pub fn map(self, function: fn(f64) -> f64) -> Self {
        let value = function(self.value);
        let ends = [self.value - self.error, self.value + self.error];
        let [low, high] = ends.map(|end| (function(end) - value).abs());
        Self { value, error: low.max(high) }.loosen(FUNCTION_UNITS * UNIT)
    }

    /// Hardware takes a power of two, so the argument is rounded on its way there.
    pub fn exp(self) -> Self {
        self.loosen(2.0 * UNIT).map(f64::exp)
    }

    pub fn sigmoid(self) -> Self {
        (Self::exact(1.0) + (-self).exp()).map(f64::recip)
    }

    /// In any order.
    pub fn sum(terms: impl IntoIterator<Item = Self>) -> Self {
        let mut value = 0.0;
        let mut error = 0.0;
        let mut magnitude = 0.0;
        let mut count = 0.0;
        for term in terms {
            value += term.value;
            error += term.error;
            magnitude += term.value.abs();
            count += 1.0;
        }
        Self { value, error: error + count * UNIT * (magnitude + error) }
    }

    /// A product of BF16 values is exact in F32, and the sum's bound covers any other's rounding.
    pub fn dot(a: &[f32], b: &[f32]) -> Self {
        Self::sum(a.iter().zip(b).map(|(a, b)| Self::exact(f64::from(*a) * f64::from(*b))))
    }
}

fn fp8_step(value: f64) -> f64 {
    (value.abs().log2().floor().max(-6.0) - 3.0).exp2()
}

/// The nearest BF16, for a finite value.
pub fn bf16(value: f32) -> f32 {
    let step = (f64::from(value).abs().log2().floor().max(-126.0) - 7.0).exp2();
    nearest(value, step)
}

fn nearest(value: f32, step: f64) -> f32 {
    ((f64::from(value) / step).round_ties_even() * step) as f32
}

/// The nearest E4M3 value, for one within its range.
pub fn fp8(value: f32) -> f32 {
    nearest(value, fp8_step(value.into()))
}

impl Add for Approx {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { value: self.value + other.value, error: self.error + other.error }.loosen(UNIT)
    }
}

impl Mul for Approx {
    type Output = Self;

    fn mul(self, other: Self) -> Self {
        let error = self.error * (other.value.abs() + other.error) + other.error * self.value.abs();
        Self { value: self.value * other.value, error }.loosen(UNIT)
    }
}

impl Neg for Approx {
    type Output = Self;

    fn neg(self) -> Self {
        Self { value: -self.value, ..self }
    }
}

impl Sub for Approx {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.add(-other)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn about(value: f64, error: f64) -> Approx {
        Approx { value, error }
    }

    /// The error is compared in units, so that a single one shows.
    #[track_caller]
    fn assert_is(found: Approx, value: f64, error: f64) {
        let is_near = (found.value - value).abs() < 1e-12;
        assert!(is_near && (found.error - error).abs() < UNIT / 100.0, "{found:?}");
    }

    #[test]
    fn arithmetic_carries_both_errors_and_adds_one_rounding() {
        let a = about(-3.0, 0.5);
        let b = about(5.0, 0.25);
        assert_eq!(UNIT, 1.0 / 8_388_608.0);
        assert_is(a + b, 2.0, 0.75 + 2.75 * UNIT);
        assert_is(a - b, -8.0, 0.75 + 8.75 * UNIT);
        assert_is(-a, 3.0, 0.5);
        // The far corner is 3.5 by 5.25.
        assert_is(a * b, -15.0, 3.375 + 18.375 * UNIT);
    }

    #[test]
    fn a_sum_allows_a_rounding_of_all_its_magnitudes_for_each_term() {
        let terms = [about(4.0, 0.5), about(-7.0, 0.25), about(1.0, 0.0)];
        assert_is(Approx::sum(terms), -2.0, 0.75 + 3.0 * 12.75 * UNIT);
        assert_is(Approx::dot(&[2.0, -3.0], &[5.0, 7.0]), -11.0, 2.0 * 31.0 * UNIT);
    }

    #[test]
    fn a_function_takes_its_worse_end_and_four_roundings() {
        assert_is(about(3.0, 1.0).map(|x| x * x), 9.0, 7.0 + 4.0 * 16.0 * UNIT);
        assert_is(about(2.0, 1.5).map(f64::recip), 0.5, 1.5 + 4.0 * 2.0 * UNIT);
        let power = 3f64.exp();
        assert_is(Approx::exact(3.0).exp(), power, power * (3.0 * 2.0 + 4.0) * UNIT);
        // The slope is a quarter, over 4 units of the power and 2 of the sum.
        assert_is(Approx::exact(0.0).sigmoid(), 0.5, (6.0 / 4.0 + 2.0) * UNIT);
        assert!((Approx::exact(3f64.ln()).sigmoid().value - 0.75).abs() < 1e-12);
    }

    #[test]
    fn storing_allows_half_a_step_of_the_format() {
        assert_is(about(-3.0, 1.0).rounded(true), -3.0, 1.0 + 4.0 / 256.0);
        assert_is(about(-3.0, 1.0).rounded(false), -3.0, 1.0);
        assert_is(about(-3.0, 1.5).rounded_to_fp8(), -3.0, 1.5 + 0.25);
        assert_is(about(3.0, 0.0).rounded_to_fp8(), 3.0, 0.125);
        assert_is(about(1e-4, 0.0).rounded_to_fp8(), 1e-4, 1.0 / 1024.0);
    }

    #[test]
    fn the_nearest_value_of_a_format_breaks_ties_to_even() {
        assert_eq!([257.0, 259.0, -515.0, 0.0].map(bf16), [256.0, 260.0, -516.0, 0.0]);
        assert_eq!(bf16(f32::from_bits(0x1_4000)).to_bits(), 0x1_0000);
        assert_eq!([17.0, 19.0, -0.3, 0.003].map(fp8), [16.0, 20.0, -0.3125, 2.0 / 512.0]);
    }
}
