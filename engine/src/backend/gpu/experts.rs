//! The launches that route rows to experts, and that add up what those give.

use super::kernel::{Entry, Kernel};
use super::launch::{Argument, Launch};
use crate::ops::{Combine, Dispatch, Route, Routing};

fn kernel(entry: Entry, routing: Routing) -> Kernel {
    Kernel::new(entry, [("EXPERTS", routing.experts), ("CHOSEN", routing.chosen)])
}

/// Starts the launch of a kernel that uses `choose.hip`.
fn choosing(kernel: Kernel, op: &Route, rows: usize, blocks: usize, threads: usize) -> Launch {
    let kernel = kernel.with([("RENORMALISES", op.renormalises.into())]);
    (Launch::new(kernel, blocks, threads).with(op.rows).with(rows))
        .with(op.logits.buffer)
        .with(op.logits.width)
        .with(op.routing.choices)
}

fn with_copies(launch: Launch, op: &Dispatch) -> Launch {
    (launch.with(op.routing.segments).with(op.from.operand).with(op.from.squares))
        .with(op.operand)
        .with(op.squares)
}

/// The tickets count each expert's rows, from here until `combine`.
pub fn route(op: &Route, rows: usize) -> Launch {
    let launch = choosing(kernel(Entry::Route, op.routing), op, rows, rows.div_ceil(4), 128);
    Launch { workspace_bytes: [0, op.routing.experts * 4], ..launch.with(Argument::Tickets) }
}

pub fn dispatch(op: &Dispatch, rows: usize) -> Launch {
    let routing = op.routing;
    let kernel = kernel(Entry::Dispatch, routing).with([("SEGMENT_ROWS", routing.segment_rows)]);
    let launch = Launch::new(kernel, rows, 256).with(op.width).with(routing.segments(rows));
    with_copies(launch.with(Argument::Tickets).with(routing.choices), op)
}

/// Returns one launch for both, if there are few enough rows.
pub fn route_and_dispatch(route: &Route, dispatch: &Dispatch, rows: usize) -> Option<Launch> {
    let routing = route.routing;
    let kernel =
        kernel(Entry::RouteAndDispatch, routing).with([("SEGMENT_ROWS", routing.segment_rows)]);
    let launch = choosing(kernel, route, rows, rows * dispatch.width.div_ceil(2048), 256);
    let fits = rows <= 8 && routing.segments(rows) == rows * routing.chosen;
    fits.then(|| with_copies(launch.with(dispatch.width), dispatch))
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
