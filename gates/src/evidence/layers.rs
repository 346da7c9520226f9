//! What the oracle's parts made of a tapped trial. The taps themselves are too large to keep.

use proofmark_oracles::Distances;
use proofmark_protocol::Completion;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Layers {
    /// There is one for each sequence of `distances`.
    pub spans: Vec<Span>,
    pub distances: Distances,
}

/// The rows of one request that were tapped, which start at position 0.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Span {
    pub request: usize,
    /// A taps file does not say where its prompt ends.
    pub prompt_length: Option<usize>,
    pub rows: usize,
}

impl Span {
    /// Returns how many rows have logits: the prompt's last, and those after it.
    pub fn outputs(&self) -> usize {
        self.prompt_length.map_or(0, |prompt| (self.rows + 1).saturating_sub(prompt))
    }

    /// Whether these are the rows behind the completion. A request that ended in an error has a
    /// last row that gave no token, and one that was cancelled may lack some of its prompt.
    pub fn covers(&self, completion: &Completion) -> bool {
        let outputs = completion.output_ids.len() + usize::from(completion.error.is_some());
        self.prompt_length == Some(completion.prompt_ids.len()) && self.outputs() == outputs
    }
}
