use proofmark_protocol::{FinishReason, Request};
use serde_json::json;

use super::*;
use crate::plan::Role;

/// The first request is echoed with its log-probabilities, and a near-tie cuts the second.
fn pinned() -> Vec<Generation> {
    let entry =
        |logprob: f32, offset| json!({ "logprob": logprob, "likeliest": -0.5, "offset": offset });
    let echoed = json!({
        "prompt_ids": [1, 2], "prompt_text": "éa", "output_ids": [3], "finish_reason": "stop",
        "listing": [entry(-2.0, 1), entry(-1.0, 2)],
    });
    serde_json::from_value(json!([echoed, { "prompt_ids": [4], "output_ids": [5] }])).unwrap()
}

fn healthy(case: &Case) -> CaseAnswer {
    let listed = |logprob, offset| ListedToken {
        logprob,
        likeliest: vec![-0.5, -3.0],
        offset: Some(offset),
        ..ListedToken::default()
    };
    let echo = CaseAnswer { prompt_ids: vec![1, 2], text: "éa".into(), ..CaseAnswer::default() };
    match (case.request, &*case.purpose) {
        (0, ECHOED_IDS) => echo,
        (0, _) => CaseAnswer {
            output_ids: vec![3],
            text: "éab".into(),
            finish_reason: FinishReason::Stop,
            listing: vec![listed(-2.0009, 1), listed(-1.0, 2)],
            ..echo
        },
        _ => CaseAnswer { prompt_ids: vec![4], output_ids: vec![5, 9], ..CaseAnswer::default() },
    }
}

type Edit = fn(&mut Vec<(Case, CaseAnswer)>);

fn judged(pinned: &[Generation], edit: Edit) -> Checked<String> {
    let text = Request { prompt: Some("éa".into()), ..Request::default() };
    let fields = json!([{ "echo": true, "logprobs": 2 }, { "min_p": 0.1 }]);
    let workload = Workload {
        fields: serde_json::from_value(fields).unwrap(),
        ..Workload::of(vec![text, Request::default()])
    };
    let generations = Generations { workload: &workload, pinned };
    let answers = generations.cases().into_iter().map(|case| (case.clone(), healthy(&case)));
    let mut answered = Vec::from_iter(answers);
    edit(&mut answered);
    generations.judge(&TrialId::new("a", Role::Free), &answered)
}

#[test]
fn a_healthy_server_may_differ_only_after_a_near_tie() {
    assert_eq!(judged(&pinned(), |_| ()).unwrap(), "2 tokens of 2 requests, 1 to their end");
    assert!(judged(&pinned(), |all| all[3].1.output_ids = vec![5, 7, 7]).is_ok());
}

#[test]
fn each_part_of_an_answer_is_held_to_the_pin() {
    use Assertion::*;
    let faults: [(Edit, Assertion); 13] = [
        (|all| all[0].1.prompt_ids.push(2), WrongText),
        (|all| all[0].1.output_ids[0] = 4, WrongChoice),
        (|all| all[4].1.output_ids[0] = 4, WrongChoice),
        (|all| all[1].1.output_ids.push(3), WrongEnding),
        (|all| all[1].1.finish_reason = FinishReason::Length, WrongEnding),
        (|all| all[3].1.output_ids.truncate(1), WrongEnding),
        (|all| all[0].1.text = "b".into(), WrongText),
        (|all| all[2].1.text = " éa".into(), WrongText),
        (|all| all[0].1.listing.truncate(1), WrongText),
        (|all| all[0].1.listing[1].offset = Some(3), WrongText),
        (|all| all[0].1.listing[0].logprob = -2.002, Imprecise),
        (|all| all[0].1.listing[1].logprob = f32::NAN, Imprecise),
        (|all| all[0].1.listing[1].likeliest.clear(), Imprecise),
    ];
    for (index, (edit, wanted)) in faults.into_iter().enumerate() {
        let found = judged(&pinned(), edit);
        let is_wanted =
            matches!(&found, Err(Finding::Broken(Cause::Assertion(it), _)) if *it == wanted);
        assert!(is_wanted, "fault {index}: {found:?}");
    }
}

#[test]
fn a_missing_or_failed_answer_trips_a_guard() {
    let edits: [Edit; 3] = [
        |all| drop(all.pop()),
        |all| all[0].0.fields = None,
        |all| all[2].1.error = Some("no".into()),
    ];
    for edit in edits {
        assert!(matches!(judged(&pinned(), edit), Err(Finding::Broken(Cause::Guard, _))));
    }
}

#[test]
fn a_pin_that_is_sure_of_no_token_passes_nothing() {
    let unsure = |pinned: Generation| Generation {
        output_ids: Vec::new(),
        finish_reason: None,
        listing: pinned.listing.iter().take(1).cloned().collect(),
        ..pinned
    };
    let pinned = Vec::from_iter(pinned().into_iter().map(unsure));
    assert!(matches!(judged(&pinned, |_| ()), Err(Finding::Pending(_))));
}
