//! What `/metrics` and `/health` report.

use std::sync::Mutex;

use prometheus::core::Collector;
use prometheus::{
    Gauge, Histogram, HistogramOpts, IntCounter, IntCounterVec, IntGauge, Opts, Registry,
    TextEncoder,
};
use proofmark_protocol::counter;

use crate::engine::Engine;

const ENGINE_COUNTERS: [(&str, &str); 3] = [
    (counter::CACHED_TOKENS, "Prompt tokens that the prefix cache gave"),
    (counter::EVICTIONS, "Blocks that the prefix cache gave up"),
    (counter::PREEMPTIONS, "Sequences that were swapped out for lack of KV cache"),
];

pub struct Metrics {
    registry: Registry,
    /// The running and the waiting sequences, which are read together.
    sequences: Mutex<[IntGauge; 2]>,
    cache_usage: Gauge,
    engine_counters: [IntCounter; 3],
    pub prompt_tokens: IntCounter,
    pub generated_tokens: IntCounter,
    pub first_token_seconds: Histogram,
    pub sequence_seconds: Histogram,
    /// Its labels are the route and the status.
    pub responses: IntCounterVec,
}

fn added<T: Collector + Clone + 'static>(registry: &Registry, metric: prometheus::Result<T>) -> T {
    let added = metric.and_then(|it| registry.register(Box::new(it.clone())).map(|()| it));
    added.expect("each metric has a valid name of its own")
}

impl Metrics {
    pub fn new() -> Self {
        let registry = Registry::new();
        let named = |name: &str, help: &str| Opts::new(name, help).namespace("proofmark");
        let gauge = |name, help| added(&registry, IntGauge::with_opts(named(name, help)));
        let counter = |name, help| {
            added(&registry, IntCounter::with_opts(named(&format!("{name}_total"), help)))
        };
        let seconds = |name, help| {
            let bounds = (0..16).map(|power| 0.005 * f64::from(1 << power)).collect();
            added(
                &registry,
                Histogram::with_opts(HistogramOpts::from(named(name, help)).buckets(bounds)),
            )
        };
        let usage = named("kv_cache_usage_ratio", "The share of the KV cache that sequences hold");
        let responses = named("responses_total", "HTTP responses");
        Self {
            sequences: Mutex::new([
                gauge("requests_running", "Sequences that have a slot"),
                gauge("requests_waiting", "Sequences that wait for a slot or for KV cache"),
            ]),
            cache_usage: added(&registry, Gauge::with_opts(usage)),
            engine_counters: ENGINE_COUNTERS.map(|(name, help)| counter(name, help)),
            prompt_tokens: counter("prompt_tokens", "Prompt tokens, cached ones included"),
            generated_tokens: counter("generated_tokens", "Generated tokens"),
            first_token_seconds: seconds(
                "time_to_first_token_seconds",
                "From the queue to a first token",
            ),
            sequence_seconds: seconds(
                "request_duration_seconds",
                "From the queue to a sequence's end",
            ),
            responses: added(&registry, IntCounterVec::new(responses, &["route", "status"])),
            registry,
        }
    }

    pub fn update(&self, engine: &mut Engine) {
        let [(_, cached), (_, evictions)] = engine.scheduler.take_counters();
        let counts = [cached, evictions, engine.runner.take_counter(counter::PREEMPTIONS)];
        self.engine_counters.iter().zip(counts).for_each(|(counter, count)| counter.inc_by(count));
        self.cache_usage.set(engine.scheduler.cache_usage());
        let running = engine.scheduler.running.len();
        let gauges = self.sequences.lock().expect("no holder panics");
        gauges[0].set(running as i64);
        gauges[1].set((engine.scheduler.live() - running) as i64);
    }

    /// Returns how many sequences are running, and how many are waiting.
    pub fn sequences(&self) -> [i64; 2] {
        self.sequences.lock().expect("no holder panics").each_ref().map(IntGauge::get)
    }

    pub fn page(&self) -> prometheus::Result<String> {
        TextEncoder::new().encode_to_string(&self.registry.gather())
    }
}
