//! The `(review)` verdict on made-up records.

use serde_json::{Value, json};

use super::*;
use crate::judge::verdict::tests::evidence;

const EDIT: &str = "@@ -1 +1 @@\n-a\n+b\n";

/// A review that killed both of the plan's mutants.
fn clean(build: &str) -> Value {
    json!({
        "format": 1, "reviewer": "r", "build": Digest::of(build), "catalogue": Digest::of("catalogue"),
        "backend": "cpu", "places": ["here", "there"], "killed": {"main": true, "other": true},
    })
}

fn with(mut review: Value, field: &str, value: Value) -> Value {
    review[field] = value;
    review
}

/// A clean review that also tried one fault, with this entry in `patches` unless it is null.
fn tried(build: &str, id: &str, killed: bool, patch: Value) -> Value {
    let mut review = clean(build);
    review["killed"][id] = killed.into();
    if !patch.is_null() {
        review["patches"] = json!({id: patch});
    }
    review
}

fn survived(build: &str) -> Value {
    tried(build, "patch:p", false, json!({"diff": EDIT}))
}

#[track_caller]
fn judged(reviews: &[Value], status: Status, words: &str) {
    let safeguards = ("/plan/safeguards", json!(["patch-content"]));
    let (found, detail) = check(&evidence([safeguards, ("/reviews", json!(reviews))]));
    assert!(found == status && detail.contains(words), "{found}: {detail}");
}

#[test]
fn a_review_clears_only_its_own_build_catalogue_and_back_end() {
    judged(&[clean("build")], Status::Pass, "by r, on here, there");
    for other in [
        clean("older"),
        with(clean("build"), "catalogue", json!(Digest::of("older"))),
        with(clean("build"), "backend", json!("hip")),
        with(clean("build"), "killed", json!({"main": true})),
        survived("build"),
    ] {
        judged(&[other], Status::Pending, "`proofmark mutate s.md --review NAME`");
    }
}

#[test]
fn only_a_review_on_the_specs_own_hardware_counts() {
    let counts = |scope: (&str, Value), field, value| {
        let reviews = ("/reviews", json!([with(clean("build"), field, value)]));
        check(&evidence([scope, reviews])).0 == Status::Pass
    };
    let card = || ("/plan/architectures", json!(["gfx1100"]));
    let places = ["Radeon (gfx1100)", "simulated (gfx1100)", "Radeon (gfx1151)"];
    assert_eq!(places.map(|place| counts(card(), "places", json!([place]))), [true, false, false]);
    let on_runtime = |runtime| counts(("/plan/runtime", runtime), "runtime", json!("fake"));
    assert_eq!([json!("fake"), Value::Null].map(on_runtime), [true, false]);
}

#[test]
fn a_patch_is_known_by_its_edit_and_not_by_its_name_or_line() {
    let beside =
        |id, diff: &str| [survived("build"), tried("build", id, true, json!({"diff": diff}))];
    judged(&beside("patch:p", "@@ -1 +1 @@\n-a\n+c\n"), Status::Pending, "s.md --survivors");
    judged(&beside("patch:q", "@@ -7 +7 @@\n-a\n+b\n"), Status::Pass, "by r");
    let elsewhere = with(survived("build"), "backend", json!("hip"));
    judged(&[clean("build"), elsewhere], Status::Pass, "by r");
}

#[test]
fn a_patch_that_did_not_apply_is_no_survivor() {
    let invalid = tried("build", "patch:p", false, json!({"diff": EDIT, "invalid": true}));
    judged(&[invalid, clean("build")], Status::Pass, "by r");
}

#[test]
fn a_surviving_patch_outlives_its_build_until_a_later_review_kills_it() {
    let killed = |build, survived_on: &[Digest]| {
        tried(build, "patch:p", true, json!({"diff": EDIT, "survived_on": survived_on}))
    };
    judged(&[survived("older"), clean("build")], Status::Pending, "`patch:p` survived");
    let earlier = killed("oldest", &[]);
    judged(&[earlier, survived("older"), clean("build")], Status::Pending, "`patch:p` survived");
    let later = killed("old", &[Digest::of("older")]);
    judged(&[survived("older"), later, clean("build")], Status::Pass, "by r");
}

#[test]
fn a_patch_can_be_waived_and_a_mutant_of_the_catalogue_cannot() {
    let waived = |id| tried("build", id, false, json!({"diff": EDIT, "waived": "it is the same"}));
    let shown = "; r waived `patch:p`: it is the same";
    judged(&[survived("build"), waived("patch:p")], Status::Pass, shown);
    judged(&[waived("main")], Status::Pending, "no review");
    judged(&[waived("spare"), clean("build")], Status::Pending, "`spare` survived");
}

#[test]
fn a_mutant_of_the_catalogue_stands_until_it_is_killed_on_that_build() {
    let spare = |build, killed| tried(build, "spare", killed, Value::Null);
    judged(&[spare("build", false), clean("build")], Status::Pending, "and review again");
    judged(&[spare("build", false), spare("build", true)], Status::Pass, "by r");
    judged(&[spare("older", false), clean("build")], Status::Pass, "by r");
}

#[test]
fn a_released_survivor_needs_a_waiver_except_in_released_evidence() {
    let released = |id, killed| tried("build", id, killed, Value::Null);
    let by_name = [released("patch:p", false), released("patch:p", true)];
    judged(&by_name, Status::Pending, "--waive 'patch:p' REASON");
    let waived = tried("build", "patch:p", false, json!({"diff": "", "waived": "killed anew"}));
    judged(&[released("patch:p", false), waived], Status::Pass, "killed anew");

    let then = |reviews| check(&evidence([("/reviews", reviews)])).0;
    assert_eq!(then(json!(by_name)), Status::Pass);
    assert_eq!(then(json!([by_name[0], released("patch:q", true)])), Status::Pending);
}

#[test]
fn a_kill_settles_only_a_survivor_that_came_before_it() {
    let after = |review: Value, earlier: &[&Value]| {
        let digest =
            |it: &&Value| serde_json::from_value::<Review>((*it).clone()).unwrap().digest();
        with(review, "earlier", earlier.iter().map(|it| json!(digest(it))).collect())
    };
    let killed = || tried("build", "patch:p", true, json!({"diff": EDIT}));
    let first = after(killed(), &[]);
    let second = after(survived("build"), &[&first]);
    let third = after(killed(), &[&first, &second]);
    judged(&[first.clone(), second.clone()], Status::Pending, "survived");
    judged(&[killed(), second.clone()], Status::Pending, "survived");
    judged(&[first, second, third], Status::Pass, "by r");
}
