//! Asks llama.cpp's server, which is not streamed: its stream leaves out every token that ends
//! within a character. Its own `timings` say when a request made its tokens.

use std::collections::BTreeSet;
use std::time::Instant;

use proofmark_protocol::{Completion, FinishReason, Hello, Problem, Reply, Request};
use serde_json::Value;

use super::dialect::{Profile, ServerReply, ServerRequest, items};
use super::emit;
use super::relay::{Task, add_probes, prompt_ids};
use super::server::Server;
use crate::evidence::timeline::{EDGE_PARTS, most_at_once};
use crate::judge::acceptance::MASKED_TOKENS;

type Result<T> = std::result::Result<T, Problem>;
/// From a request's first token to its last.
pub type Span = (Instant, Instant);

fn send(server: &Server, request: &ServerRequest) -> Result<Value> {
    let (route, body) = Profile::LlamaCpp.request(request);
    server.json(route, Some(&body))
}

fn ask(server: &Server, request: &ServerRequest) -> Result<ServerReply> {
    let mut reply = ServerReply::default();
    Profile::LlamaCpp.read_event(&send(server, request)?, &mut reply);
    Ok(reply)
}

/// With `ignore_eos`, a reply lists the end tokens among the biases that it was made with.
pub fn name_masked_tokens(server: &Server, hello: &mut Hello) -> Result<()> {
    let request =
        ServerRequest { prompt: &[0], max_tokens: 1, ignore_eos: true, ..Default::default() };
    let reply = send(server, &request)?;
    let biases = items(&reply["generation_settings"]["logit_bias"]);
    let ids = BTreeSet::from_iter(biases.filter_map(|bias| bias["token"].as_u64()));
    let ids = Vec::from_iter(ids.iter().map(u64::to_string));
    hello.settings.insert(MASKED_TOKENS.into(), ids.join(","));
    Ok(())
}

/// The server cannot let an end token pass. So it is left to stop, and is then asked to go on. That
/// would cost it time, and in a timed run the end tokens are masked instead.
pub fn complete(
    server: &Server,
    task: &Task,
    is_timed: bool,
) -> Result<(Completion, Option<Span>)> {
    let Task { job, index, request, max_tokens, lane } = *task;
    let prompt_ids = prompt_ids(server, Profile::LlamaCpp, request)?;
    let mut all = Completion { index, prompt_ids, ..Completion::default() };
    let mut tops = Vec::new();
    let mut first_token = None;
    loop {
        let prompt = [&all.prompt_ids[..], &all.output_ids].concat();
        let mut reply = ask(
            server,
            &ServerRequest {
                prompt: &prompt,
                max_tokens: max_tokens - all.output_ids.len(),
                ignore_eos: job.ignore_eos && is_timed,
                probed: !request.probe_ids.is_empty(),
                lane,
                continued: !all.output_ids.is_empty(),
                ..ServerRequest::default()
            },
        )?;
        let stopped = reply.ending(&prompt).map_err(|why| task.failed(why))?;
        let grew = !reply.ids.is_empty();
        if first_token.is_none() && grew {
            let late = reply.generating.unwrap_or_default();
            first_token = Instant::now().checked_sub(late);
            emit(&Reply::LateFirstToken { index, late_us: late.as_micros() as u64 })?;
        }
        all.output_ids.append(&mut reply.ids);
        all.text += &reply.text;
        tops.append(&mut reply.tops);
        let is_passed_over = stopped && job.ignore_eos && grew && !is_timed;
        if !is_passed_over || all.output_ids.len() >= max_tokens {
            let is_stop = stopped && !is_passed_over;
            all.finish_reason = if is_stop { FinishReason::Stop } else { FinishReason::Length };
            break;
        }
    }
    let span = first_token.map(|start| (start, Instant::now()));
    for (at, top) in tops.iter_mut().enumerate().take(request.probe_ids.len()) {
        if top.is_empty() {
            *top = top_after(server, &[&all.prompt_ids, &all.output_ids[..at]].concat(), lane)?;
        }
    }
    add_probes(&mut all, &tops, &request.probe_ids);
    Ok((all, span))
}

/// The server lists nothing at a token that ends within a character, so it is asked again and
/// steered to a whole one.
fn top_after(server: &Server, prompt: &[u32], lane: usize) -> Result<Vec<(u32, f32)>> {
    let letter = Request { prompt: Some("a".into()), ..Request::default() };
    let steered = prompt_ids(server, Profile::LlamaCpp, &letter)?.last().copied();
    let request =
        ServerRequest { prompt, max_tokens: 1, probed: true, lane, steered, ..Default::default() };
    Ok(ask(server, &request)?.tops.pop().unwrap_or_default())
}

/// Returns the most requests that made tokens at one time. They lose their edges as a stream does.
pub fn generating_at_once(spans: &[Span]) -> Option<usize> {
    let edge = spans.iter().map(|(start, end)| *end - *start).min()? / EDGE_PARTS;
    let midsts = spans.iter().map(|(start, end)| (*start + edge, *end - edge));
    Some(most_at_once(&Vec::from_iter(midsts)))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn spans_that_only_touch_are_not_concurrent() {
        let epoch = Instant::now();
        let at = |ms| epoch + Duration::from_millis(ms);
        let at_once = |second| generating_at_once(&[(at(0), at(60)), (at(second), at(200))]);
        assert_eq!([40, 41, 60].map(at_once), [Some(2), Some(1), Some(1)]);
        assert_eq!(generating_at_once(&[]), None);
    }
}
