//! `/v1/responses`, without stored state. Its `input` becomes a chat, and the answer its `output`.

mod input;
mod output;

pub use self::input::{as_chat, in_own_words};
pub use self::output::{head, respond};
