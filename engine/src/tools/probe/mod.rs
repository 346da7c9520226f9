//! Runs one fused operation on seeded inputs, for the verifier's `ops` rule.
//!
//! The operation goes through the same `Backend::run` as a model's.

mod harness;

use std::collections::HashSet;

use proofmark_protocol::op::{
    BLOCK_TOKENS, Call, DeltaHeads, Heads, Operation, Outputs, Product, SQUARE_GROUP,
};
use proofmark_protocol::{Floats, Problem, Seeded};

use self::harness::{Harness, INPUT_POISON};
use crate::Result;
use crate::backend::{Backend, Layout, POISON, Parts};
use crate::batch::{self, Batch, InputBuffers, Inputs, NONE, table_width};
use crate::checkpoint::{Rotary, Tensor};
use crate::ops::{
    Attend, Buffer, Command, Delta, Embed, Finish, Gather, Kv, Linear, Norm, Op, Pick, Picked,
    Rope, Stream, qkv_width,
};

pub fn run(backend: &mut dyn Backend, call: &Call) -> Result<Outputs> {
    if call.rows.is_empty() || call.tables.is_empty() {
        return Err(Problem::bad_input("an operation needs at least one row and one block table"));
    }
    let vocab = match call.operation {
        Operation::Embed { vocab, .. } | Operation::Pick { vocab, .. } => vocab,
        _ => usize::MAX,
    };
    let attends = matches!(call.operation, Operation::Attend { .. });
    let stray = call.rows.iter().position(|row| {
        let table = call.tables.get(row.table as usize);
        row.token as usize >= vocab
            || attends && table.is_none_or(|it| row.length as usize > it.len() * BLOCK_TOKENS)
    });
    if let Some(row) = stray {
        return Err(Problem::bad_input(format!(
            "row {row} lies outside the vocabulary or its block table"
        )));
    }
    let mut harness = Harness::new(backend, call);
    let (rows, op) = harness.set_up()?;
    let commands = [Command { phase: call.phase, rows, op }];
    harness.backend.prepare(&commands)?;
    harness.backend.run(&commands)?;
    let mut outputs = harness.read_outputs()?;
    if let Some(picks) = outputs.get_mut("picks") {
        for Floats(row) in picks.rows.values_mut() {
            let picked: Picked = bytemuck::cast_slice(row)[0];
            let logprobs = [picked.top_logit, picked.forced_logit].map(|x| picked.logprob(x));
            *row = vec![picked.top as f32, logprobs[0], logprobs[1]];
        }
    }
    if let Op::Embed(Embed { table: matrix, .. }) | Op::Linear(Linear { weight: matrix, .. }) = op {
        harness.backend.free_matrix(matrix);
    }
    harness.free().map(|()| outputs)
}

impl Harness<'_> {
    fn set_up(&mut self) -> Result<(usize, Op)> {
        let (inputs, table_width) = self.upload_rows()?;
        let rows = inputs.rows;
        let outputs = inputs.outputs;
        let mut count = self.call.rows.len();
        let op = match self.call.operation {
            Operation::Embed { vocab, width, table, gain, quant } => Op::Embed(Embed {
                rows,
                table: self
                    .backend
                    .load_matrix(Parts::Stacked(&[Tensor::seeded(table, quant, vocab, width)]))?,
                gain: self.input(Layout::Plain(width), 1, gain)?,
                stream: self.stream(width, None)?,
            }),
            Operation::Project { product, squares, epsilon } => {
                let norm = self.norm(product, squares, epsilon)?;
                let out = self.output("out", Layout::Plain(product.outputs), count)?;
                self.linear(product, None, Finish::Project { norm, out, stride: product.outputs })?
            }
            Operation::Gated { product, up, squares, epsilon } => {
                let norm = self.norm(product, squares, epsilon)?;
                let out = self.output("operand", Layout::Operand(product.outputs), count)?;
                self.linear(product, Some(up), Finish::Gated { norm, out })?
            }
            Operation::Residual { product, residual, gain } => {
                let gain = self.input(Layout::Plain(product.outputs), 1, gain)?;
                let stream = self.stream(product.outputs, Some(residual))?;
                self.linear(product, None, Finish::Residual { gain, stream })?
            }
            Operation::Rope { heads, qkv, gains, theta, epsilon, hybrid } => {
                let rotary = Rotary::plain(theta, hybrid.unwrap_or(heads.size));
                self.rope(rows, heads, (qkv, hybrid.is_some()), gains, rotary, epsilon)?
            }
            Operation::Delta { heads, inputs, constants, states, epsilon } => {
                self.delta(rows, heads, [inputs, states], constants, epsilon)?
            }
            Operation::Attend { heads, queries, keys, values, gates } => {
                let qkv = Layout::Plain(qkv_width(heads, true));
                let gates = gates.map(|gates| self.input(qkv, count, gates)).transpose()?;
                let width = heads.query * heads.size;
                let kv = Kv {
                    keys: self.cache(Layout::Keys(heads), keys)?,
                    values: self.cache(Layout::Values(heads), values)?,
                    dtype: self.backend.element(Layout::Keys(heads)),
                };
                let queries = self.input(Layout::Plain(width), count, queries)?;
                let out = self.output("operand", Layout::Operand(width), count)?;
                Op::Attend(Attend {
                    rows,
                    tables: inputs.tables,
                    table_width,
                    heads,
                    queries,
                    gates,
                    kv,
                    out,
                })
            }
            Operation::Gather { width, operand, squares, ref sources } => {
                let layouts = [Layout::Operand(width), Layout::Plain(width / SQUARE_GROUP)];
                let operand = self.input(layouts[0], count, operand)?;
                let squares = self.input(layouts[1], count, squares)?;
                let from = Stream { residual: operand, operand, squares };
                count = sources.len();
                let operand = self.output("operand", layouts[0], count)?;
                let squares = self.output("squares", layouts[1], count)?;
                Op::Gather(Gather { outputs, width, from, operand, squares })
            }
            Operation::Pick { vocab, logits } => Op::Pick(Pick {
                outputs,
                vocab,
                logits: self.input(Layout::Plain(vocab), count, logits)?,
                picks: self.output("picks", Layout::Plain(size_of::<Picked>() / 4), count)?,
            }),
        };
        Ok((count, op))
    }

    fn upload_rows(&mut self) -> Result<(InputBuffers, usize)> {
        let call = self.call;
        let table_width = table_width(call.tables.iter().map(Vec::len).max().unwrap_or(0));
        let mut batch = Batch { table_width, ..Batch::default() };
        for (index, row) in call.rows.iter().enumerate() {
            let token = row.token;
            let position = row.position;
            let length = row.length;
            let table = row.table;
            // The protocol calls a cache row `slot`, and a slot `state`.
            let cache_row = row.slot.unwrap_or(NONE);
            let slot = row.state.unwrap_or(NONE);
            batch.rows.push(batch::Row { token, position, length, cache_row, table, slot });
            batch
                .outputs
                .push(batch::Output { forced: token, ..batch::Output::greedy(index as u32) });
        }
        if let Operation::Gather { sources, .. } = &call.operation {
            batch.outputs = sources.iter().copied().map(batch::Output::greedy).collect();
        }
        for (index, table) in call.tables.iter().enumerate() {
            batch.tables.extend(table);
            batch.tables.resize((index + 1) * table_width, 0);
        }
        let mut inputs = Inputs::default();
        inputs.fill(&batch, batch.extent());
        Ok((batch.extent().buffers(self.upload(inputs.bytes())?), table_width))
    }

    fn cache_rows(&self) -> usize {
        (self.call.tables.iter().flatten().max().map_or(0, |block| *block as usize) + 1)
            * BLOCK_TOKENS
    }

    fn cache(&mut self, layout: Layout, seeded: Seeded) -> Result<Buffer> {
        let mut attended = HashSet::new();
        for row in &self.call.rows {
            let table = &self.call.tables[row.table as usize];
            let cache_row =
                |at: usize| table[at / BLOCK_TOKENS] as usize * BLOCK_TOKENS + at % BLOCK_TOKENS;
            attended.extend((0..row.length as usize).map(cache_row));
        }
        let filled = attended.into_iter().map(|cache_row| (cache_row, seeded));
        Ok(self.guarded_buffer(layout, self.cache_rows(), INPUT_POISON, filled)?.buffer())
    }

    fn stream(&mut self, width: usize, residual: Option<Seeded>) -> Result<Stream> {
        let rows = self.call.rows.len();
        let filled = (0..rows).filter_map(|row| Some((row, residual?)));
        let residual = self.guarded_buffer(Layout::Plain(width), rows, [POISON; 2], filled)?;
        Ok(Stream {
            residual: self.watch("residual", residual),
            operand: self.output("operand", Layout::Operand(width), rows)?,
            squares: self.output("squares", Layout::Plain(width / SQUARE_GROUP), rows)?,
        })
    }

    fn norm(&mut self, product: Product, squares: Seeded, epsilon: f32) -> Result<Norm> {
        let layout = Layout::Plain(product.inputs / SQUARE_GROUP);
        Ok(Norm { squares: self.input(layout, self.call.rows.len(), squares)?, epsilon })
    }

    fn linear(&mut self, product: Product, up: Option<Seeded>, finish: Finish) -> Result<Op> {
        let Product { inputs, outputs, operand, weight, quant } = product;
        let tensor = |seeded| Tensor::seeded(seeded, quant, outputs, inputs);
        let weight = match up {
            None => self.backend.load_matrix(Parts::Stacked(&[tensor(weight)]))?,
            Some(up) => self.backend.load_matrix(Parts::Gated(&[weight, up].map(tensor)))?,
        };
        let operand = self.input(Layout::Operand(inputs), self.call.rows.len(), operand)?;
        Ok(Op::Linear(Linear { operand, weight, finish }))
    }

    fn rope(
        &mut self,
        rows: Buffer,
        heads: Heads,
        (qkv, gated): (Seeded, bool),
        gains: Option<[Seeded; 2]>,
        rotary: Rotary,
        epsilon: f32,
    ) -> Result<Op> {
        let count = self.call.rows.len();
        let last = self.call.rows.iter().map(|row| row.position as usize).max().unwrap_or(0);
        let gains = gains.map(|pair| self.constants(pair.map(|gain| (gain, heads.size))));
        Ok(Op::Rope(Rope {
            rows,
            heads,
            qkv: self.input(Layout::Plain(qkv_width(heads, gated)), count, qkv)?,
            gated,
            gains: gains.transpose()?,
            epsilon,
            // With spare positions, reading the wrong one gives a wrong value and no crash.
            angles: self.upload(bytemuck::cast_slice(&rotary.table(last + 8)))?,
            rotated: rotary.dimensions(),
            queries: self.output("queries", Layout::Plain(heads.query * heads.size), count)?,
            kv: Kv {
                keys: self.output("keys", Layout::Keys(heads), self.cache_rows())?,
                values: self.output("values", Layout::Values(heads), self.cache_rows())?,
                dtype: self.backend.element(Layout::Keys(heads)),
            },
        }))
    }

    fn delta(
        &mut self,
        rows: Buffer,
        heads: DeltaHeads,
        [inputs, states]: [Seeded; 2],
        constants: [Seeded; 4],
        epsilon: f32,
    ) -> Result<Op> {
        let call = self.call;
        let sizes = [heads.channels() * heads.taps, heads.value, heads.value, heads.value_size];
        let firsts = call.rows.chunk_by(|a, b| a.state == b.state).map(|rows| rows[0]);
        let slots = firsts.filter(|row| row.position > 0).filter_map(|row| row.state);
        let resumed = slots.flat_map(|slot| (slot as usize * heads.value..).take(heads.value));
        let slots = call.rows.iter().filter_map(|row| row.state).max().unwrap_or(0) as usize + 1;
        let layout = Layout::Plain(heads.record());
        let guarded = self.guarded_buffer(
            layout,
            slots * heads.value,
            [POISON; 2],
            resumed.map(|at| (at, states)),
        )?;
        Ok(Op::Delta(Delta {
            rows,
            sequences: call.tables.len(),
            heads,
            inputs: self.input(Layout::Plain(heads.inputs()), call.rows.len(), inputs)?,
            constants: self.constants(constants.into_iter().zip(sizes))?,
            epsilon,
            states: self.watch("states", guarded),
            out: self.output("operand", Layout::Operand(heads.outputs()), call.rows.len())?,
        }))
    }

    /// Uploads the given number of values of each part, one part after the other.
    fn constants(&mut self, parts: impl IntoIterator<Item = (Seeded, usize)>) -> Result<Buffer> {
        let values =
            parts.into_iter().flat_map(|(seeded, size)| (0..size).map(move |i| seeded.value(i)));
        self.upload(bytemuck::cast_slice(&values.collect::<Vec<f32>>()))
    }
}
