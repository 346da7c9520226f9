//! A mixture of experts: its fields of `config.json`, and its tensors in each layout.

use serde::Deserialize;
use serde_json::Value;

use super::architecture::Experts;
use super::config::{MAX_DIMENSION, check_sizes, fields};
use super::{Checkpoint, Source, Tensor};
use crate::Result;

/// A wave of the `route` kernel has a lane for each choice.
const MOST_CHOSEN: usize = 32;
const MOST_EXPERTS: usize = 1024;

#[derive(Clone, Debug)]
pub struct Mixture {
    pub experts: usize,
    /// How many of them each row takes.
    pub chosen: usize,
    pub width: usize,
    /// Whether the softmax is over the chosen experts, and not over all.
    pub renormalises: bool,
    /// A shared expert is a dense MLP of this width, times the sigmoid of a gate.
    pub shared_width: Option<usize>,
    /// These layers have a dense MLP in place of experts.
    pub dense_layers: Vec<usize>,
}

#[derive(Deserialize)]
struct Fields {
    num_experts: Option<usize>,
    num_local_experts: Option<usize>,
    num_experts_per_tok: usize,
    intermediate_size: Option<usize>,
    moe_intermediate_size: Option<usize>,
    shared_expert_intermediate_size: Option<usize>,
    norm_topk_prob: Option<bool>,
    decoder_sparse_step: Option<std::num::NonZeroUsize>,
    mlp_only_layers: Option<Vec<usize>>,
}

/// What a Granite multiplies by. The engine keeps the residual stream divided by `residual`, so that
/// each part adds its result as it is.
#[derive(Clone, Copy, Debug)]
pub struct Multipliers {
    pub embedding: f32,
    pub residual: f32,
    /// This stands beside the usual 1 / √size.
    pub queries: f32,
    pub logits: f32,
}

impl Multipliers {
    pub const NONE: Self = Self { embedding: 1.0, residual: 1.0, queries: 1.0, logits: 1.0 };

    pub(super) fn parse(json: &Value, head_size: usize) -> std::result::Result<Self, String> {
        let read = |name: &str| match &json[name] {
            Value::Null => Ok(1.0),
            value => (value.as_f64().filter(|it| (1e-9..1e9).contains(it)))
                .ok_or(format!("`{name}` is {value}, and must be a positive number")),
        };
        Ok(Self {
            embedding: read("embedding_multiplier")? as f32,
            residual: read("residual_multiplier")? as f32,
            queries: (read("attention_multiplier")? * (head_size as f64).sqrt()) as f32,
            logits: read("logits_scaling")?.recip() as f32,
        })
    }
}

impl Mixture {
    pub(super) fn parse(
        json: &Value,
        kind: Experts,
        layers: usize,
    ) -> std::result::Result<Self, String> {
        let fields = fields::<Fields>(json)?;
        let require = |size: Option<usize>, name| size.ok_or(format!("missing field `{name}`"));
        let experts = require(fields.num_local_experts.or(fields.num_experts), "num_experts")?;
        let (width, width_name) = match kind {
            Experts::Granite => (fields.intermediate_size, "intermediate_size"),
            _ => (fields.moe_intermediate_size, "moe_intermediate_size"),
        };
        let width = require(width, width_name)?;
        let shared_name = "shared_expert_intermediate_size";
        let shared_width = require(fields.shared_expert_intermediate_size, shared_name);
        let shared_width = (kind == Experts::Qwen35).then_some(shared_width).transpose()?;
        let chosen = fields.num_experts_per_tok;
        check_sizes([
            ("num_experts", experts, 1, MOST_EXPERTS),
            ("num_experts_per_tok", chosen, 1, experts.min(MOST_CHOSEN)),
            (width_name, width, 16, MAX_DIMENSION),
            (shared_name, shared_width.unwrap_or(16), 16, MAX_DIMENSION),
        ])?;
        let step = fields.decoder_sparse_step.map_or(1, usize::from);
        let listed = fields.mlp_only_layers.unwrap_or_default();
        let is_dense = |layer: &usize| listed.contains(layer) || !(layer + 1).is_multiple_of(step);
        Ok(Self {
            experts,
            chosen,
            width,
            renormalises: kind != Experts::Qwen3 || fields.norm_topk_prob == Some(true),
            shared_width,
            dense_layers: (0..layers).filter(|_| kind == Experts::Qwen3).filter(is_dense).collect(),
        })
    }

    /// The router's logits: one for each expert, and then the shared expert's gate.
    pub fn logits(&self) -> usize {
        self.experts + usize::from(self.shared_width.is_some())
    }
}

impl Checkpoint {
    /// Returns each expert's gate and up projections in turn, and each one's down projection.
    /// `prefix` ends in `experts`.
    pub fn experts(&self, prefix: &str, mixture: &Mixture) -> Result<[Vec<Tensor>; 2]> {
        let Mixture { experts, width, .. } = *mixture;
        let hidden = self.config.shape.hidden;
        let has = |name: &str| match &self.source {
            Source::Safetensors(tensors) | Source::Gguf(tensors, _) => {
                tensors.entries.contains_key(name)
            }
            Source::Seed(_) => false,
        };
        let each = |part: &str, rows: usize, columns: usize| -> Result<Vec<Tensor>> {
            let stacked = format!("{prefix}.{part}");
            if has(&stacked) {
                return Ok(self.tensor(&stacked, &[experts, rows, columns])?.split(experts));
            }
            let own =
                |expert| self.tensor(&format!("{prefix}.{expert}.{part}.weight"), &[rows, columns]);
            (0..experts).map(own).collect()
        };
        let fused = format!("{prefix}.gate_up_proj");
        let gate_up = if has(&fused) {
            self.tensor(&fused, &[experts, 2 * width, hidden])?.split(2 * experts)
        } else {
            let gates = each("gate_proj", width, hidden)?;
            gates
                .into_iter()
                .zip(each("up_proj", width, hidden)?)
                .flat_map(<[_; 2]>::from)
                .collect()
        };
        Ok([gate_up, each("down_proj", hidden, width)?])
    }
}
