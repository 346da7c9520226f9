//! When a job's replies arrived, by the verifier's clock. No IO.

use serde::{Deserialize, Serialize};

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
                return Err(format!("request {index} announced {event:?} out of turn"));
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
        let mut live = std::collections::BTreeSet::new();
        let changes = self.events().filter(|(_, event, _)| *event != Event::Token);
        Vec::from_iter(changes.map(|(now, event, index)| {
            _ = if event == Event::First { live.insert(index) } else { live.remove(&index) };
            (now, live.len())
        }))
    }

    pub fn peak_overlap(&self) -> usize {
        self.overlap().into_iter().map(|(_, live)| live).max().unwrap_or(0)
    }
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
    fn a_request_is_dispatched_when_a_slot_comes_free() {
        let line = timeline("f0,1 t0,1 e1 f2 t0,2 e0,2");
        let last = line.requests(3, 2).unwrap().remove(2);
        assert_eq!((last.dispatch, last.tokens, last.end), (3.0, vec![4.0, 5.0], 6.0));
        assert_eq!([line.peak_overlap(), timeline("f0 e0 f1 e1").peak_overlap()], [2, 1]);
    }

    #[test]
    fn replies_that_no_closed_loop_gives_are_refused() {
        for (words, why) in [
            ("f1 e1 f0 e0", "request 1 ran out of order"),
            ("f0 f0 e0 f1 e1", "First out of turn"),
            ("e0 f1 e1", "End out of turn"),
            ("f0 e0 t0 f1 e1", "Token out of turn"),
            ("f0 e0 f1", "request 1 never ended"),
            ("f2", "no request 2"),
        ] {
            assert!(timeline(words).requests(2, 1).unwrap_err().contains(why), "{words}");
        }
    }
}
