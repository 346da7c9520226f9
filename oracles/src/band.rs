//! How far a run lies from the FP32 oracle, and how far the oracle's own BF16 runs allow.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use proofmark_protocol::{Digest, input};
use serde::{Deserialize, Serialize};

use crate::pin::{Pin, Rerun, TOP, Truth};

const MARGIN: f64 = 1.5;
const CALIBRATION_RUNS: [&str; 2] = ["bf16-sdpa", "bf16-eager"];
/// Only a model with experts has this run, whose routers break their near-ties the other way. A broken
/// tie is rare and large, so two runs may have none. This one counts towards the tail alone.
const NEAR_TIES_RUN: &str = "bf16-near-ties";
const HELD_OUT_RUN: &str = "held-out";
const CONTROL_RUNS: [&str; 2] = ["control-position", "control-slot"];
const FORMAT: u32 = 1;

/// Statistics of |Δ log-probability|, in nats.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Deviation {
    pub mean: f64,
    pub p99: f64,
    pub max: f64,
    /// How far below the oracle's top token the run's own choice lies, at worst. Infinite for a
    /// choice that is not among the pinned tokens.
    pub gap: f64,
    /// The flat position of the maximum.
    pub worst_position: usize,
}

/// The pinned log-probabilities that an engine can show.
#[derive(Clone, Debug, PartialEq)]
pub struct View {
    /// Only those of this many likeliest tokens at each position.
    pub ranks: usize,
    /// And none of these tokens.
    pub hidden: BTreeSet<u32>,
}

impl View {
    pub const WHOLE: Self = Self { ranks: TOP, hidden: BTreeSet::new() };

    /// Takes a place in a pin's flat arrays, and the token there.
    pub fn shows(&self, index: usize, id: u32) -> bool {
        index % TOP < self.ranks && !self.hidden.contains(&id)
    }
}

fn distance((a, b): (&f32, &f32)) -> f64 {
    let distance = (f64::from(*a) - f64::from(*b)).abs();
    if distance.is_nan() { f64::INFINITY } else { distance }
}

fn gap((ids, logprobs): (&[u32], &[f32]), choice: u32) -> f64 {
    let rank = ids.iter().position(|id| *id == choice);
    rank.map_or(f64::INFINITY, |rank| distance((&logprobs[0], &logprobs[rank])))
}

impl Truth {
    /// [`Deviation::gap`], of one choice.
    pub fn gap(&self, request: usize, position: usize, choice: u32) -> f64 {
        gap(self.top(request, position..position + 1), choice)
    }

    /// `None` unless the run covers exactly the pinned positions. NaN counts as infinitely far.
    pub fn deviation(&self, run: &Rerun) -> Option<Deviation> {
        self.deviation_for(run, &View::WHOLE)
    }

    /// [`Self::deviation`], of only the log-probabilities that a view shows.
    pub fn deviation_for(&self, run: &Rerun, view: &View) -> Option<Deviation> {
        let truth = &self.top_logprobs.0;
        let count = self.top_ids.len();
        let complete = [run.logprobs.0.len(), run.choices.len() * TOP, truth.len()] == [count; 3];
        let mut distances: Vec<(f64, usize)> =
            truth.iter().zip(&run.logprobs.0).map(distance).zip(0..count).collect();
        distances.retain(|(_, index)| view.shows(*index, self.top_ids[*index]));
        let count = distances.len();
        if count == 0 || !complete {
            return None;
        }
        distances.sort_by(|a, b| a.0.total_cmp(&b.0));
        let tops = self.top_ids.chunks(TOP).zip(truth.chunks(TOP));
        let gaps = tops.zip(&run.choices).map(|(top, choice)| gap(top, *choice));
        Some(Deviation {
            mean: distances.iter().map(|(distance, _)| distance).sum::<f64>() / count as f64,
            p99: distances[(count * 99).div_ceil(100) - 1].0,
            max: distances[count - 1].0,
            gap: gaps.fold(0.0, f64::max),
            worst_position: distances[count - 1].1 / TOP,
        })
    }
}

impl fmt::Display for Deviation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { mean, p99, max, gap, .. } = self;
        write!(f, "mean {mean:.3}, p99 {p99:.3}, max {max:.3}, gap {gap:.3}")
    }
}

/// The gap shares the bound of the maximum.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Band {
    mean: f64,
    p99: f64,
    max: f64,
}

impl Band {
    pub fn mean(&self) -> f64 {
        self.mean
    }

    pub fn p99(&self) -> f64 {
        self.p99
    }

    pub fn max(&self) -> f64 {
        self.max
    }

    pub fn admits(&self, deviation: &Deviation) -> bool {
        deviation.mean <= self.mean
            && deviation.p99 <= self.p99
            && deviation.max <= self.max
            && self.admits_gap(deviation.gap)
    }

    pub fn admits_gap(&self, gap: f64) -> bool {
        gap <= self.max
    }
}

impl fmt::Display for Band {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "mean {:.3}, p99 {:.3}, max {:.3}", self.mean, self.p99, self.max)
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Calibration {
    pub band: Band,
    pub runs: BTreeMap<&'static str, Deviation>,
    /// Why the band cannot be trusted. Empty if it can.
    pub objections: Vec<String>,
}

impl Pin {
    pub fn calibrate(&self) -> Result<Calibration> {
        self.calibrate_for(&View::WHOLE)
    }

    /// The likeliest tokens have the smallest errors, so a narrower view has a band of its own.
    pub fn calibrate_for(&self, view: &View) -> Result<Calibration> {
        let mut runs = BTreeMap::new();
        for name in CALIBRATION_RUNS.into_iter().chain([HELD_OUT_RUN]).chain(CONTROL_RUNS) {
            let deviation =
                self.reruns.get(name).and_then(|run| self.truth.deviation_for(run, view));
            runs.insert(
                name,
                deviation.with_context(|| format!("the pin has no whole `{name}` run"))?,
            );
        }
        let usual = CALIBRATION_RUNS.map(|name| runs[name]);
        let near_ties =
            self.reruns.get(NEAR_TIES_RUN).and_then(|run| self.truth.deviation_for(run, view));
        let tail = |statistic: fn(&Deviation) -> f64| {
            MARGIN * usual.iter().chain(&near_ties).map(statistic).fold(0.0, f64::max)
        };
        let mean = MARGIN * usual.iter().map(|run| run.mean).fold(0.0, f64::max);
        let band = Band { mean, p99: tail(|run| run.p99), max: tail(|run| run.max) };
        let mut objections = Vec::new();
        for (name, deviation) in &runs {
            match (CONTROL_RUNS.contains(name), band.admits(deviation)) {
                (false, false) => {
                    objections.push(format!("the oracle's own `{name}` run fails it"))
                }
                (true, true) => objections.push(format!("the corrupted `{name}` run passes it")),
                _ => {}
            }
        }
        runs.extend(near_ties.map(|run| (NEAR_TIES_RUN, run)));
        Ok(Calibration { band, runs, objections })
    }
}

/// A band, accepted for one pin (so one model and workload) and one KV type.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ratified {
    format: u32,
    pin: Digest,
    kv_dtype: String,
    band: Band,
}

impl Ratified {
    pub fn new(pin: &Pin) -> Result<Self> {
        let Calibration { band, objections, .. } = pin.calibrate()?;
        ensure!(objections.is_empty(), "the band is unsound: {}", objections.join("; "));
        Ok(Self {
            format: FORMAT,
            pin: pin.digest.clone(),
            kv_dtype: pin.manifest.kv_dtype().into(),
            band,
        })
    }

    /// Derives the band again, so that an edited file widens nothing.
    pub fn band(&self, pin: &Pin) -> Result<Band> {
        ensure!(*self == Self::new(pin)?, "the ratified band is not the one that its pin gives");
        Ok(self.band)
    }

    /// As the file has it. Only for use beside a check that has derived it again.
    pub fn stated(&self) -> Band {
        self.band
    }

    pub fn path(pin_folder: &Path, pin: &Pin) -> PathBuf {
        pin_folder.join(format!("band-{}.json", pin.manifest.kv_dtype()))
    }

    /// `None` if the pin has not been ratified.
    pub fn load(pin_folder: &Path, pin: &Pin) -> Result<Option<Self>> {
        let path = Self::path(pin_folder, pin);
        let read =
            || anyhow::Ok(serde_json::from_str(&input::text(&path, input::DOCUMENT_BYTES)?)?);
        path.exists().then(read).transpose().with_context(|| path.display().to_string())
    }
}

#[cfg(test)]
mod tests {
    use proofmark_protocol::Floats;

    use super::*;
    use crate::Manifest;
    use crate::pin::Sequence;

    const POSITIONS: usize = 10;

    /// Token `r` has rank `r`, and log-probability `-r`.
    fn truth() -> Truth {
        let ranks = (0..POSITIONS * TOP).map(|index| (index % TOP) as u32);
        let top_logprobs = Floats(ranks.clone().map(|rank| -(rank as f32)).collect());
        Truth { sequences: Vec::new(), top_ids: ranks.collect(), top_logprobs }
    }

    fn shifted(by: f32) -> Rerun {
        let logprobs = Floats(truth().top_logprobs.0.iter().map(|value| value - by).collect());
        Rerun { logprobs, choices: vec![0; POSITIONS] }
    }

    fn pin(held_out: f32, control: f32) -> Pin {
        let digest = Digest::of("");
        let shifts = [
            ("bf16-sdpa", 0.125),
            ("bf16-eager", 0.25),
            ("held-out", held_out),
            ("control-position", control),
            ("control-slot", 4.0),
        ];
        let manifest = Manifest {
            kv_dtype: None,
            format: 1,
            tool: String::new(),
            device: String::new(),
            command: String::new(),
            revision: None,
            model_files: BTreeMap::new(),
            workload: digest.clone(),
            outputs: digest.clone(),
        };
        let reruns = shifts.map(|(name, by)| (name.into(), shifted(by))).into();
        Pin { digest, manifest, truth: truth(), reruns }
    }

    #[test]
    fn the_statistics_of_a_known_run() {
        let mut run = shifted(0.0);
        for (index, by) in [(45, 8.0), (60, 4.0), (61, 2.0)] {
            run.logprobs.0[index] += by;
        }
        run.choices[7] = 3;
        let expected = Deviation { mean: 0.07, p99: 2.0, max: 8.0, gap: 3.0, worst_position: 2 };
        assert_eq!(truth().deviation(&run), Some(expected));
    }

    #[test]
    fn broken_near_ties_widen_the_tail_alone_and_the_controls_must_still_fail() {
        let with_ties = |control| {
            let mut pin = pin(0.25, control);
            pin.reruns.insert(NEAR_TIES_RUN.into(), shifted(1.0));
            pin.calibrate().unwrap()
        };
        assert_eq!(with_ties(0.5).band, Band { mean: 0.375, p99: 1.5, max: 1.5 });
        assert_eq!([0.5, 0.375].map(|control| with_ties(control).objections.len()), [0, 1]);
    }

    #[test]
    fn nan_an_unpinned_choice_and_a_short_run_never_pass() {
        let band = pin(0.25, 1.0).calibrate().unwrap().band;
        let admits = |edit: fn(&mut Rerun)| {
            let mut run = shifted(0.0);
            edit(&mut run);
            truth().deviation(&run).is_some_and(|deviation| band.admits(&deviation))
        };
        assert!(admits(|_| {}));
        assert!(!admits(|run| run.logprobs.0[3] = f32::NAN));
        assert!(!admits(|run| run.choices[3] = 999));
        assert!(!admits(|run| run.choices.truncate(9)));
        assert!(!admits(|run| run.logprobs.0.truncate(199)));
    }

    #[test]
    fn each_statistic_can_fail_the_band_alone() {
        let band = Band { mean: 1.0, p99: 2.0, max: 3.0 };
        let edge = Deviation { mean: 1.0, p99: 2.0, max: 3.0, gap: 3.0, worst_position: 0 };
        assert_eq!([band.mean(), band.p99(), band.max()], [1.0, 2.0, 3.0]);
        assert!(band.admits(&edge));
        assert!(!band.admits(&Deviation { mean: 1.1, ..edge }));
        assert!(!band.admits(&Deviation { p99: 2.1, ..edge }));
        assert!(!band.admits(&Deviation { max: 3.1, ..edge }));
        assert!(!band.admits(&Deviation { gap: 3.1, ..edge }));
    }

    #[test]
    fn the_band_is_half_again_the_worse_calibration_run() {
        let band = pin(0.25, 1.0).calibrate().unwrap().band;
        assert_eq!(band, Band { mean: 0.375, p99: 0.375, max: 0.375 });
    }

    #[test]
    fn an_oracle_that_fails_its_own_gate_is_not_ratified() {
        assert!(Ratified::new(&pin(0.5, 1.0)).unwrap_err().to_string().contains("held-out"));
    }

    #[test]
    fn a_band_that_admits_a_corrupted_run_is_not_ratified() {
        assert!(Ratified::new(&pin(0.25, 0.25)).unwrap_err().to_string().contains("corrupted"));
    }

    #[test]
    fn a_band_widened_by_hand_is_refused() {
        let pin = pin(0.25, 1.0);
        let mut ratified = Ratified::new(&pin).unwrap();
        assert!(ratified.band(&pin).is_ok());
        ratified.band.max *= 2.0;
        assert!(ratified.band(&pin).is_err());
    }

    #[test]
    fn the_gap_of_one_choice_is_read_at_its_own_position() {
        let mut truth = truth();
        let sequence = |length| Sequence { prompt_ids: vec![1], output_ids: vec![0; length] };
        truth.sequences = vec![sequence(3), sequence(7)];
        truth.top_logprobs.0[5 * TOP] = 0.5;
        assert_eq!([truth.gap(1, 2, 4), truth.gap(1, 1, 4), truth.gap(1, 2, 0)], [4.5, 4.0, 0.0]);
        assert_eq!(truth.gap(0, 0, 20), f64::INFINITY);
    }

    #[test]
    fn an_empty_run_and_a_pin_that_lacks_one_give_no_statistics() {
        assert_eq!(Truth::default().deviation(&Rerun::default()), None);
        let mut pin = pin(0.25, 1.0);
        pin.reruns.remove("control-slot");
        assert!(pin.calibrate().unwrap_err().to_string().contains("no whole `control-slot` run"));
    }

    #[test]
    fn statistics_are_shown_to_three_places() {
        let deviation = Deviation { mean: 0.1, p99: 0.2, max: 0.3, gap: 0.4, worst_position: 0 };
        assert_eq!(deviation.to_string(), "mean 0.100, p99 0.200, max 0.300, gap 0.400");
        let band = Band { mean: 0.1, p99: 0.2, max: 0.3 };
        assert_eq!(band.to_string(), "mean 0.100, p99 0.200, max 0.300");
    }

    #[test]
    fn a_band_is_kept_by_its_cache_type_and_holds_for_its_own_pin() {
        let folder = tempfile::tempdir().unwrap();
        let mut pin = pin(0.25, 1.0);
        let ratified = Ratified::new(&pin).unwrap();
        assert_eq!(ratified.stated(), ratified.band(&pin).unwrap());
        assert_eq!(Ratified::load(folder.path(), &pin).unwrap(), None);
        let path = folder.path().join("band-bf16.json");
        std::fs::write(&path, serde_json::to_string(&ratified).unwrap()).unwrap();
        assert_eq!(Ratified::load(folder.path(), &pin).unwrap(), Some(ratified.clone()));
        std::fs::write(&path, "{").unwrap();
        assert!(Ratified::load(folder.path(), &pin).is_err());

        assert!(ratified.band(&Pin { digest: Digest::of("another"), ..pin.clone() }).is_err());
        pin.manifest.kv_dtype = Some("fp8".into());
        assert!(ratified.band(&pin).is_err());
        assert_eq!(Ratified::load(folder.path(), &pin).unwrap(), None);
    }
}
