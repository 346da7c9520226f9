//! A workload: the requests of a run. End tokens stop them only in a rule's own cases.

use std::collections::BTreeMap;

use proofmark_protocol::{Action, Digest, Event, Request};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Workload {
    pub path: String,
    /// Of the requests, so that comments and line ends do not count.
    pub digest: Digest,
    pub requests: Vec<Request>,
    /// In order of their steps.
    #[serde(default)]
    pub events: Vec<Event>,
    #[serde(default)]
    pub version: Option<u32>,
    /// The sizes of consecutive groups of requests. Each is timed alone, in one wave.
    #[serde(default)]
    pub cohorts: Vec<usize>,
    /// By the index of a request, which then has no prompt of its own.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub chats: BTreeMap<usize, Chat>,
    /// A workload of the generation rule has these for each request: all that it sends beside its prompt.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub fields: Vec<Fields>,
}

/// Part of the body of a request to a server.
pub type Fields = Map<String, Value>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Chat {
    /// Each has a `role` and its `content`.
    pub messages: Vec<BTreeMap<String, String>>,
    /// For the template.
    pub variables: Map<String, Value>,
}

/// Returns how the request draws its tokens, or nothing if it has no temperature.
pub fn sampling(request: &Request) -> Option<impl Serialize + PartialEq + use<>> {
    Some((request.temperature?, request.top_k, request.top_p, request.seed))
}

impl Workload {
    /// Returns one that no file holds.
    pub fn of(requests: Vec<Request>) -> Self {
        let (path, events, version, cohorts, chats, fields) = Default::default();
        Self { path, digest: Digest::of(""), requests, events, version, cohorts, chats, fields }
    }

    /// The requests that are timed at this concurrency.
    pub fn at(&self, concurrency: usize) -> &[Request] {
        match self.cohorts.iter().position(|size| *size == concurrency) {
            Some(at) => &self.requests[self.cohorts[..at].iter().sum()..][..concurrency],
            None if self.cohorts.is_empty() => &self.requests,
            None => &[],
        }
    }

    /// The index of a request with the same prompt and sampling, and at least as many tokens.
    pub fn covering(&self, other: &Request) -> Option<usize> {
        self.requests.iter().position(|request| {
            (&request.prompt, &request.prompt_ids) == (&other.prompt, &other.prompt_ids)
                && sampling(request) == sampling(other)
                && request.max_tokens >= other.max_tokens
        })
    }

    pub fn cancels(&self, request: usize) -> bool {
        self.events.iter().any(|event| event.action == Action::Cancel(request))
    }
}

pub fn is_sampled(request: &Request) -> bool {
    request.temperature > Some(0.0)
}
