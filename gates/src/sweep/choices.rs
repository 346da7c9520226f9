//! The choices that a case is made of, and which of them can meet.
//!
//! A choice is a class, such as a large vocabulary. The case's seed then draws a value from it.

use std::collections::{BTreeMap, BTreeSet};

use proofmark_protocol::Dice;

use crate::messages::suggest;

/// An axis, and one of its levels.
pub type Choice = (&'static str, &'static str);

pub struct Axis {
    pub name: &'static str,
    /// The simplest comes first.
    pub levels: &'static [&'static str],
    /// The axis means something only beside one of these, if there are any.
    pub needs: &'static [Choice],
    /// Whether the covering set pairs it with the others. If not, it only has each level once.
    pub is_paired: bool,
}

const fn axis(name: &'static str, levels: &'static [&'static str]) -> Axis {
    Axis { name, levels, needs: &[], is_paired: true }
}

impl Axis {
    const fn beside(self, needs: &'static [Choice]) -> Self {
        Self { needs, ..self }
    }

    const fn unpaired(self) -> Self {
        Self { is_paired: false, ..self }
    }

    pub fn choices(&self) -> impl Iterator<Item = Choice> {
        self.levels.iter().map(|level| (self.name, *level))
    }
}

pub const SEEDED: Choice = ("storage", "seeded");
pub const SAFETENSORS: Choice = ("storage", "safetensors");
pub const GGUF: Choice = ("storage", "gguf");
pub const HYBRID: Choice = ("family", "qwen3.5");
pub const EXPERTS: Choice = ("mlp-kind", "experts");
pub const ALL_BLOCK_TYPES: Choice = ("block-types", "all");
pub const HEAVY_TRAFFIC: Choice = ("traffic", "heavy");
pub const SERVED: &[Choice] =
    &[("served", "no-defaults"), ("served", "greedy-defaults"), ("served", "sampling-defaults")];
const QUANTISED: &[Choice] = &[("quantisation", "blocks-of-32"), ("quantisation", "k-quants")];

pub const AXES: &[Axis] = &[
    axis("storage", &["seeded", "safetensors", "gguf"]),
    axis("family", &["llama", "qwen3", "qwen3.5"]),
    axis("relative", &["llama", "mistral", "qwen2"]).beside(&[LLAMA]).unpaired(),
    axis("mlp-kind", &["dense", "experts"]).unpaired(),
    axis("experts", &["few", "many"]).beside(&[EXPERTS]).unpaired(),
    axis("dtype", &["bf16", "f16", "f32"]).beside(&[SAFETENSORS, GGUF]).unpaired(),
    axis("tensor-types", &["alike", "mixed"]).beside(&[SAFETENSORS]).unpaired(),
    axis("tied-head", &["omitted", "stored"]).beside(&[SAFETENSORS]).unpaired(),
    axis("shards", &["one", "several", "formerly"]).beside(&[SAFETENSORS]).unpaired(),
    axis("quantisation", &["none", "blocks-of-32", "k-quants"]).beside(&[GGUF]).unpaired(),
    axis("block-types", &["usual", "all"]).beside(QUANTISED).unpaired(),
    axis("type-changes", &["by-kind", "by-tensor"]).beside(QUANTISED).unpaired(),
    axis("header-padding", &["usual", "other"]).beside(&[SAFETENSORS]).unpaired(),
    axis("tensor-padding", &["usual", "other"]).beside(&[GGUF]).unpaired(),
    axis("nesting", &["text", "with-vision"]).beside(&[HYBRID]).unpaired(),
    axis("spelling", &["current", "older", "terse"]),
    axis("layers", &["fewest", "few", "many"]),
    axis("alignment", &["32", "16"]),
    axis("hidden", &["narrow", "odd", "as-heads", "wide"]),
    axis("wide-hidden", &["hundreds", "thousands"]).beside(&[("hidden", "wide")]).unpaired(),
    axis("mlp", &["narrow", "odd", "wide"]),
    axis("kv-heads", &["one", "several"]),
    axis("group", &["one", "even", "odd", "large"]),
    axis("head-size", &["small", "64", "odd", "large"]),
    axis("vocabulary", &["small", "odd", "large"]),
    axis("head", &["tied", "own"]),
    axis("epsilon", &["usual", "large"]),
    axis("rope-base", &["usual", "large"]),
    axis("rope-scaling", &["none", "llama3", "yarn", "tuned-yarn"]),
    axis("rotated", &["quarter", "more"]).beside(&[HYBRID]),
    axis("layer-types", &["by-interval", "listed"]).beside(&[HYBRID]),
    axis("delta-heads", &["equal", "shared-keys"]).beside(&[HYBRID]),
    axis("delta-sizes", &["small", "large"]).beside(&[HYBRID]),
    axis("delta-taps", &["four", "other"]).beside(&[HYBRID]),
    axis("context", &["short", "blocks", "splits", "long"]),
    axis("limits", &["roomy", "exact"]),
    axis("batch", &["pair", "few", "wide"]),
    axis("wide-batch", &["tens", "hundreds"]).beside(&[("batch", "wide")]).unpaired(),
    axis("pressure", &["none", "preemption"]),
    axis("events", &["none", "staged"]),
    axis("sampling", &["greedy", "temperature", "filtered"]),
    axis("sampler", &["device", "host"]),
    axis("kv-dtype", &["bf16", "fp8", "f32"]),
    axis("prefill-chunk", &["usual", "small", "odd", "large"]),
    axis("prefix-cache", &["off", "on"]).unpaired(),
    axis("traffic", &["light", "heavy"]).beside(&[("prefix-cache", "on")]).unpaired(),
    axis("routing", &["even", "skewed"]).beside(&[EXPERTS]).unpaired(),
    axis("served", &["no", "no-defaults", "greedy-defaults", "sampling-defaults"])
        .beside(&[SEEDED, SAFETENSORS])
        .unpaired(),
    axis("tokenizer", &["own", "gpt2", "llama", "qwen"]).beside(SERVED).unpaired(),
    axis("graph", &["on", "off"]),
    axis("kernels", &["usual", "others"]),
];

/// Choices that no case has together.
const CONFLICTS: &[[Choice; 2]] = &[
    // The relative of Llama that has experts is Granite.
    [EXPERTS, ("relative", "mistral")],
    [EXPERTS, ("relative", "qwen2")],
    // transformers reads few types in a Qwen3.5.
    [HYBRID, ALL_BLOCK_TYPES],
    // `llama-quantize` needs rows of whole blocks.
    [("quantisation", "blocks-of-32"), ("alignment", "16")],
    [("quantisation", "k-quants"), ("alignment", "16")],
    // It also writes the usual padding, whatever it has read.
    [("quantisation", "blocks-of-32"), ("tensor-padding", "other")],
    [("quantisation", "k-quants"), ("tensor-padding", "other")],
    // A seeded model is a text model's config, and a GGUF file shows no trace of the nesting.
    [SEEDED, ("nesting", "with-vision")],
    [GGUF, ("nesting", "with-vision")],
    [("tied-head", "stored"), ("head", "own")],
];
const LLAMA: Choice = ("family", "llama");

/// Reads `AXIS=LEVEL`.
pub fn parse(text: &str) -> Result<Choice, String> {
    let all = || AXES.iter().flat_map(Axis::choices);
    let found = all().find(|choice| spell(*choice) == text);
    found.ok_or_else(|| format!("there is no such choice; {}", suggest(text, all().map(spell))))
}

pub fn spell((axis, level): Choice) -> String {
    format!("{axis}={level}")
}

/// The choices that may not be made, each with the reason.
pub type Excluded = BTreeMap<Choice, String>;

/// A level for every axis.
#[derive(Clone, Debug, PartialEq)]
pub struct Choices(BTreeMap<&'static str, &'static str>);

impl Choices {
    pub fn simplest(excluded: &Excluded) -> Result<Self, String> {
        Self::picking(excluded, |_, allowed| allowed[0])
    }

    /// Draws each axis again until the choices can meet.
    pub fn random(seed: u64, excluded: &Excluded) -> Result<Self, String> {
        for round in 0..1000 {
            let dice = |axis: &Axis| Dice::new(seed, &format!("choice {round} {}", axis.name));
            let choices = Self::picking(excluded, |axis, allowed| dice(axis).pick(allowed))?;
            if choices.can_meet() {
                return Ok(choices);
            }
        }
        Err("the choices that are left cannot meet in one case".into())
    }

    fn picking(
        excluded: &Excluded,
        pick: impl Fn(&Axis, &[Choice]) -> Choice,
    ) -> Result<Self, String> {
        let one = |axis: &Axis| {
            let allowed = Vec::from_iter(axis.choices().filter(|it| !excluded.contains_key(it)));
            match allowed.is_empty() {
                true => Err(format!("every choice of `{}` is left out", axis.name)),
                false => Ok(pick(axis, &allowed)),
            }
        };
        AXES.iter().map(one).collect::<Result<_, _>>().map(Self)
    }

    pub fn with(&self, (axis, level): Choice) -> Self {
        let mut changed = self.clone();
        changed.0.insert(axis, level);
        changed
    }

    pub fn level(&self, axis: &str) -> &'static str {
        self.0[axis]
    }

    fn applies(&self, axis: &Axis) -> bool {
        axis.needs.is_empty() || axis.needs.iter().any(|need| self.has(*need))
    }

    /// Whether the choice is made, on an axis that means something here.
    pub fn has(&self, (name, level): Choice) -> bool {
        let axis = AXES.iter().find(|axis| axis.name == name && axis.levels.contains(&level));
        self.applies(axis.expect("the choice is in the table")) && self.0[name] == level
    }

    /// Returns the choices on the axes that mean something here.
    pub fn made(&self) -> impl Iterator<Item = (&'static Axis, Choice)> {
        let axes = AXES.iter().filter(|axis| self.applies(axis));
        axes.map(|axis| (axis, (axis.name, self.0[axis.name])))
    }

    pub fn can_meet(&self) -> bool {
        let has_all = |choices: &[Choice]| choices.iter().all(|choice| self.has(*choice));
        // llama.cpp's converter writes this scaling only for a Llama.
        let loses_scaling =
            self.has(("rope-scaling", "llama3")) && !self.has(("relative", "llama"));
        // transformers reads the experts of no other family from a GGUF file.
        let lacks_oracle = self.has(EXPERTS) && !self.has(("family", "qwen3"));
        let is_unsavable = self.has(GGUF) && (loses_scaling || lacks_oracle);
        !is_unsavable && !CONFLICTS.iter().any(|pair| has_all(pair))
    }

    /// Returns those that are not the simplest of their axis, as `AXIS=LEVEL`.
    pub fn notable(&self) -> BTreeSet<String> {
        let notable = self.made().filter(|(axis, (_, level))| *level != axis.levels[0]);
        notable.map(|(_, choice)| spell(choice)).collect()
    }
}
