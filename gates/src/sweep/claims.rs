//! Draws a case's settings and runs, and states the claims about them.

use std::collections::BTreeMap;

use proofmark_protocol::{RANDOM_PLAN, counter};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::choices::{ALL_BLOCK_TYPES, EXPERTS, HEAVY_TRAFFIC};
use super::draw::Draw;
use super::served;
use super::workloads::{
    HEAVY_CONCURRENCY, HEAVY_KV_TOKENS, PINNED_CONCURRENCY, QUEUED_CHUNK, SAMPLED_CONCURRENCY,
    SHARING_CONCURRENCY, Workloads,
};
use crate::plan::Rule;

pub const ORACLE: &str = "transformers";

/// The parts of a spec that say what is run, and what must hold.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Claims {
    pub backends: Vec<String>,
    pub settings: Value,
    pub runs: BTreeMap<String, Value>,
    /// They name no mutants yet.
    pub claims: Vec<Value>,
}

fn needs_band(claim: &Value) -> bool {
    matches!(claim["check"]["rule"].as_str(), Some("distributional" | "prefix"))
}

fn runs_of(claims: &[Value]) -> Vec<&Value> {
    claims.iter().filter_map(|claim| claim["check"]["runs"].as_array()).flatten().collect()
}

impl Claims {
    /// For an engine that has the whole interface of `docs/protocol.md`.
    pub fn full(draw: &Draw, workloads: &Workloads, with_ops: bool) -> Self {
        let is_for_cpu = draw.has(("alignment", "16")) || draw.has(("kv-dtype", "f32"));
        let backends: &[&str] = if is_for_cpu { &["cpu"] } else { &["cpu", "hip", "cuda"] };
        let spare = |label, most| match draw.level("limits") {
            "exact" => 0,
            _ => draw.dice(label).between(1, most),
        };
        let mut claims = Self::new(
            backends,
            json!({
                "slots": workloads.concurrency.max(SAMPLED_CONCURRENCY) + spare("slots", 9),
                "kv-tokens": workloads.roomy_kv_tokens() + spare("kv-tokens", 999),
                "prefill-chunk": workloads.prefill_chunk,
                "kv-dtype": draw.level("kv-dtype"),
                "graph": draw.level("graph"),
                "sampler": draw.level("sampler"),
            }),
        );
        claims.add_oracle(draw);
        claims.add_invariance(draw, workloads);
        if draw.has(("prefix-cache", "on")) {
            claims.run("cold", "sharing", 1, json!({}));
            claims.run("warm", "sharing", SHARING_CONCURRENCY, json!({ "prefix-cache": "on" }));
            claims.expect_some("warm", counter::CACHED_TOKENS);
            let says =
                "A request's logits are the same bits when the prefix cache gives its prompt.";
            let check = json!({ "rule": "exact", "compare": "logits", "runs": ["cold", "warm"] });
            claims.claim("cached", says, check);
        }
        if draw.has(HEAVY_TRAFFIC) {
            claims.add_heavy_traffic();
        }
        if draw.is_served() {
            claims.add_served(draw);
        }
        if !draw.has(("sampling", "greedy")) {
            claims.run("sampled", "sampled", SAMPLED_CONCURRENCY, json!({}));
            let says = "Each sampled token is the reference sampler's, with its log-probability.";
            claims.claim("sampled", says, json!({ "rule": "free-running", "runs": ["sampled"] }));
        }
        // No `op` can express these.
        if with_ops && !draw.has(EXPERTS) && !draw.has(ALL_BLOCK_TYPES) {
            let says = "Each fused operation is within the rounding error of its FP64 reference.";
            claims.claim("ops", says, json!({ "rule": "ops" }));
        }
        claims
    }

    /// For any other engine. A small model answers too quickly for requests to be seen to overlap.
    pub fn plain(workloads: &Workloads, is_sized: bool, forced_rule: Option<Rule>) -> Self {
        let settings = match is_sized {
            true => json!({ "slots": 1, "kv-tokens": workloads.roomy_kv_tokens() }),
            false => json!({}),
        };
        let mut claims = Self::new(&["cpu", "hip", "cuda"], settings);
        claims.run("pinned", "pinned", 1, json!({}));
        match forced_rule.map(Rule::name) {
            Some(rule) => {
                let says =
                    "Forced on the oracle's tokens, the engine scores them as the oracle does.";
                claims.claim(
                    rule,
                    says,
                    json!({ "rule": rule, "oracle": ORACLE, "runs": ["pinned"] }),
                );
            }
            None => claims.add_prefix(),
        }
        claims
    }

    pub fn needs_band(&self) -> bool {
        self.claims.iter().any(needs_band)
    }

    /// Keeps what holds on the CPU, and gives the layers rule the runs that a band would have judged.
    pub fn without_band(mut self, python: &str) -> Self {
        let cpu = Value::from("cpu");
        self.claims.retain(|it| it["backends"].as_array().is_none_or(|all| all.contains(&cpu)));
        let banded = Vec::from_iter(self.claims.extract_if(.., |claim| needs_band(claim)));
        let says = "In BF16, no part stands above the oracle's own noise.";
        let check = json!({ "rule": "layers", "runs": runs_of(&banded), "python": python });
        self.claim("layers", says, check);
        let checked = runs_of(&self.claims);
        self.runs.retain(|name, _| checked.iter().any(|run| *run == name));
        Self { backends: vec!["cpu".into()], ..self }
    }

    fn new(backends: &[&str], settings: Value) -> Self {
        let backends = backends.iter().map(|&name| name.into()).collect();
        Self { backends, settings, runs: BTreeMap::new(), claims: Vec::new() }
    }

    fn run(
        &mut self,
        name: &str,
        workload: &str,
        concurrency: usize,
        settings: Value,
    ) -> &mut Value {
        let mut run = json!({ "workload": workload, "concurrency": concurrency });
        if settings != json!({}) {
            run["settings"] = settings;
        }
        self.runs.entry(name.into()).or_insert(run)
    }

    /// An engine that ignores one of the run's settings would leave this counter at zero.
    fn expect_some(&mut self, run: &str, counter: &str) {
        let run = self.runs.get_mut(run).expect("it was just added");
        run["expect"] = json!({ counter: { "at_least": 1 } });
    }

    fn claim(&mut self, id: &str, says: &str, check: Value) -> &mut Value {
        self.claims.push(json!({ "id": id, "says": says, "check": check }));
        self.claims.last_mut().expect("one was just added")
    }

    fn add_prefix(&mut self) {
        let says = "The engine agrees with the oracle until a near-tie parts them.";
        let check =
            json!({ "rule": "prefix", "oracle": ORACLE, "runs": ["pinned"], "least_positions": 3 });
        self.claim("prefix", says, check);
    }

    fn add_heavy_traffic(&mut self) {
        self.run("single", "heavy", 1, json!({}));
        for (name, cache) in [("crowded", "off"), ("crowded-warm", "on")] {
            let settings = json!({
                "slots": HEAVY_CONCURRENCY, "kv-tokens": HEAVY_KV_TOKENS, "prefix-cache": cache,
            });
            self.run(name, "heavy", HEAVY_CONCURRENCY, settings)["warm_ups"] = 1.into();
        }
        self.expect_some("crowded", counter::PREEMPTIONS);
        self.expect_some("crowded-warm", counter::EVICTIONS);
        let says = "They are the same bits in a small cache that an earlier job has used.";
        let runs = ["single", "crowded", "crowded-warm"];
        self.claim("crowded", says, json!({ "rule": "exact", "compare": "logits", "runs": runs }));

        let settings = json!({
            "slots": HEAVY_CONCURRENCY, "kv-tokens": HEAVY_CONCURRENCY * HEAVY_KV_TOKENS,
            "prefix-cache": "on", "prefill-chunk": QUEUED_CHUNK,
        });
        self.run("queued", "heavy", HEAVY_CONCURRENCY, settings);
        self.expect_some("queued", counter::CACHED_TOKENS);
        let says = "They are the same bits when prompts that start alike are prefilled by turns.";
        let runs = ["single", "queued"];
        self.claim("queued", says, json!({ "rule": "exact", "compare": "logits", "runs": runs }));
    }

    fn add_served(&mut self, draw: &Draw) {
        let settings = json!({
            "precision": "f32", "kv-dtype": "auto", "prefix-cache": draw.level("prefix-cache"),
            "kv-tokens": if draw.has(("limits", "exact")) { served::LONGEST } else { served::REACH },
        });
        self.run("served", "served", served::CONCURRENCY, settings)["served"] = true.into();
        let says = "A server answers each request as transformers does, by its fields and the model's defaults.";
        let check = json!({ "rule": "generation", "oracle": ORACLE, "runs": ["served"] });
        self.claim("generation", says, check)["backends"] = json!(["cpu"]);
    }

    fn add_oracle(&mut self, draw: &Draw) {
        let check =
            |rule: &str, run: &str| json!({ "rule": rule, "oracle": ORACLE, "runs": [run] });
        let mut unrounded = json!({ "precision": "f32", "kv-dtype": "auto" });
        if draw.has(("kernels", "others")) {
            unrounded["cpu-kernels"] = "portable".into();
        }
        self.run("f32", "pinned", PINNED_CONCURRENCY, unrounded);
        let says = "In F32, every pinned log-probability is the oracle's.";
        self.claim("precise", says, check("precise", "f32"))["backends"] = json!(["cpu"]);

        self.run("pinned", "pinned", PINNED_CONCURRENCY, json!({}));
        // A band holds for one type of cache, and only the prefix rule lets a finer one use it.
        if draw.has(("kv-dtype", "f32")) {
            return self.add_prefix();
        }
        let says = "In BF16, the engine is as close to the oracle as the oracle's own BF16 runs.";
        self.claim("distributional", says, check("distributional", "pinned"));
        if draw.has(("kernels", "others")) {
            self.run(
                "portable",
                "pinned",
                PINNED_CONCURRENCY,
                json!({ "cpu-kernels": "portable" }),
            );
            let says = "So it is with the kernels for any processor.";
            self.claim("portable", says, check("distributional", "portable"))["backends"] =
                json!(["cpu"]);
        }
        if draw.has(("kernels", "others")) && self.backends.len() > 1 {
            self.run("sm80", "pinned", PINNED_CONCURRENCY, json!({ "gpu-kernels": "portable" }));
            let says = "So it is with the kernels for any NVIDIA GPU.";
            self.claim("sm80", says, check("distributional", "sm80"))["backends"] = json!(["cuda"]);
        }
    }

    fn add_invariance(&mut self, draw: &Draw, workloads: &Workloads) {
        let exact = |runs: &[&str]| json!({ "rule": "exact", "compare": "logits", "runs": runs });
        let concurrency = workloads.concurrency;
        self.run("alone", "busy", 1, json!({ "graph": "off", "sampler": "device" }));
        self.run("together", "busy", concurrency, json!({}));
        let mut runs = vec!["alone", "together"];
        if draw.has(("pressure", "preemption")) {
            let (kv_tokens, runs_out) = workloads.squeezed_kv_tokens();
            self.run("squeezed", "busy", workloads.squeezed(), json!({ "kv-tokens": kv_tokens }));
            if runs_out {
                self.expect_some("squeezed", counter::PREEMPTIONS);
            }
            runs.push("squeezed");
        }
        let says = "A request's logits are the same bits however it is batched and scheduled.";
        self.claim("invariant", says, exact(&runs));
        if !draw.has(("kernels", "others")) {
            return;
        }
        let threads = draw.dice("threads").pick(&[1, 3, 5]);
        self.run("threads", "busy", concurrency, json!({ "threads": threads }));
        let says = "They are the same bits on another number of threads.";
        self.claim("threads", says, exact(&["alone", "threads"]))["backends"] = json!(["cpu"]);
        if self.backends.len() > 1 {
            self.run("plain", "busy", concurrency, json!({ "plan": "none", "overlap": "off" }));
            let says = "They are the same bits with no launch plan and no overlap.";
            self.claim("plain", says, exact(&["alone", "plain"]))["backends"] =
                json!(["hip", "cuda"]);
            let plan = format!("{RANDOM_PLAN}{}", draw.dice("plan").between(0, 9999));
            self.run("random-plan", "busy", concurrency, json!({ "plan": plan }));
            self.expect_some("random-plan", counter::PLANNED_PASSES);
            let says = "They are the same bits under a random launch plan.";
            self.claim("random-plan", says, exact(&["alone", "random-plan"]))["backends"] =
                json!(["hip", "cuda"]);
        }
    }
}
