//! Decode graphs, above every back end: who may use them, which exist, and when they are refreshed.
//!
//! A graph is keyed by its extent. Rows are padded to a power of two, and block tables already
//! are, so few graphs ever exist. Everything else that varies goes through the inputs.

use proofmark_protocol::{Device, Site};

use crate::Result;
use crate::backend::{Backend, Graph};
use crate::batch::{Batch, Extent, Inputs};
use crate::settings::GraphChoice;

/// The architectures on which the graph gates have passed on a physical device.
const ADMITTED: &[&str] = &["sm_90"];

pub fn admitted(choice: GraphChoice, device: &Device) -> bool {
    match choice {
        GraphChoice::On => true,
        GraphChoice::Off => false,
        GraphChoice::Auto => device.site == Site::Cpu || ADMITTED.contains(&&*device.architecture),
    }
}

pub fn bucket(batch: &Batch) -> Extent {
    Extent::decode(batch.rows.len().next_power_of_two(), batch.table_width)
}

pub struct Captured {
    extent: Extent,
    graph: Graph,
    inputs: Inputs,
}

#[derive(Default)]
pub struct Graphs(Vec<Captured>);

impl Graphs {
    pub fn find(&self, extent: Extent) -> Option<usize> {
        self.0.iter().position(|captured| captured.extent == extent)
    }

    pub fn insert(&mut self, graph: Graph, batch: &Batch) -> usize {
        let (extent, mut inputs) = (bucket(batch), Inputs::default());
        inputs.fill(batch, extent);
        self.0.push(Captured { extent, graph, inputs });
        self.0.len() - 1
    }

    /// Refreshes the graph's inputs from `batch`, and launches it.
    pub fn replay(
        &mut self,
        backend: &mut dyn Backend,
        index: usize,
        batch: &Batch,
        target: crate::ops::Buffer,
    ) -> Result<()> {
        let graph = &mut self.0[index];
        let extent = graph.extent;
        graph.inputs.fill(batch, extent);
        backend.upload(target, graph.inputs.bytes())?;
        backend.launch(&graph.graph)
    }
}
