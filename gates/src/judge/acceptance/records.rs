//! A folder's records, gathered by kind.

use std::cell::OnceCell;

use crate::evidence::Evidence;
use crate::evidence::acceptance::{Conclusion, Leg, Record, Start};
use crate::judge::verdict::Verdict;

/// A folder's records, in the order in which they were written.
#[derive(Default)]
pub struct Records {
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

impl Records {
    pub fn push(&mut self, record: Record) {
        self.conclusion = None;
        match record {
            Record::Start(start) => self.start = Some(start),
            Record::Gate(evidence) => {
                (self.gate, self.verdicts) = (Some(evidence), OnceCell::new())
            }
            Record::Begun(_) => self.begun += 1,
            Record::Leg(leg) => self.legs.push(*leg),
            Record::Verdict(conclusion) => self.conclusion = Some(conclusion),
        }
    }
}
