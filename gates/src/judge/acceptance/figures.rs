//! What the trusted legs of one arm gave at one level. No IO.

use proofmark_protocol::capability;
use serde::Serialize;

use crate::evidence::acceptance::{Leg, Level};
use crate::evidence::device::Sample;
use crate::evidence::timeline::RequestTimes;
use crate::judge::clocks::Clocks;
use crate::judge::metrics::{Latency, Occupancy, Rates, peak_kv_tokens};
use crate::judge::statistics::Interval;
use crate::plan::{Metric, Plan, PlannedLevel, Safeguard};

/// A level that passed its checks.
pub struct Timed<'r> {
    pub leg: &'r Leg,
    pub level: &'r Level,
    pub times: Vec<RequestTimes>,
}

#[derive(Serialize)]
pub struct Figures {
    pub arm: String,
    pub level: String,
    pub concurrency: usize,
    /// The medians of `rounds`.
    pub rates: Rates,
    pub rounds: Vec<Rates>,
    pub latency: Latency,
    /// Over what was in use before the engine started.
    pub peak_device_bytes: Option<u64>,
    pub peak_rss_bytes: Option<u64>,
    pub peak_kv_tokens: usize,
    /// Of the first round.
    pub occupancy: Occupancy,
    pub clocks: Clocks,
}

#[derive(Serialize)]
pub struct Comparison {
    pub against: String,
    pub level: String,
    pub concurrency: usize,
    pub metric: Metric,
    pub at_least: f64,
    /// The candidate's rate over the other's, in each round.
    pub ratios: Vec<f64>,
    pub interval: Interval,
}

impl Timed<'_> {
    /// Returns the samples up to the next level's warm-up: the load, the levels so far, and the one
    /// that was taken as this level ended. The last level has the exit too.
    fn samples(&self, plan: &Plan) -> &[Sample] {
        let samples = &self.leg.samples;
        let window = self.level.window;
        let before = |time: f64| samples.partition_point(|sample| sample.timestamp < time);
        let end = samples.len().min(before(window.1) + 1);
        if !plan.has(Safeguard::WholeLegMemory) {
            return samples.get(before(window.0)..end).unwrap_or_default();
        }
        let is_last = self.leg.levels.last().is_some_and(|last| last.window == window);
        if is_last { samples } else { &samples[..end] }
    }

    fn device_bytes(&self, plan: &Plan) -> Option<u64> {
        let samples = self.samples(plan).iter();
        let used = samples.clone().filter_map(|sample| sample.device_bytes).max()?;
        let seen = used.saturating_sub(self.leg.samples.first()?.device_bytes?);
        Some(samples.filter_map(|sample| sample.peak_device_bytes).fold(seen, u64::max))
    }

    fn rss_bytes(&self, plan: &Plan) -> Option<u64> {
        let peak = |sample: &Sample| sample.rss_bytes.max(sample.peak_rss_bytes.unwrap_or(0));
        self.samples(plan).iter().map(peak).max()
    }

    fn kv_tokens(&self) -> usize {
        let mut hellos = self.leg.identity.iter().map(|identity| &identity.hello);
        let streams = hellos.any(|hello| hello.capabilities.contains(capability::TOKEN_STREAM));
        peak_kv_tokens(&self.level.answer.completions, &self.level.timeline, streams)
    }
}

impl Figures {
    pub(super) fn of(plan: &Plan, planned: &PlannedLevel, runs: &[Timed]) -> Option<Self> {
        let Timed { leg, level, .. } = runs.first()?;
        let rounds = runs.iter().map(|run| Rates::of(&run.level.answer.completions, &run.times));
        let rounds = Vec::from_iter(rounds);
        let windows = Vec::from_iter(runs.iter().map(|run| run.level.window));
        Some(Self {
            arm: leg.turn.arm.name.clone(),
            level: planned.name.clone(),
            concurrency: level.concurrency,
            rates: Rates::medians(&rounds),
            rounds,
            latency: Latency::of(runs.iter().flat_map(|run| &run.times)),
            peak_device_bytes: runs.iter().filter_map(|run| run.device_bytes(plan)).max(),
            peak_rss_bytes: runs.iter().filter_map(|run| run.rss_bytes(plan)).max(),
            peak_kv_tokens: runs.iter().map(Timed::kv_tokens).max()?,
            occupancy: Occupancy::of(&level.answer.summary.steps, &level.timeline),
            clocks: Clocks::of(runs.iter().flat_map(|run| &run.leg.samples), &windows),
        })
    }
}
