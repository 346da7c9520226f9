//! Finds the parts of a model whose error stands above the oracle's own noise.
//!
//! The oracle's part was given the engine's own input, so no error passes from one part to the next.
//! A row's ratio is the engine's error over the oracle's noise there. A part is at fault if the
//! median ratio of some group of its rows is over the limit for a group of that size.

#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::fmt;

use proofmark_oracles::RowDistances;
use proofmark_protocol::{Phase, Settings};
use serde::Serialize;

use crate::evidence::layers::{Layers, Span};

/// The limit for a great many rows. Other runs of the oracle itself reach 1.4.
pub const LIMIT: f64 = 2.0;
/// What one row may add to that limit, and n rows over the root of n. The oracle's own reach 3.5.
const SCATTER: f64 = 4.0;
/// Each window of rows is this many times as long as the last.
const WINDOW_GROWTH: usize = 4;
/// A part can show that an engine computes in F32 only if the two noises lie this far apart.
const TELLING_GAP: f64 = 128.0;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Precision {
    F32,
    Bf16,
}

/// A step of the model, in the order in which a row goes through them.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Place {
    /// Only a mixer and an MLP have one.
    pub layer: Option<usize>,
    pub part: Part,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Part {
    Embed,
    Mixer,
    Mlp,
    /// The last norm, and the product that gives the logits.
    Head,
    /// The token and the log-probability that are taken from the logits.
    Choice,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Row {
    pub request: usize,
    /// From the first token of the prompt.
    pub position: usize,
    pub phase: Option<Phase>,
}

/// How one place stands. A ratio is infinite where a value is not finite.
#[derive(Clone, Debug, Serialize)]
pub struct Standing {
    #[serde(flatten)]
    pub place: Place,
    pub median_ratio: f64,
    pub worst_ratio: f64,
    pub excess: Option<Excess>,
}

/// The rows of a place that are over the limit.
#[derive(Clone, Debug, Serialize)]
pub struct Excess {
    pub first: Row,
    /// This is empty for a taps file.
    pub phases: BTreeSet<Phase>,
    /// The group that is furthest over its limit has this many rows, this median and this limit.
    pub rows: usize,
    pub ratio: f64,
    pub limit: f64,
}

#[derive(Clone, Debug, Serialize)]
pub struct Comparison {
    /// Whose noise the errors were set beside.
    pub precision: Precision,
    pub rows: usize,
    pub places: Vec<Standing>,
}

impl Precision {
    /// Returns the one that an engine's handshake states.
    pub fn of(settings: &Settings) -> Option<Self> {
        Self::named(settings.get("precision")?)
    }

    pub fn named(name: &str) -> Option<Self> {
        match name {
            "f32" => Some(Self::F32),
            "bf16" => Some(Self::Bf16),
            _ => None,
        }
    }

    /// An engine that rounds its operands cannot have even one part as exact as F32.
    fn shown_by(layers: &Layers) -> Self {
        let is_exact = |rows: &RowDistances| {
            median(ratios(&rows.error.0, &rows.f32.0)) <= LIMIT
                && median(ratios(&rows.f32.0, &rows.bf16.0)) <= 1.0 / TELLING_GAP
        };
        let distances = &layers.distances;
        let mut parts = distances.places.iter().skip(1).take(2 * distances.layers);
        if parts.any(is_exact) { Self::F32 } else { Self::Bf16 }
    }
}

impl Place {
    pub const CHOICE: Self = Self { layer: None, part: Part::Choice };

    /// Places are counted as taps are, and the head follows the last.
    pub fn at(index: usize, layers: usize) -> Self {
        match index {
            0 => Self { layer: None, part: Part::Embed },
            _ if index > 2 * layers => Self { layer: None, part: Part::Head },
            _ if index % 2 == 1 => Self { layer: Some(index / 2), part: Part::Mixer },
            _ => Self { layer: Some(index / 2 - 1), part: Part::Mlp },
        }
    }
}

impl Row {
    pub fn of(span: &Span, position: usize) -> Self {
        let phase = |prompt| if position < prompt { Phase::Prefill } else { Phase::Decode };
        Self { request: span.request, position, phase: span.prompt_length.map(phase) }
    }
}

impl Comparison {
    /// Without a `precision`, it is the one that the errors show. The error says how the
    /// measurement is incomplete.
    pub fn of(layers: &Layers, precision: Option<Precision>) -> Result<Self, String> {
        let distances = &layers.distances;
        let rows: usize = layers.spans.iter().map(|span| span.rows).sum();
        if rows == 0 || !layers.spans.iter().map(|span| &span.rows).eq(&distances.lengths) {
            return Err("the oracle measured other rows than were tapped".into());
        }
        let precision = precision.unwrap_or_else(|| Precision::shown_by(layers));
        let mut places = Vec::new();
        for (index, measured) in distances.places.iter().enumerate() {
            let place = Place::at(index, distances.layers);
            let rows = rows_at(place, &layers.spans);
            let noise = if precision == Precision::F32 { &measured.f32 } else { &measured.bf16 };
            if rows.is_empty() || [measured.error.0.len(), noise.0.len()] != [rows.len(); 2] {
                return Err(format!("{place} lacks some rows"));
            }
            places.push(standing(place, &rows, &ratios(&measured.error.0, &noise.0)));
        }
        let has_head = layers.spans.iter().any(|span| span.outputs() > 0);
        let comparison = Self { precision, rows, places };
        let is_whole = comparison.places.len() == 1 + 2 * distances.layers + usize::from(has_head);
        if !is_whole && comparison.first_fault().is_none() {
            return Err("some parts were not measured".into());
        }
        Ok(comparison)
    }

    pub fn first_fault(&self) -> Option<(Place, &Excess)> {
        self.places.iter().find_map(|it| Some((it.place, it.excess.as_ref()?)))
    }
}

fn rows_at(place: Place, spans: &[Span]) -> Vec<Row> {
    let mut rows = Vec::new();
    for span in spans {
        let first =
            if place.part == Part::Head { span.rows.saturating_sub(span.outputs()) } else { 0 };
        rows.extend((first..span.rows).map(|position| Row::of(span, position)));
    }
    rows
}

/// A row's noise may be small by chance, so none counts as less than the median row's.
fn ratios(errors: &[f32], noises: &[f32]) -> Vec<f64> {
    let typical = median(noises.iter().map(|noise| f64::from(*noise)).collect());
    let ratio = |(error, noise): (&f32, &f32)| match error {
        _ if !error.is_finite() || !noise.is_finite() => f64::INFINITY,
        0.0 => 0.0,
        _ => f64::from(*error) / typical.max(f64::from(*noise)),
    };
    errors.iter().zip(noises).map(ratio).collect()
}

/// Of an even number it is the lower of the middle two, and of none it is NaN.
fn median(mut values: Vec<f64>) -> f64 {
    let Some(last) = values.len().checked_sub(1) else { return f64::NAN };
    *values.select_nth_unstable_by(last / 2, f64::total_cmp).1
}

/// Returns, as indices of `rows`, all of each phase, and windows of each request's rows in a phase.
/// So a fault shows whether it is faint and everywhere, or strong and in a single row.
fn groups(rows: &[Row]) -> Vec<Vec<usize>> {
    let indices = Vec::from_iter(0..rows.len());
    let mut groups = Vec::new();
    for phase in BTreeSet::from_iter(rows.iter().map(|row| row.phase)) {
        groups.push(indices.iter().copied().filter(|at| rows[*at].phase == phase).collect());
    }
    let kind = |at: &usize| (rows[*at].request, rows[*at].phase);
    for stretch in indices.chunk_by(|a, b| kind(a) == kind(b)) {
        let longer = |length: &usize| (*length < stretch.len()).then_some(length * WINDOW_GROWTH);
        for length in std::iter::successors(Some(1), longer) {
            groups.extend(stretch.chunks(length).map(<[usize]>::to_vec));
        }
    }
    groups
}

fn standing(place: Place, rows: &[Row], ratios: &[f64]) -> Standing {
    let mut blamed = BTreeSet::new();
    let mut furthest: Option<(usize, f64, f64)> = None;
    for group in groups(rows) {
        let ratio = median(group.iter().map(|at| ratios[*at]).collect());
        let limit = LIMIT + SCATTER / (group.len() as f64).sqrt();
        if ratio > limit {
            blamed.extend(group.iter().copied().filter(|at| ratios[*at] > limit));
            if furthest.is_none_or(|(_, most, its_limit)| ratio / limit > most / its_limit) {
                furthest = Some((group.len(), ratio, limit));
            }
        }
    }
    let excess = furthest.zip(blamed.first()).map(|((count, ratio, limit), first)| Excess {
        first: rows[*first],
        phases: blamed.iter().filter_map(|at| rows[*at].phase).collect(),
        rows: count,
        ratio,
        limit,
    });
    let worst_ratio = ratios.iter().copied().fold(0.0, f64::max);
    Standing { place, median_ratio: median(ratios.to_vec()), worst_ratio, excess }
}

impl fmt::Display for Precision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_uppercase())
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let part = match self.part {
            Part::Embed => "the embedding",
            Part::Mixer => "the mixer",
            Part::Mlp => "the MLP",
            Part::Head => "the head",
            Part::Choice => "the choice of a token",
        };
        match self.layer {
            Some(layer) => write!(f, "{part} of layer {layer}"),
            None => f.write_str(part),
        }
    }
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { request, position, phase } = self;
        match phase {
            Some(Phase::Prefill) => write!(f, "prompt row {position} of request {request}"),
            Some(Phase::Decode) => write!(f, "decode row {position} of request {request}"),
            None => write!(f, "row {position}"),
        }
    }
}

impl fmt::Display for Excess {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { first, phases, rows, ratio, limit } = self;
        let group =
            if *rows == 1 { "one row".into() } else { format!("the median of {rows} rows") };
        if ratio.is_finite() {
            write!(f, "its error is {ratio:.1} times the oracle's own in {group}")?;
            write!(f, ", and the limit is {limit:.1}")?;
        } else {
            f.write_str("its output is not finite")?;
        }
        let phases = match Vec::from_iter(phases)[..] {
            [] => "",
            [Phase::Prefill] => " in prefill alone,",
            [Phase::Decode] => " in decode alone,",
            _ => " in prefill and in decode,",
        };
        write!(f, "; it goes wrong{phases} first at {first}")
    }
}
