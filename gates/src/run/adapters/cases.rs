//! Asks a server for what the protocol's jobs cannot say: chats, stop strings and whole answers.

use std::cmp::Ordering;

use proofmark_protocol::{FinishReason, Problem};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::dialect::{add_sampling, ids, items};
use super::emit;
use super::relay::in_lanes;
use super::server::Server;
use crate::evidence::{CaseAnswer, ListedToken};
use crate::plan::{Case, Workload};

/// A message from the verifier to its own adapter, which replies with an answer for each case.
#[derive(Serialize, Deserialize)]
pub struct CaseJob {
    pub workload: Workload,
    pub cases: Vec<Case>,
    pub concurrency: usize,
}

/// The rules judge a chat's whole text, so a server that `parts_thinking` from it is told not to.
pub fn run(server: &Server, job: &CaseJob, parts_thinking: bool) -> Result<(), Problem> {
    in_lanes(job.cases.len(), job.concurrency, |index, _| {
        let case = &job.cases[index];
        let is_chat = job.workload.chats.contains_key(&case.request);
        let (route, mut body) = request(&job.workload, case);
        if is_chat && parts_thinking {
            body["separate_reasoning"] = false.into();
        }
        let mut events = Vec::new();
        if case.stream {
            server.stream(route, &body, |event| {
                events.push(event);
                Ok(())
            })?;
        } else {
            events.push(server.json(route, Some(&body))?);
        }
        let text = match (is_chat, case.stream) {
            (false, _) => "/text",
            (true, false) => "/message/content",
            (true, true) => "/delta/content",
        };
        emit(&CaseAnswer { index, ..answer(case, &events, text) })
    })
}

fn request(workload: &Workload, case: &Case) -> (&'static str, Value) {
    let request = &workload.requests[case.request];
    let prompt = |index: usize| {
        let request = &workload.requests[index];
        request.prompt.as_ref().map_or(json!(request.prompt_ids), |text| json!(text))
    };
    let mut body = json!({ "stream": case.stream, "return_token_ids": true });
    if case.stream {
        body["stream_options"] = json!({"include_usage": true});
    }
    if let Some(fields) = &case.fields {
        body["prompt"] = prompt(case.request);
        // Two tokens with one text would share an entry of the listing.
        body["return_tokens_as_token_ids"] = true.into();
        fields.iter().for_each(|(name, value)| body[name] = value.clone());
        return ("/v1/completions", body);
    }
    body["max_tokens"] = case.max_tokens.into();
    body["ignore_eos"] = case.ignore_eos.into();
    body["stop_token_ids"] = json!(case.stop_token_ids);
    body["n"] = json!(1 + case.more_choices);
    add_sampling(&mut body, request);
    // The API takes one stop string with a list around it or without, so both forms are sent.
    body["stop"] = match &case.stop[..] {
        [stop] if !case.stream => json!(stop),
        stops => json!(stops),
    };
    let Some(chat) = workload.chats.get(&case.request) else {
        let own = prompt(case.request);
        body["prompt"] = case.after.map_or(own.clone(), |other| json!([prompt(other), own]));
        body["logprobs"] = json!(case.lists_tokens.then_some(Case::LIKELIEST));
        return ("/v1/completions", body);
    };
    body["messages"] = json!(chat.messages);
    body["logprobs"] = case.lists_tokens.into();
    body["top_logprobs"] = json!(case.lists_tokens.then_some(Case::LIKELIEST));
    body["chat_template_kwargs"] = json!(chat.variables);
    ("/v1/chat/completions", body)
}

/// Returns the first choice of the case's own prompt, with an error if the whole is at odds with
/// itself. `text` is where a choice has its text.
fn answer(case: &Case, events: &[Value], text: &str) -> CaseAnswer {
    let each = 1 + case.more_choices;
    let count = each * (1 + usize::from(case.after.is_some()));
    let mut choices = Vec::from_iter((0..count).map(|index| choice(events, index, text)));
    let prompt_tokens: usize = choices.iter().step_by(each).map(|it| it.prompt_ids.len()).sum();
    let output_tokens: usize = choices.iter().map(|it| it.output_ids.len()).sum();
    let sent = [prompt_tokens, output_tokens, prompt_tokens + output_tokens];
    let usage = events.last().map_or(&Value::Null, |event| &event["usage"]);
    let counted = ["prompt_tokens", "completion_tokens", "total_tokens"].map(|name| &usage[name]);
    let is_miscounted = counted.into_iter().zip(sent).any(|(counted, sent)| *counted != sent);
    let error = choices.iter().find_map(|it| it.error.clone()).or_else(|| {
        is_miscounted.then(|| format!("its usage is {usage}, and it sent {} ids", json!(sent)))
    });
    CaseAnswer { error, ..choices.swap_remove(count - each) }
}

fn choice(events: &[Value], index: usize, text: &str) -> CaseAnswer {
    let mut all = CaseAnswer::default();
    let parts = events.iter().flat_map(|event| items(&event["choices"]));
    let parts = Vec::from_iter(parts.filter(|part| part["index"] == index));
    for part in &parts {
        all.output_ids.extend(ids(&part["token_ids"]).unwrap_or_default());
        all.text += part.pointer(text).and_then(Value::as_str).unwrap_or_default();
        all.listing.extend(listing(&part["logprobs"]));
    }
    let mut echoes = events.iter().chain(parts.iter().copied());
    all.prompt_ids = echoes.find_map(|it| ids(&it["prompt_token_ids"])).unwrap_or_default();

    let reasons = parts.iter().map(|part| part["finish_reason"].as_str());
    match Vec::from_iter(reasons.skip_while(Option::is_none))[..] {
        [Some("length")] => all.finish_reason = FinishReason::Length,
        [Some("stop")] => all.finish_reason = FinishReason::Stop,
        _ => all.error = Some("it does not end with one `finish_reason` of stop or length".into()),
    }
    all
}

/// Reads either route's form. A token whose entry is not whole is left out.
fn listing(logprobs: &Value) -> Vec<ListedToken> {
    let listed = |name: &Value, logprob: &Value, others: Vec<&Value>| {
        Some(ListedToken {
            name: name.as_str()?.into(),
            logprob: logprob.as_f64()? as f32,
            likeliest: others.into_iter().filter_map(|it| Some(it.as_f64()? as f32)).collect(),
            ..ListedToken::default()
        })
    };
    let of_chat = items(&logprobs["content"]).filter_map(|entry| {
        let others = items(&entry["top_logprobs"]).map(|other| &other["logprob"]).collect();
        let bytes = serde_json::from_value(entry["bytes"].clone()).ok();
        Some(ListedToken { bytes, ..listed(&entry["token"], &entry["logprob"], others)? })
    });
    let of_completion = items(&logprobs["tokens"]).enumerate().filter_map(|(at, name)| {
        // This form has no order.
        let mut others = Vec::from_iter(logprobs["top_logprobs"][at].as_object()?.values());
        others.sort_by(|a, b| b.as_f64().partial_cmp(&a.as_f64()).unwrap_or(Ordering::Equal));
        let offset = logprobs["text_offset"][at].as_u64().map(|offset| offset as usize);
        Some(ListedToken { offset, ..listed(name, &logprobs["token_logprobs"][at], others)? })
    });
    of_chat.chain(of_completion).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chunk(index: usize, text: &str, reason: Option<&str>) -> Value {
        let choice = json!({
            "index": index, "text": text, "token_ids": [7], "prompt_token_ids": [1],
            "finish_reason": reason,
        });
        json!({ "choices": [choice] })
    }

    fn usage(prompt: usize, made: usize) -> Value {
        let total = prompt + made;
        json!({"usage": {"prompt_tokens": prompt, "completion_tokens": made, "total_tokens": total}})
    }

    #[test]
    fn a_stream_must_end_once_and_count_what_it_sent() {
        let read = |reasons: [Option<&str>; 2], made: usize| {
            let events = [chunk(0, "a", reasons[0]), chunk(0, "b", reasons[1]), usage(1, made)];
            answer(&Case::default(), &events, "/text")
        };
        let whole = read([None, Some("stop")], 2);
        assert_eq!((&*whole.text, whole.finish_reason), ("ab", FinishReason::Stop));
        assert_eq!((whole.output_ids, whole.error), (vec![7, 7], None));
        for (reasons, made) in
            [([None, None], 2), ([Some("stop"), None], 2), ([None, Some("stop")], 3)]
        {
            assert!(read(reasons, made).error.is_some());
        }
    }

    #[test]
    fn every_choice_must_come_and_each_prompt_counts_once() {
        let case = Case { after: Some(0), more_choices: 1, ..Case::default() };
        let read = |texts: &[&str], prompt: usize| {
            let chunks = texts.iter().enumerate().map(|(at, text)| chunk(at, text, Some("stop")));
            answer(&case, &Vec::from_iter(chunks.chain([usage(prompt, texts.len())])), "/text")
        };
        let whole = read(&["a", "b", "c", "d"], 2);
        assert_eq!((&*whole.text, whole.error), ("c", None));
        assert!(read(&["a", "b", "c", "d"], 4).error.unwrap().contains("usage"));
        assert!(read(&["a", "b", "c"], 2).error.unwrap().contains("finish_reason"));
    }

    #[test]
    fn both_routes_list_a_token_alike() {
        let token = ListedToken {
            name: "a".into(),
            logprob: -2.0,
            likeliest: vec![-1.0, -2.0],
            ..Default::default()
        };
        let others = json!([{"logprob": -1.0}, {"logprob": -2.0}]);
        let entry = json!({"token": "a", "logprob": -2.0, "bytes": [97], "top_logprobs": others});
        let chat = ListedToken { bytes: Some(vec![97]), ..token.clone() };
        assert_eq!(listing(&json!({"content": [entry]})), [chat]);
        let completion = json!({
            "tokens": ["a", "b"], "token_logprobs": [-2.0], "text_offset": [4],
            "top_logprobs": [{"a": -2.0, "c": -1.0}],
        });
        assert_eq!(listing(&completion), [ListedToken { offset: Some(4), ..token }]);
    }
}
