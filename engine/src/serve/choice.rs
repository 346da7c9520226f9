//! One sequence of a request, from the engine's events to the parts of an answer.

use futures_util::Stream;
use futures_util::stream::{select_all, unfold};
use proofmark_protocol::FinishReason;
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::UnboundedReceiver;

use super::echo::Echo;
use super::error::{ApiError, ApiResult};
use super::message::{Message, MessageParser};
use super::stops::Stops;
use super::structure::Mark;
use super::text::Detokenizer;
use super::tools::Call;
use super::worker::Event;
use crate::engine::Token;

/// Dropping it cancels the sequence, and frees its place in the queue.
pub struct Choice {
    pub index: usize,
    /// The first part takes the prompt out.
    pub prompt: Option<Vec<u32>>,
    /// Whether the first part has no token. Clients take a chat's first chunk for its role alone.
    pub role_first: bool,
    /// The first part takes this out too.
    pub echo: Option<Echo>,
    /// Whether the events start with the tokens of the prompt.
    pub scores_prompt: bool,
    /// Whether the answer ends with its echo.
    pub is_echo_alone: bool,
    pub events: UnboundedReceiver<Event>,
    pub text: Detokenizer,
    pub stops: Stops,
    pub stop_ids: Vec<u32>,
    pub marks: Vec<Mark>,
    pub parser: Option<MessageParser>,
    pub generated: usize,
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
    pub reasoning: String,
    /// So many of the choice's first tokens are known to be thinking.
    pub reasoning_tokens: usize,
    /// Only the part with the first generated token counts these.
    pub cached_tokens: usize,
    /// Only the last part has any.
    pub calls: Vec<Call>,
    /// The prompt's tokens, if they were scored. They come before the others.
    pub echoed: Vec<Token>,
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
        self.reasoning += &next.reasoning;
        self.reasoning_tokens = self.reasoning_tokens.max(next.reasoning_tokens);
        self.cached_tokens += next.cached_tokens;
        self.calls.append(&mut next.calls);
        self.echoed.append(&mut next.echoed);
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
        if let Some(echo) = self.echo.take() {
            return self.with_echo(part, echo).await;
        }
        let mut new = String::new();
        match self.events.recv().await.ok_or_else(ApiError::engine_stopped)? {
            Event::Failed(why) => return Err(ApiError::internal(why)),
            Event::End(reason) => part.finish = Some(reason),
            Event::Token(token) => {
                match self.stop_ids.contains(&token.id) {
                    true => part.finish = Some(FinishReason::Stop),
                    false => new = self.text_of(token.id),
                }
                if self.generated == 0 {
                    part.cached_tokens = token.cached_tokens;
                }
                self.generated += 1;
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
        if let Some(parser) = &mut self.parser {
            let was_thinking = parser.is_thinking();
            let Message { reasoning, content, calls } =
                parser.push(&part.text, part.finish.is_some());
            if was_thinking || parser.is_thinking() || !reasoning.is_empty() {
                part.reasoning_tokens = self.generated;
            }
            part = Part { text: content, reasoning, calls, ..part };
        }
        Ok(part)
    }

    fn text_of(&mut self, id: u32) -> String {
        match self.marks.iter().find(|mark| mark.0 == id) {
            Some((_, mark)) => self.text.flush() + mark,
            None => self.text.push(id),
        }
    }

    async fn with_echo(&mut self, mut part: Part, echo: Echo) -> ApiResult<Part> {
        if let Some(prompt) = part.prompt.as_ref().filter(|_| self.scores_prompt) {
            // Nothing predicts the first token. JSON has NaN as null.
            part.echoed.push(Token { id: prompt[0], logprob: f32::NAN, ..Token::default() });
            while part.echoed.len() < prompt.len() {
                match self.events.recv().await {
                    Some(Event::Token(token)) if token.logprob.is_finite() => {
                        part.echoed.push(token)
                    }
                    Some(_) => {
                        return Err(ApiError::internal("the prompt's logits are not finite"));
                    }
                    None => return Err(ApiError::engine_stopped()),
                }
            }
            part.offsets = echo.offsets;
        }
        self.characters = echo.text.chars().count();
        let finish = self.is_echo_alone.then_some(FinishReason::Length);
        Ok(Part { text: echo.text, finish, ..part })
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
