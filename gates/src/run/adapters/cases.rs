//! Asks a server for what the protocol's jobs cannot say: chats, stop strings and whole answers.

use proofmark_protocol::{Completion, FinishReason, Problem, Reply};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::dialect::ids;
use super::emit;
use super::relay::in_lanes;
use super::server::Server;
use crate::plan::{Case, Workload};

/// A message from the verifier to its own adapter, which replies with a completion for each case.
#[derive(Serialize, Deserialize)]
pub struct CaseJob {
    pub workload: Workload,
    pub cases: Vec<Case>,
    pub concurrency: usize,
}

pub fn run(server: &Server, job: &CaseJob) -> Result<(), Problem> {
    in_lanes(job.cases.len(), job.concurrency, |index, _| {
        let case = &job.cases[index];
        let (route, body) = request(&job.workload, case);
        let mut events = Vec::new();
        if case.stream {
            server.stream(route, &body, |event| {
                events.push(event);
                Ok(())
            })?;
        } else {
            events.push(server.json(route, Some(&body))?);
        }
        let is_chat = job.workload.chats.contains_key(&case.request);
        let text = match (is_chat, case.stream) {
            (false, _) => "/text",
            (true, false) => "/message/content",
            (true, true) => "/delta/content",
        };
        emit(&Reply::Completion(Completion { index, ..completion(&events, text) }))
    })
}

fn request(workload: &Workload, case: &Case) -> (&'static str, Value) {
    let request = &workload.requests[case.request];
    let mut body = json!({
        "max_tokens": case.max_tokens, "ignore_eos": case.ignore_eos, "stream": case.stream,
        "temperature": request.temperature.unwrap_or(0.0), "top_k": request.top_k,
        "top_p": request.top_p, "seed": request.seed, "return_token_ids": true,
        "stop": case.stop, "stop_token_ids": case.stop_token_ids,
    });
    // The API takes one stop string with a list around it or without, so both forms are sent.
    if case.stream {
        body["stream_options"] = json!({"include_usage": true});
    } else if let [stop] = &case.stop[..] {
        body["stop"] = json!(stop);
    }
    let Some(chat) = workload.chats.get(&case.request) else {
        body["prompt"] = request.prompt.as_ref().map_or(json!(request.prompt_ids), |it| json!(it));
        return ("/v1/completions", body);
    };
    body["messages"] = json!(chat.messages);
    body["chat_template_kwargs"] = json!(chat.variables);
    ("/v1/chat/completions", body)
}

/// `text` is where a choice has its text. An answer that is at odds with itself gets an error.
fn completion(events: &[Value], text: &str) -> Completion {
    let mut all = Completion::default();
    let choices = Vec::from_iter(events.iter().filter_map(|event| event["choices"].get(0)));
    for choice in &choices {
        all.output_ids.extend(ids(&choice["token_ids"]).unwrap_or_default());
        all.text += choice.pointer(text).and_then(Value::as_str).unwrap_or_default();
    }
    let mut echoes = events.iter().chain(choices.iter().copied());
    all.prompt_ids = echoes.find_map(|it| ids(&it["prompt_token_ids"])).unwrap_or_default();

    let reasons = Vec::from_iter(choices.iter().map(|choice| choice["finish_reason"].as_str()));
    let usage = events.last().map_or(&Value::Null, |event| &event["usage"]);
    let counted = [&usage["prompt_tokens"], &usage["completion_tokens"]];
    let sent = [all.prompt_ids.len(), all.output_ids.len()];
    match reasons.iter().skip_while(|reason| reason.is_none()).collect::<Vec<_>>()[..] {
        [Some("length")] => all.finish_reason = FinishReason::Length,
        [Some("stop")] => all.finish_reason = FinishReason::Stop,
        _ => all.error = Some("it does not end with one `finish_reason` of stop or length".into()),
    }
    if all.error.is_none() && (*counted[0] != sent[0] || *counted[1] != sent[1]) {
        all.error = Some(format!("its usage is {usage}, and it sent {sent:?} ids"));
    }
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stream_must_end_once_and_count_what_it_sent() {
        let chunk = |text: &str, reason: Option<&str>| {
            let choice = json!({"text": text, "token_ids": [7], "finish_reason": reason});
            json!({"choices": [choice], "prompt_token_ids": [1]})
        };
        let read = |reasons: [Option<&str>; 2], made: usize| {
            let usage = json!({"usage": {"prompt_tokens": 1, "completion_tokens": made}});
            completion(&[chunk("a", reasons[0]), chunk("b", reasons[1]), usage], "/text")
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
}
