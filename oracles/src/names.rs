//! The text of a pin's tokens, for a server that knows them by nothing else.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Names {
    /// By id: its text, and then its piece in the vocabulary. Servers disagree on how to spell a
    /// special token, or part of a character, so those have none.
    pub spellings: BTreeMap<u32, Vec<String>>,
    /// For each request: how many output tokens are tokenized as themselves behind its prompt.
    pub round_trips: Vec<usize>,
}

impl Names {
    pub fn nameless(&self) -> BTreeSet<u32> {
        self.spellings.iter().filter(|(_, names)| names.is_empty()).map(|(id, _)| *id).collect()
    }
}
