//! A model's weights, from its checkpoint to a back end's memory.

use proofmark_protocol::op::DeltaHeads;
use proofmark_protocol::{Problem, Shape};

use super::mlp::{GateUp, Mlp, Projections};
use crate::backend::{Memory, Parts};
use crate::checkpoint::{Checkpoint, Config, EMBEDDING, FINAL_NORM, Family, HEAD, Tensor};
use crate::ops::{Buffer, Matrix};
use crate::{Result, progress};

pub struct Model {
    pub config: Config,
    pub(super) embedding: Matrix,
    pub(super) first_gain: Buffer,
    pub(super) layers: Vec<Layer>,
    pub(super) head: Matrix,
    pub(super) angles: Buffer,
}

pub(super) struct Layer {
    /// The mixer's projections, one above the other. Neighbours of one type share a matrix.
    pub input: Vec<Matrix>,
    pub mixer: Mixer,
    pub output: Matrix,
    pub mlp_gain: Buffer,
    pub mlp: Mlp,
    /// The weights of the norm that follows this layer, which its last product applies.
    pub next_gain: Buffer,
}

/// `index` counts the layers of the same kind.
#[derive(Clone, Copy)]
pub(super) enum Mixer {
    Attention { index: usize, gains: Option<Buffer>, biases: Option<Buffer> },
    Delta { index: usize, heads: DeltaHeads, constants: Buffer },
}

impl Model {
    pub fn load(memory: &mut dyn Memory, checkpoint: &Checkpoint, context: usize) -> Result<Self> {
        let config = checkpoint.config.clone();
        let shape = config.shape;
        let bar = progress::items("loading layers", shape.layers);
        let mut table = |name| {
            memory.load_matrix(Parts::Stacked(&[
                checkpoint.tensor(name, &[shape.vocab, shape.hidden])?
            ]))
        };
        let embedding = table(EMBEDDING)?;
        let head = if config.tied { embedding } else { table(HEAD)? };
        Ok(Self {
            embedding,
            head,
            first_gain: memory.constant(&checkpoint.gains(&input_norm(0), shape.hidden)?)?,
            layers: (bar.wrap_iter(0..shape.layers))
                .map(|layer| Loader { checkpoint, layer }.layer(memory))
                .collect::<Result<_>>()?,
            angles: memory.constant(&config.rotary.table(context))?,
            config,
        })
    }
}

fn input_norm(layer: usize) -> String {
    format!("model.layers.{layer}.input_layernorm.weight")
}

struct Loader<'a> {
    checkpoint: &'a Checkpoint,
    layer: usize,
}

/// A mixer, with its input and output projections.
type Projected = (Vec<Tensor>, Mixer, Tensor);

impl Loader<'_> {
    fn name(&self, part: &str) -> String {
        format!("model.layers.{}.{part}", self.layer)
    }

    fn matrix(&self, part: &str, rows: usize, columns: usize) -> Result<Tensor> {
        self.checkpoint.tensor(&(self.name(part) + ".weight"), &[rows, columns])
    }

    fn gains(&self, part: &str, width: usize) -> Result<Vec<f32>> {
        self.checkpoint.gains(&(self.name(part) + ".weight"), width)
    }

    fn projections(&self, parts: &[(&str, usize)]) -> Result<Vec<Tensor>> {
        let hidden = self.checkpoint.config.shape.hidden;
        parts.iter().map(|&(part, rows)| self.matrix(part, rows, hidden)).collect()
    }

    fn layer(&self, memory: &mut dyn Memory) -> Result<Layer> {
        let Config { shape, deltas, multipliers, .. } = &self.checkpoint.config;
        let hidden = shape.hidden;
        let own = deltas[self.layer];
        let index = deltas[..self.layer].iter().filter(|other| **other == own).count();
        let (input, mixer, output) = match own {
            Some(heads) => self.delta(memory, index, heads)?,
            None => self.attention(memory, index)?,
        };
        let next = self.layer + 1;
        let next_gains = if next == shape.layers {
            let gains = self.checkpoint.gains(FINAL_NORM, hidden)?;
            gains.iter().map(|gain| gain * multipliers.logits).collect()
        } else {
            self.checkpoint.gains(&input_norm(next), hidden)?
        };
        let runs = input.chunk_by(|a, b| a.quant() == b.quant());
        Ok(Layer {
            input: runs
                .map(|run| memory.load_matrix(Parts::Stacked(run)))
                .collect::<Result<_>>()?,
            mixer,
            output: memory.load_matrix(Parts::Stacked(&[output]))?,
            mlp_gain: memory.constant(&self.gains("post_attention_layernorm", hidden)?)?,
            mlp: self.mlp(memory)?,
            next_gain: memory.constant(&next_gains)?,
        })
    }

    fn mlp(&self, memory: &mut dyn Memory) -> Result<Mlp> {
        let Config { shape, mixture, .. } = &self.checkpoint.config;
        let Some(mixture) = mixture.as_ref().filter(|it| !it.dense_layers.contains(&self.layer))
        else {
            return self.dense(memory, "mlp").map(Mlp::Dense);
        };
        let mut router = vec![self.matrix("mlp.gate", mixture.experts, shape.hidden)?];
        let mut shared = None;
        if mixture.shared_width.is_some() {
            router.push(self.matrix("mlp.shared_expert_gate", 1, shape.hidden)?);
            shared = Some(self.dense(memory, "mlp.shared_expert")?);
        }
        let [gate_up, down] = self.checkpoint.experts(&self.name("mlp.experts"), mixture)?;
        let experts = Projections {
            gate_up: GateUp::load(memory, &gate_up)?,
            down: memory.load_matrix(Parts::Stacked(&down))?,
        };
        Ok(Mlp::Sparse { router: memory.load_matrix(Parts::Stacked(&router))?, experts, shared })
    }

    fn dense(&self, memory: &mut dyn Memory, name: &str) -> Result<Projections> {
        let Shape { hidden, mlp, .. } = self.checkpoint.config.shape;
        let part = |part, rows, columns| self.matrix(&format!("{name}.{part}"), rows, columns);
        let gate_up = [part("gate_proj", mlp, hidden)?, part("up_proj", mlp, hidden)?];
        Ok(Projections {
            gate_up: GateUp::load(memory, &gate_up)?,
            down: memory.load_matrix(Parts::Stacked(&[part("down_proj", hidden, mlp)?]))?,
        })
    }

    fn attention(&self, memory: &mut dyn Memory, index: usize) -> Result<Projected> {
        let Config { shape, family, has_biases, .. } = self.checkpoint.config;
        let size = shape.head_size;
        let gains = match family {
            Family::Llama => None,
            Family::Qwen3 | Family::Qwen35 => {
                let both =
                    [self.gains("self_attn.q_norm", size)?, self.gains("self_attn.k_norm", size)?];
                Some(memory.constant(&both.concat())?)
            }
        };
        let queries = shape.heads * size;
        let keys = shape.kv_heads * size;
        let parts = [
            ("self_attn.q_proj", if shape.hybrid.is_some() { 2 * queries } else { queries }),
            ("self_attn.k_proj", keys),
            ("self_attn.v_proj", keys),
        ];
        let mut biases = Vec::new();
        for (part, rows) in parts.into_iter().filter(|_| has_biases) {
            biases.extend(self.checkpoint.tensor(&(self.name(part) + ".bias"), &[rows])?.values());
        }
        let biases = has_biases.then(|| memory.constant(&biases)).transpose()?;
        let output = self.matrix("self_attn.o_proj", shape.hidden, queries)?;
        Ok((self.projections(&parts)?, Mixer::Attention { index, gains, biases }, output))
    }

    fn delta(&self, memory: &mut dyn Memory, index: usize, heads: DeltaHeads) -> Result<Projected> {
        let checkpoint = self.checkpoint;
        let input = self.projections(&[
            ("linear_attn.in_proj_qkv", heads.channels()),
            ("linear_attn.in_proj_z", heads.outputs()),
            ("linear_attn.in_proj_b", heads.value),
            ("linear_attn.in_proj_a", heads.value),
        ])?;
        let constants = [
            self.matrix("linear_attn.conv1d", heads.channels(), heads.taps)?.values(),
            checkpoint.rates(&self.name("linear_attn.A_log"), heads.value)?,
            checkpoint.tensor(&self.name("linear_attn.dt_bias"), &[heads.value])?.values(),
            self.gains("linear_attn.norm", heads.value_size)?,
        ];
        // An infinite one would switch a head off, and leave no NaN to show it.
        if constants.iter().flatten().any(|value| !value.is_finite()) {
            let why =
                format!("`{}` has a weight that is NaN or infinite", self.name("linear_attn"));
            return Err(Problem::bad_input(why));
        }
        let constants = memory.constant(&constants.concat())?;
        let output =
            self.matrix("linear_attn.out_proj", checkpoint.config.shape.hidden, heads.outputs())?;
        Ok((input, Mixer::Delta { index, heads, constants }, output))
    }
}
