//! The engine's side of the server: an open loop over the requests of clients.

use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::mpsc::Receiver;

use proofmark_protocol::{FinishReason, Reply};
use tokio::sync::mpsc::UnboundedSender;

use crate::Result;
use crate::engine::{Engine, Token};
use crate::request::Accepted;

/// The request's `max_tokens` bounds its channel, so a slow client never holds the engine up.
pub type Submission = (Accepted, UnboundedSender<Event>);

pub enum Event {
    Token(Token),
    End(FinishReason),
    Failed(String),
}

/// How many sequences are running, and how many are waiting.
#[derive(Default)]
pub struct Gauge(Mutex<(usize, usize)>);

impl Gauge {
    pub fn read(&self) -> (usize, usize) {
        *self.0.lock().expect("no holder panics")
    }

    fn set(&self, engine: &Engine) {
        let running = engine.scheduler.running.len();
        let live = engine.scheduler.live();
        *self.0.lock().expect("no holder panics") = (running, live - running);
    }
}

/// Steps the engine until no submission can come and none is open. If it fails, its clients see
/// their channels close.
pub fn work(engine: &mut Engine, submissions: Receiver<Submission>, gauge: &Gauge) -> Result<()> {
    let mut clients = HashMap::<usize, UnboundedSender<Event>>::new();
    let mut ended = Vec::new();
    loop {
        for (index, _) in clients.extract_if(|_, client| client.is_closed()) {
            engine.cancel(index);
        }
        gauge.set(engine);
        let first = clients.is_empty().then(|| submissions.recv());
        let Ok(first) = first.transpose() else { return Ok(()) };
        for (sequence, client) in first.into_iter().chain(submissions.try_iter()) {
            clients.insert(sequence.payload.completion.index, client);
            engine.scheduler.submit(sequence);
        }
        gauge.set(engine);
        engine.step(false, &mut |reply| {
            if let Reply::Completion(completion) = reply {
                ended.push(completion);
            }
            Ok(())
        })?;
        // A client that has gone is noticed in the next round.
        for (index, token) in engine.new_tokens.drain(..) {
            _ = clients[&index].send(Event::Token(token));
        }
        for completion in ended.drain(..) {
            let event =
                completion.error.map_or(Event::End(completion.finish_reason), Event::Failed);
            _ = clients.remove(&completion.index).map(|client| client.send(event));
        }
    }
}
