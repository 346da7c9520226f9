//! Whether a timed leg was the run that the spec describes.

use proofmark_protocol::{Completion, capability};

use super::*;
use crate::evidence::Stop;
use crate::judge::fixtures::token;

fn answer(journal: &mut Journal, leg: usize) -> &mut Completion {
    &mut journal.legs[leg].levels[1].answer.completions[1]
}

/// Makes the candidate stream, with these replies at concurrency 2 in its first leg.
fn stream(journal: &mut Journal, words: &str) {
    let leg = &mut journal.legs[0];
    leg.hello().capabilities.insert(capability::TOKEN_STREAM.into());
    for (level, words) in leg.levels.iter_mut().zip(["f0 t0 t0 t0 e0 f1 t1 t1 t1 e1", words]) {
        level.timeline = timeline(words);
    }
    journal.accept().against[0].at_least = vec![0.1; 2];
}

#[test]
fn a_leg_must_be_the_qualified_engine_on_the_leased_device() {
    check(
        "nothing",
        &[
            (|it| it.legs[0].identity = None, NotAccepted, "`a` has no handshake"),
            (|it| it.legs[0].stop = Some(Stop::TimedOut), NotAccepted, "did not answer in time"),
            (|it| it.legs[1].resolve("version", "2"), NotAccepted, "the spec pins 1.0"),
            (|it| it.legs[0].hello().engine.clear(), NotAccepted, "is not the build"),
            (|it| it.legs[0].engine_binary = Digest::of("new"), NotAccepted, "is not the build"),
            (|it| it.legs[0].resolve("kv-tokens", "65"), NotAccepted, "has changed its settings"),
            (|it| it.legs[1].resolve("kv-tokens", "65"), Accepted, ""),
            (|it| it.legs[1].resolve("slots", "3"), NotAccepted, "has changed its settings"),
            (
                |it| it.legs[0].contention.engine_unseen = true,
                NotAccepted,
                "never ran on the leased",
            ),
            (|it| _ = it.legs[0].levels.pop(), NotAccepted, "at the spec's concurrencies"),
        ],
    );
}

#[test]
fn no_engine_may_be_eager_as_anothers_denominator() {
    fn swap_arms(journal: &mut Journal) {
        let accept = journal.accept();
        std::mem::swap(&mut accept.candidate, &mut accept.against[0].arm);
    }
    check(
        "nothing",
        &[
            (|it| it.resolve(B, "graph", "off"), NotAccepted, "`b` runs eager"),
            (
                |it| {
                    swap_arms(it);
                    it.resolve(B, "graph", "off")
                },
                NotAccepted,
                "`b` runs eager",
            ),
            (
                |it| {
                    swap_arms(it);
                    it.resolve("a", "graph", "off")
                },
                NotAccepted,
                "`a` runs eager",
            ),
            // These get as far as the check of their steps, which were made with graphs.
            (|it| it.resolve("a", "graph", "off"), NotAccepted, "c1: `a` has graphs off"),
            (
                |it| {
                    swap_arms(it);
                    it.predate(Safeguard::EveryEngine);
                    it.resolve("a", "graph", "off")
                },
                NotAccepted,
                "c1: `a` has graphs off",
            ),
        ],
    );
}

#[test]
fn a_prefix_cache_is_the_same_in_both_arms() {
    const UNEQUAL: &str = "only one of `b` and the candidate has a prefix cache";
    check(
        "nothing",
        &[
            (|it| ask_for_a_cache(it, &["a"]), NotAccepted, UNEQUAL),
            (|it| ask_for_a_cache(it, &[B]), NotAccepted, UNEQUAL),
            (|it| it.resolve("a", "prefix-cache", "off"), Accepted, ""),
            (|it| ask_for_a_cache(it, &["a", B]), Accepted, ""),
            (
                |it| {
                    it.predate(Safeguard::UnaskedHits);
                    ask_for_a_cache(it, &["a"])
                },
                Accepted,
                "",
            ),
        ],
    );
}

#[test]
fn a_prefix_cache_may_be_the_declared_switch_if_it_has_hits() {
    fn switch(journal: &mut Journal, cached_tokens: u64) {
        ask_for_a_cache(journal, &["a"]);
        let obligation = &mut journal.accept().against[0];
        obligation.switches = vec!["prefix-cache".into()];
        obligation.witness = Some("cached_tokens".to_owned().into());
        let legs = journal.legs.iter_mut().filter(|leg| leg.turn.arm == id("a"));
        for level in legs.flat_map(|leg| &mut leg.levels) {
            level.answer.summary.counters.insert("cached_tokens".into(), cached_tokens);
        }
    }
    check(
        "nothing",
        &[(|it| switch(it, 32), Accepted, ""), (|it| switch(it, 0), NotAccepted, "had no effect")],
    );
}

fn ask_for_a_cache(journal: &mut Journal, arms: &[&str]) {
    for arm in arms {
        journal.gate().trial_mut(arm).settings.insert("prefix-cache".into(), "on".into());
        journal.resolve(arm, "prefix-cache", "on");
    }
}

#[test]
fn a_timed_run_has_no_prefix_cache_that_the_spec_does_not_ask_for() {
    const UNASKED: &str = "has a prefix cache that the spec does not ask for";
    fn hit(journal: &mut Journal, leg: usize) {
        journal.legs[leg].levels[0].answer.summary.counters.insert("cached_tokens".into(), 32);
    }
    check(
        "nothing",
        &[
            (|it| hit(it, 0), NotAccepted, UNASKED),
            (|it| hit(it, 1), NotAccepted, UNASKED),
            (
                |it| ["a", B].iter().for_each(|arm| it.resolve(arm, "prefix-cache", "on")),
                NotAccepted,
                UNASKED,
            ),
            (
                |it| {
                    ask_for_a_cache(it, &["a", B]);
                    hit(it, 0)
                },
                Accepted,
                "",
            ),
            (
                |it| {
                    it.predate(Safeguard::UnaskedHits);
                    hit(it, 0)
                },
                Accepted,
                "",
            ),
        ],
    );
}

#[test]
fn a_level_must_be_the_whole_workload_at_its_concurrency() {
    const SERIAL: &str = "f0 f1 t0 t0 t0 e0 t1 t1 t1 e1";
    check(
        "nothing",
        &[
            (
                |it| it.legs[0].levels[0].workload = Digest::of("v2"),
                NotAccepted,
                "c1: `a` ran another",
            ),
            (
                |it| it.legs[0].levels[1].answer.overlap = Some(1),
                NotAccepted,
                "at most 1 overlapped",
            ),
            (
                |it| it.legs[0].levels[0].timeline = timeline("f1 e1 f0 e0"),
                NotAccepted,
                "out of order",
            ),
            (|it| stream(it, "f0,1 t0,1 t0,1 t0,1 e0,1"), Accepted, ""),
            (
                |it| stream(it, "f0,1 t0,1 t0,1 t0 e0,1"),
                NotAccepted,
                "announced 3 tokens of request 1",
            ),
            (|it| stream(it, SERIAL), NotAccepted, "c2: `a` has no overlap"),
            (
                |it| {
                    stream(it, SERIAL);
                    it.predate(Safeguard::TokenOverlap)
                },
                Accepted,
                "",
            ),
            (
                |it| it.resolve(B, "slots", "1"),
                NotAccepted,
                "c2: `b` reports 1 slots, and this level needs 2",
            ),
            (|it| it.resolve(B, "kv-tokens", "11"), Accepted, ""),
            (
                |it| it.resolve(B, "kv-tokens", "10"),
                NotAccepted,
                "c2: `b` reports 10 kv-tokens, and this level needs 11",
            ),
            (
                |it| it.resolve(B, "kv-tokens", "5"),
                NotAccepted,
                "c1: `b` reports 5 kv-tokens, and this level needs 6",
            ),
        ],
    );
}

#[test]
fn tokens_must_be_the_gated_ones_or_leave_the_oracles_at_a_near_tie() {
    check(
        "nothing",
        &[
            (
                |it| answer(it, 0).output_ids[3] = token(1, 3, 1),
                NotAccepted,
                "`a` left its gated tokens in request 1",
            ),
            (|it| answer(it, 1).output_ids[3] = token(1, 3, 1), Accepted, ""),
            (|it| answer(it, 1).output_ids[3] = token(1, 3, 2), NotAccepted, "no near-tie"),
            (
                |it| it.gate().completion_mut("a", 1).prompt_ids.push(1),
                NotAccepted,
                "changed the prompt",
            ),
        ],
    );
}

#[test]
fn only_a_cancelled_request_may_end_early_and_only_where_it_did_in_the_gate() {
    let holds = |cancelled: bool, gated: usize, timed: usize| {
        let mut gate = gate().evidence;
        let workload = gate.workload_mut();
        // The first request has the same prompt, and must not stand for the second.
        workload.requests[0] = workload.requests[1].clone();
        let action = proofmark_protocol::Action::Cancel(1);
        workload.events.extend(cancelled.then_some(proofmark_protocol::Event { step: 1, action }));
        let requests = workload.requests.clone();
        gate.completion_mut("a", 0).prompt_ids.push(7);
        let mut answer = gate.answer_mut("a").clone();
        gate.completion_mut("a", 1).output_ids.truncate(gated);
        answer.completions[1].output_ids.truncate(timed);
        tokens(&gate, &id("a"), &requests, &answer).is_ok()
    };
    assert!(holds(false, 4, 4) && holds(true, 2, 2));
    assert!(!holds(false, 2, 2) && !holds(true, 2, 1) && !holds(false, 4, 3));
}
