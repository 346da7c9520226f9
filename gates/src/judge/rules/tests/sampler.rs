use proofmark_protocol::Request;

use crate::judge::rules::reference_draw;
use crate::judge::rules::sampler::{Weight, admitted, keep_nucleus, split_mix_64, uniform, weight};

/// Probabilities of 1, 4, 2, 2, 0 and 7 sixteenths.
fn logits() -> [f32; 6] {
    [1f32, 4.0, 2.0, 2.0, 0.0, 7.0].map(|weight| weight.ln() + 3.0)
}

/// Draws 400 tokens, and holds each to the place of its uniform number among these weights.
#[track_caller]
fn draws_by(temperature: f32, top_k: Option<u32>, top_p: Option<f32>, weights: [f64; 6]) {
    let request = Request {
        temperature: Some(temperature),
        top_k,
        top_p,
        seed: Some(3),
        ..Request::default()
    };
    for position in 0..400 {
        let needed = uniform(3, position) * weights.iter().sum::<f64>();
        let wanted = (0..6).rfind(|token| weights[*token..].iter().sum::<f64>() > needed).unwrap();
        assert_eq!(reference_draw(&request, position, &logits(), 0).tokens, [wanted as u32]);
    }
}

#[test]
fn temperature_then_top_k_then_top_p_decide_the_weights_and_ties_are_kept() {
    let all = [1.0, 4.0, 2.0, 2.0, 0.0, 7.0];
    draws_by(1.0, None, None, all);
    draws_by(1.0, Some(0), Some(1.0), all);
    draws_by(1.0, Some(99), None, all);
    draws_by(0.5, None, None, all.map(|weight| weight * weight));
    draws_by(1.0, Some(1), None, [0.0, 0.0, 0.0, 0.0, 0.0, 7.0]);
    draws_by(1.0, Some(2), None, [0.0, 4.0, 0.0, 0.0, 0.0, 7.0]);
    draws_by(1.0, Some(3), None, [0.0, 4.0, 2.0, 2.0, 0.0, 7.0]);
    draws_by(1.0, None, Some(0.43), [0.0, 0.0, 0.0, 0.0, 0.0, 7.0]);
    draws_by(1.0, None, Some(0.44), [0.0, 4.0, 0.0, 0.0, 0.0, 7.0]);
    draws_by(1.0, None, Some(0.7), [0.0, 4.0, 2.0, 2.0, 0.0, 7.0]);
    draws_by(1.0, Some(2), Some(0.6), [0.0, 0.0, 0.0, 0.0, 0.0, 7.0]);
}

#[test]
fn a_token_is_scored_by_the_whole_row_at_temperature_one() {
    let request = Request { temperature: Some(0.1), top_k: Some(1), ..Request::default() };
    let scored = |token| reference_draw(&request, 0, &logits(), token).logprob;
    assert!((scored(1).unwrap() - 0.25f64.ln()).abs() < 1e-6);
    assert_eq!([scored(4), scored(6)], [None, None]);
}

#[test]
fn a_row_that_is_empty_or_not_finite_draws_nothing() {
    let request = Request { temperature: Some(1.0), ..Request::default() };
    for row in [&[][..], &[0.0, f32::NAN], &[0.0, f32::INFINITY]] {
        let draw = reference_draw(&request, 0, row, 0);
        assert_eq!((draw.tokens.len(), draw.logprob), (0, None));
    }
}

#[test]
fn the_uniform_number_is_the_top_half_of_split_mix_64() {
    // The generator's first two outputs from the state 0.
    assert_eq!(split_mix_64(0), 0xe220_a839_7b1d_cdaf);
    assert_eq!(split_mix_64(0x9e37_79b9_7f4a_7c15), 0x6e78_9e6a_a1b9_65f4);
    assert_eq!(uniform(0, 0xe220_a839_7b1d_cdaf), f64::from(0xe220_a839u32) / 4_294_967_296.0);
}

#[test]
fn a_weight_is_as_uncertain_as_f32_and_integer_sums_leave_it() {
    let Weight { least, most, .. } = weight(0, 0.0, 3.0);
    let exact = (-3f64).exp();
    assert!(((most / exact - 1.0) * 2f64.powi(21) - 4.0).abs() < 1e-6);
    assert!(((2.0 * exact - most - least) * 2f64.powi(30) - 1.0).abs() < 1e-6);
    assert_eq!(weight(0, 0.0, 30.0).least, 0.0);
}

/// Four tokens from the likeliest down, each of which weighs from 0.9 to 1.1 times 8, 4, 2 and 1.
fn uncertain() -> Vec<Weight> {
    let weight = |(token, exact): (u32, f64)| Weight {
        token,
        logit: exact as f32,
        least: 0.9 * exact,
        most: 1.1 * exact,
    };
    (0..).zip([8.0, 4.0, 2.0, 1.0]).map(weight).collect()
}

#[test]
fn near_a_boundary_either_token_is_admitted() {
    // Tokens 3 and 2 hold from 2.7 / 16.5 to 3.3 / 13.5 of the weight.
    let drawn = [0.16, 0.17, 0.24, 0.25].map(|uniform| admitted(uncertain(), uniform));
    assert_eq!(drawn, [vec![2], vec![2, 1], vec![2, 1], vec![1]]);
}

#[test]
fn near_the_edge_of_the_nucleus_a_token_may_be_in_or_out() {
    // Tokens 0 and 1 hold from 10.8 / 16.5 to 13.2 / 13.5 of the weight.
    let third = |top_p| {
        let mut weights = uncertain();
        keep_nucleus(&mut weights, top_p);
        (weights[2].most > 0.0).then_some(weights[2].least > 0.0)
    };
    assert_eq!([0.65, 0.66, 0.97, 0.98].map(third), [None, Some(false), Some(false), Some(true)]);
}
