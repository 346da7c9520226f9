//! The entries of an acceptance's folder, gathered by kind.

use std::cell::OnceCell;

use crate::evidence::Evidence;
use crate::evidence::acceptance::{Conclusion, Entry, Leg, Start};
use crate::judge::verdict::Verdict;

/// Legs are in the order in which they ran.
#[derive(Default)]
pub struct Journal {
    pub start: Option<Box<Start>>,
    pub gate: Option<Box<Evidence>>,
    /// Of that gate, once they have been worked out.
    pub verdicts: OnceCell<Vec<Verdict>>,
    pub legs: Vec<Leg>,
    /// How many legs were begun.
    pub begun: usize,
    /// The verdict, if nothing was recorded after it.
    pub conclusion: Option<Conclusion>,
}

impl Journal {
    pub fn push(&mut self, record: Entry) {
        self.conclusion = None;
        match record {
            Entry::Start(start) => self.start = Some(start),
            Entry::Gate(evidence) => (self.gate, self.verdicts) = (Some(evidence), OnceCell::new()),
            Entry::Begun(_) => self.begun += 1,
            Entry::Leg(leg) => self.legs.push(*leg),
            Entry::Verdict(conclusion) => self.conclusion = Some(conclusion),
        }
    }
}
