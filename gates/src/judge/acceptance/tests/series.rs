//! What is due next, and what the finished rounds must show.

use super::*;

fn slow_down(leg: &mut Leg, level: usize) {
    leg.levels[level].timeline.0.iter_mut().for_each(|arrival| arrival.0 *= 2);
}

#[test]
fn a_whole_series_is_accepted_and_an_empty_folder_is_nothing() {
    check("nothing", &[(|_| {}, Accepted, "every obligation is met")]);
    let chain = accepted().assessment().conclusion.chain;
    let stages = Vec::from_iter(chain.iter().map(|link| link.stage.as_str()));
    assert_eq!(stages, ["device", "correctness", "legs", "c1", "c2"]);
    assert!(Journal::default().assess().is_none());
}

#[test]
fn nothing_runs_until_the_preflight_passes_and_no_leg_until_the_gate_does() {
    check(
        "gate",
        &[
            (
                |it| {
                    it.gates.clear();
                    it.keep_legs(0)
                },
                Pending,
                "the gate has not run. Next: run `again`",
            ),
            (|it| it.gates[0].verdicts.push(verdict(Status::Pending)), Pending, "`c` is PENDING"),
            (|it| it.gate().uncommitted = Some("x is new".into()), Pending, "no receipt, since x"),
            (|it| it.gate().hello_mut("a").device.site = Site::Simulated, Pending, "simulated"),
        ],
    );
    check(
        "nothing",
        &[
            (
                |it| {
                    it.keep_legs(0);
                    it.start().links.push(Link::pending("model", "gone: fetch it"))
                },
                Pending,
                "model: gone. Next: fetch it",
            ),
            (|it| it.gates[0].verdicts.push(verdict(Status::Fail)), NotAccepted, "`c` is FAIL"),
            (|it| it.start().binding.clear(), NotAccepted, "the gate ran on other inputs"),
        ],
    );
}

#[test]
fn rounds_alternate_and_each_is_of_one_boot_with_no_void_leg() {
    check(
        "a in 0",
        &[
            (|it| it.keep_legs(0), Pending, "0 of 6 rounds, with 0 legs void and 0 interrupted"),
            (|it| _ = it.legs[0].share(), Pending, "with 1 legs void"),
            (|it| it.legs[0].boot_id = "other".into(), Pending, "0 of 6 rounds"),
            (
                |it| {
                    it.keep_legs(1);
                    it.start().boot_id = "new".into()
                },
                Pending,
                "0 of 6",
            ),
        ],
    );
    check("b in 0", &[(|it| it.keep_legs(1), Pending, "0 of 6")]);
    check("b in 1", &[(|it| it.keep_legs(2), Pending, "1 of 6")]);
    check(
        "a in 5",
        &[(|it| _ = it.legs[11].share(), Pending, "since the GPU also ran python (7). Next: stop")],
    );
    check(
        "nothing",
        &[
            (|it| it.start().boot_id = "new".into(), Accepted, ""),
            (
                |it| {
                    it.legs[0].share().contention.engine_unseen = true;
                    it.run(turn("a", 0));
                },
                Accepted,
                "",
            ),
        ],
    );
}

#[test]
fn an_obligation_holds_only_if_the_whole_interval_reaches_it() {
    check(
        "nothing",
        &[
            (
                |it| it.accept().against[0].at_least[1] = 2.001,
                NotAccepted,
                "c2: aggregate tok/s is 2.000 times that of `b` (2.000 to 2.000), and must be at least 2.001. Next: make",
            ),
            (
                |it| slow_down(&mut it.legs[0], 0),
                NotAccepted,
                "(1.000 to 2.000), and must be at least 2; that is inconclusive",
            ),
            (
                |it| it.legs[0].levels[0].timeline.0.iter_mut().for_each(|it| it.0 = 0),
                NotAccepted,
                "c1: aggregate tok/s is undefined",
            ),
        ],
    );
}

#[test]
fn a_declared_switch_must_be_the_only_difference_and_take_effect() {
    fn switch(journal: &mut Journal, switches: &[&str], counter: &str) {
        let obligation = &mut journal.accept().against[0];
        obligation.switches = switches.iter().map(|name| name.to_string()).collect();
        obligation.witness = Some(counter.to_owned().into());
        journal.resolve("a", "plan", "tuned");
        for leg in journal.legs.iter_mut().filter(|leg| leg.turn.arm == id("a")) {
            for level in &mut leg.levels {
                level.answer.summary.counters.insert("tuned".into(), 1);
            }
        }
    }
    check(
        "nothing",
        &[
            (|it| switch(it, &["plan"], "tuned"), Accepted, ""),
            (|it| switch(it, &["plan"], "graph_replays"), NotAccepted, "had no effect"),
            (|it| switch(it, &["graph"], "tuned"), NotAccepted, "resolved to differ"),
        ],
    );
}

#[test]
fn conclusions_agree_in_all_but_their_wording() {
    let honest = accepted().assessment().conclusion;
    let agrees = |edit: fn(&mut Conclusion)| {
        let mut other = honest.clone();
        edit(&mut other);
        other.agrees_with(&honest, crate::judge::wording::Wording::Free)
    };
    assert!(agrees(|it| it.chain[0].reason += " indeed"));
    assert!(!agrees(|it| it.chain[0].reason += " 7") && !agrees(|it| it.reason += " 7"));
    assert!(!agrees(|it| it.chain[0].next = Some("7".into())) && !agrees(|it| it.next += " 7"));
    assert!(!agrees(|it| it.chain[0].stage.clear()) && !agrees(|it| drop(it.chain.pop())));
    assert!(!agrees(|it| it.verdict = Pending) && !agrees(|it| it.chain[0].status = Status::Fail));
}

#[test]
fn a_journal_keeps_its_first_start_time_every_gate_and_only_a_last_verdict() {
    let mut journal = accepted();
    journal.push(Entry::Verdict(journal.assessment().conclusion));
    assert!(journal.conclusion.is_some());
    journal.push(Entry::Start(Box::new(Start { started: "later".into(), ..*start(&gate()) })));
    journal.push(Entry::Gate(gate().evidence));
    assert!(journal.conclusion.is_none());
    assert_eq!((journal.started.as_deref(), journal.gates.len()), (Some("today"), 2));
    (0..2).for_each(|_| journal.push(Entry::Begun(turn("a", 0))));
    assert_eq!((journal.begun, journal.interrupted().count()), (14, 2));
}

#[test]
fn a_rate_from_the_first_token_needs_first_tokens_that_were_not_held_back() {
    /// The candidate's first token comes after 1 s, and its first request ends after 2 s.
    fn probed(journal: &mut Journal, seconds: f64) {
        journal.accept().against[0].metrics = vec![Metric::RequestDecode];
        let levels = journal.legs.iter_mut().flat_map(|leg| &mut leg.levels);
        levels.for_each(|level| level.first_tokens_s = Some(seconds));
    }
    check(
        "nothing",
        &[
            (|journal| probed(journal, 0.91), Accepted, ""),
            (|journal| probed(journal, 0.88), NotAccepted, "its first token 6% of a request late"),
            (
                |journal| {
                    probed(journal, 0.0);
                    journal.predate(Safeguard::PromptFirstTokens)
                },
                Accepted,
                "",
            ),
        ],
    );
}
