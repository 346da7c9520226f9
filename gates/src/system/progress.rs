//! A sign of life during work that has nothing to count. It is plain lines, so CI logs show it too.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

use super::terminal;

const FIRST_BEAT: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);

/// Beats until it is dropped.
pub struct Heartbeat {
    _alive: Sender<()>,
}

impl Heartbeat {
    pub fn start(doing: String) -> Self {
        let (alive, ended) = mpsc::channel();
        let started = Instant::now();
        std::thread::spawn(move || {
            let pause = || started.elapsed().clamp(FIRST_BEAT, LONGEST_PAUSE);
            while ended.recv_timeout(pause()) == Err(RecvTimeoutError::Timeout) {
                eprintln!(
                    "  still {} ({} s)",
                    terminal::plain(&doing),
                    started.elapsed().as_secs()
                );
            }
        });
        Self { _alive: alive }
    }
}
