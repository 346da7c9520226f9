//! The entries of an acceptance's folder, gathered by kind.

use crate::evidence::Evidence;
use crate::evidence::acceptance::{Attempt, Conclusion, Entry, Interruption, Leg, Start};
use crate::judge::verdict::Verdict;

/// Each list is in the order in which things ran.
#[derive(Default)]
pub struct Journal {
    /// The last one.
    pub start: Option<Box<Start>>,
    /// When the first one was.
    pub started: Option<String>,
    /// The last one qualifies the legs.
    pub gates: Vec<Gate>,
    pub legs: Vec<Leg>,
    /// How many legs were begun.
    pub begun: usize,
    pub interruptions: Vec<Interruption>,
    /// The last leg that was begun, if no entry says how it ended.
    pub unfinished: Option<Interruption>,
    pub earlier: Vec<Attempt>,
    /// The verdict, if nothing was recorded after it.
    pub conclusion: Option<Conclusion>,
}

pub struct Gate {
    pub evidence: Box<Evidence>,
    pub verdicts: Vec<Verdict>,
}

impl Journal {
    pub fn push(&mut self, record: Entry) {
        self.conclusion = None;
        match record {
            Entry::Start(start) => {
                self.started.get_or_insert(start.started.clone());
                self.start = Some(start);
            }
            Entry::Gate(evidence) => {
                self.gates.push(Gate { verdicts: evidence.verdicts(), evidence });
            }
            Entry::Begun(turn) => {
                self.begun += 1;
                self.interruptions.extend(self.unfinished.replace(Interruption::unmarked(turn)));
            }
            Entry::Leg(leg) => {
                self.unfinished = None;
                self.legs.push(*leg);
            }
            Entry::Interrupted(interruption) => {
                self.unfinished = None;
                self.interruptions.push(*interruption);
            }
            Entry::Earlier(attempts) => self.earlier = attempts,
            Entry::Verdict(conclusion) => self.conclusion = Some(conclusion),
        }
    }

    /// Returns every leg that was begun and did not end.
    pub fn interrupted(&self) -> impl Iterator<Item = &Interruption> {
        self.interruptions.iter().chain(&self.unfinished)
    }
}
