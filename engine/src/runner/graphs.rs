//! The decode graphs that exist, above every back end.
//!
//! A graph is keyed by its extent. Rows are padded to a power of two, and block tables already
//! are, so few graphs ever exist. Everything else that varies goes through the inputs.

use crate::Result;
use crate::backend::{Backend, Graph, SwitchUse};
use crate::batch::{Batch, Extent, Inputs};
use crate::ops::Buffer;

pub fn bucket(batch: &Batch) -> Extent {
    let padded = Extent::decode(batch.rows.len().next_power_of_two(), batch.table_width);
    Extent { samples: batch.extent().samples, ..padded }
}

struct Captured {
    extent: Extent,
    graph: Graph,
    switch_use: SwitchUse,
    inputs: Inputs,
}

#[derive(Default)]
pub struct Graphs(Vec<Captured>);

impl Graphs {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn find(&self, extent: Extent) -> Option<usize> {
        self.0.iter().position(|captured| captured.extent == extent)
    }

    pub fn insert(&mut self, graph: Graph, switch_use: SwitchUse, batch: &Batch) -> usize {
        let extent = bucket(batch);
        let mut inputs = Inputs::default();
        inputs.fill(batch, extent);
        self.0.push(Captured { extent, graph, switch_use, inputs });
        self.0.len() - 1
    }

    /// Uploads the batch to `target`, where the graph reads its inputs.
    pub fn refresh(
        &mut self,
        backend: &mut dyn Backend,
        index: usize,
        batch: &Batch,
        target: Buffer,
    ) -> Result<()> {
        let graph = &mut self.0[index];
        let extent = bucket(batch);
        graph.inputs.fill(batch, extent);
        backend.upload(target, graph.inputs.bytes())
    }

    pub fn switch_use(&self, index: usize) -> SwitchUse {
        self.0[index].switch_use
    }

    pub fn launch(&self, backend: &mut dyn Backend, index: usize) -> Result<()> {
        backend.launch(&self.0[index].graph)
    }

    pub fn clear(&mut self, backend: &mut dyn Backend) {
        self.0.drain(..).for_each(|captured| backend.destroy(captured.graph));
    }
}
