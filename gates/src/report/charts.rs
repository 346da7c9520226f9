//! Inline SVG charts.

use maud::{Markup, html};

use crate::evidence::acceptance::Leg;
use crate::evidence::device::Sample;
use crate::judge::acceptance::figures::{Comparison, Figures};
use crate::judge::errors::Errors;
use crate::judge::layers::{self, Part};
use crate::judge::metrics::Witness;
use crate::plan::TrialId;

const WIDTH: f64 = 440.0;
const HEIGHT: f64 = 130.0;
const MARGIN: f64 = 44.0;
/// Of ten. An F32 log-probability shows no smaller error.
const LEAST_POWER: f64 = -8.0;

/// Maps values to pixels, to a tenth.
#[derive(Clone, Copy)]
struct Scale {
    values: [f64; 2],
    pixels: [f64; 2],
}

impl Scale {
    fn across(low: f64, high: f64) -> Self {
        Self { values: [low, high], pixels: [MARGIN, WIDTH - MARGIN] }
    }

    fn up_to(high: f64) -> Self {
        Self { values: [0.0, high], pixels: [HEIGHT - 22.0, 10.0] }
    }

    fn at(self, value: f64) -> f64 {
        let Self { values: [low, high], pixels: [start, end] } = self;
        (10.0 * (start + (value - low) / (high - low).max(1e-9) * (end - start))).round() / 10.0
    }
}

fn chart(caption: &str, height: f64, content: Markup) -> Markup {
    html! {
        figure {
            figcaption { (caption) }
            svg role="img" aria-label=(caption) viewBox={ "0 0 " (WIDTH) " " (height) } { (content) }
        }
    }
}

fn line(class: &str, [x, y]: [Scale; 2], points: impl Iterator<Item = (f64, f64)>) -> Markup {
    let points = points.map(|(across, up)| format!("{},{} ", x.at(across), y.at(up)));
    html! { polyline class=(class) points=(String::from_iter(points)) {} }
}

fn axes([x, y]: [Scale; 2], unit: &str) -> Markup {
    let [left, right] = x.pixels;
    let [bottom, top] = y.pixels;
    html! {
        path.axis d={ "M" (left) " " (top) "V" (bottom) "H" (right) } {}
        text.end x=(left - 4.0) y=(top + 4.0) { (format!("{:.0}", y.values[1])) }
        text.end x=(left - 4.0) y=(bottom) { "0" }
        text.end x=(right) y=(bottom + 14.0) { (format!("{:.1}", x.values[1]).trim_end_matches(".0")) " " (unit) }
    }
}

/// Each round's ratio, their median and interval, and the obligation.
pub fn paired(comparison: &Comparison) -> Markup {
    let Comparison { against, level, metric, at_least, ratios, interval, .. } = comparison;
    let (low, high) =
        ratios.iter().fold((*at_least, *at_least), |(low, high), r| (r.min(low), r.max(high)));
    let x = Scale::across(low - 0.01, high + 0.01);
    let caption = format!("{level}: {} over `{against}`", metric.name());
    let content = html! {
        path.axis d={ "M" (MARGIN) " 44H" (WIDTH - MARGIN) } {}
        rect.window x=(x.at(interval.low)) width=(x.at(interval.high) - x.at(interval.low)) y="22" height="22" {}
        @for ratio in ratios { circle cx=(x.at(*ratio)) cy="33" r="3" {} }
        path.first d={ "M" (x.at(interval.median)) " 20V46" } {}
        path.second d={ "M" (x.at(*at_least)) " 20V50" } {}
        text.middle x=(x.at(*at_least)) y="62" { "at least " (at_least) }
        text.middle x=(x.at(interval.median).clamp(120.0, WIDTH - 120.0)) y="14" {
            (format!("{:.3}, {:.0}% interval {:.3} to {:.3}", interval.median, 100.0 * interval.confidence, interval.low, interval.high))
        }
    };
    chart(&caption, 68.0, content)
}

/// One value of a series under a bound.
struct Point {
    value: f64,
    is_beyond: bool,
}

/// Plots the points in a row, on a logarithmic scale. `labels` are for the left, middle and right.
fn under_bound(caption: &str, series: &[Point], bound: f64, labels: [String; 3]) -> Option<Markup> {
    // Zero and infinity have no logarithm, so they lie on the edges.
    let values = series.iter().map(|point| point.value).chain([bound]);
    let powers = values.map(f64::log10).filter(|power| power.is_finite());
    let low = (powers.clone().reduce(f64::min)? - 0.1).floor().max(LEAST_POWER);
    let high = powers.reduce(f64::max)?.floor().max(low) + 1.0;
    let x = Scale::across(0.0, series.len().checked_sub(1)? as f64);
    let y = Scale { values: [low, high], ..Scale::up_to(0.0) };
    let power = |value: f64| value.log10().clamp(low, high);
    let points = series.iter().enumerate().map(|(at, point)| (at as f64, power(point.value)));
    let [left, right] = x.pixels;
    let [bottom, top] = y.pixels;
    let level = y.at(power(bound));
    let content = html! {
        path.axis d={ "M" (left) " " (top) "V" (bottom) "H" (right) } {}
        @for tick in (low as i32..=high as i32).step_by(1 + (high - low) as usize / 7) {
            text.end x=(left - 6.0) y=(y.at(tick.into()) + 4.0) {
                @if (-2..3).contains(&tick) { (10f32.powi(tick)) } @else { "1e" (tick) }
            }
        }
        text x=(left) y=(bottom + 16.0) { (labels[0]) }
        text.middle x=(WIDTH / 2.0) y=(bottom + 16.0) { (labels[1]) }
        text.end x=(right) y=(bottom + 16.0) { (labels[2]) }
        path.second d={ "M" (left) " " (level) "H" (right) } {}
        text x=(right + 4.0) y=(level) { "bound" }
        text x=(right + 4.0) y=(level + 12.0) { (format!("{bound:.3}").trim_end_matches(".000")) }
        (line("first", [x, y], points.clone()))
        @for ((across, up), point) in points.zip(series) {
            @if point.is_beyond || across == 0.0 {
                circle.beyond[point.is_beyond] cx=(x.at(across)) cy=(y.at(up)) r="2.5" {}
            }
        }
    };
    Some(chart(caption, HEIGHT, content))
}

/// The largest error of any request at each position.
pub fn errors(errors: &Errors) -> Option<Markup> {
    let last = errors.requests.iter().map(Vec::len).max()?.checked_sub(1)?;
    let bound = errors.bound.max();
    let point = |position: usize| {
        let found = errors.requests.iter().filter_map(|request| request.get(position));
        let value = found.map(|error| error.max).fold(0.0, f64::max);
        Point { value, is_beyond: value > bound }
    };
    let caption = format!("{}: the largest error against the oracle, in nats", errors.trial);
    let labels = ["0, prefill".into(), "output position".into(), last.to_string()];
    under_bound(&caption, &Vec::from_iter((0..=last).map(point)), bound, labels)
}

/// Each part's median row, or the group of rows for which it is blamed.
pub fn layers(trial: &TrialId, comparison: &layers::Comparison) -> Option<Markup> {
    let point = |standing: &layers::Standing| Point {
        value: standing.excess.as_ref().map_or(standing.median_ratio, |excess| excess.ratio),
        is_beyond: standing.excess.is_some(),
    };
    let name = |standing: &layers::Standing| match standing.place.part {
        Part::Embed => "embedding".into(),
        Part::Head => "head".into(),
        _ => format!("layer {}", standing.place.layer.unwrap_or_default()),
    };
    let places = &comparison.places;
    let mut caption = format!("{trial}: each part's error, as a multiple of the oracle's own");
    caption.extend(comparison.first_fault().map(|(place, _)| format!(". First at fault: {place}")));
    let labels = [name(places.first()?), "each layer's mixer and MLP".into(), name(places.last()?)];
    under_bound(&caption, &Vec::from_iter(places.iter().map(point)), layers::LIMIT, labels)
}

pub fn occupancy(figures: &Figures) -> Markup {
    let series = &figures.occupancy.series;
    let widest =
        series.iter().map(|part| part.live.max(part.padded.unwrap_or(0))).max().unwrap_or(1);
    let scales = [
        Scale::across(0.0, series.iter().map(|part| part.length).sum()),
        Scale::up_to(widest as f64),
    ];
    let stairs = |height: fn(&crate::judge::metrics::Stretch) -> Option<usize>| {
        let corners = series.iter().scan(0.0, move |end, part| {
            let start = std::mem::replace(end, *end + part.length);
            let height = height(part)? as f64;
            Some([(start, height), (*end, height)])
        });
        corners.flatten()
    };
    let (what, unit) = match figures.occupancy.witness {
        Witness::EngineSteps => ("live rows, and padded ones dashed", "decode steps"),
        Witness::ClientOverlap => ("client-side overlap", "s"),
    };
    let content = html! {
        (axes(scales, unit))
        (line("second", scales, stairs(|part| part.padded)))
        (line("first", scales, stairs(|part| Some(part.live))))
    };
    chart(&format!("{} {}: {what}", figures.level, figures.arm), HEIGHT, content)
}

/// Nothing for a leg without clock readings.
pub fn clocks(leg: &Leg) -> Option<Markup> {
    let start = leg.samples.first()?.timestamp;
    let end = leg.samples.last()?.timestamp;
    let series = |field: fn(&Sample) -> Option<f64>| {
        leg.samples
            .iter()
            .filter_map(move |sample| Some((sample.timestamp - start, field(sample)?)))
    };
    let fastest = series(|sample| sample.sclk_mhz).map(|(_, mhz)| mhz).reduce(f64::max)?;
    let x = Scale::across(0.0, end - start);
    let y = Scale::up_to(fastest);
    let content = html! {
        @for level in &leg.levels {
            @let (from, to) = (x.at(level.window.0 - start), x.at(level.window.1 - start));
            rect.window x=(from) width=(to - from) y=(y.pixels[1]) height=(y.pixels[0] - y.pixels[1]) {}
            text.middle x=((from + to) / 2.0) y=(y.pixels[0] - 6.0) { "c" (level.concurrency) }
        }
        (axes([x, y], "s"))
        text x=(x.pixels[1] + 4.0) y=(y.pixels[1] + 4.0) { "100%" }
        (line("first", [x, y], series(|sample| sample.sclk_mhz)))
        (line("second", [x, Scale::up_to(100.0)], series(|sample| sample.busy_percent)))
    };
    let round = leg.turn.round.map_or("Profiled".into(), |round| format!("Round {}", round + 1));
    Some(chart(&format!("{round}, {}: MHz, and busy dashed", &leg.turn.arm.name), HEIGHT, content))
}
