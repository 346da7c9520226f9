//! One sequence of a request, from the engine's events to the parts of an answer.

use futures_util::Stream;
use futures_util::stream::{select_all, unfold};
use proofmark_protocol::FinishReason;
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::UnboundedReceiver;

use super::error::{ApiError, ApiResult};
use super::stops::Stops;
use super::text::Detokenizer;
use super::worker::Event;
use crate::engine::Token;

/// Dropping it cancels the sequence, and frees its place in the queue.
pub struct Choice {
    pub index: usize,
    /// The first part takes the prompt out.
    pub prompt: Option<Vec<u32>>,
    /// Whether the first part has no token. Clients take a chat's first chunk for its role alone.
    pub role_first: bool,
    pub events: UnboundedReceiver<Event>,
    pub text: Detokenizer,
    pub stops: Stops,
    pub stop_ids: Vec<u32>,
    /// This many characters have been decoded so far.
    pub characters: usize,
    pub _permit: Option<OwnedSemaphorePermit>,
}

/// A chunk of a choice, or all of it.
#[derive(Default)]
pub struct Part {
    pub index: usize,
    /// Only the first part has the prompt.
    pub prompt: Option<Vec<u32>>,
    pub text: String,
    pub tokens: Vec<Token>,
    /// Where each token's text starts, in characters of the whole choice.
    pub offsets: Vec<usize>,
    pub finish: Option<FinishReason>,
}

impl Part {
    pub fn append(&mut self, mut next: Self) {
        self.index = next.index;
        self.finish = next.finish;
        self.prompt = self.prompt.take().or(next.prompt);
        self.text += &next.text;
        self.tokens.append(&mut next.tokens);
        self.offsets.append(&mut next.offsets);
    }
}

impl Choice {
    async fn next(&mut self) -> ApiResult<Part> {
        let mut part = Part { index: self.index, prompt: self.prompt.take(), ..Part::default() };
        if self.role_first && part.prompt.is_some() {
            return Ok(part);
        }
        let mut new = String::new();
        match self.events.recv().await.ok_or_else(ApiError::engine_stopped)? {
            Event::Failed(why) => return Err(ApiError::internal(why)),
            Event::End(reason) => part.finish = Some(reason),
            Event::Token(token) => {
                match self.stop_ids.contains(&token.id) {
                    true => part.finish = Some(FinishReason::Stop),
                    false => new = self.text.push(token.id),
                }
                part.offsets.push(self.characters);
                part.tokens.push(token);
            }
        }
        if part.finish.is_some() {
            new += &self.text.flush();
        }
        self.characters += new.chars().count();
        let stopped;
        (part.text, stopped) = self.stops.push(&new);
        if stopped {
            part.finish = Some(FinishReason::Stop);
        } else if part.finish.is_some() {
            part.text += &self.stops.release();
        }
        Ok(part)
    }
}

/// The parts of all the choices, as they come.
pub fn parts(choices: Vec<Choice>) -> impl Stream<Item = ApiResult<Part>> + Unpin {
    let step = |choice: Option<Choice>| async {
        let mut choice = choice?;
        let part = choice.next().await;
        let goes_on = part.as_ref().is_ok_and(|part| part.finish.is_none());
        Some((part, goes_on.then_some(choice)))
    };
    select_all(choices.into_iter().map(|choice| Box::pin(unfold(Some(choice), step))))
}
