//! What is never forgotten, and what an interruption means.

use proofmark_protocol::Problem;

use super::*;
use crate::evidence::Stop;
use crate::evidence::acceptance::{Interruption, Phase, Silence};
use crate::plan::{Compare, Rule};

const WRONG: &str = "`a` left its gated tokens in request 0. Next: mend the engine. If";

/// Adds a leg that gives no figure, since it shared its device.
fn void(journal: &mut Journal) -> &mut Leg {
    journal.run(turn("a", 0)).share()
}

fn profiled(journal: &mut Journal) -> &mut Leg {
    let leg = journal.run(Turn { arm: id("a"), round: None });
    leg.levels[0].answer.completions.pop();
    leg
}

fn absent() -> Option<Stop> {
    Some(Stop::Reported(Problem::absent("no room")))
}

/// The arm's finished legs were silent for up to 2 s, so up to 5 s is usual.
fn interrupt(journal: &mut Journal, phase: Phase, seconds: f64) -> &mut Interruption {
    for (leg, longest) in journal.legs.iter_mut().zip([2.0, 100.0, 100.0, 0.5]) {
        leg.silences = [(phase, longest), (Phase::WarmUp, 100.0)].into();
    }
    let turn = turn("a", 0);
    journal.push(Entry::Begun(turn.clone()));
    let silence = Some(Silence { phase, seconds });
    journal.push(Entry::Interrupted(Box::new(Interruption {
        silence,
        ..Interruption::unmarked(turn)
    })));
    journal.interruptions.last_mut().unwrap()
}

fn attempt(failure: Option<&str>) -> Entry {
    Entry::Earlier(vec![Attempt {
        started: "Monday".into(),
        folder: None,
        verdict: NotAccepted,
        reason: "it was slow".into(),
        failure: failure.map(Into::into),
        silences: Vec::new(),
    }])
}

/// Puts a gate before the one that passed. Its claim failed for what `edit` did, if for anything.
fn failed_gate(journal: &mut Journal, edit: fn(&mut Evidence)) {
    let mut evidence = fixtures::claimed(Rule::Exact(Compare::Tokens), &["x", "y"]);
    edit(&mut evidence);
    let verdicts = vec![verdict(Status::Fail)];
    journal.gates.insert(0, Gate { evidence: Box::new(evidence), verdicts });
}

#[test]
fn a_wrong_token_a_crash_or_a_hang_fails_the_series_wherever_it_fell() {
    check(
        "nothing",
        &[
            (
                |it| {
                    void(it);
                    profiled(it);
                },
                Accepted,
                "",
            ),
            (|it| void(it).levels[1].answer.completions[0].output_ids[0] = 1, NotAccepted, WRONG),
            (
                |it| profiled(it).levels[0].answer.completions[0].output_ids[0] = 1,
                NotAccepted,
                WRONG,
            ),
            (|it| it.legs[0].warm_ups[1].completions[0].output_ids[0] = 1, NotAccepted, WRONG),
            (
                |it| _ = void(it).warm_ups[1].completions.pop(),
                NotAccepted,
                "the answers are to [0]",
            ),
            (|it| void(it).stop = Some(Stop::TimedOut), NotAccepted, "did not answer in time"),
            (
                |it| profiled(it).stop = Some(Stop::Crashed("it died".into())),
                NotAccepted,
                "it died",
            ),
            (|it| void(it).stop = absent(), NotAccepted, "no room"),
            (
                |it| {
                    let leg = it.run(turn("a", 0));
                    leg.identity = None;
                    leg.stop = absent()
                },
                Accepted,
                "",
            ),
            (
                |it| {
                    it.keep_legs(2);
                    void(it).stop = Some(Stop::TimedOut)
                },
                NotAccepted,
                "in time",
            ),
            (
                |it| {
                    void(it).stop = Some(Stop::TimedOut);
                    it.start().links[0].status = Status::Pending
                },
                NotAccepted,
                "in time",
            ),
            (
                |it| {
                    void(it).stop = Some(Stop::TimedOut);
                    it.predate(Safeguard::EveryFailure)
                },
                Accepted,
                "",
            ),
            (
                |it| interrupt(it, Phase::Timed, 0.0).stop = Some(Stop::TimedOut),
                NotAccepted,
                "in time",
            ),
            (
                |it| {
                    interrupt(it, Phase::Timed, 0.0).timed =
                        vec![fixtures::answer(&id("a").role, 1)]
                },
                Accepted,
                "",
            ),
            (
                |it| {
                    interrupt(it, Phase::Timed, 0.0).warm_ups =
                        vec![fixtures::answer(&id("a").role, 1)]
                },
                NotAccepted,
                "the answers are to [0, 1]",
            ),
        ],
    );
}

#[test]
fn an_interruption_is_harmless_only_if_the_engine_was_no_more_silent_than_usual() {
    const UNCLEAR: &str = "may have been a hang. Next: start a new run";
    check(
        "nothing",
        &[
            (|it| _ = interrupt(it, Phase::Timed, 5.0), Accepted, ""),
            (
                |it| _ = interrupt(it, Phase::Timed, 5.1),
                Pending,
                "`a` was interrupted after 5.1 s of silence in a timed job",
            ),
            (|it| _ = interrupt(it, Phase::Timed, 49.9), Pending, UNCLEAR),
            (
                |it| _ = interrupt(it, Phase::Exit, 50.0),
                NotAccepted,
                "in its exit, where 5.0 s is usual",
            ),
            (|it| _ = interrupt(it, Phase::Load, 50.0), Pending, UNCLEAR),
            (|it| interrupt(it, Phase::Timed, 50.0).turn.round = None, Pending, UNCLEAR),
            (|it| interrupt(it, Phase::Timed, 0.0).silence = None, Pending, "no progress marks"),
            (|it| it.push(Entry::Begun(turn("a", 0))), Pending, "no progress marks"),
            (
                |it| {
                    it.keep_legs(2);
                    interrupt(it, Phase::Timed, 6.0);
                },
                Pending,
                UNCLEAR,
            ),
            (
                |it| {
                    void(it).silences.insert(Phase::Timed, 9.0);
                    interrupt(it, Phase::Timed, 6.0);
                },
                Pending,
                UNCLEAR,
            ),
        ],
    );
    check(
        "a in 0",
        &[
            (
                |it| {
                    it.keep_legs(0);
                    interrupt(it, Phase::Timed, 1.0);
                },
                Pending,
                "legs: 0 of 6 rounds, with 0 legs void and 1 interrupted",
            ),
            (
                |it| {
                    it.keep_legs(0);
                    interrupt(it, Phase::Timed, 99.0);
                },
                Pending,
                "silence in a timed job. Next: run `again`",
            ),
        ],
    );
}

#[test]
fn a_change_of_input_fails_the_series_and_is_not_held_against_the_engine() {
    check(
        "nothing",
        &[
            (|it| void(it).changed = Some("x".into()), NotAccepted, "inputs: x changed during"),
            (
                |it| it.legs[1].comparator_files = [("x".into(), Digest::of(""))].into(),
                NotAccepted,
                "a comparator's file changed",
            ),
        ],
    );
    let mut journal = accepted();
    journal.legs[0].stop = Some(Stop::TimedOut);
    assert!(journal.assessment().failure.is_some());
    journal.legs[0].changed = Some("x".into());
    assert_eq!(journal.assessment().failure, None);
}

#[test]
fn an_earlier_attempt_is_shown_and_only_its_failure_decides() {
    check(
        "nothing",
        &[
            (|it| it.push(attempt(None)), Accepted, ""),
            (
                |it| {
                    it.gates.clear();
                    it.keep_legs(0);
                    it.push(attempt(Some("it died")))
                },
                NotAccepted,
                "the attempt of Monday failed: it died",
            ),
        ],
    );
    let mut journal = accepted();
    journal.push(attempt(Some("it died")));
    assert_eq!((journal.assessment().earlier.len(), journal.assessment().failure), (1, None));
}

#[test]
fn a_later_gate_hides_no_failed_one_and_only_the_engines_own_failure_is_carried_on() {
    check("nothing", &[(|it| failed_gate(it, |_| {}), NotAccepted, "the claim `c` is FAIL")]);
    let is_carried = |edit| {
        let mut journal = accepted();
        failed_gate(&mut journal, edit);
        journal.assessment().failure.is_some()
    };
    assert!(is_carried(|it| it.completion_mut("y", 0).output_ids[0] = 1));
    assert!(is_carried(|it| it.observation_mut("y").outcome = Err(Stop::TimedOut)));
    assert!(!is_carried(|_| {}) && !is_carried(|it| it.resolve("y", "backend", "hip")));
    assert!(!is_carried(|it| {
        it.observation_mut("y").outcome = Err(Stop::TimedOut);
        it.changed = Some("x".into());
    }));
}

#[test]
fn a_gate_whose_input_changed_is_pending() {
    let mut evidence = fixtures::evidence();
    evidence.changed = Some("x".into());
    let verdict = evidence.verdicts().remove(0);
    assert!(verdict.status == Status::Pending && verdict.detail.starts_with("x changed while"));
}

#[test]
fn a_silence_that_an_earlier_attempt_could_not_explain_is_judged_by_this_series() {
    let failure = |seconds| {
        let silence = Silence { phase: Phase::Timed, seconds };
        let mut first = accepted();
        first.keep_legs(0);
        let cut = Interruption { silence: Some(silence), ..Interruption::unmarked(turn("a", 0)) };
        first.interruptions.push(cut);
        let mut second = accepted();
        second.push(attempt(None));
        second.earlier[0].silences = first.unexplained_silences();
        second.assessment().failure
    };
    assert!(
        failure(200.0)
            .unwrap()
            .starts_with("in an earlier attempt, `a` was interrupted after 200.0 s")
    );
    assert_eq!([failure(0.5), failure(3.0)], [None, None]);
}
