//! Runs one fused operation on seeded inputs, for the verifier's `ops` rule.
//!
//! The operation goes through the same `Backend::run` as a model's. Its outputs start as NaN and
//! lie between guards, so a missing write and a stray one both show.

use std::collections::HashSet;

use proofmark_protocol::op::{
    BLOCK_TOKENS, Call, Heads, Operation, Output, Outputs, Product, SQUARE_GROUP,
};
use proofmark_protocol::{Floats, Problem, Seeded};

use crate::Result;
use crate::backend::{Backend, Element, Layout, POISON, Parts, ROW_ALIGNMENT};
use crate::batch::{self, Batch, InputBuffers, Inputs, NONE};
use crate::checkpoint::Tensor;
use crate::model::angles;
use crate::ops::{
    Attend, Buffer, Command, Embed, Finish, Gather, Kv, Linear, Matrix, Norm, Op, Pick, Picked,
    Rope, Stream,
};
use crate::scheduler::table_width;
use crate::settings::Dtype;

/// Around inputs, another NaN: a result computed from it then differs from an untouched output.
const INPUT_POISON: [u8; 2] = [0xff, 0x7f];
const GUARD_BYTES: usize = 4096;

pub fn run(backend: &mut dyn Backend, call: &Call) -> Result<Outputs> {
    if call.rows.is_empty() || call.tables.is_empty() {
        return Err(Problem::bad_input("an operation needs at least one row and one block table"));
    }
    let mut bench = Bench { backend, call, allocations: Vec::new(), watched: Vec::new() };
    let (rows, op) = bench.set_up()?;
    let commands = [Command { phase: call.phase, rows, op }];
    bench.backend.prepare(&commands)?;
    bench.backend.run(&commands)?;
    let mut outputs = bench.read_outputs()?;
    if let Some(picks) = outputs.get_mut("picks") {
        for Floats(row) in picks.rows.values_mut() {
            let picked: Picked = bytemuck::cast_slice(row)[0];
            let logprobs = [picked.top_logit, picked.forced_logit].map(|x| picked.logprob(x));
            *row = vec![picked.top as f32, logprobs[0], logprobs[1]];
        }
    }
    bench.allocations.into_iter().try_for_each(|buffer| bench.backend.free(buffer))?;
    Ok(outputs)
}

struct Bench<'a> {
    backend: &'a mut dyn Backend,
    call: &'a Call,
    allocations: Vec<Buffer>,
    watched: Vec<(&'static str, Held)>,
}

/// A buffer between its guards.
#[derive(Clone, Copy)]
struct Held {
    start: Buffer,
    layout: Layout,
    rows: usize,
}

impl Held {
    fn buffer(self) -> Buffer {
        self.start.at(GUARD_BYTES)
    }
}

impl Bench<'_> {
    fn set_up(&mut self) -> Result<(usize, Op)> {
        let (inputs, table_width) = self.upload_rows()?;
        let (rows, outputs, mut count) = (inputs.rows, inputs.outputs, self.call.rows.len());
        let op = match self.call.operation {
            Operation::Embed { vocab, width, table, gain } => Op::Embed(Embed {
                rows,
                table: self.matrix(table, vocab, width)?,
                gain: self.input(Layout::Plain(width), 1, gain)?,
                stream: self.stream(width, None)?,
            }),
            Operation::Project { product, squares, epsilon } => {
                let norm = self.norm(product, squares, epsilon)?;
                let out = self.output("out", Layout::Plain(product.outputs), count)?;
                self.linear(product, None, Finish::Project { norm, out })?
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
            Operation::Rope { heads, qkv, gains, theta, epsilon } => {
                self.rope(rows, heads, qkv, gains, theta, epsilon)?
            }
            Operation::Attend { heads, queries, keys, values } => {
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
            let (token, position, length, table) = (row.token, row.position, row.length, row.table);
            let slot = row.slot.unwrap_or(NONE);
            batch.rows.push(batch::Row { token, position, length, slot, table });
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

    fn upload(&mut self, bytes: &[u8]) -> Result<Buffer> {
        let buffer = self.backend.allocate(bytes.len())?;
        self.allocations.push(buffer);
        self.backend.upload(buffer, bytes)?;
        Ok(buffer)
    }

    /// A poisoned buffer, with seeded values in the rows that `filled` yields.
    fn hold(
        &mut self,
        layout: Layout,
        rows: usize,
        poison: [u8; 2],
        filled: impl IntoIterator<Item = (usize, Seeded)>,
    ) -> Result<Held> {
        let mut image = poison.repeat(self.backend.bytes(layout, rows) / 2 + GUARD_BYTES);
        let body = &mut image[GUARD_BYTES..];
        for (row, seeded) in filled {
            for column in 0..layout.width() {
                let index = self.backend.index(layout, row, column);
                let value = seeded.value(row * layout.width() + column);
                match self.backend.element(layout) {
                    Dtype::Fp8 => body[index] = u8::from_f32(value),
                    Dtype::F32 => body.as_chunks_mut().0[index] = value.to_le_bytes(),
                    Dtype::Bf16 => {
                        body.as_chunks_mut().0[index] = u16::from_f32(value).to_le_bytes()
                    }
                }
            }
        }
        Ok(Held { start: self.upload(&image)?, layout, rows })
    }

    fn input(&mut self, layout: Layout, rows: usize, seeded: Seeded) -> Result<Buffer> {
        Ok(self.hold(layout, rows, INPUT_POISON, (0..rows).map(|row| (row, seeded)))?.buffer())
    }

    fn watch(&mut self, name: &'static str, held: Held) -> Buffer {
        self.watched.push((name, held));
        held.buffer()
    }

    fn output(&mut self, name: &'static str, layout: Layout, rows: usize) -> Result<Buffer> {
        let held = self.hold(layout, rows, [POISON; 2], [])?;
        Ok(self.watch(name, held))
    }

    fn cache_rows(&self) -> usize {
        (self.call.tables.iter().flatten().max().map_or(0, |block| *block as usize) + 1)
            * BLOCK_TOKENS
    }

    fn cache(&mut self, layout: Layout, seeded: Seeded) -> Result<Buffer> {
        let mut attended = HashSet::new();
        for row in &self.call.rows {
            let table = &self.call.tables[row.table as usize];
            let slot =
                |at: usize| table[at / BLOCK_TOKENS] as usize * BLOCK_TOKENS + at % BLOCK_TOKENS;
            attended.extend((0..row.length as usize).map(slot));
        }
        let filled = attended.into_iter().map(|slot| (slot, seeded));
        Ok(self.hold(layout, self.cache_rows(), INPUT_POISON, filled)?.buffer())
    }

    fn stream(&mut self, width: usize, residual: Option<Seeded>) -> Result<Stream> {
        let rows = self.call.rows.len();
        let filled = (0..rows).filter_map(|row| Some((row, residual?)));
        let residual = self.hold(Layout::Plain(width), rows, [POISON; 2], filled)?;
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

    fn matrix(&mut self, seeded: Seeded, rows: usize, columns: usize) -> Result<Matrix> {
        self.backend.load_matrix(Parts::Stacked(&[Tensor::seeded(seeded, rows, columns)]))
    }

    fn linear(&mut self, product: Product, up: Option<Seeded>, finish: Finish) -> Result<Op> {
        let Product { inputs, outputs, operand, weight } = product;
        let weight = match up {
            None => self.matrix(weight, outputs, inputs)?,
            Some(up) => {
                let pair = [weight, up].map(|seeded| Tensor::seeded(seeded, outputs, inputs));
                self.backend.load_matrix(Parts::Gated(&pair))?
            }
        };
        let operand = self.input(Layout::Operand(inputs), self.call.rows.len(), operand)?;
        Ok(Op::Linear(Linear { operand, weight, finish }))
    }

    fn rope(
        &mut self,
        rows: Buffer,
        heads: Heads,
        qkv: Seeded,
        gains: Option<[Seeded; 2]>,
        theta: f32,
        epsilon: f32,
    ) -> Result<Op> {
        let count = self.call.rows.len();
        let last = self.call.rows.iter().map(|row| row.position as usize).max().unwrap_or(0);
        let gains = gains.map(|pair| {
            let values = pair.iter().flat_map(|gain| (0..heads.size).map(|i| gain.value(i)));
            self.upload(bytemuck::cast_slice(&values.collect::<Vec<f32>>()))
        });
        Ok(Op::Rope(Rope {
            rows,
            heads,
            qkv: self.input(
                Layout::Plain((heads.query + 2 * heads.kv) * heads.size),
                count,
                qkv,
            )?,
            gains: gains.transpose()?,
            epsilon,
            // Spare positions, so that reading the wrong one gives a wrong value and no crash.
            angles: self.upload(bytemuck::cast_slice(&angles(theta, heads.size, last + 8)))?,
            queries: self.output("queries", Layout::Plain(heads.query * heads.size), count)?,
            kv: Kv {
                keys: self.output("keys", Layout::Keys(heads), self.cache_rows())?,
                values: self.output("values", Layout::Values(heads), self.cache_rows())?,
                dtype: self.backend.element(Layout::Keys(heads)),
            },
        }))
    }

    fn read_outputs(&mut self) -> Result<Outputs> {
        let mut outputs = Outputs::new();
        for &(name, Held { start, layout, rows }) in &self.watched {
            let mut image = vec![0; self.backend.bytes(layout, rows) + 2 * GUARD_BYTES];
            self.backend.download(start, &mut image)?;
            let (before, rest) = image.split_at(GUARD_BYTES);
            let (body, after) = rest.split_at(rest.len() - GUARD_BYTES);
            let guard_damage = before.iter().chain(after).filter(|byte| **byte != POISON).count();
            let mut output = Output { guard_damage, ..Output::default() };
            let dtype = self.backend.element(layout);
            for row in 0..rows.next_multiple_of(ROW_ALIGNMENT) {
                let elements = (0..layout.width()).map(|column| {
                    &body[self.backend.index(layout, row, column) * dtype.bytes()..]
                        [..dtype.bytes()]
                });
                if elements.clone().flatten().any(|byte| *byte != POISON) {
                    let values = elements.map(|bytes| match dtype {
                        Dtype::Fp8 => bytes[0].to_f32(),
                        Dtype::F32 => bytemuck::pod_read_unaligned(bytes),
                        Dtype::Bf16 => bytemuck::pod_read_unaligned::<u16>(bytes).to_f32(),
                    });
                    output.rows.insert(row, Floats(values.collect()));
                }
            }
            outputs.insert(name.into(), output);
        }
        Ok(outputs)
    }
}
