use proofmark_protocol::Site;

use super::*;
use crate::judge::verdict::Fate;
use crate::judge::verdict::tests::{evidence, issue};

fn comparator() -> Value {
    json!({"other": {"adapter": "protocol", "command": [], "environment": {}}})
}

/// Issues a receipt as if every claim had passed.
fn issued(evidence: &Evidence) -> Result<Statement, String> {
    Statement::issue(evidence, self::evidence([]).verdicts(), Digest::of("file"))
}

#[test]
fn a_statement_names_its_spec_device_verifier_and_evidence() {
    let verifier = json!({"version": "9", "build": Digest::of("verifier")});
    let statement = issued(&evidence([("/verifier", verifier.clone())])).unwrap();
    assert_eq!((&*statement.spec, statement.device.site), ("s.md", Site::Cpu));
    assert_eq!((json!(statement.verifier), statement.evidence), (verifier, Digest::of("file")));
}

#[test]
fn only_a_committed_pass_on_a_named_device_earns_one() {
    let refusal = |evidence: Evidence| issue(&evidence).unwrap_err();
    assert_eq!(refusal(evidence([("/control", Value::Null)])), "not every claim passed");
    assert_eq!(refusal(evidence([("/uncommitted", json!("a is new"))])), "a is new");
    let unseen = issued(&evidence([("/shipped/trials", json!({}))]));
    assert_eq!(unseen.unwrap_err(), "no trial named its device");
}

#[test]
fn a_statement_says_what_kind_of_fault_its_claims_caught() {
    let kind = |main: Value, other: Value| {
        let evidence = evidence([
            ("/plan/comparators", comparator()),
            ("/plan/trials/main/engine", main),
            ("/plan/trials/other/engine", other),
        ]);
        issued(&evidence).unwrap().mutant_kind
    };
    assert_eq!(kind(Value::Null, Value::Null), "source");
    assert_eq!(kind(Value::Null, json!("other")), "source and corruptions");
    assert_eq!(kind(json!("other"), json!("other")), "corruptions");
}

#[test]
fn each_input_is_bound_under_its_own_name() {
    let files = json!({"check.sh": Digest::of("check")});
    let binding = issued(&evidence([("/plan/trials/main/work/command/files", files)]));
    let binding = binding.unwrap().binding;
    for (name, content) in [
        ("the engine binary", "binary"),
        ("the engine's source", "build"),
        ("the spec", "spec"),
        ("the mutant catalogue", "catalogue"),
        ("the model's config.json", "model"),
        ("the check in check.sh", "check"),
    ] {
        assert_eq!(binding[name], Digest::of(content));
    }
}

#[test]
fn an_input_that_changes_comes_or_goes_is_a_change() {
    let of = |pairs: &[(&str, &str)]| -> Binding {
        pairs.iter().map(|(name, content)| (name.to_string(), Digest::of(content))).collect()
    };
    let then = of(&[("a", "1"), ("b", "2")]);
    let change = |now: &[(&str, &str)]| first_change(&then, &of(now)).cloned();
    assert_eq!(change(&[("a", "1"), ("b", "2")]), None);
    assert_eq!(change(&[("a", "1"), ("b", "3")]).unwrap(), "b");
    assert_eq!(change(&[("b", "2")]).unwrap(), "a");
    assert_eq!(change(&[("a", "1"), ("b", "2"), ("c", "3")]).unwrap(), "c");
}

/// Each run is its engine, its concurrency, and the lengths of its prompts.
fn has_distinct_prompts(runs: &[(Option<&str>, usize, &[usize])], every_engine: bool) -> bool {
    let mut trials = json!({});
    let mut seen = json!({});
    for (index, (engine, concurrency, lengths)) in runs.iter().enumerate() {
        let job = json!({"job": {"workload": "w", "concurrency": concurrency}});
        trials[format!("r{index}")] = json!({"engine": engine, "settings": {}, "work": job});
        let completions = lengths.iter().map(|length| {
            json!({"index": 0, "prompt_ids": vec![1; *length], "output_ids": [], "text": "",
                   "finish_reason": "length", "logprobs": []})
        });
        let summary = proofmark_protocol::Summary::default();
        let answer = json!({"completions": Vec::from_iter(completions), "summary": summary});
        seen[format!("r{index}")] = json!({"fired": false, "outcome": {"Ok": {"job": answer}}});
    }
    let safeguards = Vec::from_iter(every_engine.then_some(Safeguard::EveryEngine));
    let evidence = evidence([
        ("/plan/comparators", comparator()),
        ("/plan/trials", trials),
        ("/plan/safeguards", json!(safeguards)),
        ("/shipped/trials", seen),
    ]);
    distinct_prompts(&evidence.plan, |id| prompt_lengths(&evidence, id)).is_ok()
}

#[test]
fn each_engine_needs_prompts_of_unequal_lengths_at_its_highest_concurrency() {
    let other = Some("other");
    assert!(has_distinct_prompts(&[(None, 2, &[1, 2])], true));
    assert!(has_distinct_prompts(&[(None, 2, &[1, 2, 3]), (None, 2, &[1, 1])], true));
    assert!(!has_distinct_prompts(&[(None, 3, &[1, 2, 2]), (None, 2, &[1, 2])], true));
    let narrower_twins = [(None, 3, &[1, 2, 3][..]), (other, 2, &[1, 1])];
    assert!(!has_distinct_prompts(&narrower_twins, true));
    // The first release asked this only of the project's engine, and of the widest run.
    assert!(has_distinct_prompts(&narrower_twins, false));
    assert!(!has_distinct_prompts(&[(other, 3, &[1, 2, 3]), (None, 2, &[1, 1])], false));
    assert!(!has_distinct_prompts(&[(other, 3, &[1, 1, 1]), (None, 2, &[1, 2])], false));
}

/// Whether a receipt verifies with one value replaced. Its first claim is no command.
fn survives(pointer: &str, new: Value, wording: Wording) -> bool {
    let mut statement = issue(&evidence([])).unwrap();
    let plan = evidence([("/plan/claims/0/rule", json!("ops"))]).plan;
    let detail = "`main` crashed: bad address".into();
    let first = &mut statement.verdicts[0];
    first.detail = "7 cases".into();
    first.red = Some("3 differ".into());
    first.mutants.insert("c".into(), Fate { outcome: Outcome::Crashed, satisfies: true, detail });
    first.mutants.get_mut("main").unwrap().detail = "wrong: by 5".into();
    let added = |claim: &str| Verdict { claim: claim.into(), ..statement.verdicts[1].clone() };
    let added = ["(review)", "(timed-work)"].map(added);
    statement.verdicts.extend(added);
    let mut stored = json!(statement);
    let (parent, key) = pointer.rsplit_once('/').unwrap();
    stored.pointer_mut(parent).unwrap()[key] = new;
    statement.bears_out(&stored, &plan, wording)
}

#[test]
fn only_another_build_may_have_worded_a_receipt_otherwise() {
    assert!(survives("/spec", json!("s.md"), Wording::Same));
    for (pointer, words) in [
        ("/verdicts/0/detail", "all 7 of its cases"),
        ("/verdicts/0/red", "3 are unlike"),
        ("/verdicts/0/mutants/main/detail", "it is 5 off"),
        ("/verdicts/0/mutants/c/detail", "`main` died saying bad address"),
        ("/verdicts/3/detail", "fine"),
    ] {
        assert!(survives(pointer, json!(words), Wording::Free), "{pointer}");
        assert!(!survives(pointer, json!(words), Wording::Same), "{pointer}");
    }
}

#[test]
fn no_fact_of_a_receipt_may_change_or_be_added() {
    for (pointer, new) in [
        ("/spec", json!("t.md")),
        ("/verifier", json!({"version": "9", "build": Digest::of("")})),
        ("/verdicts", json!([])),
        ("/verdicts", json!("many")),
        ("/verdicts/0/detail", json!("8 cases")),
        ("/verdicts/0/red", json!("4 differ")),
        ("/verdicts/0/red", Value::Null),
        ("/verdicts/0/mutants/main/detail", json!("wrong: by 6")),
        ("/verdicts/0/mutants/gpu/satisfies", json!(true)),
        ("/verdicts/0/mutants/c/detail", json!("`main` crashed: as planned")),
        ("/verdicts/1/detail", json!("fine")),
        ("/verdicts/2/detail", json!("fine")),
        ("/verdicts/0/speed-up", json!(3)),
        ("/device/memory", json!(3)),
    ] {
        assert!(!survives(pointer, new, Wording::Free), "{pointer}");
    }
}

#[test]
fn a_stored_receipt_may_lack_a_newer_field_at_any_depth_but_may_not_add_one() {
    let older = json!({"verdicts": [{"claim": "a"}]});
    let newer = json!({"verdicts": [{"claim": "a", "added": true}]});
    assert!(is_within(&older, &newer) && !is_within(&newer, &older));
}
