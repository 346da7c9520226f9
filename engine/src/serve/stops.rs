//! Stop strings, in text that comes piece by piece.

use std::sync::Arc;

#[derive(Clone)]
pub struct Stops {
    /// No stop string is empty.
    strings: Arc<[String]>,
    /// The end of the text, where it may yet become one of them.
    held: String,
}

impl Stops {
    pub fn new(strings: Vec<String>) -> Self {
        Self { strings: strings.into(), held: String::new() }
    }

    /// The text that can be sent now, and whether a stop string follows it.
    pub fn push(&mut self, text: &str) -> (String, bool) {
        self.held += text;
        let found = self.strings.iter().filter_map(|stop| self.held.find(stop)).min();
        let may_begin =
            |&at: &usize| self.strings.iter().any(|stop| stop.starts_with(&self.held[at..]));
        let doubtful = || self.held.char_indices().map(|(at, _)| at).find(may_begin);
        let end = found.or_else(doubtful).unwrap_or(self.held.len());
        (self.held.drain(..end).collect(), found.is_some())
    }

    /// Returns the text that was held back, once no more will come.
    pub fn release(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn pieces_give_what_the_text_so_far_would_give_whole(
            pieces in prop::collection::vec("[aé]{0,3}", 0..8),
            strings in prop::collection::vec("[aé]{1,5}", 0..3),
        ) {
            let mut stops = Stops::new(strings.clone());
            let mut sent = String::new();
            let mut whole = String::new();
            for piece in pieces {
                let (text, stopped) = stops.push(&piece);
                sent += &text;
                whole += &piece;
                let end = strings.iter().filter_map(|stop| whole.find(stop)).min();
                prop_assert_eq!(stopped.then_some(sent.len()), end);
                if stopped {
                    return Ok(());
                }
            }
            prop_assert_eq!(sent + &stops.release(), whole);
        }
    }
}
