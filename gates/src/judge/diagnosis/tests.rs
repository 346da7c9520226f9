use proofmark_oracles::TOP;

use super::*;
use crate::evidence::{ReferenceDraw, Stop};
use crate::judge::fixtures::{claimed, id, logprob, token};
use crate::plan::Compare;

const FORCED: &str = "a (forced by o)";
const RETRACED: &str = "a (forced on its own tokens)";

fn place(evidence: &Evidence) -> Place {
    evidence.diagnoses().remove(0).first_bad.unwrap()
}

/// Moves the log-probability of the pinned token of rank 3.
fn nudge(evidence: &mut Evidence, trial: &str, request: usize, position: usize, nats: f32) {
    evidence.completion_mut(trial, request).probes.0[position * TOP + 3] -= nats;
}

#[test]
fn a_check_that_holds_has_no_diagnosis() {
    assert_eq!(claimed(Rule::Precise, &[FORCED]).diagnoses(), []);
}

#[test]
fn the_first_bad_position_is_the_earliest_of_any_request_and_not_the_worst() {
    let mut evidence = claimed(Rule::Precise, &["healthy (forced by o)", FORCED]);
    evidence.workload_mut().requests[1].prompt = Some("Hello".into());
    nudge(&mut evidence, FORCED, 0, 3, 2.0);
    nudge(&mut evidence, FORCED, 1, 2, 0.5);
    let top = Choice { token: Some(token(1, 2, 0)), logprob: Some(logprob(0)) };
    let expected = Place {
        trial: id(FORCED),
        request: 1,
        prompt: Some("Hello".into()),
        prompt_ids: vec![7, 7],
        output_ids: vec![token(1, 0, 0), token(1, 1, 0)],
        position: 2,
        phase: Phase::Decode,
        reference: Reference::Oracle("o".into()),
        expected: top,
        found: top,
        excess: Some(Excess { statistic: Statistic::Max, nats: 0.5, bound_nats: 0.001 }),
    };
    assert_eq!(place(&evidence), expected);

    nudge(&mut evidence, FORCED, 1, 0, 0.002);
    assert_eq!((place(&evidence).position, place(&evidence).phase), (0, Phase::Prefill));
}

#[test]
fn a_positions_error_is_the_mean_and_the_largest_over_its_pinned_tokens() {
    let mut evidence = claimed(Rule::Precise, &[FORCED]);
    nudge(&mut evidence, FORCED, 1, 2, 2.5);
    let errors = evidence.judge().errors(&evidence.plan.claims[0], &evidence.shipped);
    let error = &errors[0].requests[1][2];
    assert_eq!((error.mean, error.max), (2.5 / TOP as f64, 2.5));
}

#[test]
fn an_error_within_the_band_is_not_blamed_and_a_wrong_choice_is_named() {
    let mut evidence = claimed(Rule::Distributional, &[FORCED]);
    nudge(&mut evidence, FORCED, 0, 0, 0.25);
    evidence.completion_mut(FORCED, 0).top_ids[1] = token(0, 1, 2);
    let place = place(&evidence);
    assert_eq!((place.position, place.excess.unwrap().statistic), (1, Statistic::Gap));
    assert_eq!(place.found, Choice { token: Some(token(0, 1, 2)), logprob: Some(logprob(2)) });
}

#[test]
fn a_free_run_is_not_blamed_for_what_follows_a_near_tie() {
    let free = "a (free beside o)";
    let mut evidence = claimed(Rule::Prefix { least_positions: 1 }, &[free]);
    evidence.completion_mut(free, 0).output_ids[0] = token(0, 0, 1);
    nudge(&mut evidence, free, 0, 1, 9.0);
    evidence.completion_mut(free, 1).output_ids[3] = 5;
    let place = place(&evidence);
    assert_eq!((place.request, place.position, place.found.token), (1, 3, Some(5)));
}

#[test]
fn runs_part_where_what_the_claim_compares_first_differs() {
    for (compare, position) in [(Compare::Tokens, 3), (Compare::Logits, 1)] {
        let mut evidence = claimed(Rule::Exact(compare), &["a", "b", "c"]);
        evidence.completion_mut("c", 0).digests[1] = "other".into();
        evidence.completion_mut("c", 0).output_ids[3] = 5;
        let place = place(&evidence);
        assert_eq!((place.trial, place.position), (id("c"), position));
        assert_eq!(place.reference, Reference::Trial(id("a")));
        assert_eq!(place.expected.token, Some(token(0, position, 0)));
    }
}

#[test]
fn a_wrong_free_token_is_set_beside_the_top_choice_or_the_reference_draw() {
    let mut evidence = claimed(Rule::FreeRunning, &[FORCED, RETRACED, "a"]);
    evidence.completion_mut("a", 1).output_ids[2] = 5;
    let greedy = place(&evidence);
    assert_eq!(greedy.reference, Reference::Trial(id(FORCED)));
    assert_eq!([greedy.expected.token, greedy.found.token], [Some(token(1, 2, 0)), Some(5)]);

    let mut evidence = claimed(Rule::FreeRunning, &[RETRACED, "a"]);
    evidence.workload_mut().requests[0].temperature = Some(1.0);
    let draw = |token| ReferenceDraw { tokens: vec![token], logprob: Some(logprob(0).into()) };
    evidence.answer_mut(RETRACED).draws.insert(0, [token(0, 0, 0), 9, 9, 9].map(draw).into());
    let sampled = place(&evidence);
    assert_eq!(sampled.reference, Reference::Sampler(id(RETRACED)));
    assert_eq!((sampled.position, sampled.expected.token), (1, Some(9)));
}

#[test]
fn the_commands_name_the_placement_and_a_crash_has_nothing_to_explain() {
    let mut evidence = claimed(Rule::Precise, &[FORCED]);
    evidence.plan.spec = "my spec.md".into();
    evidence.plan.backend = "cuda".into();
    evidence.resolve(FORCED, "device", "2");
    nudge(&mut evidence, FORCED, 0, 0, 1.0);
    let arguments = "'my spec.md' --backend cuda --device 2";
    let wrong = evidence.diagnoses().remove(0);
    assert_eq!(wrong.reproduce, format!("proofmark gate {arguments}"));
    assert_eq!(wrong.explain, Some(format!("proofmark explain {arguments} --claim claim-0")));

    evidence.observation_mut(FORCED).outcome = Err(Stop::TimedOut);
    assert_eq!(evidence.diagnoses(), [Diagnosis { first_bad: None, explain: None, ..wrong }]);
}

#[test]
fn explain_is_offered_only_for_an_engine_with_taps_and_the_first_device_needs_no_flag() {
    let mut evidence = claimed(Rule::Precise, &[FORCED]);
    evidence.install(FORCED, "x", crate::plan::Adapter::Protocol);
    evidence.resolve(FORCED, "device", "0");
    nudge(&mut evidence, FORCED, 0, 0, 1.0);
    let untapped = evidence.diagnoses().remove(0);
    assert!(untapped.first_bad.is_some() && !untapped.reproduce.contains("--device"));
    assert_eq!(untapped.explain, None);
    evidence.hello_mut(FORCED).capabilities.insert(capability::TAPS.into());
    assert!(evidence.diagnoses()[0].explain.is_some());
}
