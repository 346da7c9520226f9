//! Taps: copies of the residual stream, made by commands within each pass and so within its graph.

use proofmark_protocol::{Problem, Tap};

use super::Runner;
use crate::Result;

impl Runner {
    /// From now on every pass is tapped. Graphs that were captured without taps are dropped.
    pub fn start_taps(&mut self) -> Result<()> {
        self.drop_graphs()?;
        let bytes = self.resident.largest.rows * self.tap_length() * size_of::<f32>();
        let advised = |why| {
            Problem::failed(format!("no room for taps, which grow with --prefill-chunk: {why}"))
        };
        self.resident.taps = Some(self.backend.allocate(bytes).map_err(advised)?);
        self.backend.prepare(&self.resident.commands_to_prepare(false))
    }

    pub fn stop_taps(&mut self) -> Result<()> {
        self.drop_graphs()?;
        self.resident.taps.take().map_or(Ok(()), |taps| self.backend.free(taps))
    }

    /// Reads back the taps of one row of the last pass, which must have been tapped.
    pub fn read_taps(&mut self, row: usize) -> Result<Vec<f32>> {
        let taps = self.resident.taps.expect("the pass was tapped");
        let mut values = vec![0.0; self.tap_length()];
        let source = taps.at(row * size_of_val(&values[..]));
        self.backend.download(source, bytemuck::cast_slice_mut(&mut values))?;
        Ok(values)
    }

    fn tap_length(&self) -> usize {
        Tap::length(&self.resident.model.config.shape)
    }
}
