//! Cuts a complete trace into steps, and adds up their kernels by family. No IO.
//!
//! A step starts at the first launch after the host has waited, or at a graph launch once the
//! step has a graph or a prefill kernel: a host that runs ahead does not wait between steps.

use std::collections::{BTreeMap, HashMap};

use super::read::Row;
use super::{Role, Trace, inside};
use crate::evidence::trace::WindowNs;
use crate::evidence::trace::{Attribution, Pattern, Stage};

/// A kernel belongs to the first family that has a word in its name.
const FAMILIES: &[(&str, &[&str])] = &[
    ("cache", &["reshape_and_cache", "set_rows", "kv_cache"]),
    ("attention", &["attend", "attention", "attn", "fmha", "flash"]),
    ("matrix product", &["linear", "gemm", "gemv", "mul_mat", "matmul", "cijk", "wvsplitk"]),
    ("rotary", &["rope", "rotary"]),
    ("norm", &["norm"]),
    ("activation", &["silu", "gelu", "glu", "act_and_mul"]),
    ("sampling", &["pick", "argmax", "softmax", "soft_max", "sampl", "topk"]),
    ("embedding", &["embed", "get_rows", "gather", "index"]),
    ("copy", &["copy", "cpy", "fill"]),
];
const PREFILL_WORDS: &[&str] = &["prefill", "context_attention", "varlen", "extend_attention"];
const DECODE_WORDS: &[&str] = &["decode", "paged_attention", "mul_mat_vec"];

#[derive(Default)]
struct Step<'t> {
    kernels: Vec<&'t Row>,
    calls: Vec<u32>,
    graph: bool,
    prefill: bool,
    waited: bool,
}

struct Tally<'t> {
    trace: &'t Trace,
    /// For each name, the stage that it tells.
    tells: Vec<Stage>,
    kernel_ns: HashMap<(Stage, u32), u64>,
    patterns: HashMap<Pattern, u32>,
    result: Attribution,
}

fn has_word(name: &str, words: &[&str]) -> bool {
    let name = name.to_lowercase();
    words.iter().any(|word| name.contains(word))
}

impl Tally<'_> {
    fn add(&mut self, stage: Stage, kernel: &Row) {
        let total = self.kernel_ns.entry((stage, kernel.name)).or_default();
        *total = total.saturating_add(kernel.end - kernel.start);
    }

    fn close(&mut self, step: Step) {
        let told = step.kernels.iter().map(|kernel| self.tells[kernel.name as usize]);
        let Some(stage) = told.chain(step.graph.then_some(Stage::Decode)).min() else { return };
        step.kernels.iter().for_each(|kernel| self.add(stage, kernel));
        let count = |role| {
            let mut counts = BTreeMap::new();
            for name in step.calls.iter().filter(|name| self.trace.roles[**name as usize] == role) {
                *counts.entry(self.trace.names[*name as usize].clone()).or_default() += 1;
            }
            counts
        };
        let allocations = count(Role::Allocation);
        let synchronisations = count(Role::Synchronisation);
        let index = self.patterns.entry(Pattern { stage, allocations, synchronisations });
        let index = *index.or_insert_with_key(|pattern| {
            self.result.patterns.push(pattern.clone());
            self.result.patterns.len() as u32 - 1
        });
        self.result.steps.push(index);
        self.result.stages.entry(stage).or_default().steps += 1;
    }
}

pub fn attribute(trace: &Trace, window: Option<&WindowNs>) -> Attribution {
    let tell = |name: &String| {
        let stages = [(Stage::Prefill, PREFILL_WORDS), (Stage::Decode, DECODE_WORDS)];
        stages.iter().find(|(_, words)| has_word(name, words)).map_or(Stage::Unknown, |s| s.0)
    };
    let tells = trace.names.iter().map(tell).collect();
    let (kernel_ns, patterns, result) = <_>::default();
    let mut tally = Tally { trace, tells, kernel_ns, patterns, result };
    tally.result.kernels_only = !trace.has_calls;
    // With no calls there are no steps, and most kernels' names do not tell their stage.
    let unjoined = trace.processes.iter().filter(|_| !trace.has_calls).flat_map(|it| &it.kernels);
    unjoined.filter(|kernel| inside(window, kernel)).for_each(|it| tally.add(Stage::Unknown, it));
    for process in &trace.processes {
        let mut step = Step::default();
        for call in process.calls.iter().filter(|call| inside(window, call)) {
            let role = trace.roles[call.name as usize];
            let kernels = process.kernels_of(call);
            let is_graph = role == Role::GraphLaunch;
            if role.launches() && step.waited || is_graph && (step.graph || step.prefill) {
                tally.close(std::mem::take(&mut step));
            }
            step.graph |= is_graph;
            step.prefill |= kernels.iter().any(|k| tally.tells[k.name as usize] == Stage::Prefill);
            step.waited |= role == Role::Synchronisation && !step.kernels.is_empty();
            step.kernels.extend(kernels);
            step.calls.push(call.name);
        }
        tally.close(step);
    }
    for ((stage, name), ns) in tally.kernel_ns {
        let time = tally.result.stages.entry(stage).or_default();
        let name = &trace.names[name as usize];
        let family = FAMILIES.iter().find(|(_, words)| has_word(name, words));
        let total = time.family_ns.entry(family.map_or("other", |f| f.0).into()).or_default();
        *total = total.saturating_add(ns);
        *time.kernel_ns.entry(name.clone()).or_default() += ns;
    }
    tally.result
}
