//! Drawing a token: temperature, then top-k, then top-p, then min-p. `sample.hip` does all but the last on a GPU.
//!
//! Tokens that tie with the last one kept are kept too. Weights are integers, with 2^30 for the
//! likeliest token, so their sums are exact in any order.

use std::hash::{BuildHasher, RandomState};

use proofmark_protocol::Request;
use rayon::prelude::*;

use crate::batch::{Draw, NONE, Output};
use crate::ops::Picked;

/// A request's settings. The default is greedy.
#[derive(Clone, Copy, Default)]
pub struct Sampling {
    filters: Draw,
    seed: u64,
}

/// SplitMix64.
fn mix(x: u64) -> u64 {
    let x = x.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ x >> 31
}

impl Sampling {
    pub fn of(request: &Request) -> Result<Self, String> {
        let temperature = request.temperature.unwrap_or(0.0);
        let top_p = request.top_p.unwrap_or(1.0);
        if !(0.0..=f32::MAX).contains(&temperature) {
            return Err(format!("the temperature {temperature} is negative or not finite"));
        } else if !(top_p > 0.0 && top_p <= 1.0) {
            return Err(format!("`top_p` is {top_p}, and must be above 0 and at most 1"));
        } else if temperature == 0.0 || request.forced_ids.is_some() {
            return Ok(Self::default());
        }
        let filters = Draw {
            inverse_temperature: temperature.recip().min(f32::MAX),
            top_k: request.top_k.unwrap_or(0),
            top_p: (f64::from(top_p) * 2f64.powi(32)) as u32,
            uniform: 0,
        };
        Ok(Self { filters, seed: request.seed.unwrap_or_else(|| RandomState::new().hash_one(0)) })
    }

    /// Returns the draw for the output token at this position.
    pub fn at(self, position: usize) -> Draw {
        Draw { uniform: (mix(mix(self.seed) ^ position as u64) >> 32) as u32, ..self.filters }
    }
}

/// `fraction` / 2^32 of `mass`, rounded down, and one more.
fn share(mass: u64, fraction: u32) -> u64 {
    ((u128::from(mass) * u128::from(fraction)) >> 32) as u64 + 1
}

/// The place at which the running sum reaches `needed`.
fn reach(needed: u64, mut weights: impl Iterator<Item = u64>) -> usize {
    let mut sum = 0;
    let place = weights.position(|weight| {
        sum += weight;
        sum >= needed
    });
    place.expect("a share is at most the whole")
}

impl Draw {
    /// Returns the token that is drawn. `top` is the largest logit, and no logit is NaN.
    pub fn token(self, logits: &[f32], top: f32, min_p: f32) -> usize {
        let weight = |logit: f32, least: f32| match logit >= least {
            true => (((logit - top) * self.inverse_temperature).exp() * (1 << 30) as f32) as u64,
            false => 0,
        };
        let mass = |least| logits.iter().map(|logit| weight(*logit, least)).sum();
        let falling = |a: &f32, b: &f32| b.total_cmp(a);
        let mut least = f32::NEG_INFINITY;
        if (1..logits.len()).contains(&(self.top_k as usize)) {
            least = *logits.to_vec().select_nth_unstable_by(self.top_k as usize - 1, falling).1;
        }
        if self.top_p != NONE {
            let mut kept =
                Vec::from_iter(logits.iter().copied().filter(|it| weight(*it, least) > 0));
            kept.sort_unstable_by(falling);
            let needed = share(mass(least), self.top_p);
            let last = reach(needed, kept.iter().map(|logit| weight(*logit, least)));
            least = kept[last];
        }
        least = least.max(top + min_p.ln() / self.inverse_temperature);
        let from_end = logits.iter().rev().map(|logit| weight(*logit, least));
        logits.len() - 1 - reach(share(mass(least), self.uniform), from_end)
    }
}

/// Replaces the greedy choice of each row that samples. A row that is not finite keeps its NaN.
pub fn sample(outputs: &[Output], logits: &[f32], picks: &mut [Picked]) {
    let rows = logits.par_chunks(logits.len() / picks.len());
    picks.par_iter_mut().zip(outputs).zip(rows).for_each(|((picked, output), logits)| {
        if !output.draw.is_greedy() && picked.mass.is_finite() {
            let token = output.draw.token(logits, picked.top_logit, 0.0);
            picked.top = token as u32;
            picked.forced_logit = logits[token];
        }
    });
}

/// The ids and the values of the `count` largest logits, from the top. A tie goes to the lower id.
pub fn largest(logits: &[f32], count: usize) -> Vec<(u32, f32)> {
    let mut kept: Vec<(u32, f32)> = Vec::with_capacity(count + 1);
    for (id, &logit) in (0..).zip(logits) {
        if kept.len() < count || kept.last().is_some_and(|last| logit > last.1) {
            kept.insert(kept.partition_point(|other| other.1 >= logit), (id, logit));
            kept.truncate(count);
        }
    }
    kept
}

#[cfg(test)]
mod tests {
    use super::*;

    fn extremes(temperature: f32, top_k: u32, top_p: f32) -> [usize; 2] {
        let temperature = Some(temperature);
        let top_k = Some(top_k);
        let top_p = Some(top_p);
        let request = Request { temperature, top_k, top_p, ..Request::default() };
        let filters = Sampling::of(&request).unwrap().filters;
        let logits = [f32::NEG_INFINITY, 0.0, 1.0, 2.0, 1.0, -1.0, -99.0];
        [u32::MAX, 0].map(|uniform| Draw { uniform, ..filters }.token(&logits, 2.0, 0.0))
    }

    #[test]
    fn the_extreme_draws_are_the_first_and_last_tokens_that_are_kept() {
        assert_eq!(extremes(1.0, 0, 1.0), [1, 5]);
        assert_eq!(extremes(1.0, 7, 1.0), [1, 5]);
        assert_eq!(extremes(1.0, 2, 1.0), [2, 4]);
        assert_eq!(extremes(1.0, 0, 0.6), [2, 4]);
        assert_eq!(extremes(1.0, 1, 1.0), [3, 3]);
        assert_eq!(extremes(1.0, 0, 1e-30), [3, 3]);
        assert_eq!(extremes(1e-44, 0, 1.0), [3, 3]);
        assert_eq!(extremes(f32::MAX, 0, 1.0), [1, 6]);
    }
}
