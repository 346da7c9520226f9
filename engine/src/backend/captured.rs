//! A back end's captured graphs, and the buffers that they keep alive.

use proofmark_protocol::Problem;

use crate::Result;
use crate::ops::Buffer;

/// A captured command list. Only its back end's `destroy` disposes of it.
pub struct Graph(usize);

struct Captured<T> {
    native: T,
    /// Buffers are numbered in order, so the graph can use only those with an id below this.
    allocations: usize,
}

pub struct CapturedGraphs<T>(Vec<Option<Captured<T>>>);

impl<T> CapturedGraphs<T> {
    pub fn new() -> Self {
        Self(Vec::new())
    }

    /// The back end has made this many `allocations` so far.
    pub fn insert(&mut self, native: T, allocations: usize) -> Graph {
        self.0.push(Some(Captured { native, allocations }));
        Graph(self.0.len() - 1)
    }

    pub fn get(&self, graph: &Graph) -> &T {
        &self.0[graph.0].as_ref().expect("destroying a graph consumes its handle").native
    }

    pub fn remove(&mut self, graph: Graph) {
        self.0[graph.0] = None;
    }

    /// A graph holds addresses, so replaying it after its memory was freed would corrupt silently.
    /// Every buffer that is older than a graph counts as used, so no operation can be overlooked.
    pub fn check_unused(&self, buffer: Buffer) -> Result<()> {
        if self.0.iter().flatten().any(|graph| buffer.id < graph.allocations) {
            return Err(Problem::failed(
                "cannot free a buffer: it may be that a graph still uses it",
            ));
        }
        Ok(())
    }
}
