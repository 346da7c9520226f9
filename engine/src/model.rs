//! Llama and Qwen3, written once as a list of fused operations.

use proofmark_protocol::Phase;
use proofmark_protocol::op::SQUARE_GROUP;

use crate::Result;
use crate::backend::{Layout, Memory, Parts};
use crate::batch::{Extent, InputBuffers};
use crate::checkpoint::{Checkpoint, Config, EMBEDDING, FINAL_NORM, Family, HEAD};
use crate::ops::{
    Attend, Buffer, Command, Embed, Finish, Gather, Kv, Linear, Matrix, Norm, Op, Pick, Picked,
    Rope, Stream,
};

pub struct Model {
    pub config: Config,
    embedding: Matrix,
    first_gain: Buffer,
    layers: Vec<Layer>,
    head: Matrix,
    angles: Buffer,
}

struct Layer {
    qkv: Matrix,
    head_gains: Option<Buffer>,
    output: Matrix,
    mlp_gain: Buffer,
    gate_up: Matrix,
    down: Matrix,
    /// The weights of the norm that follows this layer, which its last product applies.
    next_gain: Buffer,
}

/// The activations of the layers.
#[derive(Clone, Copy)]
pub struct Scratch {
    pub rows: usize,
    stream: Stream,
    qkv: Buffer,
    queries: Buffer,
    attended: Buffer,
    activated: Buffer,
}

/// The buffers behind the last layer, with a row for each output.
#[derive(Clone, Copy)]
pub struct HeadBuffers {
    operand: Buffer,
    squares: Buffer,
    pub logits: Buffer,
    pub picks: Buffer,
}

/// Everything besides the weights that one forward pass touches.
pub struct Pass<'a> {
    pub phase: Phase,
    pub extent: Extent,
    pub inputs: InputBuffers,
    pub scratch: Scratch,
    pub head: HeadBuffers,
    pub cache: &'a [Kv],
}

impl Model {
    pub fn load(memory: &mut dyn Memory, checkpoint: &Checkpoint, context: usize) -> Result<Self> {
        let config = checkpoint.config.clone();
        let shape = config.shape;
        let mut table = |name| {
            memory.load_matrix(Parts::Stacked(&[checkpoint.matrix(
                name,
                shape.vocab,
                shape.hidden,
            )?]))
        };
        let embedding = table(EMBEDDING)?;
        let head = if config.tied { embedding } else { table(HEAD)? };
        Ok(Self {
            embedding,
            head,
            first_gain: memory.constant(&checkpoint.gains(&input_norm(0), shape.hidden)?)?,
            layers: (0..shape.layers)
                .map(|index| Layer::load(memory, checkpoint, index))
                .collect::<Result<_>>()?,
            angles: memory.constant(&angles(config.theta, shape.head_size, context))?,
            config,
        })
    }

    /// Replaces `commands` with those of one forward pass.
    pub fn forward(&self, pass: &Pass, commands: &mut Vec<Command>) {
        let Pass { phase, extent, inputs, scratch, head, cache } = *pass;
        let Scratch { stream, qkv, queries, attended, activated, .. } = scratch;
        let (heads, epsilon, rows) = (self.config.heads(), self.config.epsilon, inputs.rows);
        let norm = Norm { squares: stream.squares, epsilon };
        let linear = |operand, weight, finish| Op::Linear(Linear { operand, weight, finish });

        commands.clear();
        let mut push = |op| commands.push(Command { phase, rows: extent.rows, op });
        push(Op::Embed(Embed { rows, table: self.embedding, gain: self.first_gain, stream }));
        for (layer, &kv) in self.layers.iter().zip(cache) {
            let (gains, angles) = (layer.head_gains, self.angles);
            let (tables, table_width) = (inputs.tables, extent.table_width);
            push(linear(stream.operand, layer.qkv, Finish::Project { norm, out: qkv }));
            push(Op::Rope(Rope { rows, heads, qkv, gains, epsilon, angles, queries, kv }));
            push(Op::Attend(Attend {
                rows,
                tables,
                table_width,
                heads,
                queries,
                kv,
                out: attended,
            }));
            push(linear(attended, layer.output, Finish::Residual { gain: layer.mlp_gain, stream }));
            push(linear(stream.operand, layer.gate_up, Finish::Gated { norm, out: activated }));
            push(linear(activated, layer.down, Finish::Residual { gain: layer.next_gain, stream }));
        }
        if extent.outputs == 0 {
            return;
        }

        // The head has at most a row for each sequence, so it takes the decode kernels.
        let mut push =
            |op| commands.push(Command { phase: Phase::Decode, rows: extent.outputs, op });
        let (outputs, shape) = (inputs.outputs, self.config.shape);
        let (operand, squares) = match phase {
            Phase::Decode => (stream.operand, stream.squares),
            Phase::Prefill => {
                let HeadBuffers { operand, squares, .. } = head;
                push(Op::Gather(Gather {
                    outputs,
                    width: shape.hidden,
                    from: stream,
                    operand,
                    squares,
                }));
                (operand, squares)
            }
        };
        let HeadBuffers { logits, picks, .. } = head;
        let norm = Norm { squares, epsilon };
        push(linear(operand, self.head, Finish::Project { norm, out: logits }));
        let pick = Pick { outputs, vocab: shape.vocab, logits, picks };
        push(Op::Pick(pick));
        if extent.samples {
            push(Op::Sample(pick));
        }
    }
}

fn input_norm(layer: usize) -> String {
    format!("model.layers.{layer}.input_layernorm.weight")
}

impl Layer {
    fn load(memory: &mut dyn Memory, checkpoint: &Checkpoint, index: usize) -> Result<Self> {
        let shape = checkpoint.config.shape;
        let (hidden, size) = (shape.hidden, shape.head_size);
        let name = |part: &str| format!("model.layers.{index}.{part}.weight");
        let matrix = |part, rows, columns| checkpoint.matrix(&name(part), rows, columns);
        let gains = |part, width| checkpoint.gains(&name(part), width);
        let head_gains = match checkpoint.config.family {
            Family::Llama => None,
            Family::Qwen3 => {
                let both = [gains("self_attn.q_norm", size)?, gains("self_attn.k_norm", size)?];
                Some(memory.constant(&both.concat())?)
            }
        };
        let next_norm =
            if index + 1 == shape.layers { FINAL_NORM.into() } else { input_norm(index + 1) };
        let qkv = [
            matrix("self_attn.q_proj", shape.heads * size, hidden)?,
            matrix("self_attn.k_proj", shape.kv_heads * size, hidden)?,
            matrix("self_attn.v_proj", shape.kv_heads * size, hidden)?,
        ];
        let output = [matrix("self_attn.o_proj", hidden, shape.heads * size)?];
        let gate_up = [
            matrix("mlp.gate_proj", shape.mlp, hidden)?,
            matrix("mlp.up_proj", shape.mlp, hidden)?,
        ];
        let down = [matrix("mlp.down_proj", hidden, shape.mlp)?];
        Ok(Self {
            qkv: memory.load_matrix(Parts::Stacked(&qkv))?,
            head_gains,
            output: memory.load_matrix(Parts::Stacked(&output))?,
            mlp_gain: memory.constant(&gains("post_attention_layernorm", hidden)?)?,
            gate_up: memory.load_matrix(Parts::Gated(&gate_up))?,
            down: memory.load_matrix(Parts::Stacked(&down))?,
            next_gain: memory.constant(&checkpoint.gains(&next_norm, hidden)?)?,
        })
    }
}

impl Scratch {
    pub fn new(memory: &mut dyn Memory, config: &Config, rows: usize) -> Result<Self> {
        let shape = config.shape;
        let mut buffer = |layout| memory.allocate_rows(layout, rows);
        Ok(Self {
            rows,
            stream: Stream {
                residual: buffer(Layout::Plain(shape.hidden))?,
                operand: buffer(Layout::Operand(shape.hidden))?,
                squares: buffer(Layout::Plain(shape.hidden / SQUARE_GROUP))?,
            },
            qkv: buffer(Layout::Plain((shape.heads + 2 * shape.kv_heads) * shape.head_size))?,
            queries: buffer(Layout::Plain(shape.heads * shape.head_size))?,
            attended: buffer(Layout::Operand(shape.heads * shape.head_size))?,
            activated: buffer(Layout::Operand(shape.mlp))?,
        })
    }
    pub fn buffers(self) -> [Buffer; 7] {
        let Stream { residual, operand, squares } = self.stream;
        [residual, operand, squares, self.qkv, self.queries, self.attended, self.activated]
    }
}

impl HeadBuffers {
    pub fn new(memory: &mut dyn Memory, config: &Config, outputs: usize) -> Result<Self> {
        let shape = config.shape;
        Ok(Self {
            operand: memory.allocate_rows(Layout::Operand(shape.hidden), outputs)?,
            squares: memory.allocate_rows(Layout::Plain(shape.hidden / SQUARE_GROUP), outputs)?,
            logits: memory.allocate(outputs * shape.vocab * size_of::<f32>())?,
            picks: memory.allocate(outputs * size_of::<Picked>())?,
        })
    }
}

/// The rotary table. The angles are F32 products, as in transformers.
pub fn angles(theta: f32, size: usize, positions: usize) -> Vec<f32> {
    let frequencies: Vec<f32> =
        (0..size / 2).map(|pair| 1.0 / theta.powf((2 * pair) as f32 / size as f32)).collect();
    let mut table = Vec::with_capacity(positions * size);
    for position in 0..positions {
        let angles = frequencies.iter().map(|frequency| position as f32 * frequency);
        table.extend(angles.clone().map(f32::cos).chain(angles.map(f32::sin)));
    }
    table
}
