//! Made-up distances, in which the oracle's BF16 noise is 1 and its F32 noise is 0.001.

use proofmark_oracles::Distances;
use proofmark_protocol::Floats;

use super::*;
use crate::evidence::Evidence;
use crate::judge::fixtures::Wanted::{Broken, Guard, Holds};
use crate::judge::fixtures::{OUTPUT_TOKENS, REQUESTS, check, claimed};
use crate::judge::rules::Cause;
use crate::plan::{Assertion, Rule};

const LAYERS: usize = 2;
const SECOND_MIXER: usize = 3;
const HEAD: usize = 5;

fn measured(spans: Vec<Span>, error: f32) -> Layers {
    let place = |index| {
        let rows = rows_at(Place::at(index, LAYERS), &spans).len();
        let all = |value| Floats(vec![value; rows]);
        RowDistances { error: all(error), bf16: all(1.0), f32: all(0.001) }
    };
    let places = (0..=HEAD).map(place).collect();
    let lengths = spans.iter().map(|span| span.rows).collect();
    Layers { distances: Distances { tool: String::new(), layers: LAYERS, lengths, places }, spans }
}

/// Two requests of 100 prompt rows and 28 decode rows.
fn healthy(error: f32) -> Layers {
    let span = |request| Span { request, prompt_length: Some(100), rows: 128 };
    measured(vec![span(0), span(1)], error)
}

fn fault(layers: &Layers, precision: Option<Precision>) -> String {
    let comparison = Comparison::of(layers, precision).unwrap();
    comparison.first_fault().map_or("none".into(), |(place, excess)| format!("{place}: {excess}"))
}

#[test]
fn a_fault_shows_whether_it_is_faint_and_wide_or_strong_and_narrow() {
    for (rows, error, words) in [
        (0..256, 2.2, "none"),
        (0..256, 2.4, "in prefill alone, first at prompt row 0 of request 0"),
        (0..256, 3.0, "in prefill and in decode"),
        (133..134, 5.9, "none"),
        (
            133..134,
            6.1,
            "in one row, and the limit is 6.0; it goes wrong in prefill alone, first at prompt row 5 of request 1",
        ),
        (100..128, 3.1, "in decode alone, first at decode row 100 of request 0"),
        (64..80, 3.1, "the median of 16 rows"),
        (7..8, f32::NAN, "its output is not finite"),
    ] {
        let mut layers = healthy(1.0);
        layers.distances.places[SECOND_MIXER].error.0[rows].fill(error);
        let found = fault(&layers, Some(Precision::Bf16));
        assert!(found.contains(words), "{error}: {found}");
        assert!(found == "none" || found.starts_with("the mixer of layer 1"), "{found}");
    }
}

#[test]
fn places_are_named_in_the_order_of_the_taps_and_the_first_is_blamed() {
    assert_eq!(Place::at(6, 3), Place { layer: Some(2), part: Part::Mlp });
    let mut layers = healthy(1.0);
    let names = [
        "the embedding",
        "the mixer of layer 0",
        "the MLP of layer 0",
        "the mixer of layer 1",
        "the MLP of layer 1",
        "the head",
    ];
    for (index, name) in names.iter().enumerate().rev() {
        layers.distances.places[index].error.0[0] = 9.0;
        let found = fault(&layers, Some(Precision::Bf16));
        assert!(found.starts_with(name), "{found}");
        assert_eq!(found.ends_with("row 99 of request 0"), index == HEAD, "{found}");
    }
}

#[test]
fn a_row_is_held_to_its_own_noise_or_else_to_the_median_rows() {
    for (noise, error, is_fault) in [
        (100.0, 100.0, false),
        (0.01, 1.0, false),
        (100.0, 700.0, true),
        (f32::INFINITY, 1.0, true),
    ] {
        let mut layers = healthy(1.0);
        layers.distances.places[1].bf16.0[0] = noise;
        layers.distances.places[1].error.0[0] = error;
        assert_eq!(fault(&layers, Some(Precision::Bf16)) != "none", is_fault, "{noise} {error}");
    }
}

#[test]
fn one_part_that_is_as_exact_as_f32_holds_all_to_that() {
    let mut layers = healthy(0.5);
    layers.distances.places[0].error.0.fill(0.0);
    assert_eq!(fault(&layers, None), "none");
    layers.distances.places[1].error.0.fill(0.001);
    assert!(fault(&layers, None).starts_with("the MLP of layer 0"));
    assert_eq!(fault(&layers, Some(Precision::Bf16)), "none");
    // A part that adds next to nothing is exact in any precision.
    layers.distances.places[1].bf16.0.fill(0.002);
    assert_eq!(fault(&layers, None), "none");
}

#[test]
fn the_group_that_is_furthest_over_its_limit_is_the_one_named() {
    // Against limits of 6 for one row and 3 for sixteen. The rows of request 0 come first.
    for (first, second, words) in [
        ((0..1, 9.0), (128..144, 4.0), "9.0 times the oracle's own in one row"),
        ((0..1, 9.0), (128..144, 5.0), "5.0 times the oracle's own in the median of 16 rows"),
        ((0..16, 5.0), (128..129, 9.0), "5.0 times the oracle's own in the median of 16 rows"),
        ((0..16, 4.0), (128..129, 9.0), "9.0 times the oracle's own in one row"),
        ((0..1, 6.0), (128..144, 3.0), "none"),
    ] {
        let mut layers = healthy(1.0);
        for (rows, error) in [first, second] {
            layers.distances.places[1].error.0[rows].fill(error);
        }
        let found = fault(&layers, Some(Precision::Bf16));
        assert!(found.contains(words), "{found}");
    }
}

#[test]
fn a_faint_fault_of_one_phase_shows_in_the_rows_of_all_requests_together() {
    let mut layers = healthy(1.0);
    // The limit is 2.53 for all 56 decode rows, and 2.76 for the 28 of one request.
    for rows in [100..128, 228..256] {
        layers.distances.places[1].error.0[rows].fill(2.6);
    }
    let found = fault(&layers, Some(Precision::Bf16));
    assert!(found.contains("the median of 56 rows"), "{found}");
}

#[test]
fn a_taps_file_has_no_phases_and_no_head() {
    let mut layers = measured(vec![Span { request: 0, prompt_length: None, rows: 8 }], 1.0);
    layers.distances.places.truncate(HEAD);
    layers.distances.places[0].bf16.0.fill(0.0);
    layers.distances.places[0].error.0.fill(0.0);
    let comparison = Comparison::of(&layers, None).unwrap();
    assert_eq!(comparison.precision.to_string(), "BF16");
    assert_eq!(Precision::named("bf16"), Some(comparison.precision));
    assert_eq!(comparison.places[0].median_ratio, 0.0);
    layers.distances.places[2].error.0[3] = 7.0;
    assert!(fault(&layers, None).ends_with("; it goes wrong first at row 3"));
}

#[test]
fn the_median_of_an_even_number_is_the_lower_middle_one() {
    assert_eq!(median(vec![6.0, 1.0, 5.0, 2.0, 4.0, 3.0]), 3.0);
}

fn evidence() -> Evidence {
    let mut evidence = claimed(Rule::Layers, &["a", "a (tapped)"]);
    let span =
        |request| Span { request, prompt_length: Some(request + 1), rows: request + OUTPUT_TOKENS };
    evidence.answer_mut("a (tapped)").layers =
        Some(measured((0..REQUESTS).map(span).collect(), 0.5));
    evidence
}

fn layers(evidence: &mut Evidence) -> &mut Layers {
    evidence.answer_mut("a (tapped)").layers.as_mut().unwrap()
}

#[test]
fn the_rule_needs_every_row_of_every_place_and_the_logits_of_the_untapped_run() {
    let wrong = |words| Broken(Cause::Assertion(Assertion::LayerWrong), words);
    check(
        evidence,
        &[
            (|_| {}, Holds("9 rows; the worst part has 0.50")),
            (|e| layers(e).distances.places[4].error.0[8] = 7.0, wrong("the MLP of layer 1")),
            (|e| e.resolve("a (tapped)", "precision", "f32"), wrong("the embedding")),
            (|e| e.answer_mut("a (tapped)").layers = None, Guard("were not measured")),
            (|e| layers(e).distances.places.truncate(HEAD), Guard("some parts were not")),
            (|e| layers(e).distances.places[2].bf16.0.truncate(8), Guard("lacks some rows")),
            (|e| layers(e).distances.lengths[0] += 1, Guard("other rows")),
            (|e| layers(e).spans[1].rows -= 1, Guard("lacks some taps of request 1")),
            (|e| e.completion_mut("a", 0).digests[2].push('x'), Guard("tapping changed the run")),
        ],
    );
}

#[test]
fn logits_that_tapping_changed_are_the_engines_failure() {
    let mut evidence = evidence();
    evidence.completion_mut("a", 0).digests[2].push('x');
    assert!(evidence.judge().engine_failure(&evidence.plan.claims[0], &evidence.shipped).is_some());
}
