//! Runs one fused operation on seeded inputs, for the verifier's `ops` rule.
//!
//! The operation goes through the same `Backend::run` as a model's.

mod check;
mod harness;
#[cfg(test)]
mod tests;
mod tilings;

use proofmark_protocol::op::{
    BLOCK_TOKENS, Call, DeltaHeads, Heads, Operation, Outputs, Product, SQUARE_GROUP,
};
use proofmark_protocol::quant::Quant;
use proofmark_protocol::{Floats, Phase, Seeded};

use self::harness::{Harness, INPUT_POISON};
pub use self::tilings::{excerpt, tilings};
use crate::Result;
use crate::backend::{Backend, Layout, POISON, Parts, ROW_ALIGNMENT};
use crate::batch::{self, Batch, InputBuffers, Inputs, NONE, table_width};
use crate::checkpoint::{MAX_DIMENSION, Rotary, Tensor};
use crate::ops::{
    Attend, Buffer, Command, Delta, Embed, Finish, Gather, Kv, Linear, Matrix, Norm, Op, Pick,
    Picked, Rope, Stream, qkv_width,
};

pub fn run(backend: &mut dyn Backend, call: &Call) -> Result<Outputs> {
    run_tiled(backend, call).map(|(_, outputs)| outputs)
}

/// Also returns the name of the tiling that ran, if there was one.
fn run_tiled(backend: &mut dyn Backend, call: &Call) -> Result<(Option<String>, Outputs)> {
    let mut harness = Harness::new(backend, call);
    let (rows, op) = harness.set_up()?;
    let commands = [Command { phase: call.phase, rows, op }];
    harness.backend.prepare(&commands)?;
    harness.backend.run(&commands)?;
    let tiling = harness.backend.tiling(&commands[0]);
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
    harness.free().map(|()| (tiling, outputs))
}

impl Harness<'_> {
    /// Checks the call and makes its buffers. Returns the operation with its number of rows.
    fn set_up(&mut self) -> Result<(usize, Op)> {
        let call = self.call;
        let (inputs, table_width) = self.upload_rows()?;
        let rows = inputs.rows;
        let outputs = inputs.outputs;
        let mut count = call.rows.len();
        let op = match call.operation {
            Operation::Embed { vocab, width, table, gain, quant } => {
                check::tokens(call, vocab)?;
                check::width("`width`", width)?;
                Op::Embed(Embed {
                    rows,
                    table: self.matrix(table, None, quant, vocab, width)?,
                    multiplier: 1.0,
                    gain: self.input(Layout::Plain(width), 1, gain)?,
                    stream: self.stream(width, None)?,
                })
            }
            Operation::Project { product, squares, epsilon } => {
                check::size("`outputs`", product.outputs, 1, MAX_DIMENSION)?;
                check::width("`inputs`", product.inputs)?;
                let norm = self.norm(product, squares, epsilon)?;
                let out = self.output("out", Layout::Plain(product.outputs), count)?;
                self.linear(product, None, Finish::Project { norm, out, stride: product.outputs })?
            }
            Operation::Gated { product, up, squares, epsilon } => {
                check::width("`outputs`", product.outputs)?;
                check::width("`inputs`", product.inputs)?;
                let norm = self.norm(product, squares, epsilon)?;
                let out = self.output("operand", Layout::Operand(product.outputs), count)?;
                self.linear(product, Some(up), Finish::Gated { norm, out })?
            }
            Operation::Up { product, gates, squares, epsilon } => {
                check::width("`outputs`", product.outputs)?;
                check::width("`inputs`", product.inputs)?;
                let norm = self.norm(product, squares, epsilon)?;
                let gates = self.input(Layout::Plain(product.outputs), count, gates)?;
                let out = self.output("operand", Layout::Operand(product.outputs), count)?;
                self.linear(product, None, Finish::Up { norm, gates, out })?
            }
            Operation::Residual { product, residual, gain } => {
                check::width("`outputs`", product.outputs)?;
                check::width("`inputs`", product.inputs)?;
                let gain = self.input(Layout::Plain(product.outputs), 1, gain)?;
                let stream = self.stream(product.outputs, Some(residual))?;
                self.linear(product, None, Finish::Residual { gain, stream })?
            }
            Operation::Rope { heads, qkv, gains, theta, epsilon, hybrid } => {
                let rotated = hybrid.unwrap_or(heads.size);
                check::rope(call, heads, theta, rotated, self.cache_rows())?;
                check::epsilon(epsilon)?;
                let rotary = Rotary::plain(theta, rotated);
                self.rope(rows, heads, (qkv, hybrid.is_some()), gains, rotary, epsilon)?
            }
            Operation::Delta { heads, inputs, constants, states, epsilon } => {
                check::delta(call, heads)?;
                check::epsilon(epsilon)?;
                self.delta(rows, heads, [inputs, states], constants, epsilon)?
            }
            Operation::Attend { heads, queries, keys, values, gates } => {
                check::attend(call, heads)?;
                if call.phase == Phase::Decode {
                    // A GPU may keep a partial result for each block of each query.
                    self.reserve(count * table_width * heads.query * (heads.size + 2), 2)?;
                }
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
                check::width("`width`", width)?;
                check::sources(call, sources)?;
                let layouts = [Layout::Operand(width), Layout::Plain(width / SQUARE_GROUP)];
                let operand = self.input(layouts[0], count, operand)?;
                let squares = self.input(layouts[1], count, squares)?;
                let from = Stream { residual: operand, operand, squares };
                count = sources.len();
                let operand = self.output("operand", layouts[0], count)?;
                let squares = self.output("squares", layouts[1], count)?;
                Op::Gather(Gather { outputs, width, from, operand, squares })
            }
            Operation::Pick { vocab, logits } => {
                check::tokens(call, vocab)?;
                Op::Pick(Pick {
                    outputs,
                    vocab,
                    logits: self.input(Layout::Plain(vocab), count, logits)?,
                    picks: self.output("picks", Layout::Plain(size_of::<Picked>() / 4), count)?,
                })
            }
        };
        Ok((count, op))
    }

    fn upload_rows(&mut self) -> Result<(InputBuffers, usize)> {
        let call = self.call;
        check::batch(call)?;
        let table_width = table_width(call.tables.iter().map(Vec::len).max().unwrap_or(0));
        self.reserve(call.tables.len() * table_width, 4)?;
        let mut batch = Batch { table_width, ..Batch::default() };
        for (index, row) in call.rows.iter().enumerate() {
            let token = row.token;
            let position = row.position;
            let length = row.length;
            let table = row.table;
            // The protocol calls a cache row `slot`, and a slot `state`.
            let cache_row = row.slot.unwrap_or(NONE);
            let slot = row.state.unwrap_or(NONE);
            batch.rows.push(batch::Row {
                token,
                position,
                length,
                cache_row,
                table,
                slot,
                snapshot: NONE,
            });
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
        let call = self.call;
        let mut lengths = vec![0; call.tables.len()];
        for row in &call.rows {
            let longest = &mut lengths[row.table as usize];
            *longest = (row.length as usize).max(*longest);
        }
        let attended = call.tables.iter().zip(lengths).flat_map(|(table, length)| {
            (0..length)
                .map(|at| table[at / BLOCK_TOKENS] as usize * BLOCK_TOKENS + at % BLOCK_TOKENS)
        });
        let filled = attended.map(|cache_row| (cache_row, seeded));
        Ok(self.guarded_buffer(layout, self.cache_rows(), INPUT_POISON, filled)?.buffer())
    }

    fn stream(&mut self, width: usize, residual: Option<Seeded>) -> Result<Stream> {
        let rows = self.call.rows.len();
        let filled = (0..rows).filter_map(|row| Some((row, residual?)));
        let residual = self.guarded_buffer(Layout::Plain(width), rows, [POISON; 2], filled)?;
        Ok(Stream {
            residual: self.watch("residual", residual)?,
            operand: self.output("operand", Layout::Operand(width), rows)?,
            squares: self.output("squares", Layout::Plain(width / SQUARE_GROUP), rows)?,
        })
    }

    fn norm(&mut self, product: Product, squares: Seeded, epsilon: f32) -> Result<Norm> {
        check::epsilon(epsilon)?;
        let layout = Layout::Plain(product.inputs / SQUARE_GROUP);
        Ok(Norm { squares: self.input(layout, self.call.rows.len(), squares)?, epsilon })
    }

    /// With `up`, the matrix is that of a gated product.
    fn matrix(
        &mut self,
        weight: Seeded,
        up: Option<Seeded>,
        quant: Option<Quant>,
        rows: usize,
        columns: usize,
    ) -> Result<Matrix> {
        if let Some(quant) = quant {
            check::size("the width of a quantised row", columns, quant.block(), MAX_DIMENSION)?;
        }
        let parts = 1 + usize::from(up.is_some());
        self.reserve(parts * rows.next_multiple_of(ROW_ALIGNMENT) * columns, 1)?;
        let tensor = |seeded| Tensor::seeded(seeded, quant, rows, columns);
        match up {
            None => self.backend.load_matrix(Parts::Stacked(&[tensor(weight)])),
            Some(up) => self.backend.load_matrix(Parts::Gated(&[weight, up].map(tensor))),
        }
    }

    fn linear(&mut self, product: Product, up: Option<Seeded>, finish: Finish) -> Result<Op> {
        let Product { inputs, outputs, operand, weight, quant } = product;
        let weight = self.matrix(weight, up, quant, outputs, inputs)?;
        let operand = self.input(Layout::Operand(inputs), self.call.rows.len(), operand)?;
        Ok(Op::Linear(Linear { operand, weight, finish, routing: None }))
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
        // With spare positions, reading the wrong one gives a wrong value and no crash.
        let positions = last + 8;
        self.reserve(positions * rotary.dimensions(), 2)?;
        let gains = gains.map(|pair| self.constants(pair.map(|gain| (gain, heads.size))));
        Ok(Op::Rope(Rope {
            rows,
            heads,
            qkv: self.input(Layout::Plain(qkv_width(heads, gated)), count, qkv)?,
            gated,
            gains: gains.transpose()?,
            biases: None,
            query_multiplier: 1.0,
            epsilon,
            angles: self.upload(bytemuck::cast_slice(&rotary.table(positions)))?,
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
        self.reserve(sizes.iter().sum(), 3)?;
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
            states: self.watch("states", guarded)?,
            snapshots: None,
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
