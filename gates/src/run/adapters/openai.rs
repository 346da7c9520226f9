//! Asks any server through the standard fields of OpenAI's completions route, and no others.

use std::process::Command;

use proofmark_oracles::TOP;
use proofmark_protocol::{Completion, FinishReason, Hello, Problem, ProblemKind, capability};
use serde_json::{Value, json};

use super::dialect::items;
use super::listing::Listing;
use super::relay::{Task, add_probes};
use super::server::{Server, free_port};
use super::setup::Wanted;
use super::{Arguments, Vocabulary, comparator, scoring};
use crate::evidence::NAMELESS_TOKEN;
use crate::hardware::Unit;
use crate::judge::rules::LISTED_TOKENS;
use crate::messages::list;

type Result<T> = std::result::Result<T, Problem>;

/// In a server's command, this stands for the port that it must listen on.
pub const PORT: &str = "{port}";
const MODEL: &str = "{model}";
/// It leads a trained model to go on, and is long enough for an echo to show.
const SURVEY_PROMPT: &str = "1, 2, 3, 4, 5, 6,";
const SURVEY_TOKENS: usize = 4;
/// The numbers of listed tokens to ask for, until the server takes one.
const COUNTS: [usize; 7] = [TOP, 10, 5, 4, 3, 2, 1];

pub fn start(arguments: &Arguments) -> Result<(Server, Hello)> {
    let wanted = Wanted::of(arguments)?;
    let unit = Unit::find(&wanted.backend, wanted.device)?;
    let port = free_port()?;
    let model = wanted.model.to_string_lossy();
    let fill = |word: &String| word.replace(PORT, &port.to_string()).replace(MODEL, &model);
    let mut command = Command::new(&arguments.server[0]);
    command.args(arguments.server[1..].iter().chain(&arguments.own_flag).map(fill));
    if !arguments.server.iter().any(|word| word.contains(PORT)) {
        command.args(["--host", "127.0.0.1", "--port", &port.to_string()]);
    }
    let server = Server::start(command.envs(&unit.variables), port, "/v1/models")?;
    Ok((server, comparator::handshake("a server".into(), &wanted, &wanted.model, &unit)))
}

/// What a server has been found to do.
pub struct TextServer {
    route: String,
    /// What every request starts from.
    fields: Value,
    listed_tokens: usize,
    /// What a request adds in order to be streamed, if the server can do that.
    streaming: Option<Value>,
    vocabulary: Vocabulary,
}

impl TextServer {
    /// Finds out with a few short requests, and adds it to the handshake.
    pub fn survey(server: &Server, arguments: &Arguments, hello: &mut Hello) -> Result<Self> {
        let mut vocabulary = Vocabulary::default();
        if let Some(path) = &arguments.extras.vocabulary {
            let text = std::fs::read(path).map_err(|why| Problem::failed(why.to_string()))?;
            vocabulary =
                serde_json::from_slice(&text).map_err(|why| Problem::failed(why.to_string()))?;
        }
        let mut fields = arguments.fields.clone();
        if fields["model"].is_null() {
            fields["model"] = model_name(server, &Wanted::of(arguments)?)?.into();
        }
        let route = format!("{}/completions", server.api);
        let mut found = Self { route, fields, listed_tokens: 0, streaming: None, vocabulary };
        found.listed_tokens = found.most_listed(server)?;
        hello.settings.insert(LISTED_TOKENS.into(), found.listed_tokens.to_string());

        let body = found.body(json!(SURVEY_PROMPT), SURVEY_TOKENS, found.listed_tokens);
        let with_usage = json!({"stream": true, "stream_options": {"include_usage": true}});
        for streaming in [Some(with_usage), Some(json!({"stream": true})), None] {
            found.streaming = streaming;
            let listing = found.ask(server, body.clone(), |_| Ok(()));
            if listing.is_ok_and(|it| !it.positions.is_empty() && it.finish_reason.is_some()) {
                break;
            }
        }
        hello
            .capabilities
            .extend(found.streaming.as_ref().map(|_| capability::TOKEN_STREAM.into()));
        let echo = found.echo(server, json!(SURVEY_PROMPT)).unwrap_or_default();
        let scores = echo.positions.iter().filter(|it| !it.top.is_empty()).count() > SURVEY_TOKENS;
        hello.capabilities.extend(scores.then(|| capability::PROMPT_SCORING.into()));
        Ok(found)
    }

    fn most_listed(&self, server: &Server) -> Result<usize> {
        let mut refusal = None;
        for count in COUNTS {
            let body = self.body(json!(SURVEY_PROMPT), SURVEY_TOKENS, count);
            match server.json(&self.route, Some(&body)) {
                Ok(answer) => {
                    let positions = Listing::of(&answer).positions;
                    let most =
                        positions.iter().map(|it| it.top.len()).max().filter(|most| *most > 0);
                    let why = "the server lists no `top_logprobs`, and tokens alone would show too little";
                    return most.map(|most| most.min(count)).ok_or(Problem::bad_input(why));
                }
                Err(problem) if problem.kind == ProblemKind::Absent => return Err(problem),
                Err(problem) => refusal = Some(problem),
            }
        }
        Err(Problem::bad_input(refusal.expect("there are counts").message))
    }

    fn body(&self, prompt: Value, max_tokens: usize, listed_tokens: usize) -> Value {
        let mut body = self.fields.clone();
        body["prompt"] = prompt;
        body["max_tokens"] = max_tokens.into();
        body["temperature"] = 0.into();
        body["logprobs"] = listed_tokens.into();
        body
    }

    /// `made` is told how many tokens have been listed so far.
    fn ask(
        &self,
        server: &Server,
        mut body: Value,
        mut made: impl FnMut(usize) -> Result<()>,
    ) -> Result<Listing> {
        let Some(streaming) = self.streaming.as_ref().and_then(Value::as_object) else {
            return Ok(Listing::of(&server.json(&self.route, Some(&body))?));
        };
        streaming.iter().for_each(|(name, value)| body[name] = value.clone());
        let mut listing = Listing::default();
        server.stream(&self.route, &body, |event| {
            listing.add(&event);
            made(listing.positions.len())
        })?;
        Ok(listing)
    }

    fn echo(&self, server: &Server, prompt: Value) -> Result<Listing> {
        let mut body = self.body(prompt, 1, self.listed_tokens);
        body["echo"] = true.into();
        Ok(Listing::of(&server.json(&self.route, Some(&body))?))
    }

    /// Returns the oracle's tokens of a prompt. Of the server's own, only the count can be seen.
    fn prompt_ids(&self, task: &Task, counted: Option<u64>) -> Result<Vec<u32>> {
        let pinned =
            task.request.prompt.as_ref().and_then(|text| self.vocabulary.prompts.get(text));
        match (task.request.prompt_ids.as_ref().or(pinned), counted) {
            (Some(ids), Some(count)) if count != ids.len() as u64 => {
                Err(Problem::bad_input(format!(
                    "the server made {count} tokens of prompt {}, and the oracle {}: see whether it adds a BOS token or a template",
                    task.index,
                    ids.len()
                )))
            }
            (Some(ids), _) => Ok(ids.clone()),
            (None, count) => Ok(vec![NAMELESS_TOKEN; count.unwrap_or(1).min(1 << 24) as usize]),
        }
    }

    /// Also returns how many of the prompt's tokens were cached, if the server says.
    pub fn complete(&self, server: &Server, task: &Task) -> Result<(Completion, Option<u64>)> {
        let Task { index, request, max_tokens, .. } = *task;
        let prompt = request.prompt.as_ref().map_or(json!(request.prompt_ids), |text| json!(text));
        // Only a listing tells where one token ends and the next begins.
        let listed_tokens = if request.probe_ids.is_empty() { 1 } else { self.listed_tokens };
        let mut announced = 0;
        let body = self.body(prompt, max_tokens, listed_tokens);
        let listing = self.ask(server, body, |made| task.announce(&mut announced, made))?;
        let has_stopped = listing.has_stopped().map_err(|why| task.failed(why))?;
        (listing.agrees_with_itself(|name| self.vocabulary.text(name)))
            .map_err(|why| task.failed(why))?;
        let id = |name: &String| self.vocabulary.id(name);
        let mut output_ids = Vec::from_iter(listing.positions.iter().map(|it| id(&it.name)));
        // A server may leave out a token that is part of a character, and the one that ends a request.
        let made = listing.output_tokens.map_or(0, |count| max_tokens.min(count as usize));
        output_ids.resize(made.max(output_ids.len()), NAMELESS_TOKEN);
        if has_stopped {
            let is_text = |id: &mut u32| self.vocabulary.texts.contains_key(id);
            let is_full = output_ids.len() >= max_tokens;
            output_ids.pop_if(|last| is_full || !is_text(last));
            output_ids.push(NAMELESS_TOKEN);
        }
        task.announce(&mut announced, output_ids.len())?;
        let mut completion = Completion {
            index,
            prompt_ids: self.prompt_ids(task, listing.prompt_tokens)?,
            output_ids,
            text: listing.text,
            finish_reason: if has_stopped { FinishReason::Stop } else { FinishReason::Length },
            ..Completion::default()
        };
        let tops = listing.positions.iter();
        let tops =
            tops.map(|it| it.top.iter().map(|(name, logprob)| (id(name), *logprob)).collect());
        add_probes(&mut completion, &Vec::from_iter(tops), &request.probe_ids);
        Ok((completion, listing.cached_tokens))
    }

    pub fn score(&self, server: &Server, task: &Task, tokens: &[u32]) -> Result<Completion> {
        let prompt_ids = self.prompt_ids(task, None)?;
        let texts = tokens.iter().filter_map(|id| self.vocabulary.texts.get(id));
        let whole = task.request.prompt.iter().chain(texts).map(String::as_str);
        let echo = match tokens.is_empty() {
            true => Vec::new(),
            false => self.echo(server, json!(String::from_iter(whole)))?.positions,
        };
        scoring::completion(task, prompt_ids, tokens, &echo, |name| self.vocabulary.id(name))
    }
}

/// Returns the server's name for its model. One that lists none is given the spec's.
fn model_name(server: &Server, wanted: &Wanted) -> Result<String> {
    let own = wanted.model.to_string_lossy();
    let listed = match server.json(&format!("{}/models", server.api), None) {
        Err(problem) if problem.kind == ProblemKind::Absent => return Err(problem),
        listed => listed.unwrap_or_default(),
    };
    match Vec::from_iter(items(&listed["data"]).filter_map(|model| model["id"].as_str()))[..] {
        [name] => Ok(name.into()),
        ref names if names.is_empty() || names.contains(&&*own) => Ok(own.into()),
        ref names => Err(Problem::bad_input(format!(
            "the server has the models {}: choose one with `fields = {{ model = \"NAME\" }}`",
            list(names)
        ))),
    }
}
