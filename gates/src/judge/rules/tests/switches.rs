use proofmark_protocol::{Settings, Summary};

use crate::evidence::Evidence;
use crate::judge::fixtures::{claimed, id};
use crate::judge::rules::switches::{alone_differ, took_effect};
use crate::plan::{Adapter, Rule, Witness};

fn arms() -> Evidence {
    claimed(Rule::Expected, &["a", "b"])
}

/// Whether arms whose second resolved these settings differ in the switches alone.
fn differ(evidence: &Evidence, second: &[(&str, &str)], switches: &[&str]) -> bool {
    let first = [("kv-tokens", "64"), ("plan", "none")];
    let settings = |changed: &[(&str, &str)]| {
        Settings::from_iter(
            first.iter().chain(changed).map(|&(name, value)| (name.into(), value.into())),
        )
    };
    let switches = Vec::from_iter(switches.iter().map(|&name| name.to_owned()));
    alone_differ(
        &evidence.plan,
        [&id("a"), &id("b")],
        [&settings(&[]), &settings(second)],
        &switches,
    )
    .is_ok()
}

#[test]
fn arms_differ_in_their_switches_alone() {
    let evidence = arms();
    assert!(differ(&evidence, &[("plan", "auto"), ("plan.sha256", "1")], &["plan"]));
    assert!(!differ(&evidence, &[("plan", "auto"), ("kv-tokens", "80")], &["plan"]));
    assert!(!differ(&evidence, &[], &["plan"]));
    assert!(!differ(&evidence, &[("plan.sha256", "1"), ("slots", "3")], &["slots"]));
}

#[test]
fn an_engines_own_flag_or_variable_is_a_switch_and_so_is_each_setting_that_it_changes() {
    let mut evidence = arms();
    evidence.trial_mut("b").environment.insert("FAST".into(), "1".into());
    assert!(differ(&evidence, &[], &["FAST"]));
    assert!(!differ(&evidence, &[("graph", "off")], &["FAST"]));
    assert!(differ(&evidence, &[("graph", "off")], &["FAST", "graph"]));
    evidence.trial_mut("a").flags.insert("--slow".into(), None);
    assert!(!differ(&evidence, &[], &["FAST"]));
    assert!(differ(&evidence, &[], &["--slow", "FAST"]));
}

#[test]
fn a_servers_cache_may_vary_from_start_to_start_and_may_still_be_the_switch() {
    let mut evidence = arms();
    ["a", "b"].iter().for_each(|arm| evidence.install(arm, "x", Adapter::Vllm));
    assert!(differ(&evidence, &[("plan", "auto"), ("kv-tokens", "80")], &["plan"]));
    assert!(differ(&evidence, &[("kv-tokens", "80")], &["kv-tokens"]));
}

#[test]
fn a_witness_is_zero_in_just_one_arm_and_is_stored_by_its_spelling() {
    let witnesses =
        [Witness::Counter("c".into()), Witness::Metric("c".into()), Witness::Log("c".into())];
    for (witness, key) in witnesses.into_iter().zip(["c", "metric: c", "log: c"]) {
        let summary = |count| Summary { counters: [(key.into(), count)].into(), steps: Vec::new() };
        let shows =
            |counts: [u64; 2]| took_effect(&witness, counts.map(summary).each_ref()).is_ok();
        assert_eq!([[0, 0], [0, 5], [5, 0], [5, 6]].map(shows), [false, true, true, false]);
        assert_eq!(Witness::from(key.to_owned()), witness);
    }
}
