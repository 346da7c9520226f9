//! Runs a job's requests on a server, and turns its answers into the protocol's replies.

use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use proofmark_protocol::{
    Completion, FinishReason, Job, Problem, Reply, Request, Summary, capability,
};

use super::dialect::{Profile, ServerReply, ServerRequest};
use super::server::Server;
use super::{dialect, emit};
use crate::evidence::timeline::{EDGE_PARTS, GENERATING_AT_ONCE, most_at_once};

type Result<T> = std::result::Result<T, Problem>;
/// From when to when a request made its tokens after the first, by its server's own timings.
type Span = (Instant, Instant);

pub struct Relay<'a> {
    pub profile: Profile,
    pub server: &'a Server,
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
        in_lanes(job.requests.len(), job.concurrency, |index, lane| {
            let (completion, span) = self.complete(job, index, &job.requests[index], lane)?;
            spans.lock().expect("no holder panics").extend(span);
            emit(&Reply::Completion(completion))
        })?;
        let at_once = generating_at_once(&spans.into_inner().expect("no holder panics"));
        let counters = at_once.map(|count| (GENERATING_AT_ONCE.into(), count as u64));
        emit(&Reply::Done(Summary { counters: counters.into_iter().collect(), steps: Vec::new() }))
    }

    fn prompt_ids(&self, request: &Request) -> Result<Vec<u32>> {
        if request.forced_ids.is_some() {
            return Err(Problem::lacks(capability::TEACHER_FORCING, "a server runs freely"));
        } else if self.profile != Profile::Proofmark && request.temperature > Some(0.0) {
            return Err(Problem::lacks(capability::SAMPLING, "this server is run greedily"));
        }
        let Some(text) = &request.prompt else {
            return request.prompt_ids.clone().ok_or(Problem::bad_input("a request has no prompt"));
        };
        let answer = self.server.json("/tokenize", Some(&self.profile.tokenize(text)))?;
        dialect::ids(&answer["tokens"]).ok_or(Problem::failed("the server tokenizes to no ids"))
    }

    /// llama.cpp lists nothing at a token that ends within a character, so it is asked again and
    /// steered to a whole one.
    fn top_after(&self, prompt: &[u32], lane: usize) -> Result<Vec<(u32, f32)>> {
        let letter =
            self.prompt_ids(&Request { prompt: Some("a".into()), ..Request::default() })?;
        let steered = letter.last().copied();
        let ask = ServerRequest {
            prompt,
            max_tokens: 1,
            probed: true,
            lane,
            steered,
            ..ServerRequest::default()
        };
        Ok(self.ask(&ask, |_| Ok(()))?.tops.pop().unwrap_or_default())
    }

    /// One request and its whole reply. `made` is told how many tokens have come so far.
    fn ask(
        &self,
        ask: &ServerRequest,
        mut made: impl FnMut(usize) -> Result<()>,
    ) -> Result<ServerReply> {
        let (route, body) = self.profile.request(ask);
        let mut reply = ServerReply::default();
        let mut receive = |event| {
            self.profile.read_event(&event, &mut reply);
            made(reply.ids.len())
        };
        if self.profile.streams() {
            self.server.stream(route, &body, receive)?;
        } else {
            receive(self.server.json(route, Some(&body))?)?;
        }
        Ok(reply)
    }

    fn complete(
        &self,
        job: &Job,
        index: usize,
        request: &Request,
        lane: usize,
    ) -> Result<(Completion, Option<Span>)> {
        let max_tokens =
            request.max_tokens.ok_or(Problem::bad_input("a request has no `max_tokens`"))?;
        let mut all =
            Completion { index, prompt_ids: self.prompt_ids(request)?, ..Completion::default() };
        let mut tops = Vec::new();
        let mut announced = 0;
        let mut span: Option<Span> = None;
        let in_parts = !self.profile.streams();
        loop {
            let prompt = [&all.prompt_ids[..], &all.output_ids].concat();
            let before = all.output_ids.len();
            let first_alone = before == 0 && in_parts;
            let ask = ServerRequest {
                prompt: &prompt,
                max_tokens: if first_alone { 1 } else { max_tokens - before },
                ignore_eos: job.ignore_eos,
                probed: !request.probe_ids.is_empty(),
                sampled: request.temperature.map(|_| request),
                lane,
                continued: before > 0,
                steered: None,
            };
            let mut reply = self.ask(&ask, |made| {
                let new = std::mem::replace(&mut announced, before + made)..before + made;
                new.into_iter().try_for_each(|at| match at {
                    0 => emit(&Reply::FirstToken { index }),
                    _ if job.stream => emit(&Reply::Tokens { indices: vec![index] }),
                    _ => Ok(()),
                })
            })?;
            let stopped = (reply.ending(&prompt))
                .map_err(|why| Problem::failed(format!("request {index}: {why}")))?;
            if let Some(generating) = reply.generating.filter(|_| !first_alone) {
                let now = Instant::now();
                let start = span.map(|(start, _)| start).or(now.checked_sub(generating));
                span = start.map(|start| (start, now));
            }
            let grew = !reply.ids.is_empty();
            all.output_ids.append(&mut reply.ids);
            all.logprobs.append(&mut reply.logprobs);
            all.text += &reply.text;
            tops.append(&mut reply.tops);
            let passed_over = stopped && job.ignore_eos && in_parts && grew;
            let goes_on = passed_over || first_alone && !stopped && grew;
            if !goes_on || all.output_ids.len() >= max_tokens {
                let is_stop = stopped && !passed_over;
                all.finish_reason = if is_stop { FinishReason::Stop } else { FinishReason::Length };
                break;
            }
        }
        let unlisted = tops.iter_mut().enumerate().filter(|(_, top)| top.is_empty());
        for (at, top) in unlisted.filter(|(at, _)| in_parts && *at < request.probe_ids.len()) {
            *top = self.top_after(&[&all.prompt_ids, &all.output_ids[..at]].concat(), lane)?;
        }
        add_probes(&mut all, &tops, &request.probe_ids);
        Ok((all, span))
    }
}

/// A server that is asked for each first token alone seems concurrent even if it is serial, so its
/// timings decide. They lose their edges as a stream does.
fn generating_at_once(spans: &[Span]) -> Option<usize> {
    let edge = spans.iter().map(|(start, end)| *end - *start).min()? / EDGE_PARTS;
    let midsts = spans.iter().map(|(start, end)| (*start + edge, *end - edge));
    Some(most_at_once(&Vec::from_iter(midsts)))
}

/// A token that the server did not list is at most as likely as the last that it did.
fn add_probes(all: &mut Completion, tops: &[Vec<(u32, f32)>], probe_ids: &[Vec<u32>]) {
    let unscored = all.logprobs.is_empty();
    for ((top, probes), token) in tops.iter().zip(probe_ids).zip(&all.output_ids) {
        let least = top.iter().map(|(_, logprob)| *logprob).fold(f32::NAN, f32::min);
        let of = |id: &u32| top.iter().find(|one| one.0 == *id).map_or(least, |one| one.1);
        all.probes.0.extend(probes.iter().map(of));
        all.logprobs.extend(Some(of(token)).filter(|logprob| unscored && logprob.is_finite()));
    }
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
