//! Names the first place in the model at which an engine goes wrong.
//!
//! A run is compared with the oracle part by part. The runs of an exact claim are compared with each
//! other instead, bit by bit.

mod bits;
mod choice;
mod file;
mod spec;
mod tapped;
pub mod text;

use serde::Serialize;

pub use self::file::{TapsFile, explain_file};
pub use self::spec::explain_spec;
use crate::evidence::Status;
use crate::judge::layers::{Comparison, Part, Place, Row};

#[derive(Serialize)]
pub struct Explanation {
    /// It is FAIL if a place is at fault, and otherwise PASS.
    pub status: Status,
    /// These two are the fault's place.
    pub layer: Option<usize>,
    pub part: Option<Part>,
    pub fault: Option<Fault>,
    /// The runs that were compared with the oracle, in order. A faulty one is the last.
    pub compared: Vec<Compared>,
    /// What else was found, and what was not looked at.
    pub notes: Vec<String>,
}

#[derive(Serialize)]
pub struct Fault {
    #[serde(flatten)]
    pub place: Place,
    #[serde(flatten)]
    pub row: Row,
    /// Where two runs part: how many decode steps `run` had made before that pass.
    pub step: Option<usize>,
    /// A taps file has neither a claim nor a run.
    pub claim: Option<String>,
    pub run: Option<String>,
    pub detail: String,
}

#[derive(Serialize)]
pub struct Compared {
    /// The run's name, or the taps file's.
    pub name: String,
    #[serde(flatten)]
    pub comparison: Comparison,
}

impl Explanation {
    fn new(fault: Option<Fault>, compared: Vec<Compared>, notes: Vec<String>) -> Self {
        Self {
            status: if fault.is_some() { Status::Fail } else { Status::Pass },
            layer: fault.as_ref().and_then(|fault| fault.place.layer),
            part: fault.as_ref().map(|fault| fault.place.part),
            fault,
            compared,
            notes,
        }
    }
}

impl Fault {
    fn new(place: Place, row: Row, detail: String) -> Self {
        Self { place, row, step: None, claim: None, run: None, detail }
    }

    fn first_in(comparison: &Comparison) -> Option<Self> {
        let (place, excess) = comparison.first_fault()?;
        Some(Self::new(place, excess.first, excess.to_string()))
    }
}
