//! When a job's replies arrived, by the verifier's clock. No IO.

use std::collections::{BTreeMap, BTreeSet};

use proofmark_protocol::Summary;
use serde::{Deserialize, Serialize};

/// One part in this many of the shortest output is left off each end of every request. A server
/// that answers one request at a time can still send a first token early, or a last one late.
pub const EDGE_PARTS: u32 = 6;
/// The fewest tokens that leave a stretch of time between two edges.
const FEWEST_TOKENS: usize = 4;
/// An adapter whose server does not stream gives this counter, from that server's own timings.
pub const GENERATING_AT_ONCE: &str = "generating_at_once";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Timeline(pub Vec<Arrival>);

/// Microseconds since the arrival before it or since dispatch, what came, and for which requests.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Arrival(pub u64, pub Event, pub Vec<usize>);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Event {
    First,
    Token,
    End,
}

/// In seconds from the job's dispatch.
#[derive(Clone, Debug, Default)]
pub struct RequestTimes {
    /// When a slot came free for it.
    pub dispatch: f64,
    /// Only the first, from an engine that does not stream.
    pub tokens: Vec<f64>,
    pub end: f64,
}

impl Timeline {
    /// Adds what came at this time, in microseconds from dispatch. It goes no earlier than the end
    /// that let its request start, of which `ends_before` must have come.
    pub fn insert(&mut self, time_us: u64, event: Event, request: usize, ends_before: usize) {
        let mut now_us = 0;
        let mut ends = 0;
        let mut place = 0;
        for Arrival(after_us, event, requests) in &self.0 {
            if ends >= ends_before && now_us + after_us > time_us {
                break;
            }
            now_us += after_us;
            ends += if *event == Event::End { requests.len() } else { 0 };
            place += 1;
        }
        let after_us = time_us.saturating_sub(now_us);
        self.0.get_mut(place).into_iter().for_each(|next| next.0 -= after_us);
        self.0.insert(place, Arrival(after_us, event, vec![request]));
    }

    /// Each event of each request, with its time in seconds.
    pub fn events(&self) -> impl Iterator<Item = (f64, Event, usize)> {
        let mut now_us = 0u64;
        self.0.iter().flat_map(move |Arrival(after_us, event, requests)| {
            now_us = now_us.saturating_add(*after_us);
            let now = now_us as f64 / 1e6;
            requests.iter().map(move |request| (now, *event, *request))
        })
    }

    /// Or how the replies were not those of a closed loop that takes requests in order.
    pub fn requests(&self, count: usize, concurrency: usize) -> Result<Vec<RequestTimes>, String> {
        let mut all = vec![RequestTimes::default(); count];
        let mut ended = vec![false; count];
        let mut admitted = concurrency;
        for (now, event, index) in self.events() {
            let times = all.get_mut(index).ok_or(format!("there is no request {index}"))?;
            let in_turn = times.tokens.is_empty() == (event == Event::First) && !ended[index];
            if index >= admitted {
                return Err(format!("request {index} ran out of order, before a slot was free"));
            } else if !in_turn {
                let what = match event {
                    Event::First => "its first token",
                    Event::Token => "a token",
                    Event::End => "its end",
                };
                return Err(format!("request {index} announced {what} out of turn"));
            } else if event == Event::End {
                (times.end, ended[index]) = (now, true);
                all.get_mut(admitted).into_iter().for_each(|next| next.dispatch = now);
                admitted += 1;
            } else {
                times.tokens.push(now);
            }
        }
        match ended.iter().position(|ended| !ended) {
            Some(index) => Err(format!("request {index} never ended")),
            None => Ok(all),
        }
    }

    /// After each first token and each end, how many requests were between the two.
    pub fn overlap(&self) -> Vec<(f64, usize)> {
        let mut live = BTreeSet::new();
        let changes = self.events().filter(|(_, event, _)| *event != Event::Token);
        Vec::from_iter(changes.map(|(now, event, index)| {
            _ = if event == Event::First { live.insert(index) } else { live.remove(&index) };
            (now, live.len())
        }))
    }

    pub fn peak_overlap(&self) -> usize {
        self.overlap().into_iter().map(|(_, live)| live).max().unwrap_or(0)
    }

    /// Returns the most requests that made tokens at the same time. Of an engine that does not
    /// stream, only first tokens and ends are seen, and whatever its adapter reports.
    pub fn concurrency(&self, summary: &Summary) -> usize {
        if self.events().any(|(_, event, _)| event == Event::Token) {
            return self.peak_streaming();
        }
        let reported = summary.counters.get(GENERATING_AT_ONCE).map(|count| *count as usize);
        self.peak_overlap().min(reported.unwrap_or(usize::MAX))
    }

    /// Requests stream together if one reply has a later token of each, or while each is in the
    /// midst of its tokens. When a stream closes plays no part.
    fn peak_streaming(&self) -> usize {
        let mut streams: BTreeMap<usize, Vec<Moment>> = BTreeMap::new();
        let mut widest_reply = 0;
        let mut now = Moment { place: 0, time_us: 0 };
        for Arrival(after_us, event, requests) in &self.0 {
            now.time_us = now.time_us.saturating_add(*after_us);
            if *event != Event::End {
                now.place += 1;
                requests.iter().for_each(|request| streams.entry(*request).or_default().push(now));
            }
            if *event == Event::Token {
                widest_reply = widest_reply.max(BTreeSet::from_iter(requests).len());
            }
        }
        let counts = streams.values().map(Vec::len).filter(|count| *count >= FEWEST_TOKENS);
        let edge = counts.min().unwrap_or(0).div_ceil(EDGE_PARTS as usize);
        let midsts = Vec::from_iter(streams.values().filter_map(|stream| midst(stream, edge)));
        most_at_once(&midsts).max(widest_reply)
    }
}

/// When a token came.
#[derive(Clone, Copy)]
struct Moment {
    /// It counts the replies that had a token.
    place: usize,
    time_us: u64,
}

/// Returns the places of a stream that lie within its edges, and between its first turn and its last.
///
/// A turn is a stretch with no token of another request. The network can hold back any share of a
/// serial server's answer, which then comes in the midst of the next answer. Other tokens may split
/// such a burst into several turns, so whatever comes within one mean gap of the end is left off too.
fn midst(stream: &[Moment], edge: usize) -> Option<(usize, usize)> {
    let mut turns = stream.chunk_by(|it, next| next.place <= it.place + 1).map(<[Moment]>::len);
    let (first_turn, last_turn) = (turns.next()?, turns.next_back()?);
    let last = stream.len() - 1;
    let end_us = stream[last].time_us;
    let mean_gap_us = (end_us - stream[0].time_us) / last as u64;
    let burst = stream.iter().filter(|it| end_us - it.time_us < mean_gap_us).count();
    let edge = if stream.len() < FEWEST_TOKENS { 0 } else { edge };
    let start = edge.max(first_turn);
    let end = last.checked_sub(edge.max(last_turn).max(burst))?;
    (start <= end).then(|| (stream[start].place, stream[end].place))
}

/// Returns the most spans that hold one moment. Each holds its own start and end.
pub fn most_at_once<T: Ord>(spans: &[(T, T)]) -> usize {
    let holding =
        |moment: &T| spans.iter().filter(|(from, to)| (from..=to).contains(&moment)).count();
    spans.iter().map(|(start, _)| holding(start)).max().unwrap_or(0)
}

#[cfg(test)]
pub mod tests {
    use super::*;

    /// Words such as `f0`, `t0,1` and `e1`, a second apart.
    pub fn timeline(words: &str) -> Timeline {
        Timeline(Vec::from_iter(words.split(' ').map(|word| {
            let event = [Event::First, Event::Token, Event::End]["fte".find(&word[..1]).unwrap()];
            Arrival(1_000_000, event, word[1..].split(',').map(|n| n.parse().unwrap()).collect())
        })))
    }

    #[test]
    fn a_late_first_token_goes_where_it_came_but_not_before_its_request_could_start() {
        let inserted = |halves: u64, ends_before| {
            let mut line = timeline("f0 e0 e1");
            line.insert(halves * 500_000, Event::First, 1, ends_before);
            Vec::from_iter(line.events().map(|(time, _, request)| (time, request)))
        };
        assert_eq!(inserted(3, 0), [(1.0, 0), (1.5, 1), (2.0, 0), (3.0, 1)]);
        assert_eq!(inserted(2, 0), [(1.0, 0), (1.0, 1), (2.0, 0), (3.0, 1)]);
        assert_eq!(inserted(3, 1), [(1.0, 0), (2.0, 0), (2.0, 1), (3.0, 1)]);
        assert_eq!(inserted(5, 1), [(1.0, 0), (2.0, 0), (2.5, 1), (3.0, 1)]);
        assert_eq!(inserted(8, 1), [(1.0, 0), (2.0, 0), (3.0, 1), (4.0, 1)]);
    }

    #[test]
    fn a_request_is_dispatched_when_a_slot_comes_free() {
        let line = timeline("f0,1 t0,1 e1 f2 t0,2 e0,2");
        let last = line.requests(3, 2).unwrap().remove(2);
        assert_eq!((last.dispatch, last.tokens, last.end), (3.0, vec![4.0, 5.0], 6.0));
        assert_eq!([line.peak_overlap(), timeline("f0 e0 f1 e1").peak_overlap()], [2, 1]);
    }

    #[test]
    fn requests_are_concurrent_only_while_they_make_tokens_together() {
        let run = |request: usize, tokens: usize| format!("t{request} ").repeat(tokens);
        for (words, concurrency) in [
            ("f0 f1 t0 t1 t0 t1 t0 t1 e0 e1".into(), 2),
            // One at a time, with a late close, an early first token, and a late last one.
            ("f0 t0 t0 t0 f1 t1 t1 e0 t1 e1".into(), 1),
            ("f0 f1 t0 t0 t0 e0 t1 t1 t1 e1".into(), 1),
            ("f0 t0 t0 f1 t1 t1 t0 e0 t1 e1".into(), 1),
            // The network holds back a third of each answer, and sends it in the midst of the next.
            (format!("f0 {0}f1 {1}{0}e0 {1}f2 {2}{1}e1 {2}e2", run(0, 8), run(1, 8), run(2, 8)), 1),
            (
                format!(
                    "f0 f1 {0}{1}f2 {1}{0}e0 {1}{2}{1}e1 {2}e2",
                    run(0, 8),
                    run(1, 8),
                    run(2, 8)
                ),
                1,
            ),
            // The edge is one token of six, and two of seven.
            ("f0 t0 t0 f1 t0 t1 t0 t1 t0 t1 t1 t1 e0 e1".into(), 2),
            ("f0 t0 t0 t0 f1 t0 t1 t0 t1 t0 t1 t1 t1 t1 e0 e1".into(), 1),
            // It is of the shortest output, so a short request overlaps the start of a long one.
            (format!("f0 f1 t1 t0 t1 t0 t1 e1 {}e0", run(0, 60)), 2),
            // An output that is too short for edges sets no other's, and still has to take turns.
            ("f0 f1 t0 t1 t0 t1 t0 t0 e0 e1".into(), 2),
            ("f0 f1 t0 t0 e0 t1 t1 e1".into(), 1),
            (format!("f0 t0 f1 t1 t1 e1 {}e0", run(0, 10)), 1),
            ("f0 f1 t0,1 e0 t1 e1".into(), 2),
            (format!("f0 {}f1 t0,1 e0 {}e1", run(0, 20), run(1, 20)), 2),
            ("f0 t0,0 e0 f1 t1,1 e1".into(), 1),
            ("f0,1 t0 t0 t0 e0 t1 t1 t1 e1".into(), 1),
        ] {
            let words: String = words;
            assert_eq!(timeline(&words).concurrency(&Summary::default()), concurrency, "{words}");
        }
    }

    #[test]
    fn a_tail_that_comes_in_one_burst_proves_nothing_however_it_is_split() {
        let whole = |request: usize| format!("f{request} {}", format!("t{request} ").repeat(7));
        let mut line = timeline(&format!("{}{}{}t1 e0 e1", whole(0), whole(1), "t0 t1 ".repeat(8)));
        assert_eq!(line.concurrency(&Summary::default()), 2);
        line.0[17..32].iter_mut().for_each(|Arrival(after_us, ..)| *after_us = 10);
        assert_eq!(line.concurrency(&Summary::default()), 1);
    }

    #[test]
    fn without_a_stream_an_adapters_count_can_only_lower_the_overlap() {
        let concurrency = |reported: Option<u64>| {
            let counters = reported.map(|count| (GENERATING_AT_ONCE.into(), count));
            let summary = Summary { counters: counters.into_iter().collect(), steps: Vec::new() };
            timeline("f0 f1 e0 e1").concurrency(&summary)
        };
        assert_eq!([None, Some(1), Some(3)].map(concurrency), [2, 1, 2]);
        assert_eq!(Timeline::default().concurrency(&Summary::default()), 0);
    }

    #[test]
    fn the_overlap_changes_at_first_tokens_and_ends() {
        let overlap = timeline("f0 t0 f1 e0 e1").overlap();
        assert_eq!(overlap, [(1.0, 1), (3.0, 2), (4.0, 1), (5.0, 0)]);
    }

    #[test]
    fn replies_that_no_closed_loop_gives_are_refused() {
        for (words, why) in [
            ("f1 e1 f0 e0", "request 1 ran out of order"),
            ("f0 f1 e0 e1", "request 1 ran out of order"),
            ("f0 f0 e0 f1 e1", "its first token out of turn"),
            ("e0 f1 e1", "its end out of turn"),
            ("f0 e0 t0 f1 e1", "a token out of turn"),
            ("f0 e0 f1", "request 1 never ended"),
            ("f2", "no request 2"),
        ] {
            assert!(timeline(words).requests(2, 1).unwrap_err().contains(why), "{words}");
        }
    }
}
