use proofmark_oracles::TextPin;
use proofmark_protocol::{Digest, Floats};
use serde_json::json;

use super::*;
use crate::evidence::{Evidence, ListedToken};
use crate::judge::fixtures::{Wanted, check, claimed, id};
use crate::plan::Corruption;

/// Token 0 is special, and ends a request. Token 1 is special, and ends only a chat.
const PIECES: [&[u8]; 8] = [b"", b"", b"a", b"b", b"ab ", b" c", b"\xc3", b"\xa9"];
/// It reads "ab  cébb", with its first end token after "é".
const OUTPUT: [u32; 8] = [4, 5, 6, 7, 0, 3, 1, 3];

fn truth() -> TextTruth {
    TextTruth {
        end_tokens: [0].into(),
        chat_end_token: Some(1),
        prompts: vec![vec![2]; 2],
        pieces: PIECES.map(Vec::from).into(),
        ..TextTruth::default()
    }
}

/// Request 1 is a chat.
fn workload() -> Workload {
    let workload = json!({
        "path": "", "digest": Digest::of(""),
        "requests": [{"prompt": "a", "max_tokens": 8}, {"max_tokens": 8}],
        "chats": {"1": {"messages": [], "variables": {}}},
    });
    serde_json::from_value(workload).unwrap()
}

fn with_texts<T>(rule: Rule, served: bool, work: impl FnOnce(&Texts) -> T) -> T {
    work(&Texts { workload: &workload(), rule, truth: &truth(), served })
}

type Edit = fn(&Case, &mut CaseAnswer);

/// A healthy engine answers with `outputs`, and then `edit` changes each answer.
fn answered(texts: &Texts, outputs: [[u32; 8]; 2], edit: Edit) -> Vec<Answered> {
    let answer = |case: Case| {
        let Expected { ids, finish_reason, text } = texts.expected(&case, &outputs[case.request]);
        let listed = |at: usize| ListedToken {
            name: texts.truth.text(&[], &ids[at..=at]),
            bytes: Some(texts.truth.piece(ids[at]).into()),
            offset: Some(texts.truth.text(&[], &ids[..at]).chars().count()),
            logprob: -1.0,
            likeliest: vec![-1.0; PIECES.len()],
        };
        let mut completion = CaseAnswer {
            prompt_ids: vec![2],
            output_ids: ids.into(),
            text,
            finish_reason,
            logprobs: vec![-1.0; ids.len()],
            probes: Floats(vec![-1.0; case.probe_ids.len()]),
            listing: (0..ids.len()).filter(|_| case.lists_tokens).map(listed).collect(),
            ..CaseAnswer::default()
        };
        edit(&case, &mut completion);
        (case, completion)
    };
    let mut answered = Vec::from_iter(texts.unstopped().into_iter().map(answer));
    answered.extend(texts.variations(&answered).into_iter().map(answer));
    answered
}

fn finding(rule: Rule, outputs: [[u32; 8]; 2], edit: Edit) -> Finding {
    with_texts(rule, true, |texts| {
        let judged = texts.judge(&id("a"), &answered(texts, outputs, edit));
        judged.map_or_else(|finding| finding, Finding::Holds)
    })
}

const OUTPUTS: [[u32; 8]; 2] = [OUTPUT, [2, 3, 1, 2, 0, 2, 2, 2]];

#[test]
fn a_case_ends_at_its_first_end_token_stop_id_or_stop_string() {
    use FinishReason::{Length, Stop};
    let plain = Case { max_tokens: 8, ..Case::default() };
    let ignoring = Case { ignore_eos: true, ..plain.clone() };
    let stop = |strings: &[&str]| Case {
        stop: strings.iter().map(|it| it.to_string()).collect(),
        ..ignoring.clone()
    };
    for (case, wanted) in [
        (ignoring.clone(), (8, Length, "ab  cébb")),
        (plain.clone(), (5, Stop, "ab  cé")),
        (Case { max_tokens: 5, ..plain.clone() }, (5, Stop, "ab  cé")),
        (Case { max_tokens: 3, ..plain.clone() }, (3, Length, "ab  c\u{fffd}")),
        (Case { forced_ids: Some(OUTPUT.into()), ..plain.clone() }, (8, Length, "ab  cébb")),
        (Case { stop_token_ids: vec![3, 5], ..ignoring.clone() }, (2, Stop, "ab ")),
        (stop(&["b"]), (1, Stop, "a")),
        (stop(&["cé"]), (4, Stop, "ab  ")),
        (stop(&["bb", " c", "b  c"]), (2, Stop, "a")),
        (stop(&["cx"]), (8, Length, "ab  cébb")),
    ] {
        let found = with_texts(Rule::Text, true, |texts| texts.expected(&case, &OUTPUT));
        assert_eq!((found.ids.len(), found.finish_reason, &*found.text), wanted, "{case:?}");
    }
    for (request, count) in [(0, 5), (1, 3)] {
        let case = Case { request, ..plain.clone() };
        let found = with_texts(Rule::Text, true, |texts| texts.expected(&case, &OUTPUTS[1]));
        assert_eq!(found.ids.len(), count);
    }
}

#[test]
fn the_text_rule_fails_on_a_wrong_prompt_or_a_wrong_stream() {
    let wrong = |words| Wanted::Broken(Cause::Assertion(Assertion::WrongText), words);
    let finding = |edit| finding(Rule::Text, OUTPUTS, edit);
    Wanted::Holds("1 prompts and 1 chats").assert(&finding(|_, _| {}));
    wrong("chat 1 with end tokens ignored: from its token 1 the prompt is [3]")
        .assert(&finding(|case, it| it.prompt_ids.extend((case.request == 1).then_some(3))));
    wrong("streamed: from character 8")
        .assert(&finding(|case, it| it.text.extend(case.stream.then_some('x'))));
    Wanted::Guard("bad usage").assert(&finding(|_, it| it.error = Some("bad usage".into())));
}

#[test]
fn the_text_rule_fails_on_a_wrong_listing_or_a_wrong_choice_among_several() {
    let faults: [(Edit, &str); 8] = [
        (|_, it| it.listing.truncate(7), "it lists 7 of its 8 tokens"),
        (|_, it| it.listing.iter_mut().for_each(|it| it.name.push('x')), "as \"ab x\", and is"),
        (|_, it| it.listing.iter_mut().for_each(|it| it.bytes = None), "with the bytes null"),
        (|_, it| it.listing.iter_mut().skip(4).for_each(|it| it.offset = Some(7)), "after 6"),
        (|_, it| it.listing.iter_mut().for_each(|it| it.likeliest[0] = -0.5), "with [-0.5"),
        (|_, it| it.listing.iter_mut().for_each(|it| it.likeliest[1] = -2.0), "with [-1.0,-2.0"),
        (|_, it| it.listing.iter_mut().for_each(|it| it.likeliest.truncate(7)), "chat 1 with log"),
        (|case, it| it.output_ids[0] += case.more_choices as u32, "several choices: token 0"),
    ];
    for (edit, words) in faults {
        let wrong = Wanted::Broken(Cause::Assertion(Assertion::WrongText), words);
        wrong.assert(&finding(Rule::Text, OUTPUTS, edit));
    }
}

#[test]
fn a_sampled_token_is_among_the_likeliest_that_are_listed_or_below_them_all() {
    let mut workload = workload();
    workload.requests[0].temperature = Some(1.0);
    let texts = Texts { workload: &workload, rule: Rule::Text, truth: &truth(), served: true };
    let is_right = |logprob: f32| {
        let case = Case { lists_tokens: true, ..Case::default() };
        let listed = ListedToken {
            name: "a".into(),
            bytes: None,
            offset: Some(0),
            logprob,
            likeliest: vec![-1.0, -2.0],
        };
        let answer =
            CaseAnswer { output_ids: vec![2], listing: vec![listed], ..Default::default() };
        texts.listing_fault(&case, &answer).is_none()
    };
    assert_eq!([-0.5, -1.0, -1.5, -2.0, -3.0].map(is_right), [false, true, false, true, true]);
}

#[test]
fn a_list_of_prompts_has_neither_a_chat_nor_both_texts_and_token_ids() {
    let (text, ids) = (json!({"prompt": "a"}), json!({"prompt_ids": [2]}));
    let workload = json!({
        "path": "", "digest": Digest::of(""), "requests": [text, ids, {}, text, ids],
        "chats": {"2": {"messages": [], "variables": {}}},
    });
    let workload = serde_json::from_value(workload).unwrap();
    let texts = Texts { workload: &workload, rule: Rule::Text, truth: &truth(), served: true };
    let after = |request| {
        let answered = (Case { request, ..Case::default() }, CaseAnswer::default());
        texts.listing_cases(&answered)[1].after
    };
    assert_eq!([0, 1, 2, 3, 4].map(after), [None, None, None, Some(0), Some(1)]);
}

#[test]
fn an_excerpt_has_six_tokens_from_where_the_answers_part() {
    let excerpt = with_texts(Rule::Text, true, |texts| texts.excerpt(&[3; 30], 2));
    assert_eq!(excerpt, "[3, 3, 3, 3, 3, 3] \"bbbbbb\"");
}

#[test]
fn a_probe_must_be_its_own_rows_beside_requests_that_have_none() {
    let mut workload = workload();
    workload.chats.clear();
    let texts = Texts { workload: &workload, rule: Rule::Text, truth: &truth(), served: false };
    let judged = |edit| texts.judge(&id("a"), &answered(&texts, OUTPUTS, edit));
    assert!(judged(|_, _| {}).is_ok());
    let wrong = Wanted::Broken(Cause::Assertion(Assertion::WrongText), "the probe of token 7");
    let faults: [Edit; 2] = [|_, it| it.probes.0.truncate(7), |_, it| it.logprobs[7] -= 0.01];
    faults.into_iter().for_each(|edit| wrong.assert(&judged(edit).unwrap_err()));
}

#[test]
fn the_end_tokens_rule_fails_on_a_wrong_ending_and_waits_for_each_end_token() {
    let wrong = |words| Wanted::Broken(Cause::Assertion(Assertion::WrongEnding), words);
    let edited = |edit| finding(Rule::EndTokens, OUTPUTS, edit);
    Wanted::Holds("16 endings").assert(&edited(|_, _| {}));
    wrong("by length after 5 tokens, and must end by stop")
        .assert(&edited(|_, it| it.finish_reason = FinishReason::Length));
    wrong("must end by length after 8").assert(&edited(|_, it| it.output_ids.truncate(7)));
    wrong("token 0 is 5").assert(&edited(|case, it| it.output_ids[0] += u32::from(case.stream)));
    Wanted::Guard("the prompt is").assert(&edited(|_, it| it.prompt_ids.clear()));

    let unmet = |outputs| finding(Rule::EndTokens, outputs, |_, _| {});
    Wanted::Pending("an end at the token 0").assert(&unmet([[2; 8], OUTPUTS[1]]));
    Wanted::Pending("a chat's end at the token 1").assert(&unmet([OUTPUT; 2]));
}

#[test]
fn the_stop_strings_rule_fails_on_a_leak_and_waits_for_each_shape() {
    let leak = |case: &Case, it: &mut CaseAnswer| it.text.extend(case.stop.first().cloned());
    Wanted::Broken(Cause::Assertion(Assertion::WrongEnding), "the text is").assert(&finding(
        Rule::StopStrings,
        OUTPUTS,
        leak,
    ));
    Wanted::Pending("a place for a stop string").assert(&finding(
        Rule::StopStrings,
        [[2; 8]; 2],
        |_, _| {},
    ));
}

/// Returns the whole variations of one request's answer, each as the fields that it sets.
fn variations(rule: Rule, served: bool, request: usize, output: &[u32]) -> Vec<String> {
    let cases = with_texts(rule, served, |texts| {
        let unstopped = Case { max_tokens: output.len(), ..texts.unstopped().remove(request) };
        let answer = CaseAnswer { output_ids: output.into(), ..CaseAnswer::default() };
        texts.variations(&[(unstopped, answer)])
    });
    let streams = cases.iter().filter(|case| case.stream).count();
    assert_eq!(streams, if served { cases.len() / 2 } else { 0 });
    let line = |case: &Case| {
        let mut line = format!("{}: {} tokens", case.purpose, case.max_tokens);
        line.extend(case.ignore_eos.then_some(", endless"));
        line.extend(case.forced_ids.iter().map(|ids| format!(", forced {ids:?}")));
        line.extend(case.stop_token_ids.iter().map(|id| format!(", id {id}")));
        line.extend(case.stop.iter().map(|stop| format!(", '{}'", stop.replace('\u{e000}', "?"))));
        line
    };
    cases.iter().filter(|case| !case.stream).map(line).collect()
}

#[test]
fn endings_are_tried_at_the_end_token_and_on_either_side_of_it() {
    let around = [
        "end tokens in force: 8 tokens",
        "an end token in its last place: 5 tokens",
        "a limit just before its end token: 4 tokens",
    ];
    let direct = variations(Rule::EndTokens, false, 0, &OUTPUT);
    assert_eq!(direct[..3], around);
    assert_eq!(direct[3..], ["a forced end token: 6 tokens, forced [4, 5, 6, 7, 0, 3]"]);
    let served = variations(Rule::EndTokens, true, 0, &OUTPUT);
    assert_eq!(served[..3], around);
    assert_eq!(served[3..], ["`stop_token_ids`: 8 tokens, endless, id 7, id 6"]);
    assert_eq!(
        variations(Rule::EndTokens, true, 1, &[2, 3]),
        ["end tokens in force: 2 tokens", "`stop_token_ids`: 2 tokens, id 3, id 3"]
    );
    assert_eq!(
        variations(Rule::EndTokens, true, 0, &[0, 2]),
        ["end tokens in force: 2 tokens", "an end token in its last place: 1 tokens"]
    );
}

#[test]
fn an_end_token_in_the_last_place_does_not_show_that_it_ends_a_request() {
    let late = [2, 2, 2, 2, 2, 2, 2, 0];
    let found = finding(Rule::EndTokens, [late, OUTPUTS[1]], |_, _| {});
    Wanted::Pending("an end at the token 0").assert(&found);
}

#[test]
fn each_shape_of_stop_string_is_cut_from_the_last_place_that_has_it() {
    // It reads "ab  caabéb cbbbbb", with an end token after the last "c".
    let output = [4, 5, 2, 2, 3, 6, 7, 3, 5, 0, 3, 3, 3, 3, 3];
    let wanted = [
        "a stop string in its last place: 12 tokens, endless, 'bb'",
        "a limit within a stop string: 11 tokens, endless, 'bb'",
        "a stop string that only begins: 15 tokens, endless, 'bb?'",
        "a stop string of three tokens or more: 15 tokens, endless, 'bbb'",
        "a stop string that starts again within itself: 15 tokens, endless, 'bbb'",
        "stop strings that end together, of which the last starts first: 15 tokens, endless, '?', 'bb', 'cbb'",
        "the start of a stop string before its end token: 13 tokens, 'b c?'",
        "a stop string that ends in a character of several tokens: 11 tokens, endless, 'é'",
        "a stop string that starts with a character of several bytes: 12 tokens, endless, 'éb'",
        "a stop string after a false start: 11 tokens, endless, 'abé'",
        "a stop string from within one token to within another: 6 tokens, endless, '  '",
        "a stop string that ends within its only token: 5 tokens, endless, 'b'",
        "a stop string at the very start: 5 tokens, endless, 'a'",
        "a stop string that starts in its prompt: 5 tokens, endless, 'aa'",
    ];
    assert_eq!(variations(Rule::StopStrings, true, 0, &output), wanted);
}

#[test]
fn completions_and_chats_each_get_two_examples_of_a_shape() {
    let cases = with_texts(Rule::StopStrings, true, |texts| {
        let answer = CaseAnswer { output_ids: OUTPUT.into(), ..CaseAnswer::default() };
        let answered = |request: usize| (texts.unstopped().remove(request), answer.clone());
        texts.stop_cases(&[0, 0, 0, 1, 1, 1].map(answered))
    });
    for purpose in ["at the very start", "in its last place"] {
        let own = cases.iter().filter(|case| case.purpose.ends_with(purpose));
        assert_eq!(Vec::from_iter(own.map(|case| case.request)), [0, 0, 1, 1]);
    }
}

#[test]
fn a_shape_is_awaited_only_if_the_tokenizer_allows_it() {
    let output = [4, 5, 2, 2, 3, 2, 3, 2, 5, 3, 3, 3];
    let unmet = |pieces: &[&[u8]], end_tokens: &[u32]| {
        let pieces = PIECES[..6].iter().chain(pieces).map(|piece| piece.to_vec()).collect();
        let truth =
            TextTruth { pieces, end_tokens: end_tokens.iter().copied().collect(), ..truth() };
        let texts =
            Texts { workload: &workload(), rule: Rule::StopStrings, truth: &truth, served: true };
        let answer = CaseAnswer { output_ids: output.into(), ..CaseAnswer::default() };
        let cases = texts.stop_cases(&[(texts.unstopped().remove(0), answer.clone())]);
        let answered = Vec::from_iter(cases.into_iter().map(|case| (case, answer.clone())));
        texts.unmet_stop(&answered).unwrap_or("nothing".into())
    };
    assert_eq!(unmet(&[], &[]), "nothing");
    assert!(unmet(&[], &[0]).ends_with("before its end token"));
    assert!(unmet(&["é".as_bytes()], &[]).ends_with("of several bytes"));
    assert!(unmet(&[b"\xc3"], &[]).ends_with("of several tokens"));
}

#[test]
fn only_a_served_completion_continues_its_prompt() {
    let truth = TextTruth { drops_first_space: true, ..truth() };
    for (served, request, wanted) in [(true, 0, " c"), (true, 1, "c"), (false, 0, "c")] {
        let texts = Texts { workload: &workload(), rule: Rule::Text, truth: &truth, served };
        let case = Case { request, max_tokens: 1, ..Case::default() };
        assert_eq!(texts.expected(&case, &[5]).text, wanted);
    }
}

/// A claim of the end-tokens rule over the protocol, with a pin and healthy answers.
fn evidence() -> Evidence {
    let mut evidence = claimed(Rule::EndTokens, &["a"]);
    *evidence.workload_mut() = workload();
    let pin = TextPin {
        format: 1,
        command: String::new(),
        revision: None,
        files: Default::default(),
        workload: workload().digest,
        truth: truth(),
    };
    let oracle = json!({"pin": "pin", "workload": "w", "files": {}, "captured": pin});
    evidence.plan.text_oracles.insert("o".into(), serde_json::from_value(oracle).unwrap());
    let answered = with_texts(Rule::EndTokens, false, |texts| answered(texts, OUTPUTS, |_, _| {}));
    evidence.answer_cases("a", Answer::Cases(answered));
    evidence
}

fn pin(evidence: &mut Evidence) -> &mut Option<TextPin> {
    &mut evidence.plan.text_oracles.get_mut("o").unwrap().captured
}

#[test]
fn a_claim_needs_a_pin_of_its_own_model_and_workload_and_an_answer_to_each_request() {
    use Wanted::{Guard, Holds, Pending};
    check(
        evidence,
        &[
            (|_| {}, Holds("`a`: 4 endings")),
            (|e| *pin(e) = None, Pending("is not captured")),
            (|e| e.workload_mut().digest = Digest::of("other"), Pending("another workload")),
            (|e| e.workload_mut().requests.truncate(1), Pending("another workload")),
            (|e| e.plan.model.revision = Some("new".into()), Pending("another model")),
            (|e| e.plan.workloads.clear(), Guard("has no cases")),
            (|e| e.answer_cases("a", Answer::Cases(Vec::new())), Guard("lacks the answer")),
        ],
    );
}

#[test]
fn each_corruption_of_a_comparators_answers_is_caught() {
    let evidence = evidence();
    for (corruption, words) in [
        (Corruption::DroppedRequest, "lacks the answer"),
        (Corruption::SwappedToken, "token 0 is 4, and 5 with"),
        (Corruption::ShiftedRow, "token 4 is 4, and 3 with"),
    ] {
        let fate = corruption.fate(&evidence.judge(), &evidence.plan.claims[0], &evidence.shipped);
        assert!(fate.satisfies && fate.detail.contains(words), "{}", fate.detail);
    }
}

#[test]
fn a_malformed_answer_is_the_engines_failure_and_a_wrong_set_up_is_not() {
    let is_failure = |edit: fn(&mut Evidence)| {
        let mut evidence = evidence();
        edit(&mut evidence);
        evidence.judge().engine_failure(&evidence.plan.claims[0], &evidence.shipped).is_some()
    };
    assert!(is_failure(|evidence| {
        let spoil: Edit = |_, it| it.error = Some("bad usage".into());
        let answered = with_texts(Rule::EndTokens, false, |texts| answered(texts, OUTPUTS, spoil));
        evidence.answer_cases("a", Answer::Cases(answered));
    }));
    assert!(!is_failure(|evidence| evidence.resolve("a", "backend", "hip")));
}
