use proofmark_oracles::Sequence;
use proofmark_protocol::Floats;

use super::*;
use crate::judge::fixtures::{Wanted, id};
use crate::judge::rules::reference_draw;

/// The reference sampler stands in for an engine, after `edit` has changed each request.
fn draws(prompt: &Prompt, logits: &[f32], edit: fn(&mut Request)) -> Draws {
    let output = |mut request: Request| {
        edit(&mut request);
        let draw = |position| reference_draw(&request, position, logits, 0).tokens[0];
        Vec::from_iter((0..request.max_tokens.unwrap()).map(draw))
    };
    let first = |filter| prompt.first_tokens(filter).into_iter().flat_map(output).collect();
    Draws {
        logprobs: Floats(prompt.top_logprobs.into()),
        first_tokens: prompt.filters(prompt.top_logprobs).into_iter().map(first).collect(),
        hot: prompt.hot(true).into_iter().map(output).collect(),
        distinct_unseeded: HOT_REQUESTS,
    }
}

/// Returns 64 falling logits, whose exponentials add up to 1.
fn logits() -> Vec<f32> {
    let logits = (0..64).map(|rank| -(rank as f32) / 4.0);
    let mass: f32 = logits.clone().map(f32::exp).sum();
    logits.map(|logit| logit - mass.ln()).collect()
}

fn finding(edit: fn(&mut Request), spoil: fn(&mut Draws)) -> Finding {
    let logits = logits();
    let top_ids = Vec::from_iter(0..TOP as u32);
    let prompt = Prompt { ids: &[1], top_ids: &top_ids, top_logprobs: &logits[..TOP] };
    let mut draws = draws(&prompt, &logits, edit);
    spoil(&mut draws);
    let judged = judge_draws(&id("a"), &prompt, 0.1, &draws);
    judged.map_or_else(|finding| finding, |_| Finding::Holds(String::new()))
}

fn wrong(words: &'static str) -> Wanted {
    Wanted::Broken(Cause::Assertion(Assertion::WrongDistribution), words)
}

#[test]
fn any_generator_passes_and_no_other_filter_does() {
    Wanted::Holds("").assert(&finding(|_| {}, |_| {}));
    Wanted::Holds("").assert(&finding(|it| it.seed = it.seed.map(|seed| !seed), |_| {}));
    for (edit, words) in [
        ((|it| it.top_k = it.top_k.map(|count| count + 1)) as fn(&mut Request), "leave out"),
        (|it| it.top_k = it.top_k.map(|count| count - 1), "chi-squared"),
        (|it| it.top_p = None, "leave out"),
        (|it| it.temperature = it.temperature.map(|it| it * 1.5), ""),
        (|it| it.seed = it.seed.map(|seed| seed % 16), "chi-squared"),
    ] {
        wrong(words).assert(&finding(edit, |_| {}));
    }
}

#[test]
fn draws_must_be_fresh_whole_and_from_the_oracles_row() {
    let spoilt = |spoil| finding(|_| {}, spoil);
    wrong("depends on").assert(&spoilt(|it| it.hot.iter_mut().for_each(|it| it.fill(7))));
    wrong("gave 31 outputs").assert(&spoilt(|it| it.distinct_unseeded -= 1));
    Wanted::Guard("lacks").assert(&spoilt(|it| it.first_tokens[4].truncate(9)));
    Wanted::Guard("lacks").assert(&spoilt(|it| it.logprobs.0[3] = f32::NAN));
    Wanted::Broken(Cause::Assertion(Assertion::OutOfBand), "off by 0.200")
        .assert(&spoilt(|it| it.logprobs.0[19] -= 0.2));
}

#[test]
fn the_shortest_prompt_that_has_room_is_asked_for_its_pinned_tokens() {
    let sequence = |prompt: usize, output| Sequence {
        prompt_ids: vec![prompt as u32; prompt],
        output_ids: vec![0; output],
    };
    let sequences = vec![sequence(1, HOT_TOKENS - 1), sequence(2, HOT_TOKENS), sequence(3, 9)];
    let top_ids = Vec::from_iter(0..24 * TOP as u32);
    let mut truth = Truth { sequences, top_logprobs: Floats(vec![-1.0; top_ids.len()]), top_ids };
    let prompt = Prompt::of(&truth).unwrap();
    let probe = prompt.probe();
    assert_eq!((probe.prompt_ids, probe.max_tokens), (Some(vec![2, 2]), Some(1)));
    assert_eq!(probe.probe_ids, [&truth.top_ids[7 * TOP..8 * TOP]]);
    assert!(prompt.hot(false).iter().all(|it| (it.temperature, it.seed) == (Some(HOT), None)));
    truth.sequences.truncate(1);
    Wanted::Pending("8 tokens").assert(&Prompt::of(&truth).err().unwrap());
}

#[test]
fn top_p_lies_halfway_through_the_last_token_that_it_keeps() {
    let halving = Vec::from_iter((1..=TOP).map(|rank| -(rank as f32) * 2_f32.ln()));
    let prompt = Prompt { ids: &[1], top_ids: &[], top_logprobs: &halving };
    let filters = prompt.filters(&halving);
    assert_eq!(filters[0].to_string(), "temperature 2 with top-k 5");
    // 1/2 + 1/4 + 1/16.
    assert!((filters[3].top_p.unwrap() - 0.8125).abs() < 1e-6);
}

#[test]
fn the_bound_is_the_chi_squared_quantile_of_the_pooled_bins() {
    let counted = |counts: &[usize]| {
        Vec::from_iter(counts.iter().enumerate().flat_map(|(bin, count)| vec![bin; *count]))
    };
    let fit = |chances: &[f64], counts: &[usize]| fit(chances, counted(counts).into_iter());
    // With 3 degrees of freedom the approximation gives 32.8, where the quantile is 30.6.
    let refused = fit(&[0.25; 4], &[50, 0, 25, 25]);
    assert_eq!(refused.unwrap_err(), "chi-squared is 50.0, and its bound 32.8");
    let share = fit(&[0.25; 4], &[35, 15, 25, 25]).unwrap();
    assert!((share - 8.0 / 32.8).abs() < 1e-3, "{share}");
    // The first two bins expect 5 each, and count as one.
    assert_eq!(fit(&[0.0625, 0.0625, 0.375, 0.5], &[10, 0, 30, 40]), Ok(0.0));
}

#[test]
fn a_prompt_whose_next_token_is_all_but_certain_is_passed_over() {
    let sequence =
        |length| Sequence { prompt_ids: vec![1; length], output_ids: vec![0; HOT_TOKENS] };
    let peaked = Vec::from_iter((0..TOP).map(|rank| -3.0 * rank as f32 - 0.06));
    let rows = [peaked.repeat(HOT_TOKENS), logits()[..TOP].repeat(HOT_TOKENS)].concat();
    let sequences = vec![sequence(1), sequence(2)];
    let mut truth = Truth { sequences, top_ids: vec![0; rows.len()], top_logprobs: Floats(rows) };
    assert_eq!(Prompt::of(&truth).unwrap().ids, [1, 1]);
    truth.sequences.truncate(1);
    Wanted::Pending("in doubt").assert(&Prompt::of(&truth).err().unwrap());
}
