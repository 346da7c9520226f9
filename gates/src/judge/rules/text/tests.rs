use serde_json::json;

use super::*;
use crate::judge::fixtures::{Wanted, id};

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
        "path": "", "digest": proofmark_protocol::Digest::of(""),
        "requests": [{"prompt": "a", "max_tokens": 8}, {"max_tokens": 8}],
        "chats": {"1": {"messages": [], "variables": {}}},
    });
    serde_json::from_value(workload).unwrap()
}

fn with_texts<T>(rule: Rule, served: bool, work: impl FnOnce(&Texts) -> T) -> T {
    work(&Texts { workload: &workload(), rule, truth: &truth(), served })
}

/// A healthy engine answers with `outputs`, and then `edit` changes each answer.
fn finding(rule: Rule, outputs: [[u32; 8]; 2], edit: fn(&Case, &mut Completion)) -> Finding {
    with_texts(rule, true, |texts| {
        let answer = |case: Case| {
            let Expected { ids, finish_reason, text } =
                texts.expected(&case, &outputs[case.request]);
            let mut completion = Completion {
                prompt_ids: vec![2],
                output_ids: ids.into(),
                text,
                finish_reason,
                ..Completion::default()
            };
            edit(&case, &mut completion);
            (case, completion)
        };
        let mut answered = Vec::from_iter(texts.unstopped().into_iter().map(answer));
        answered.extend(texts.variations(&answered).into_iter().map(answer));
        texts.judge(&id("a"), &answered).map_or_else(|finding| finding, Finding::Holds)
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
fn stop_strings_are_cut_where_the_tokens_have_each_shape() {
    let cases = with_texts(Rule::StopStrings, true, |texts| {
        let answer = Completion { output_ids: OUTPUT.into(), ..Completion::default() };
        texts.variations(&[(texts.unstopped().remove(0), answer)])
    });
    let stop = |words| &cases.iter().find(|case| case.purpose.contains(words)).unwrap().stop[..];
    assert_eq!(stop("of several tokens"), ["é"]);
    assert_eq!(stop("of several bytes"), ["éb"]);
    assert_eq!(stop("within its only token"), ["b"]);
    assert_eq!(stop("from within one token to within another"), ["  "]);
    assert_eq!(stop("in its prompt"), ["aa"]);
    assert_eq!(stop("before its end token"), ["é\u{e000}"]);
    assert_eq!(cases.iter().filter(|case| case.stream).count() * 2, cases.len());
}

#[test]
fn the_stop_strings_rule_fails_on_a_leak_and_waits_for_each_shape() {
    let leak = |case: &Case, it: &mut Completion| it.text.extend(case.stop.first().cloned());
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
