//! Has a server score given tokens, by echoing them as the end of a prompt.

use proofmark_oracles::TOP;
use proofmark_protocol::{Completion, Problem};
use serde_json::json;

use super::listing::{Listed, Listing};
use super::relay::{Task, add_probes};
use super::server::Server;

pub fn by_ids(
    server: &Server,
    task: &Task,
    prompt_ids: Vec<u32>,
    tokens: &[u32],
) -> Result<Completion, Problem> {
    let body = json!({
        "prompt": ([&prompt_ids, tokens].concat()), "echo": true, "max_tokens": 1, "temperature": 0,
        "logprobs": TOP, "return_tokens_as_token_ids": true,
    });
    let listing = Listing::of(&server.json("/v1/completions", Some(&body))?);
    let id = |name: &str| name.strip_prefix("token_id:").and_then(|it| it.parse().ok());
    completion(task, prompt_ids, tokens, &listing.positions, |name| id(name).unwrap_or(u32::MAX))
}

/// `echo` ends in the tokens, and then in the one that the server made, if it lists that.
pub fn completion(
    task: &Task,
    prompt_ids: Vec<u32>,
    tokens: &[u32],
    echo: &[Listed],
    id: impl Fn(&str) -> u32,
) -> Result<Completion, Problem> {
    let mut windows = [1, 0].into_iter().filter_map(|made| {
        let end = echo.len().checked_sub(made)?;
        echo.get(end.checked_sub(tokens.len())?..end)
    });
    let scored =
        windows.find(|window| window.iter().map(|it| id(&it.name)).eq(tokens.iter().copied()));
    let scored =
        scored.ok_or_else(|| task.failed("its echo does not end in the tokens to score"))?;
    let tops =
        scored.iter().map(|it| Vec::from_iter(it.top.iter().map(|(name, p)| (id(name), *p))));
    let tops = Vec::from_iter(tops);
    let likeliest = |top: &Vec<(u32, f32)>| Some(top.iter().max_by(|a, b| a.1.total_cmp(&b.1))?.0);
    let mut completion = Completion {
        index: task.index,
        prompt_ids,
        output_ids: tokens.into(),
        top_ids: tops.iter().filter_map(likeliest).collect(),
        ..Completion::default()
    };
    add_probes(&mut completion, &tops, &task.request.probe_ids);
    task.announce(&mut 0, 1).map(|()| completion)
}
