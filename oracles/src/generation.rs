//! A generation pin: what transformers' `generate` makes of a server's requests.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use proofmark_protocol::{Digest, FinishReason, Request};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::Worker;
use crate::pin::FORMAT;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GenerationPin {
    pub format: u32,
    pub command: String,
    pub tool: String,
    pub revision: Option<String>,
    /// The model's weights, and its files that bear on text.
    pub files: BTreeMap<String, Digest>,
    pub workload: Digest,
    /// There is one for each request.
    pub generations: Vec<Generation>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Generation {
    pub prompt_ids: Vec<u32>,
    /// What those decode to, if the prompt was a text.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt_text: Option<String>,
    pub output_ids: Vec<u32>,
    /// Without one, a near-tie follows the output, and the answer may go on in any way.
    pub finish_reason: Option<FinishReason>,
    /// If the request asks for `logprobs`, this has an echo's tokens after its first, and the output's.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub listing: Vec<PinnedToken>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PinnedToken {
    pub logprob: f32,
    /// The highest log-probability that is listed at its position.
    pub likeliest: f32,
    /// Where its text starts, in characters, if the pin knows that.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub offset: Option<usize>,
}

pub struct GenerationJob<'a> {
    pub folder: &'a Path,
    pub revision: Option<&'a str>,
    pub files: &'a BTreeMap<String, Digest>,
    pub requests: &'a [Request],
    /// What each request sends beside its prompt.
    pub fields: &'a [Map<String, Value>],
    pub workload: &'a Digest,
    /// The command that repeats this capture.
    pub command: String,
}

#[derive(Deserialize)]
struct Found {
    tool: String,
    generations: Vec<Generation>,
}

impl GenerationJob<'_> {
    pub fn run(self, worker: &mut Worker) -> Result<GenerationPin> {
        let out = tempfile::tempdir()?;
        let requests = self.requests.iter().zip(self.fields).map(|(request, fields)| {
            json!({ "prompt": request.prompt, "prompt_ids": request.prompt_ids, "fields": fields })
        });
        let requests = Vec::from_iter(requests);
        let job = json!({ "model": self.folder, "requests": requests, "out": out.path() });
        worker.run("generation", job)?;
        let Found { tool, generations } =
            serde_json::from_slice(&std::fs::read(out.path().join("generation.json"))?)?;
        Ok(GenerationPin {
            format: FORMAT,
            command: self.command,
            tool,
            revision: self.revision.map(Into::into),
            files: self.files.clone(),
            workload: self.workload.clone(),
            generations,
        })
    }
}
