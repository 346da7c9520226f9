//! The reference sampler: the draw that `docs/protocol.md` defines, in FP64.
//!
//! An engine works out each token's weight in F32, so every weight here is an interval. A token is
//! admitted if some weights within those intervals would draw it.

use proofmark_protocol::Request;

use crate::evidence::ReferenceDraw;

/// A weight's relative error, for each nat of its exponent and once more for `exp` itself. The
/// exponent is rounded five times, by 2^-24 each, and a GPU's `exp` is off by up to 2^-22.
const ERROR_PER_NAT: f64 = 1.0 / (1 << 21) as f64;
/// An engine may round each weight down to a multiple of this, so that its sums are exact.
const WEIGHT_STEP: f64 = 1.0 / (1 << 30) as f64;

#[derive(Clone, Copy)]
pub(super) struct Weight {
    pub token: u32,
    pub logit: f32,
    pub least: f64,
    pub most: f64,
}

/// Draws the request's token at `position` from a row of logits, and scores the one that was `drawn`.
pub fn reference_draw(
    request: &Request,
    position: usize,
    logits: &[f32],
    drawn: u32,
) -> ReferenceDraw {
    let top = f64::from(logits.iter().copied().fold(f32::NEG_INFINITY, f32::max));
    let mass: f64 = logits.iter().map(|logit| (f64::from(*logit) - top).exp()).sum();
    if !mass.is_finite() {
        return ReferenceDraw { tokens: Vec::new(), logprob: None };
    }
    let temperature = f64::from(request.temperature.unwrap_or(1.0));
    let weigh = |(token, &logit): (u32, &f32)| {
        let below = (top - f64::from(logit)) / temperature;
        logit.is_finite().then(|| weight(token, logit, below))
    };
    let lowest = lowest_kept(logits, request.top_k);
    let kept = (0..).zip(logits).filter(|(_, logit)| **logit >= lowest);
    let mut weights = Vec::from_iter(kept.filter_map(weigh));
    if let Some(top_p) = request.top_p.filter(|top_p| *top_p < 1.0) {
        keep_nucleus(&mut weights, top_p.into());
    }
    let logprob = logits.get(drawn as usize).map(|logit| f64::from(*logit) - top - mass.ln());
    ReferenceDraw {
        tokens: admitted(weights, uniform(request.seed.unwrap_or(0), position)),
        logprob: logprob.filter(|logprob| logprob.is_finite()),
    }
}

/// `below` is how far the logit lies under the top one, over the temperature.
pub(super) fn weight(token: u32, logit: f32, below: f64) -> Weight {
    let exact = (-below).exp();
    let error = exact * ERROR_PER_NAT * (below + 1.0);
    Weight { token, logit, least: (exact - error - WEIGHT_STEP).max(0.0), most: exact + error }
}

/// Returns the lowest logit that top-k keeps. Tokens that tie with it are kept too.
fn lowest_kept(logits: &[f32], top_k: Option<u32>) -> f32 {
    match top_k.map(|count| count as usize).filter(|count| (1..logits.len()).contains(count)) {
        Some(count) => *logits.to_vec().select_nth_unstable_by(count - 1, |a, b| b.total_cmp(a)).1,
        None => f32::NEG_INFINITY,
    }
}

fn totals(weights: &[Weight]) -> (f64, f64) {
    weights.iter().fold((0.0, 0.0), |(least, most), it| (least + it.least, most + it.most))
}

/// Keeps a token if the likelier ones hold at most `top_p` of the weight. One that is too near the
/// edge to call may weigh nothing.
pub(super) fn keep_nucleus(weights: &mut [Weight], top_p: f64) {
    let (least_total, most_total) = totals(weights);
    weights.sort_by(|a, b| b.logit.total_cmp(&a.logit));
    let mut least_above = 0.0;
    let mut most_above = 0.0;
    for tied in weights.chunk_by_mut(|a, b| a.logit == b.logit) {
        let (least, most) = totals(tied);
        for weight in tied {
            if most_above > top_p * least_total {
                weight.least = 0.0;
            }
            if least_above > top_p * most_total {
                weight.most = 0.0;
            }
        }
        least_above += least;
        most_above += most;
    }
}

/// Going down from the highest id, the draw is the first token at which the running weight exceeds
/// `uniform` times the whole.
pub(super) fn admitted(mut weights: Vec<Weight>, uniform: f64) -> Vec<u32> {
    let (least_total, most_total) = totals(&weights);
    weights.sort_by_key(|weight| weight.token);
    let mut least_sum = 0.0;
    let mut most_sum = 0.0;
    let mut tokens = Vec::new();
    for weight in weights.iter().rev() {
        let may_be_open = least_sum <= uniform * most_total;
        least_sum += weight.least;
        most_sum += weight.most;
        if may_be_open && weight.most > 0.0 && most_sum > uniform * least_total {
            tokens.push(weight.token);
        }
    }
    tokens
}

/// Returns the draw's number in [0, 1), which depends on the seed and the position alone.
pub(super) fn uniform(seed: u64, position: usize) -> f64 {
    let bits = split_mix_64(split_mix_64(seed) ^ position as u64) >> 32;
    bits as f64 / 2f64.powi(32)
}

pub(super) fn split_mix_64(state: u64) -> u64 {
    let mut value = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
    for (shift, factor) in [(30, 0xbf58_476d_1ce4_e5b9), (27, 0x94d0_49bb_1331_11eb)] {
        value = (value ^ value >> shift).wrapping_mul(factor);
    }
    value ^ value >> 31
}
