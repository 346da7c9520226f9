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

#[derive(Clone, Copy, Debug)]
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
