//! Watches a leg from another thread: the device, the engine's memory, and its silences.

use std::collections::BTreeMap;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use anyhow::Result;

use super::marks::{Mark, Marks};
use crate::evidence::acceptance::{Phase, Silence};
use crate::evidence::device::Sample;
use crate::hardware::{SAMPLE_PERIOD, Unit, Watch};
use crate::run::session::Pulse;
use crate::system::process::{Family, Member};

/// How often a GPU's memory is read while nothing is timed, and so nothing can be disturbed.
const MEMORY_PERIOD: Duration = Duration::from_millis(10);

pub struct Monitor<'a> {
    unit: &'a Unit,
    pub marks: &'a Marks,
    /// The system's clock may be set back, so it is read only once.
    epoch: (f64, Instant),
    phase: Mutex<Phase>,
    seen: Mutex<Seen>,
}

#[derive(Default)]
pub struct Seen {
    pub samples: Vec<Sample>,
    pub watch: Watch,
    pub silences: BTreeMap<Phase, f64>,
    /// The most since the last sample.
    device_bytes: Option<u64>,
}

fn held<T>(shared: &Mutex<T>) -> MutexGuard<'_, T> {
    shared.lock().expect("no holder panics")
}

impl<'a> Monitor<'a> {
    pub fn new(unit: &'a Unit, marks: &'a Marks) -> Result<Self> {
        let now_s = SystemTime::now().duration_since(UNIX_EPOCH)?.as_millis() as f64 / 1e3;
        let epoch = (now_s, Instant::now());
        Ok(Self { unit, marks, epoch, phase: Mutex::new(Phase::Load), seen: Mutex::default() })
    }

    pub fn elapsed_s(&self) -> f64 {
        self.epoch.1.elapsed().as_micros() as f64 / 1e6
    }

    pub fn now(&self) -> f64 {
        self.epoch.0 + self.elapsed_s()
    }

    pub fn enter(&self, phase: Phase) {
        *held(&self.phase) = phase;
        self.marks.add(&Mark::Silence(Silence { phase, seconds: 0.0 }));
    }

    /// Returns when the sender of `ended` is dropped.
    pub fn run(&self, family: &Family, pulse: &Pulse, ended: &Receiver<()>) {
        let mut due = Instant::now() + SAMPLE_PERIOD;
        loop {
            let mut pause = due.saturating_duration_since(Instant::now());
            if self.unit.is_gpu() && *held(&self.phase) != Phase::Timed {
                pause = pause.min(MEMORY_PERIOD);
            }
            if ended.recv_timeout(pause) != Err(RecvTimeoutError::Timeout) {
                return;
            } else if Instant::now() < due {
                let mut seen = held(&self.seen);
                seen.device_bytes = seen.device_bytes.max(self.unit.used_bytes());
                continue;
            }
            due = Instant::now() + SAMPLE_PERIOD;
            self.mark_silence(pulse);
            self.sample(Some(family));
        }
    }

    fn mark_silence(&self, pulse: &Pulse) {
        let phase = *held(&self.phase);
        let seconds = pulse.silence().as_secs_f64();
        self.marks.add(&Mark::Silence(Silence { phase, seconds }));
        let mut seen = held(&self.seen);
        let longest = seen.silences.entry(phase).or_default();
        *longest = longest.max(seconds);
    }

    pub fn sample(&self, family: Option<&Family>) {
        let seen = &mut *held(&self.seen);
        let timestamp = self.now();
        let reading = self.unit.read();
        let members = family.map(Family::members).unwrap_or_default();
        seen.watch.note(self.unit, &reading, &members);
        seen.samples.push(Sample {
            timestamp,
            busy_percent: reading.busy_percent,
            sclk_mhz: reading.sclk_mhz,
            device_bytes: reading.used_bytes.max(seen.device_bytes.take()),
            rss_bytes: members.iter().map(|member| member.rss_bytes).sum(),
            peak_rss_bytes: Some(members.iter().filter_map(Member::peak_rss_bytes).sum()),
            peak_device_bytes: self.unit.peak_bytes(&reading),
        });
    }

    pub fn finish(self) -> Seen {
        self.seen.into_inner().expect("no holder panics")
    }
}
