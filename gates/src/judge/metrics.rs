//! The definitions of every figure that is read from a timed job. No IO.

use std::collections::BTreeMap;

use proofmark_protocol::{Completion, Step};
use serde::{Deserialize, Serialize};

use super::statistics::{median, percentile};
use crate::evidence::timeline::{Event, RequestTimes, Timeline};
use crate::plan::Metric;

/// Of one run, or the medians of several.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rates {
    /// Output tokens over the time from dispatch to the last end.
    pub aggregate_tok_s: f64,
    /// Output tokens over the time from the earliest first token to the last end.
    pub output_window_tok_s: f64,
    /// The median over requests, of their tokens after the first over the time that those took.
    pub decode_tok_s: f64,
    /// From dispatch to the earliest first token.
    pub first_token_ms: f64,
}

impl Rates {
    pub fn of(completions: &[Completion], times: &[RequestTimes]) -> Self {
        let counts = completions.iter().map(|completion| completion.output_ids.len() as f64);
        let decoding = counts.clone().zip(times).filter(|(count, _)| *count > 1.0);
        let decode = decoding.map(|(count, times)| (count - 1.0) / (times.end - times.tokens[0]));
        let last_end = times.iter().map(|times| times.end).fold(0.0, f64::max);
        let first = times.iter().map(|times| times.tokens[0]).fold(f64::INFINITY, f64::min);
        let tokens: f64 = counts.sum();
        Self {
            aggregate_tok_s: tokens / last_end,
            output_window_tok_s: tokens / (last_end - first),
            decode_tok_s: median(&Vec::from_iter(decode)),
            first_token_ms: 1e3 * first,
        }
    }

    pub fn medians(runs: &[Self]) -> Self {
        let of = |figure: fn(&Self) -> f64| median(&Vec::from_iter(runs.iter().map(figure)));
        Self {
            aggregate_tok_s: of(|run| run.aggregate_tok_s),
            output_window_tok_s: of(|run| run.output_window_tok_s),
            decode_tok_s: of(|run| run.decode_tok_s),
            first_token_ms: of(|run| run.first_token_ms),
        }
    }
}

impl Metric {
    pub fn name(self) -> &'static str {
        match self {
            Self::Aggregate => "aggregate tok/s",
            Self::OutputWindow => "output-window tok/s",
            Self::RequestDecode => "request decode tok/s",
        }
    }

    /// The one place where rates are divided, so both are always of one kind.
    pub fn ratio(self, over: &Rates, under: &Rates) -> f64 {
        let rate = |rates: &Rates| match self {
            Self::Aggregate => rates.aggregate_tok_s,
            Self::OutputWindow => rates.output_window_tok_s,
            Self::RequestDecode => rates.decode_tok_s,
        };
        rate(over) / rate(under)
    }
}

/// The median, p90 and p99, in milliseconds.
pub type Spread = [f64; 3];

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Latency {
    pub first_token_ms: Option<Spread>,
    /// Absent for an engine that does not stream.
    pub between_tokens_ms: Option<Spread>,
    pub end_to_end_ms: Option<Spread>,
}

impl Latency {
    pub fn of<'a>(requests: impl Iterator<Item = &'a RequestTimes> + Clone) -> Self {
        let spread = |seconds: Vec<f64>| {
            let all = || [median(&seconds), percentile(&seconds, 90), percentile(&seconds, 99)];
            (!seconds.is_empty()).then(|| all().map(|seconds| 1e3 * seconds))
        };
        let gaps = requests.clone().flat_map(|r| r.tokens.windows(2).map(|two| two[1] - two[0]));
        Self {
            first_token_ms: spread(requests.clone().map(|r| r.tokens[0] - r.dispatch).collect()),
            between_tokens_ms: spread(gaps.collect()),
            end_to_end_ms: spread(requests.map(|r| r.end - r.dispatch).collect()),
        }
    }
}

/// The most prompt and output tokens that live requests held at once. The replies are checked.
pub fn peak_kv_tokens(completions: &[Completion], timeline: &Timeline, streams: bool) -> usize {
    let mut held = 0;
    let mut peak = 0;
    for (_, event, index) in timeline.events() {
        let Completion { prompt_ids, output_ids, .. } = &completions[index];
        match event {
            Event::First => held += prompt_ids.len() + if streams { 1 } else { output_ids.len() },
            Event::Token => held += usize::from(streams),
            Event::End => held -= prompt_ids.len() + output_ids.len(),
        }
        peak = peak.max(held);
    }
    peak
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Witness {
    /// Lengths are in decode steps.
    EngineSteps,
    /// Lengths are in seconds, and a request is live from its first token to its end.
    ClientOverlap,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Stretch {
    pub length: f64,
    pub live: usize,
    pub padded: Option<usize>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Occupancy {
    pub witness: Witness,
    /// The total length at each number of live sequences.
    pub histogram: BTreeMap<usize, f64>,
    /// The length below the peak: before it was last left, and after.
    pub refill: f64,
    pub tail: f64,
    pub series: Vec<Stretch>,
}

impl Occupancy {
    pub fn of(steps: &[Step], timeline: &Timeline) -> Self {
        let (witness, series): (_, Vec<Stretch>) = if steps.is_empty() {
            let stretch = |two: &[(f64, usize)]| Stretch {
                length: two[1].0 - two[0].0,
                live: two[0].1,
                padded: None,
            };
            (Witness::ClientOverlap, timeline.overlap().windows(2).map(stretch).collect())
        } else {
            let stretch = |alike: &[Step]| Stretch {
                length: alike.len() as f64,
                live: alike[0].live,
                padded: Some(alike[0].padded),
            };
            (Witness::EngineSteps, steps.chunk_by(|a, b| a == b).map(stretch).collect())
        };
        let mut histogram = BTreeMap::new();
        series.iter().for_each(|part| *histogram.entry(part.live).or_default() += part.length);
        let peak = histogram.keys().last().copied();
        let last = series.iter().rposition(|part| Some(part.live) == peak).unwrap_or(0);
        let below = |parts: &[Stretch]| {
            parts.iter().filter(|part| Some(part.live) != peak).fold(0.0, |sum, p| sum + p.length)
        };
        let refill = below(&series[..last]);
        let tail = below(&series[last..]);
        Self { witness, histogram, refill, tail, series }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::evidence::timeline::tests::timeline;

    /// Three requests at concurrency 2, with prompts of 10 tokens and outputs of 3, 2 and 2.
    fn job() -> (Vec<Completion>, Timeline) {
        let completion = |count| Completion {
            prompt_ids: vec![0; 10],
            output_ids: vec![0; count],
            ..Completion::default()
        };
        ([3, 2, 2].map(completion).into(), timeline("f0,1 t0,1 e1 f2 t0,2 e0 e2"))
    }

    #[test]
    fn figures_follow_their_definitions() {
        let (completions, timeline) = job();
        let times = timeline.requests(3, 2).unwrap();
        let rates = Rates::of(&completions, &times);
        assert_eq!((rates.aggregate_tok_s, rates.output_window_tok_s), (1.0, 7.0 / 6.0));
        assert_eq!((rates.decode_tok_s, rates.first_token_ms), (0.4, 1000.0));
        let expected = Latency {
            first_token_ms: Some([1000.0; 3]),
            between_tokens_ms: Some([1000.0, 3000.0, 3000.0]),
            end_to_end_ms: Some([4000.0, 6000.0, 6000.0]),
        };
        assert_eq!(Latency::of(times.iter()), expected);
        assert_eq!(peak_kv_tokens(&completions, &timeline, true), 25);
    }

    #[test]
    fn a_request_of_one_token_has_no_decode_rate_and_no_gaps() {
        let completion = |count| Completion { output_ids: vec![0; count], ..Completion::default() };
        let times = |first: f64, end| RequestTimes { dispatch: 0.25, tokens: vec![first], end };
        let times = [times(0.5, 1.0), times(2.0, 4.5)];
        let rates = Rates::of(&[completion(1), completion(11)], &times);
        assert_eq!((rates.aggregate_tok_s, rates.output_window_tok_s), (12.0 / 4.5, 3.0));
        assert_eq!((rates.decode_tok_s, rates.first_token_ms), (4.0, 500.0));
        let expected = Latency {
            first_token_ms: Some([1000.0, 1750.0, 1750.0]),
            between_tokens_ms: None,
            end_to_end_ms: Some([2500.0, 4250.0, 4250.0]),
        };
        assert_eq!(Latency::of(times.iter()), expected);
    }

    #[test]
    fn an_engine_that_does_not_stream_holds_whole_outputs_from_their_first_tokens() {
        assert_eq!(peak_kv_tokens(&job().0, &timeline("f0,1 e1 f2 e0 e2"), false), 25);
        assert_eq!(peak_kv_tokens(&job().0, &timeline("f1 e1 f2 e2 f0 e0"), false), 13);
    }

    #[test]
    fn a_client_sees_stretches_of_seconds_and_an_engine_stretches_of_like_steps() {
        let stretches = |seen: Occupancy| {
            Vec::from_iter(seen.series.iter().map(|it| (it.length, it.live, it.padded)))
        };
        let seen = Occupancy::of(&[], &timeline("f0 t0 f1 t0 t0 e0 e1"));
        assert_eq!(stretches(seen), [(2.0, 1, None), (3.0, 2, None), (1.0, 1, None)]);
        let steps = [3, 3, 1].map(|live| Step { live, padded: 4, state: None });
        assert_eq!(
            stretches(Occupancy::of(&steps, &job().1)),
            [(2.0, 3, Some(4)), (1.0, 1, Some(4))]
        );
    }

    #[test]
    fn a_ratio_is_of_like_rates() {
        let rates = |a, b, c| Rates {
            aggregate_tok_s: a,
            output_window_tok_s: b,
            decode_tok_s: c,
            first_token_ms: 0.0,
        };
        let metrics = [Metric::Aggregate, Metric::OutputWindow, Metric::RequestDecode];
        let over = rates(2.0, 30.0, 400.0);
        let under = rates(1.0, 10.0, 100.0);
        assert_eq!(metrics.map(|metric| metric.ratio(&over, &under)), [2.0, 3.0, 4.0]);
        let names = ["aggregate tok/s", "output-window tok/s", "request decode tok/s"];
        assert_eq!(metrics.map(Metric::name), names);
        assert_eq!(Rates::medians(&[over, under]), rates(1.5, 20.0, 250.0));
    }

    #[test]
    fn occupancy_keeps_refill_tail_and_its_witness_apart() {
        let steps = [4, 4, 3, 4, 2, 2, 1].map(|live| Step { live, padded: 4, state: None });
        let seen = Occupancy::of(&steps, &job().1);
        assert_eq!((seen.witness, seen.refill, seen.tail), (Witness::EngineSteps, 1.0, 3.0));
        assert_eq!(seen.histogram, [(1, 1.0), (2, 2.0), (3, 1.0), (4, 3.0)].into());
        let seen = Occupancy::of(&[], &job().1);
        assert_eq!((seen.witness, seen.refill, seen.tail), (Witness::ClientOverlap, 1.0, 1.0));
    }
}
