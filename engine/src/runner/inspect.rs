//! Reads back more than a step needs, for the verifier. None of this changes what a step does.

use proofmark_protocol::op::BLOCK_TOKENS;
use proofmark_protocol::{Digest, StepState};

use super::Runner;
use crate::Result;
use crate::batch::{Inputs, NONE, Row};
use crate::ops::Choice;

pub fn digest(bytes: &[u8]) -> String {
    Digest::of(bytes).short().into()
}

impl Runner {
    /// Reads back the cache and the inputs that the last pass left on the device.
    pub fn state(&mut self) -> Result<StepState> {
        let live = self.live_rows;
        let mut inputs = Inputs::zeroed(self.extent);
        self.backend.download(self.resident.inputs, inputs.bytes_mut())?;
        let parts = inputs.parts();
        let (rows, padding) = parts.rows.split_at(live);
        let mut words: Vec<u32> =
            [bytemuck::cast_slice(rows), bytemuck::cast_slice(&parts.outputs[..live])].concat();
        for row in rows {
            let table = parts.tables.iter().skip(row.table as usize * self.extent.table_width);
            words.extend(table.take((row.length as usize).div_ceil(BLOCK_TOKENS)));
        }
        Ok(StepState {
            cache: digest(&self.resident.cache.contents(self.backend.as_mut())?),
            metadata: digest(bytemuck::cast_slice(&words)),
            dirty_padding: padding.iter().filter(|row| **row != Row::PADDING).count()
                + self.routed_padding()?,
        })
    }

    /// Counts the padding rows that the last mixture of experts gave an expert.
    fn routed_padding(&mut self) -> Result<usize> {
        let mixture = self.resident.model.config.mixture.as_ref();
        let Some((mixture, scratch)) = mixture.zip(self.resident.scratch.experts) else {
            return Ok(0);
        };
        let mut choices = vec![Choice::default(); self.extent.rows * mixture.chosen];
        self.backend.download(scratch.choices, bytemuck::cast_slice_mut(&mut choices))?;
        let padding = choices.chunks(mixture.chosen).skip(self.live_rows);
        Ok(padding.filter(|row| row[0].expert != NONE).count())
    }
}
