//! Pinned oracle outputs, the bands that are derived from them, and the PyTorch baseline.
//!
//! A band is a function of a pin alone. Nothing in this crate accepts an engine's output, except
//! [`Truth::deviation`], [`Truth::gap`] and [`LayerOracle`], which only measure it.

mod band;
mod capture;
mod generation;
mod layers;
mod located;
mod names;
mod pin;
mod python;
mod text;
mod text_capture;
mod worker;

pub use band::{Band, Calibration, Deviation, Ratified, View};
pub use capture::{Capture, CaptureJob, Captured};
pub use generation::{Generation, GenerationJob, GenerationPin, PinnedToken};
pub use layers::{Distances, LayerOracle, RecordedSequence, RowDistances, TapsJob, TapsSource};
pub use located::Located;
pub use names::Names;
pub use pin::{Degenerate, Manifest, Pin, Rerun, Sequence, TOP, Truth};
pub use python::{pytorch_baseline, scripts_digest};
pub use text::{TextPin, TextTruth};
pub use text_capture::TextCapture;
pub use worker::Worker;
