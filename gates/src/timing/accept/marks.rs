//! Progress marks: what a leg has seen so far, one JSON line each. If the verifier is stopped,
//! they show how long the engine had been silent, and keep the answers that it had given.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::evidence::acceptance::{Interruption, Phase, Silence};
use crate::evidence::{JobAnswer, Stop};
use crate::system::files;

/// A shorter silence is not worth a wait for the disk.
const DURABLE_SILENCE_S: f64 = 0.5;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mark {
    Silence(Silence),
    WarmUp(JobAnswer),
    Timed(JobAnswer),
    Stop(Stop),
}

pub struct Marks {
    path: PathBuf,
    file: File,
}

/// Legs are numbered from 1, in the order in which they were begun.
fn path(folder: &Path, leg: usize) -> PathBuf {
    folder.join(format!(".progress-{leg}"))
}

impl Marks {
    pub fn create(folder: &Path, leg: usize) -> Result<Self> {
        let path = path(folder, leg);
        files::remove(&path)?;
        let file = File::options().create(true).append(true).open(&path);
        let file = file.with_context(|| format!("cannot write {}", path.display()))?;
        let marks = Self { path, file };
        marks.write(&Mark::Silence(Silence { phase: Phase::Load, seconds: 0.0 }), true);
        Ok(marks)
    }

    pub fn add(&self, mark: &Mark) {
        let is_brief = matches!(mark, Mark::Silence(it) if it.seconds < DURABLE_SILENCE_S);
        self.write(mark, !is_brief);
    }

    fn write(&self, mark: &Mark, is_durable: bool) {
        let line = serde_json::to_string(mark).expect("marks have string keys") + "\n";
        let written = (&self.file).write_all(line.as_bytes());
        // Marks that stop early would make a hang look like an interruption, so none are kept.
        if written.and_then(|()| if is_durable { self.file.sync_data() } else { Ok(()) }).is_err() {
            let _ = fs::remove_file(&self.path);
        }
    }

    /// Removes a leg's marks, once a record holds all that they did.
    pub fn remove(folder: &Path, leg: usize) -> Result<()> {
        files::remove(&path(folder, leg))
    }

    /// Fills in an interruption. A line that was cut off ends the marks.
    pub fn read(folder: &Path, leg: usize, into: &mut Interruption) {
        let text = fs::read(path(folder, leg)).unwrap_or_default();
        for mark in serde_json::Deserializer::from_slice(&text).into_iter().map_while(Result::ok) {
            match mark {
                Mark::Silence(silence) => into.silence = Some(silence),
                Mark::WarmUp(answer) => into.warm_ups.push(answer),
                Mark::Timed(answer) => into.timed.push(answer),
                Mark::Stop(stop) => into.stop = Some(stop),
            }
        }
    }
}
