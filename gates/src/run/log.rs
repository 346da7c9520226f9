//! What an engine has written to its standard error.

use std::collections::{BTreeMap, VecDeque};

use crate::plan::Witness;

/// It is enough for a Python traceback.
const TAIL_LINES: usize = 30;

#[derive(Default)]
pub struct Log {
    tail: VecDeque<String>,
    /// The first error that has left the tail. A server's last lines often only point up at it.
    first_error: Option<String>,
    /// How many lines have held each text, since the engine started.
    watched: BTreeMap<String, u64>,
}

/// Whether a line says what went wrong, as `ValueError: ...` and `error: ...` do. A level such as
/// `ERROR` is not enough, since vLLM puts that before every line of a traceback. Warnings quote
/// errors that were survived.
fn names_an_error(line: &str) -> bool {
    let endings = ["Error:", "Exception:", "error:", "fatal:"];
    let is_error = |word: &str| endings.iter().any(|ending| word.ends_with(ending));
    let is_warning = |word: &str| word.starts_with("WARN") || word.ends_with("Warning:");
    line.split_whitespace().take_while(|word| !is_warning(word)).any(is_error)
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
            let mut dropped = self.tail.drain(..self.tail.len().saturating_sub(TAIL_LINES));
            self.first_error =
                self.first_error.take().or(dropped.find(|line| names_an_error(line)));
        }
    }

    pub fn tail(&self) -> String {
        let first = self.first_error.iter().map(|line| format!("the first error: {line}\n..."));
        Vec::from_iter(first.chain(self.tail.iter().cloned())).join("\n")
    }

    /// Returns the counts under the names that a job's summary has for them.
    pub fn counts(&self) -> Vec<(String, u64)> {
        let named =
            |(text, count): (&String, &u64)| (Witness::Log(text.clone()).to_string(), *count);
        self.watched.iter().map(named).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_error_outlasts_the_tracebacks_that_follow_it() {
        let cause = "(EngineCore pid=7) ERROR [core.py:1] ValueError: Free memory is too low";
        let start = [
            "WARNING [rocm.py:2] Failed to import with ImportError: no amdsmi",
            "(EngineCore pid=7) ERROR [core.py:1] Traceback (most recent call last):",
            "(EngineCore pid=7) ERROR [core.py:1]     raise ValueError(",
            cause,
            "RuntimeError: a consequence",
        ];
        let mut log = Log::default();
        start.iter().for_each(|line| log.push((*line).into()));
        assert_eq!(log.tail(), start.join("\n"));
        (0..TAIL_LINES).for_each(|frame| log.push(format!("  File {frame}")));
        log.push("RuntimeError: See root cause above.".into());
        let tail = log.tail();
        assert!(tail.starts_with(&format!("the first error: {cause}\n...\n  File 1\n")), "{tail}");
        assert!(tail.ends_with("See root cause above."));
    }
}
