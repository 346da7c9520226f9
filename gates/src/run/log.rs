//! What an engine has written to its standard error.

use std::collections::{BTreeMap, VecDeque};

use crate::plan::Witness;

/// It is enough for a Python traceback.
const TAIL_LINES: usize = 30;

#[derive(Default)]
pub struct Log {
    tail: VecDeque<String>,
    /// How many lines have held each text, since the engine started.
    watched: BTreeMap<String, u64>,
}

impl Log {
    pub fn watching(witnesses: &[&Witness]) -> Self {
        let texts = witnesses.iter().filter_map(|witness| match witness {
            Witness::Log(text) => Some((text.clone(), 0)),
            Witness::Counter(_) | Witness::Metric(_) => None,
        });
        Self { watched: texts.collect(), ..Self::default() }
    }

    pub fn push(&mut self, line: String) {
        for (text, count) in &mut self.watched {
            *count += u64::from(line.contains(text));
        }
        if line.starts_with("downloading ") {
            eprintln!("{}", crate::system::terminal::plain(&line));
        } else if !line.is_empty() {
            self.tail.push_back(line);
            self.tail.drain(..self.tail.len().saturating_sub(TAIL_LINES));
        }
    }

    pub fn tail(&self) -> String {
        Vec::from(self.tail.clone()).join("\n")
    }

    /// Returns the counts under the names that a job's summary has for them.
    pub fn counts(&self) -> Vec<(String, u64)> {
        let named =
            |(text, count): (&String, &u64)| (Witness::Log(text.clone()).to_string(), *count);
        self.watched.iter().map(named).collect()
    }
}
