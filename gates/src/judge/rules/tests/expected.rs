use proofmark_protocol::Digest;

use super::fails;
use crate::evidence::Evidence;
use crate::judge::fixtures::Wanted::{Guard, Holds, Pending};
use crate::judge::fixtures::{check, claimed};
use crate::plan::Assertion::Unexpected;
use crate::plan::{Adapter, Compare, Expect, Rule};

fn expect(evidence: &mut Evidence, fact: &str, value: Expect) {
    evidence.trial_mut("b").expect.insert(fact.into(), value);
}

fn healthy() -> Evidence {
    let mut evidence = claimed(Rule::Expected, &["a", "b"]);
    evidence.trial_mut("a").expect.insert("graph_replays".into(), Expect::Count(3));
    expect(&mut evidence, "graph", Expect::Text("on".into()));
    expect(&mut evidence, "architecture", Expect::Text("x86_64".into()));
    evidence
}

#[test]
fn counters_settings_and_the_architecture_must_be_as_expected() {
    check(
        healthy,
        &[
            (|_| {}, Holds("3 facts in 2 runs")),
            (|e| expect(e, "graph_replays", Expect::AtLeast { at_least: 3 }), Holds("4 facts")),
            (|e| expect(e, "slots", Expect::Count(2)), Holds("4 facts")),
            (
                |e| expect(e, "graph_replays", Expect::AtLeast { at_least: 4 }),
                fails(Unexpected, "`b`: graph_replays is 3, not at least 4"),
            ),
            (|e| expect(e, "graph_replays", Expect::Count(2)), fails(Unexpected, "is 3, not 2")),
            (
                |e| expect(e, "preemptions", Expect::Count(0)),
                fails(Unexpected, "is not reported, not 0"),
            ),
            (
                |e| expect(e, "preemptions", Expect::AtLeast { at_least: 0 }),
                fails(Unexpected, "not reported"),
            ),
            (
                |e| expect(e, "architecture", Expect::Text("gfx1151".into())),
                fails(Unexpected, "is x86_64, not gfx1151"),
            ),
            (|e| e.resolve("b", "graph", "off"), fails(Unexpected, "graph is off, not on")),
            (|e| e.trial_mut("b").expect.clear(), Guard("`b` expects nothing")),
            (|e| e.answer_mut("b").overlap = Some(1), Guard("overlapped")),
        ],
    );
}

#[test]
fn an_unmet_fact_is_an_assertion_only_of_this_rule_and_of_the_right_build() {
    check(
        healthy,
        &[
            (
                |e| {
                    e.resolve("b", "graph", "off");
                    e.hello_mut("b").build = Digest::of("old")
                },
                Pending("stale"),
            ),
            (
                |e| {
                    e.resolve("b", "graph", "off");
                    e.plan.claims[0].rule = Rule::Exact(Compare::Tokens)
                },
                Guard("graph is off, not on"),
            ),
            (
                |e| {
                    e.resolve("b", "graph", "off");
                    e.install("b", "x", Adapter::Proofmark)
                },
                Guard("graph is off, not on"),
            ),
        ],
    );
}

#[test]
fn an_engine_that_did_not_do_the_work_fails_a_guard_and_not_this_assertion() {
    let unmet = || {
        let mut evidence = healthy();
        evidence.resolve("b", "graph", "off");
        evidence
    };
    check(
        unmet,
        &[
            (
                |e| e.completion_mut("b", 1).output_ids.clear(),
                Guard("request 1 ended after 0 tokens"),
            ),
            (|e| e.identity_mut("b").model_files.clear(), Guard("which the engine did not read")),
            (
                |e| {
                    e.identity_mut("b").model_files.clear();
                    e.plan.safeguards.clear()
                },
                fails(Unexpected, "graph is off"),
            ),
        ],
    );
}
