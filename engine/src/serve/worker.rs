//! The engine's side of the server: an open loop over the requests of clients.

use std::collections::HashMap;
use std::sync::mpsc::Receiver;
use std::time::Instant;

use proofmark_protocol::{FinishReason, Reply};
use tokio::sync::mpsc::UnboundedSender;

use super::metrics::Metrics;
use crate::Result;
use crate::engine::{Engine, Token};
use crate::request::Accepted;

pub enum Submission {
    /// The sequence's length bounds its channel, so a slow client never holds the engine up.
    Sequence(Box<Accepted>, UnboundedSender<Event>),
    ForgetPrefixes,
}

pub enum Event {
    Token(Token),
    End(FinishReason),
    Failed(String),
}

struct Client {
    events: UnboundedSender<Event>,
    prompt_length: usize,
    queued: Instant,
}

impl Client {
    fn count(&self, token: &Token, metrics: &Metrics) {
        if token.position == self.prompt_length {
            metrics.prompt_tokens.inc_by(self.prompt_length as u64);
            metrics.first_token_seconds.observe(self.queued.elapsed().as_secs_f64());
        }
        if token.position >= self.prompt_length {
            metrics.generated_tokens.inc();
        }
    }

    fn count_end(&self, metrics: &Metrics) {
        metrics.sequence_seconds.observe(self.queued.elapsed().as_secs_f64());
    }
}

/// Steps the engine until no submission can come and none is open. If it fails, its clients see
/// their channels close.
pub fn work(
    engine: &mut Engine,
    submissions: Receiver<Submission>,
    metrics: &Metrics,
) -> Result<()> {
    let mut clients = HashMap::<usize, Client>::new();
    let mut ended = Vec::new();
    loop {
        for (index, client) in clients.extract_if(|_, client| client.events.is_closed()) {
            client.count_end(metrics);
            engine.cancel(index);
        }
        metrics.update(engine);
        let first = clients.is_empty().then(|| submissions.recv());
        let Ok(first) = first.transpose() else { return Ok(()) };
        for submission in first.into_iter().chain(submissions.try_iter()) {
            match submission {
                Submission::ForgetPrefixes => engine.scheduler.forget_prefixes(),
                Submission::Sequence(sequence, events) => {
                    let prompt_length = sequence.prompt_length;
                    let client = Client { events, prompt_length, queued: Instant::now() };
                    clients.insert(sequence.payload.completion.index, client);
                    engine.scheduler.submit(*sequence);
                }
            }
        }
        if clients.is_empty() {
            continue;
        }
        metrics.update(engine);
        engine.step(false, &mut |reply| {
            if let Reply::Completion(completion) = reply {
                ended.push(completion);
            }
            Ok(())
        })?;
        // A client that has gone is noticed in the next round.
        for (index, token) in engine.new_tokens.drain(..) {
            clients[&index].count(&token, metrics);
            _ = clients[&index].events.send(Event::Token(token));
        }
        for completion in ended.drain(..) {
            let Some(client) = clients.remove(&completion.index) else { continue };
            client.count_end(metrics);
            _ = client
                .events
                .send(completion.error.map_or(Event::End(completion.finish_reason), Event::Failed));
        }
    }
}
