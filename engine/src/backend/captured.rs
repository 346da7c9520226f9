//! A back end's captured graphs, with the commands that each was captured from.

use proofmark_protocol::Problem;

use crate::Result;
use crate::ops::{Buffer, Command};

/// A captured command list. Only its back end's `destroy` disposes of it.
pub struct Graph(usize);

pub struct CapturedGraphs<T>(Vec<Option<(Vec<Command>, T)>>);

impl<T> CapturedGraphs<T> {
    pub fn new() -> Self {
        Self(Vec::new())
    }

    pub fn insert(&mut self, commands: &[Command], native: T) -> Graph {
        self.0.push(Some((commands.to_vec(), native)));
        Graph(self.0.len() - 1)
    }

    pub fn get(&self, graph: &Graph) -> &(Vec<Command>, T) {
        self.0[graph.0].as_ref().expect("destroying a graph consumes its handle")
    }

    pub fn remove(&mut self, graph: Graph) {
        self.0[graph.0] = None;
    }

    /// A graph holds addresses, so replaying it after its memory was freed would corrupt silently.
    pub fn check_unused(&self, buffer: Buffer) -> Result<()> {
        let mut commands = self.0.iter().flatten().flat_map(|(commands, _)| commands);
        if commands.any(|command| command.op.buffers().iter().any(|used| used.id == buffer.id)) {
            return Err(Problem::failed("cannot free a buffer that a graph still uses"));
        }
        Ok(())
    }
}
