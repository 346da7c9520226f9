//! Reads a workload file.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use proofmark_protocol::{Digest, Event, Request};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::plan::{Chat, Fields, Workload, sampling};
use crate::system::files;

/// Prompt and output tokens, over all requests. Far above any real workload.
const MAX_TOKENS: usize = 1 << 26;
const MAX_REQUESTS: usize = 1 << 20;
/// TOML has no null, so a field with this value is not sent.
pub const LEFT_OUT: &str = "default";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(rename = "format")]
    _format: u32,
    version: Option<u32>,
    #[serde(default)]
    cohorts: Vec<usize>,
    max_tokens: usize,
    /// The list runs this many times over.
    repeat: Option<usize>,
    /// Seeded prompts draw their ids from below this.
    vocab: Option<u32>,
    /// For every request that has none of its own. Without either, a request is greedy.
    sampling: Option<Sampling>,
    requests: Vec<Entry>,
    #[serde(default)]
    events: Vec<Event>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    prompt: Option<String>,
    prompt_ids: Option<Vec<u32>>,
    /// A prompt of this many seeded ids.
    seeded_length: Option<usize>,
    /// What those ids are drawn from, in place of the request's index.
    prompt_seed: Option<usize>,
    /// A prompt of several runs of seeded ids, each given as its seed and its length.
    seeded_parts: Option<Vec<(usize, usize)>>,
    messages: Option<Vec<BTreeMap<String, String>>>,
    /// For the chat template.
    variables: Option<Map<String, Value>>,
    max_tokens: Option<usize>,
    sampling: Option<Sampling>,
    /// For the generation rule.
    fields: Option<Fields>,
}

/// A request's seed is its index, so that a workload always gives the same tokens.
#[derive(Clone, Copy, Deserialize)]
#[serde(deny_unknown_fields)]
struct Sampling {
    temperature: f32,
    top_k: Option<u32>,
    top_p: Option<f32>,
}

pub fn load(root: &Path, path: &str) -> Result<Workload> {
    let mut file: File = files::read_toml(&root.join(path))?;
    let mut events = std::mem::take(&mut file.events);
    events.sort_by_key(|event| event.step);
    let version = file.version;
    let cohorts = std::mem::take(&mut file.cohorts);
    let chats = file.chats().context(path.to_owned())?;
    let fields = file.fields().context(path.to_owned())?;
    let requests = file.requests().context(path.to_owned())?;
    let seeded = |(mut fields, index): (Fields, u64)| {
        fields.entry("seed").or_insert(index.into());
        fields
    };
    let fields =
        Vec::from_iter(fields.into_iter().cycle().take(requests.len()).zip(0..).map(seeded));
    let chats = chats.into_iter().cycle().take(requests.len()).enumerate();
    let chats = BTreeMap::from_iter(chats.filter_map(|(index, chat)| Some((index, chat?))));
    let total = cohorts.iter().fold(0usize, |total, size| total.saturating_add(*size));
    ensure!(
        cohorts.is_empty() || total == requests.len() && cohorts.is_sorted_by(|a, b| a < b),
        "{path}: `cohorts` must rise, and add up to its {} requests",
        requests.len()
    );
    let identity: Vec<_> =
        requests.iter().map(|r| (&r.prompt, &r.prompt_ids, r.max_tokens)).collect();
    let mut identity = serde_json::to_vec(&identity)?;
    events.iter().try_for_each(|event| serde_json::to_writer(&mut identity, event))?;
    cohorts.iter().try_for_each(|size| serde_json::to_writer(&mut identity, &[size]))?;
    let samplings = Vec::from_iter(requests.iter().map(sampling));
    if samplings.iter().any(Option::is_some) {
        serde_json::to_writer(&mut identity, &samplings)?;
    }
    if !chats.is_empty() {
        serde_json::to_writer(&mut identity, &chats)?;
    }
    fields.iter().try_for_each(|fields| serde_json::to_writer(&mut identity, fields))?;
    let digest = Digest::of(identity);
    Ok(Workload { path: path.into(), digest, requests, events, version, cohorts, chats, fields })
}

impl File {
    /// Returns the chat of each entry that is one.
    fn chats(&self) -> Result<Vec<Option<Chat>>> {
        let repeat = self.repeat.unwrap_or(1);
        let mut bytes = 0usize;
        let mut chats = Vec::new();
        for (index, entry) in self.requests.iter().enumerate() {
            let Some(messages) = entry.messages.clone() else {
                ensure!(
                    entry.variables.is_none(),
                    "request {index} has `variables` and no `messages`"
                );
                chats.push(None);
                continue;
            };
            let is_whole =
                |it: &BTreeMap<_, _>| it.contains_key("role") && it.contains_key("content");
            ensure!(
                !messages.is_empty() && messages.iter().all(is_whole),
                "request {index} needs `messages` that each have a `role` and `content`"
            );
            let mut variables = entry.variables.clone().unwrap_or_default();
            // A workload's digest, and so its pins, do not depend on the order of keys.
            variables.sort_keys();
            variables.values_mut().for_each(Value::sort_all_objects);
            let chat = Chat { messages, variables };
            bytes += serde_json::to_vec(&chat)?.len();
            ensure!(bytes.saturating_mul(repeat) <= MAX_TOKENS, "it has over {MAX_TOKENS} tokens");
            chats.push(Some(chat));
        }
        Ok(chats)
    }

    /// Returns the fields of every entry, with its limit among them, if any entry has some.
    fn fields(&self) -> Result<Vec<Fields>> {
        if self.requests.iter().all(|entry| entry.fields.is_none()) {
            return Ok(Vec::new());
        }
        let of_entry = |(index, entry): (usize, &Entry)| {
            ensure!(
                entry.messages.is_none() && entry.sampling.or(self.sampling).is_none(),
                "request {index} has `messages` or `sampling`, in a workload with `fields`: give it a prompt, and its temperature as a field"
            );
            let mut fields = entry.fields.clone().unwrap_or_default();
            let limit = entry.max_tokens.unwrap_or(self.max_tokens);
            fields.entry("max_tokens").or_insert(limit.into());
            fields.retain(|_, value| *value != LEFT_OUT);
            fields.sort_keys();
            fields.values_mut().for_each(Value::sort_all_objects);
            Ok(fields)
        };
        self.requests.iter().enumerate().map(of_entry).collect()
    }

    fn requests(self) -> Result<Vec<Request>> {
        let repeat = self.repeat.unwrap_or(1);
        let mut requests = Vec::new();
        let mut tokens = 0usize;
        for (index, entry) in self.requests.into_iter().enumerate() {
            let max_tokens = entry.max_tokens.unwrap_or(self.max_tokens);
            ensure!(max_tokens > 0, "request {index} has `max_tokens` 0");
            let given =
                entry.prompt_ids.as_ref().map(Vec::len).or(entry.prompt.as_ref().map(String::len));
            let seed = entry.prompt_seed.unwrap_or(index);
            let whole = entry.seeded_length.map(|length| vec![(seed, length)]);
            let parts = Vec::from_iter(whole.into_iter().chain(entry.seeded_parts));
            let lengths = parts.iter().flatten().map(|(_, length)| *length);
            let prompt_length = lengths.fold(given.unwrap_or(0), usize::saturating_add);
            tokens = tokens.saturating_add(max_tokens).saturating_add(prompt_length);
            ensure!(tokens.saturating_mul(repeat) <= MAX_TOKENS, "it has over {MAX_TOKENS} tokens");
            ensure!(
                entry.prompt_seed.is_none() || entry.seeded_length.is_some(),
                "request {index} has `prompt_seed` and no `seeded_length`"
            );
            let forms = (entry.prompt, entry.prompt_ids, &parts[..], entry.messages);
            let (prompt, prompt_ids) = match forms {
                (Some(text), None, [], None) => (Some(text), None),
                (None, Some(ids), [], None) => (None, Some(ids)),
                (None, None, [], Some(_)) => (None, None),
                (None, None, [parts], None) => {
                    let vocab = self.vocab.filter(|vocab| *vocab > 0);
                    let vocab = vocab.context("a seeded prompt needs a positive `vocab`")?;
                    let ids =
                        |&(seed, length)| (0..length).map(move |at| seeded_id(seed, at) % vocab);
                    (None, Some(parts.iter().flat_map(ids).collect()))
                }
                _ => {
                    bail!(
                        "request {index} needs one of `prompt`, `prompt_ids`, `seeded_length`, `seeded_parts` and `messages`"
                    )
                }
            };
            let sampling = entry.sampling.or(self.sampling);
            requests.push(Request {
                temperature: sampling.map(|sampling| sampling.temperature),
                top_k: sampling.and_then(|sampling| sampling.top_k),
                top_p: sampling.and_then(|sampling| sampling.top_p),
                prompt,
                prompt_ids,
                max_tokens: Some(max_tokens),
                ..Request::default()
            });
        }
        ensure!(!requests.is_empty() && repeat > 0, "it has no requests");
        ensure!(requests.len() * repeat <= MAX_REQUESTS, "it has over {MAX_REQUESTS} requests");
        let all = requests.iter().cycle().take(requests.len() * repeat).zip(0..);
        let seeded = |(request, index): (&Request, u64)| Request {
            seed: request.temperature.map(|_| index),
            ..request.clone()
        };
        Ok(all.map(seeded).collect())
    }
}

fn seeded_id(seed: usize, position: usize) -> u32 {
    let digest = Digest::of(format!("{seed}:{position}"));
    u32::from_str_radix(&digest.short()[..8], 16).expect("a digest is hexadecimal")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn with_requests(requests: &str) -> Result<Workload> {
        let folder = tempfile::tempdir()?;
        let text = format!("format = 1\nmax_tokens = 5\nrequests = [{requests}]");
        std::fs::write(folder.path().join("served.toml"), text)?;
        load(folder.path(), "served.toml")
    }

    #[test]
    fn a_request_sends_its_limit_and_a_seed_unless_its_fields_say_otherwise() {
        let requests =
            r#"{ prompt = "a", fields = { max_tokens = "default", seed = 7 } }, { prompt = "b" }"#;
        let fields = with_requests(requests).unwrap().fields;
        assert_eq!(json!(fields), json!([{ "seed": 7 }, { "max_tokens": 5, "seed": 1 }]));
    }

    #[test]
    fn the_digest_follows_the_values_of_fields_and_not_their_order() {
        let digest = |fields: &str| {
            with_requests(&format!("{{ prompt = 'a', fields = {{ {fields} }} }}")).unwrap().digest
        };
        assert_eq!(digest("top_k = 2, min_p = 0.1"), digest("min_p = 0.1, top_k = 2"));
        assert_ne!(digest("top_k = 2, min_p = 0.1"), digest("top_k = 3, min_p = 0.1"));
    }

    #[test]
    fn fields_beside_sampling_are_refused() {
        let refused =
            with_requests("{ prompt = 'a', fields = {}, sampling = { temperature = 1 } }");
        assert!(format!("{:#}", refused.unwrap_err()).contains("its temperature as a field"));
    }
}
