//! Runs a job's requests on a server, and turns its answers into the protocol's replies.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use proofmark_protocol::{
    Completion, FinishReason, Job, Problem, Reply, Request, Summary, capability, counter,
};

use super::dialect::{Profile, ServerReply, ServerRequest};
use super::openai::TextServer;
use super::server::Server;
use super::{Extras, dialect, emit, llama_cpp, metrics, scoring};
use crate::evidence::timeline::GENERATING_AT_ONCE;

type Result<T> = std::result::Result<T, Problem>;

/// How a server is asked.
pub enum Client {
    ByIds(Profile),
    ByText(Box<TextServer>),
}

pub struct Relay<'a> {
    pub client: Client,
    pub server: &'a Server,
    pub extras: &'a Extras,
    /// If the server has a prefix cache, this route empties it before each job.
    pub cache_reset: Option<&'static str>,
}

/// One request of a job.
pub struct Task<'a> {
    pub job: &'a Job,
    pub index: usize,
    pub request: &'a Request,
    pub max_tokens: usize,
    /// Which of the client's concurrent connections it has.
    pub lane: usize,
}

impl Task<'_> {
    /// Announces the tokens from `announced` up to `made`.
    pub fn announce(&self, announced: &mut usize, made: usize) -> Result<()> {
        let index = self.index;
        (std::mem::replace(announced, made)..made).try_for_each(|at| match at {
            0 => emit(&Reply::FirstToken { index }),
            _ if self.job.stream => emit(&Reply::Tokens { indices: vec![index] }),
            _ => Ok(()),
        })
    }

    pub fn failed(&self, why: impl std::fmt::Display) -> Problem {
        Problem::failed(format!("request {}: {why}", self.index))
    }
}

/// A closed loop: each lane takes the next index when its last one has ended. `work` is given both.
pub fn in_lanes(
    count: usize,
    concurrency: usize,
    work: impl Fn(usize, usize) -> Result<()> + Sync,
) -> Result<()> {
    let next = AtomicUsize::new(0);
    let drive = |lane| loop {
        let index = next.fetch_add(1, Ordering::SeqCst);
        if index >= count {
            return Ok(());
        }
        work(index, lane).inspect_err(|_| next.store(count, Ordering::SeqCst))?;
    };
    let drive = &drive;
    std::thread::scope(|scope| {
        let lanes = 0..concurrency.min(count);
        let lanes = Vec::from_iter(lanes.map(|lane| scope.spawn(move || drive(lane))));
        lanes.into_iter().try_for_each(|lane| lane.join().expect("a lane does not panic"))
    })
}

impl Relay<'_> {
    pub fn run(&self, job: &Job) -> Result<()> {
        let spans = Mutex::new(Vec::new());
        let cached = Mutex::new(Vec::new());
        let counted = |(completion, count): (Completion, Option<u64>)| {
            cached.lock().expect("no holder panics").extend(count);
            completion
        };
        let server = self.server;
        self.cache_reset.iter().try_for_each(|route| server.tell(route))?;
        in_lanes(job.requests.len(), job.concurrency, |index, lane| {
            let request = &job.requests[index];
            let max_tokens =
                request.max_tokens.ok_or(Problem::bad_input("a request has no `max_tokens`"))?;
            let task = Task { job, index, request, max_tokens, lane };
            let can_sample = matches!(self.client, Client::ByIds(Profile::Proofmark));
            if !can_sample && request.temperature > Some(0.0) && request.forced_ids.is_none() {
                return Err(Problem::lacks(capability::SAMPLING, "this server is run greedily"));
            }
            emit(&Reply::Completion(match (&self.client, &request.forced_ids) {
                (Client::ByText(text), Some(tokens)) => text.score(server, &task, tokens)?,
                (Client::ByText(text), None) => counted(text.complete(server, &task)?),
                (Client::ByIds(Profile::Vllm), Some(tokens)) => {
                    let prompt = prompt_ids(server, Profile::Vllm, request)?;
                    scoring::by_ids(server, &task, prompt, tokens)?
                }
                (Client::ByIds(_), Some(_)) => {
                    return Err(Problem::lacks(
                        capability::TEACHER_FORCING,
                        "a server runs freely",
                    ));
                }
                (Client::ByIds(Profile::LlamaCpp), None) => {
                    let (completion, span) = llama_cpp::complete(server, &task, self.extras.timed)?;
                    spans.lock().expect("no holder panics").extend(span);
                    completion
                }
                (Client::ByIds(profile), None) => counted(streamed(server, *profile, &task)?),
            }))
        })?;
        let at_once = llama_cpp::generating_at_once(&spans.into_inner().expect("no holder panics"));
        let mut counters = metrics::read(server, &self.extras.metrics)?;
        counters.extend(at_once.map(|count| (GENERATING_AT_ONCE.into(), count as u64)));
        let cached =
            cached.into_inner().expect("no holder panics").into_iter().reduce(|a, b| a + b);
        counters.extend(cached.map(|count| (counter::CACHED_TOKENS.into(), count)));
        emit(&Reply::Done(Summary { counters, steps: Vec::new() }))
    }
}

pub fn prompt_ids(server: &Server, profile: Profile, request: &Request) -> Result<Vec<u32>> {
    let Some(text) = &request.prompt else {
        return request.prompt_ids.clone().ok_or(Problem::bad_input("a request has no prompt"));
    };
    let answer = server.json("/tokenize", Some(&profile.tokenize(text)))?;
    dialect::ids(&answer["tokens"]).ok_or(Problem::failed("the server tokenizes to no ids"))
}

/// Also returns how many of the prompt's tokens were cached, if the server says.
fn streamed(server: &Server, profile: Profile, task: &Task) -> Result<(Completion, Option<u64>)> {
    let Task { job, index, request, max_tokens, .. } = *task;
    let prompt_ids = prompt_ids(server, profile, request)?;
    let (route, body) = profile.request(&ServerRequest {
        prompt: &prompt_ids,
        max_tokens,
        ignore_eos: job.ignore_eos,
        probed: !request.probe_ids.is_empty(),
        sampled: request.temperature.map(|_| request),
        ..ServerRequest::default()
    });
    let mut reply = ServerReply::default();
    let mut announced = 0;
    server.stream(route, &body, |event| {
        profile.read_event(&event, &mut reply);
        task.announce(&mut announced, reply.ids.len())
    })?;
    let stopped = reply.ending(&prompt_ids).map_err(|why| task.failed(why))?;
    let mut completion = Completion {
        index,
        prompt_ids,
        output_ids: reply.ids,
        logprobs: reply.logprobs,
        text: reply.text,
        finish_reason: if stopped { FinishReason::Stop } else { FinishReason::Length },
        ..Completion::default()
    };
    add_probes(&mut completion, &reply.tops, &request.probe_ids);
    Ok((completion, reply.cached_tokens))
}

/// A token that the server did not list is at most as likely as the last that it did.
pub fn add_probes(all: &mut Completion, tops: &[Vec<(u32, f32)>], probe_ids: &[Vec<u32>]) {
    let unscored = all.logprobs.is_empty();
    for ((top, probes), token) in tops.iter().zip(probe_ids).zip(&all.output_ids) {
        let least = top.iter().map(|(_, logprob)| *logprob).fold(f32::NAN, f32::min);
        let of = |id: &u32| top.iter().find(|one| one.0 == *id).map_or(least, |one| one.1);
        all.probes.0.extend(probes.iter().map(of));
        all.logprobs.extend(Some(of(token)).filter(|logprob| unscored && logprob.is_finite()));
    }
}
