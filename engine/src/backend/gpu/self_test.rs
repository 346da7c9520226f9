//! A known-answer test of the matrix tile and of one graph replay, before a device is trusted.

use proofmark_protocol::{Phase, Problem, Seeded};

use super::{Gpu, tiled};
use crate::Result;
use crate::backend::{Backend, Layout, Memory, Parts};
use crate::checkpoint::Tensor;
use crate::ops::{Command, Finish, Linear, Norm, Op};

const ROWS: usize = 16;
const COLUMNS: usize = 32;
/// A wrong layout is off by about 1, and rounding by about a millionth.
const BOUND: f32 = 1e-3;

pub fn run(gpu: &mut Gpu, with_graph: bool) -> Result<()> {
    let weights = Seeded::centred(0, "weights", 0.2);
    let weight =
        gpu.load_matrix(Parts::Stacked(&[Tensor::seeded(weights, None, ROWS, COLUMNS)]))?;
    let operand = gpu.allocate_rows(Layout::Operand(COLUMNS), ROWS)?;
    // These squares make the norm's scale 1.
    let norm = Norm { squares: gpu.constant(&[16.0; ROWS * 2])?, epsilon: 0.0 };
    let out = gpu.allocate(ROWS * ROWS * size_of::<f32>())?;
    let op = Op::Linear(Linear {
        operand,
        weight,
        finish: Finish::Project { norm, out, stride: ROWS },
        routing: None,
    });
    let commands = [Command { phase: Phase::Prefill, rows: ROWS, op }];
    gpu.prepare(&commands)?;

    let check = |gpu: &mut Gpu, what: &str, submit: &dyn Fn(&Gpu) -> Result<()>| {
        let values = Seeded::centred(0, what, 1.0);
        let mut tile = [0u16; ROWS * COLUMNS];
        let mut found = [0f32; ROWS * ROWS];
        for index in 0..tile.len() {
            tile[tiled(index / COLUMNS, index % COLUMNS, COLUMNS)] = values.bf16(index).to_bits();
        }
        gpu.upload(operand, bytemuck::cast_slice(&tile))?;
        submit(gpu)?;
        gpu.download(out, bytemuck::cast_slice_mut(&mut found))?;
        let right = found.iter().enumerate().all(|(index, found)| {
            let term = |k| {
                values.value(index / ROWS * COLUMNS + k) * weights.value(index % ROWS * COLUMNS + k)
            };
            (found - (0..COLUMNS).map(term).sum::<f32>()).abs() < BOUND
        });
        let device = &gpu.queue.device;
        if right {
            Ok(())
        } else {
            Err(Problem::failed(format!("{device} fails the known-answer test of {what}")))
        }
    };
    check(gpu, "the matrix tile", &|gpu| gpu.submit_all(&commands))?;
    if with_graph {
        let graph = gpu.queue.capture(|| gpu.submit_all(&commands))?;
        check(gpu, "a graph replay: use --graph off", &|_| graph.launch())?;
    }
    [operand, norm.squares, out].into_iter().try_for_each(|buffer| gpu.free(buffer))
}
