//! Shares a product's panels out among the threads.
//!
//! A task has its panels' columns in every row of the result, and finishes them itself. So its sums stay
//! in one core's cache, and the threads meet only once.

use std::cell::RefCell;
use std::ops::Range;

use super::panel::{Outputs, PANEL};

/// Operand rows in one pass over the weights: few enough to stay in the L2 cache.
pub const PASS_ROWS: usize = 36;
const MOST_TASK_PANELS: usize = 64;

/// The same columns of each row of a result.
pub struct Columns<'a> {
    /// Those past the last row are empty.
    pub rows: [&'a mut [f32]; PASS_ROWS],
    per_panel: usize,
}

impl<'a> Columns<'a> {
    /// The rows lie `stride` values apart in the buffer, and each panel gives `per_panel` of their `width`.
    pub fn of(
        buffer: &'a mut [f32],
        rows: Range<usize>,
        [stride, width]: [usize; 2],
        per_panel: usize,
    ) -> Self {
        let mut each = buffer[rows.start * stride..].chunks_mut(stride).take(rows.len());
        let rows =
            std::array::from_fn(|_| each.next().map_or(&mut [][..], |row| &mut row[..width]));
        Self { rows, per_panel }
    }

    /// Keeps the columns of so many panels, and returns the others.
    fn split_off(&mut self, panels: usize) -> Self {
        let kept = ..panels * self.per_panel;
        let own = self.rows.each_mut().map(|row| row.split_off_mut(kept).unwrap_or_default());
        Self { rows: std::mem::replace(&mut self.rows, own), per_panel: self.per_panel }
    }
}

/// `work` gets some of the panels, and their columns of each result.
pub fn share<const N: usize>(
    panels: usize,
    results: [Columns; N],
    work: impl Fn(Range<usize>, [Columns; N]) + Sync,
) {
    // Each thread gets as many tasks, since a small product ends before any can be stolen.
    let tasks = panels.div_ceil(MOST_TASK_PANELS).next_multiple_of(rayon::current_num_threads());
    split(0..panels, tasks.min(panels.div_ceil(2)), results, &work);
}

/// A task starts at an even panel, since many rows take panels two at a time.
fn split<const N: usize>(
    panels: Range<usize>,
    tasks: usize,
    mut results: [Columns; N],
    work: &(impl Fn(Range<usize>, [Columns; N]) + Sync),
) {
    if tasks == 1 {
        return work(panels, results);
    }
    let first_tasks = tasks / 2;
    let taken = panels.len().div_ceil(2) * first_tasks / tasks * 2;
    let later = results.each_mut().map(|result| result.split_off(taken));
    let middle = panels.start + taken;
    rayon::join(
        || split(panels.start..middle, first_tasks, results, work),
        || split(middle..panels.end, tasks - first_tasks, later, work),
    );
}

/// Lends this thread's room for so many sums, which holds whatever was left in it.
pub fn with_sums(count: usize, work: impl FnOnce(&mut [Outputs])) {
    thread_local!(static SUMS: RefCell<Vec<Outputs>> = const { RefCell::new(Vec::new()) });
    SUMS.with_borrow_mut(|sums| {
        sums.resize(sums.len().max(count), [0.0; PANEL]);
        work(&mut sums[..count])
    })
}
