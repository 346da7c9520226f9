//! The residual stream of one row, as a pass left it at each place in the model.

use serde::{Deserialize, Serialize};

use crate::{Floats, Shape};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tap {
    /// The index of the row's request.
    pub index: usize,
    /// The place of the row's token in its sequence, from the first of the prompt.
    pub position: usize,
    /// How many passes of either phase the job ran before the one that had this row.
    pub pass: usize,
    /// The stream after the embedding, and then after the mixer and the MLP of each layer.
    pub values: Floats,
}

impl Tap {
    /// Returns how many values a row of this model has.
    pub fn length(shape: &Shape) -> usize {
        shape.layers.saturating_mul(2).saturating_add(1).saturating_mul(shape.hidden)
    }
}
