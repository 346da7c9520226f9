//! The launches that route rows to experts, and that add up what those give.

use super::kernel::{Entry, Kernel};
use super::launch::{Argument, Launch};
use crate::ops::{Combine, Dispatch, Route, Routing};

fn kernel(entry: Entry, routing: Routing) -> Kernel {
    Kernel::new(entry, [("EXPERTS", routing.experts), ("CHOSEN", routing.chosen)])
}

/// The tickets count each expert's rows, from here until `combine`.
pub fn route(op: &Route, rows: usize) -> Launch {
    let kernel = kernel(Entry::Route, op.routing).with([("RENORMALISES", op.renormalises.into())]);
    let launch = (Launch::new(kernel, rows.div_ceil(4), 128).with(op.rows).with(rows))
        .with(op.logits.buffer)
        .with(op.logits.width)
        .with(op.routing.choices)
        .with(Argument::Tickets);
    Launch { workspace_bytes: [0, op.routing.experts * 4], ..launch }
}

pub fn dispatch(op: &Dispatch, rows: usize) -> Launch {
    let routing = op.routing;
    let kernel = kernel(Entry::Dispatch, routing).with([("SEGMENT_ROWS", routing.segment_rows)]);
    (Launch::new(kernel, rows, 256).with(op.width).with(routing.segments(rows)))
        .with(Argument::Tickets)
        .with(routing.choices)
        .with(routing.segments)
        .with(op.from.operand)
        .with(op.from.squares)
        .with(op.operand)
        .with(op.squares)
}

pub fn combine(op: &Combine, rows: usize) -> Launch {
    let kernel =
        kernel(Entry::Combine, op.routing).with([("HAS_SHARED", op.shared.is_some().into())]);
    (Launch::new(kernel, rows * op.width.div_ceil(512), 128).with(op.width))
        .with(op.routing.choices)
        .with(op.results)
        .with(op.shared.map_or(Argument::Null, Argument::Buffer))
        .with(op.logits.buffer)
        .with(Argument::Tickets)
        .with_stream(op.stream, op.gain)
}
