//! A model's matrix products at their own sizes, under each tiling that an engine would choose.

use serde::{Deserialize, Serialize};

use crate::Phase;
use crate::op::{Operation, Outputs, SQUARE_GROUP};
use crate::quant::Quant;

/// Which of the three product operations a product is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Finish {
    Project,
    Gated,
    Residual,
}

/// One product of the model, and the row counts at which the engine runs it in one way.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tiled {
    pub phase: Phase,
    pub finish: Finish,
    /// Whether a `Project` goes on to multiply by gates, as [`Operation::Up`] does.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub takes_gates: bool,
    pub inputs: usize,
    pub outputs: usize,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub quant: Option<Quant>,
    pub least_rows: usize,
    pub most_rows: usize,
    /// The engine's own name for that way.
    pub tiling: String,
}

/// A product that is run whole, and of whose outputs only a part is sent back.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Excerpt {
    pub phase: Phase,
    pub rows: usize,
    pub operation: Operation,
    pub kept_rows: Vec<usize>,
    /// Each is [`SQUARE_GROUP`] columns, and one column of `squares`.
    pub kept_groups: Vec<usize>,
}

impl Excerpt {
    /// Returns the columns that are kept of an output with a value for each of `outputs`.
    pub fn kept_columns(&self, outputs: usize) -> Vec<usize> {
        let groups = self.kept_groups.iter().filter(|group| **group < outputs);
        let columns = groups.flat_map(|group| (group * SQUARE_GROUP..).take(SQUARE_GROUP));
        columns.filter(|column| *column < outputs).collect()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Excerpted {
    /// The name of the tiling that ran.
    pub tiling: String,
    /// The kept columns of the kept rows. Any row, kept or not, is there with no values if it has
    /// one that is not finite, or if it lies beyond the batch and was written.
    pub outputs: Outputs,
}
