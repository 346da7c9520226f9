//! Sampled tokens against the distributions that they should have.

use proofmark_oracles::Pin;
use proofmark_tests::{engine, root, run};
use serde_json::{Value, json};

const DRAWS: usize = 3000;

fn outputs(requests: impl Iterator<Item = Value>) -> Vec<Vec<u32>> {
    let lines = String::from_iter(requests.map(|request| format!("{request}\n")));
    let flags = "generate --backend=cpu --model=specs/fixtures/models/qwen3-micro --precision=f32 \
                 --requests=/dev/stdin --concurrency=32 --ignore-eos --json";
    let ran = run(engine().args(flags.split(' ')).current_dir(root()), &lines).exits(0);
    let ids = |line: &Value| serde_json::from_value(line["output_ids"].clone()).unwrap();
    ran.json_lines().iter().map(ids).collect()
}

/// `bins` holds the bin of each draw. A true distribution fails about once in 10,000 times.
#[track_caller]
fn assert_drawn_from(chances: &[f64], bins: &[usize], what: &str) {
    let counts =
        Vec::from_iter((0..chances.len()).map(|bin| bins.iter().filter(|it| **it == bin).count()));
    let terms = chances.iter().zip(&counts).map(|(chance, &count)| {
        let expected = chance * bins.len() as f64;
        if (count, expected) == (0, 0.0) {
            0.0
        } else {
            (count as f64 - expected).powi(2) / expected
        }
    });
    // Wilson and Hilferty's approximation of the quantile, at 3.72 standard deviations.
    let freedom = chances.iter().filter(|chance| **chance > 0.0).count() as f64 - 1.0;
    let variance = 2.0 / (9.0 * freedom);
    let bound = freedom * (1.0 - variance + 3.72 * variance.sqrt()).powi(3);
    assert!(terms.sum::<f64>() < bound, "not the distribution of {what}: {counts:?}, {chances:?}");
}

#[test]
fn first_tokens_follow_the_oracles_softmax() {
    let truth = Pin::load(&root().join("oracles/pins/qwen3-micro.short")).unwrap().unwrap().truth;
    let (ids, logprobs) = truth.top(0, 0..1);
    // The pin has only the likeliest tokens, so any other temperature needs a top-k within them.
    for (temperature, top_k, top_p) in
        [(1.0, 0, 1.0), (1.0, 0, 0.7), (2.0, 5, 1.0), (0.6, 20, 1.0), (3.0, 12, 0.6)]
    {
        let weigh = |logprob: &f32| (f64::from(*logprob) / temperature).exp();
        let mut weights = Vec::from_iter(logprobs.iter().map(weigh));
        weights.push(1.0 - weights.iter().sum::<f64>());
        if top_k > 0 {
            weights[top_k..].fill(0.0);
        }
        let mut wanted = top_p * weights.iter().sum::<f64>();
        for weight in &mut weights {
            (*weight, wanted) = (if wanted > 0.0 { *weight } else { 0.0 }, wanted - *weight);
        }
        assert!(top_p == 1.0 || weights[ids.len()] == 0.0, "the nucleus lies within the pin");
        let chances = Vec::from_iter(weights.iter().map(|it| it / weights.iter().sum::<f64>()));

        let request = |seed| {
            json!({
                "prompt_ids": truth.sequences[0].prompt_ids, "max_tokens": 1, "seed": seed,
                "temperature": temperature, "top_k": top_k, "top_p": top_p,
            })
        };
        let rank =
            |output: &Vec<u32>| ids.iter().position(|id| *id == output[0]).unwrap_or(ids.len());
        let ranks = Vec::from_iter(outputs((0..DRAWS).map(request)).iter().map(rank));
        assert_drawn_from(&chances, &ranks, &request(0).to_string());
    }
}

#[test]
fn each_position_and_each_unseeded_request_draws_afresh() {
    // So hot that all 256 tokens are equally likely.
    let request =
        |seed| json!({"prompt_ids": [1], "max_tokens": 480, "temperature": 1e9, "seed": seed});
    let all = outputs([Some(7), None, None].map(request).into_iter());
    let bins = Vec::from_iter(all[0].iter().map(|token| *token as usize / 16));
    assert_drawn_from(&[1.0 / 16.0; 16], &bins, "one request's tokens");
    assert_ne!(all[1], all[2], "not the distribution of two requests without seeds");
}
