//! Servers that show less than the protocol does: those that speak text, score prompts, or are attached.

use proofmark_oracles::{Names, Ratified, TOP};
use proofmark_protocol::FinishReason;

use super::fails;
use crate::evidence::{Evidence, NAMELESS_TOKEN};
use crate::judge::acceptance::{MASKED_TOKENS, tokens};
use crate::judge::fixtures::Wanted::{Guard, Holds, Pending};
use crate::judge::fixtures::{check, claimed, id, token};
use crate::judge::rules::{GRAPHS_UNCHECKED, LISTED_TOKENS};
use crate::judge::unproven::{Fact, sentences};
use crate::judge::verdict::Outcome;
use crate::plan::Assertion::OutOfBand;
use crate::plan::{Adapter, Corruption, Rule};

const FREE: &str = "a (free beside o)";
const SCORING: &str = "a (scoring o)";

/// It lists three tokens, and all have names.
fn speaking_text(rule: Rule, run: &str) -> Evidence {
    let mut evidence = claimed(rule, &[run]);
    evidence.install(run, "x", Adapter::Openai);
    evidence.plan.comparators.get_mut("x").unwrap().graphs = false;
    evidence.resolve(run, LISTED_TOKENS, "3");
    evidence.answer_mut(run).summary = Default::default();
    evidence.pinned_mut().names = Some(Names { round_trips: vec![4, 4], ..Names::default() });
    evidence
}

fn free() -> Evidence {
    speaking_text(Rule::Prefix { least_positions: 5 }, FREE)
}

fn scoring() -> Evidence {
    speaking_text(Rule::Scored, SCORING)
}

fn names(evidence: &mut Evidence) -> &mut Names {
    evidence.pinned_mut().names.as_mut().unwrap()
}

fn unname(evidence: &mut Evidence, request: usize, position: usize, rank: usize) {
    names(evidence).spellings.insert(token(request, position, rank), Vec::new());
}

/// Request 1 ends with a token that has no name, and lists nothing there.
fn stop_at(evidence: &mut Evidence, position: usize) {
    let completion = evidence.completion_mut(FREE, 1);
    completion.output_ids.truncate(position);
    completion.output_ids.push(NAMELESS_TOKEN);
    completion.probes.0.truncate(position * TOP);
    completion.finish_reason = FinishReason::Stop;
}

/// The oracle's own runs are this far off at one rank of each position.
fn disturb(evidence: &mut Evidence, runs: &[&str], rank: usize, by: f32) {
    let pinned = evidence.pinned_mut();
    for run in runs {
        let logprobs = &mut pinned.pin.reruns.get_mut(*run).unwrap().logprobs.0;
        let truth = &pinned.pin.truth.top_logprobs.0;
        logprobs
            .iter_mut()
            .zip(truth)
            .skip(rank)
            .step_by(TOP)
            .for_each(|(it, truth)| *it = truth - by);
    }
    pinned.ratified = Ratified::new(&pinned.pin).ok();
}

#[test]
fn only_the_tokens_that_a_server_lists_and_can_name_are_compared() {
    check(
        free,
        &[
            (
                |_| {},
                Holds(
                    "8 positions, mean 0.000, p99 0.000, max 0.000, gap 0.000; band of the top 3",
                ),
            ),
            (|e| e.completion_mut(FREE, 1).probes.0[3] -= 9.0, Holds("")),
            (|e| e.completion_mut(FREE, 1).probes.0[2] -= 0.5, fails(OutOfBand, "max 0.500")),
            (
                |e| {
                    unname(e, 1, 0, 2);
                    e.completion_mut(FREE, 1).probes.0[2] -= 0.5
                },
                Holds(""),
            ),
            (
                |e| {
                    unname(e, 1, 2, 0);
                    e.completion_mut(FREE, 1).output_ids[2..].fill(1)
                },
                Holds("6 positions"),
            ),
            (|e| unname(e, 1, 0, 0), Guard("after 4 positions, of 5 needed")),
            (
                |e| {
                    unname(e, 1, 0, 0);
                    e.plan.claims[0].rule = Rule::Prefix { least_positions: 4 }
                },
                Holds("4 positions of 1 of its 2 requests"),
            ),
            (|e| e.pinned_mut().names = None, Pending("lacks the text of its tokens")),
        ],
    );
}

#[test]
fn an_engine_of_another_kind_cannot_narrow_its_view() {
    let mut evidence = free();
    evidence.install(FREE, "x", Adapter::Protocol);
    evidence.completion_mut(FREE, 1).probes.0[19] -= 9.0;
    fails(OutOfBand, "max 9.000").assert(&evidence.finding());
}

#[test]
fn a_few_tokens_have_a_band_of_their_own_which_must_be_sound() {
    check(
        free,
        &[
            (
                |e| {
                    disturb(e, &["bf16-eager"], 19, 0.5);
                    e.completion_mut(FREE, 1).probes.0[0] -= 0.5
                },
                fails(OutOfBand, "the band is mean 0.375, p99 0.375, max 0.375"),
            ),
            (
                |e| (0..3).for_each(|rank| disturb(e, &["control-slot"], rank, 0.0)),
                Pending("the server lists 3 tokens, whose band is unsound"),
            ),
        ],
    );
}

#[test]
fn a_server_may_stop_early_only_where_an_end_token_is_due_or_is_a_near_tie() {
    check(
        free,
        &[
            (|e| stop_at(e, 2), fails(OutOfBand, "at position 2, by inf nat")),
            (
                |e| {
                    unname(e, 1, 2, 2);
                    stop_at(e, 2)
                },
                fails(OutOfBand, "by 0.500 nat"),
            ),
            (
                |e| {
                    unname(e, 1, 2, 1);
                    stop_at(e, 2)
                },
                Holds("6 positions"),
            ),
            (
                |e| {
                    stop_at(e, 3);
                    e.completion_mut(FREE, 1).output_ids.pop();
                },
                Guard("request 1 ended after 3 tokens"),
            ),
            (|e| stop_at(e, 4), Guard("request 1 ended after 5 tokens")),
            (
                |e| {
                    unname(e, 1, 2, 0);
                    stop_at(e, 2);
                    e.install(FREE, "x", Adapter::Vllm)
                },
                Guard("ended after 3 tokens"),
            ),
        ],
    );
}

#[test]
fn corruptions_of_such_a_server_fail_the_assertion_itself() {
    let mut evidence = free();
    evidence.plan.claims[0].rule = Rule::Prefix { least_positions: 1 };
    unname(&mut evidence, 0, 0, 0);
    unname(&mut evidence, 1, 2, 0);
    stop_at(&mut evidence, 2);
    for corruption in [Corruption::SwappedToken, Corruption::ShiftedRow] {
        let fate = corruption.fate(&evidence.judge(), &evidence.plan.claims[0], &evidence.shipped);
        assert_eq!(fate.outcome, Outcome::Killed, "{}", fate.detail);
    }
}

#[test]
fn every_token_that_survives_a_round_trip_is_scored() {
    fn score_two(evidence: &mut Evidence) {
        let completion = evidence.completion_mut(SCORING, 1);
        completion.output_ids.truncate(2);
        completion.top_ids.truncate(2);
    }
    check(
        scoring,
        &[
            (|_| {}, Holds("8 positions, mean 0.000")),
            (
                |e| e.completion_mut(SCORING, 1).probes.0[3 * TOP] -= 0.5,
                fails(OutOfBand, "max 0.500"),
            ),
            (
                |e| e.completion_mut(SCORING, 1).top_ids[3] = token(1, 3, 2),
                fails(OutOfBand, "gap 0.500"),
            ),
            (|e| _ = e.completion_mut(SCORING, 1).top_ids.pop(), Guard("did not score")),
            (|e| e.completion_mut(SCORING, 1).output_ids[0] = 1, Guard("did not score")),
            (score_two, Guard("did not score the oracle's tokens of request 1")),
            (
                |e| {
                    score_two(e);
                    names(e).round_trips[1] = 2
                },
                Holds("6 positions"),
            ),
            (
                |e| {
                    score_two(e);
                    names(e).round_trips[1] = 2;
                    e.install(SCORING, "x", Adapter::Vllm)
                },
                Guard("did not score"),
            ),
        ],
    );
}

#[test]
fn what_an_adapter_cannot_check_is_listed_and_is_not_demanded() {
    let unproven =
        |evidence: &Evidence| Vec::from_iter(evidence.unproven().into_values().flatten());
    let mut evidence = free();
    assert_eq!(
        unproven(&evidence),
        [Fact::ModelFiles, Fact::Settings, Fact::GraphMode, Fact::PromptTokens]
    );
    evidence.install(FREE, "x", Adapter::LlamaCpp);
    assert_eq!(unproven(&evidence), []);
    evidence.plan.backend = "hip".into();
    assert_eq!(unproven(&evidence), [Fact::Device]);
    evidence.plan.backend = "cpu".into();
    evidence.resolve(FREE, "graph", GRAPHS_UNCHECKED);
    assert_eq!(
        Vec::from_iter(sentences(&evidence.unproven())),
        ["Unproven of `x`: its graph mode"]
    );

    evidence.identity_mut(FREE).model_files.clear();
    evidence.hello_mut(FREE).settings.retain(|name, _| name == "version");
    Guard("no such setting").assert(&evidence.finding());
    evidence.plan.comparators.get_mut("x").unwrap().url = Some("http://server".into());
    Holds("").assert(&evidence.finding());
    assert_eq!(
        unproven(&evidence),
        [Fact::Build, Fact::ModelFiles, Fact::Device, Fact::Settings, Fact::GraphMode]
    );
    evidence.resolve(FREE, "version", "2.0");
    Guard("reports 2.0").assert(&evidence.finding());
}

#[test]
fn only_llama_cpp_may_leave_its_graph_mode_unchecked_where_a_spec_pins_graphs() {
    for (adapter, mode, holds) in [
        (Adapter::LlamaCpp, GRAPHS_UNCHECKED, true),
        (Adapter::LlamaCpp, "off", false),
        (Adapter::Protocol, GRAPHS_UNCHECKED, false),
    ] {
        let mut evidence = free();
        evidence.install(FREE, "x", adapter);
        evidence.shipped.backend = "hip".into();
        evidence.resolve(FREE, "backend", "hip");
        evidence.resolve(FREE, "graph", mode);
        if holds { Holds("") } else { Guard("runs eager") }.assert(&evidence.finding());
        evidence.plan.comparators.get_mut("x").unwrap().graphs = false;
        Holds("").assert(&evidence.finding());
    }
}

#[test]
fn a_control_repeats_the_shipped_bits_unless_it_is_a_server_that_batches_as_requests_arrive() {
    let is_repeated = |edit: fn(&mut Evidence), error: f32| {
        let mut evidence = claimed(Rule::Prefix { least_positions: 1 }, &[FREE]);
        evidence.plan.source_engine.adapter = Adapter::LlamaCpp;
        edit(&mut evidence);
        let shipped = evidence.shipped.clone();
        evidence.completion_mut(FREE, 0).probes.0[1] -= error;
        evidence.judge().is_repeated(&id(FREE), [&evidence.shipped, &shipped])
    };
    assert!(is_repeated(|_| {}, 0.125));
    assert!(!is_repeated(|_| {}, 0.5));
    assert!(is_repeated(|e| e.add_trial(FREE, 1), 0.0));
    assert!(!is_repeated(|e| e.add_trial(FREE, 1), 0.125));
    assert!(!is_repeated(|e| e.plan.source_engine.adapter = Adapter::Protocol, 0.125));
    assert!(!is_repeated(
        |e| {
            e.plan.source_engine.adapter = Adapter::Proofmark;
            e.trial_mut(FREE).served = true
        },
        0.125
    ));
}

#[test]
fn each_rule_has_the_name_that_a_spec_gives_it_and_a_blind_spot_of_its_own() {
    let rules = [Rule::Precise, Rule::Scored, Rule::FreeRunning, Rule::EndTokens];
    assert_eq!(rules.map(Rule::name), ["precise", "scored", "free-running", "end-tokens"]);
    assert!(Rule::Scored.cannot_see().contains("decoding"));
}

#[test]
fn a_timed_answer_may_leave_the_oracle_at_an_end_token_only_if_llama_cpp_masks_it() {
    for (adapter, may_leave) in [(Adapter::LlamaCpp, true), (Adapter::Protocol, false)] {
        let mut evidence = free();
        evidence.install(FREE, "x", adapter);
        evidence.resolve(FREE, MASKED_TOKENS, &format!("9,{}", token(1, 2, 0)));
        let mut timed = evidence.answer_mut(FREE).clone();
        timed.completions[1].output_ids[2] = 1;
        let requests = evidence.workload_mut().requests.clone();
        assert_eq!(tokens(&evidence, &id(FREE), &requests, &timed).is_ok(), may_leave);
    }
}

#[test]
fn a_batching_servers_control_is_judged_on_that_trial_alone_by_the_claims_that_have_it() {
    const OTHER: &str = "b (free beside o)";
    let mut evidence = claimed(Rule::Prefix { least_positions: 1 }, &[FREE, OTHER]);
    evidence.add_claim(Rule::Prefix { least_positions: 999 }, &[OTHER]);
    evidence.plan.source_engine.adapter = Adapter::LlamaCpp;
    let shipped = evidence.shipped.clone();
    evidence.completion_mut(FREE, 0).probes.0[1] -= 0.125;
    evidence.completion_mut(OTHER, 0).probes.0[1] -= 9.0;
    assert!(evidence.judge().is_repeated(&id(FREE), [&evidence.shipped, &shipped]));
}
