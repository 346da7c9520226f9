//! The JSON-lines protocol between the verifier and an engine.
//!
//! The engine writes [`Reply::Hello`] or [`Reply::Error`] first. It then answers each [`Command`]
//! on its standard input, and exits when that closes. `docs/protocol.md` is the reference.

mod dice;
mod digest;
mod floats;
mod handshake;
pub mod hub;
pub mod input;
mod job;
pub mod op;
mod problem;
pub mod quant;
mod seeded;
mod tap;
pub mod tiling;

use serde::{Deserialize, Serialize};

#[doc(hidden)]
pub use dice::Dice;
pub use digest::{Digest, list_files};
pub use floats::Floats;
pub use handshake::{Device, Hello, ModelInfo, RANDOM_PLAN, Settings, Shape, Site, capability};
pub use job::{
    Action, Completion, Event, FinishReason, Job, Phase, Request, Step, StepState, Summary, counter,
};
pub use problem::{Problem, ProblemKind, exit};
pub use seeded::Seeded;
pub use tap::Tap;

/// Changes only when an older peer could misread a message. Additions are capabilities.
pub const VERSION: u32 = 1;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Command {
    /// Answered by a `Completion` for each request, after any `FirstToken` of it, then `Done`.
    Run(Job),
    /// Answered by `Op`.
    Op(op::Call),
    /// Answered as `Run` is, with a `Logits` for each output token too.
    Logits(Job),
    /// Answered by `Tilings`.
    Tilings,
    /// Answered by `Excerpt`.
    Excerpt(tiling::Excerpt),
    /// Answered as `Logits` is, with a `Tap` for each row of each pass too.
    Taps(Job),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Reply {
    Hello(Hello),
    FirstToken {
        index: usize,
    },
    /// With `stream`: each of these requests has one more token, and it is not their first.
    Tokens {
        indices: Vec<usize>,
    },
    Completion(Completion),
    Done(Summary),
    Op(op::Outputs),
    /// The engine exits after this.
    Error(Problem),
    /// The logits behind this request's next token.
    Logits {
        index: usize,
        values: Floats,
    },
    /// Every product of the model, at every row count that the settings allow.
    Tilings(Vec<tiling::Tiled>),
    Excerpt(tiling::Excerpted),
    /// A request's taps come in the order of their positions, and before its completion.
    Tap(Tap),
    /// In place of `FirstToken`, from an adapter that learns only afterwards when it came.
    LateFirstToken {
        index: usize,
        late_us: u64,
    },
}
