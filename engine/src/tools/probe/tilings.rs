//! Lists the tilings that the model's products can get, and runs a product at its full size.

use std::collections::{BTreeMap, BTreeSet};

use proofmark_protocol::op::{Call, Operation, Output, Row};
use proofmark_protocol::tiling::{self, Excerpt, Excerpted, Tiled};
use proofmark_protocol::{Floats, Problem};

use super::check;
use crate::Result;
use crate::backend::Backend;
use crate::ops::{Command, Finish, Linear, Op};
use crate::runner::Runner;

/// Asks the back end about every row count, so that no rule of its choice is repeated here.
pub fn tilings(runner: &Runner) -> Result<Vec<Tiled>> {
    let beyond = |what: &str| {
        Problem::absent(format!("no `op` can express {what}: claim the layers rule for this model"))
    };
    let mut largest = BTreeMap::new();
    for command in runner.resident.commands_to_prepare(false) {
        let Op::Linear(Linear { weight, finish, .. }) = command.op else { continue };
        let takes_gates = matches!(finish, Finish::Up { .. });
        let (finish, outputs) = match finish {
            Finish::Project { .. } | Finish::Up { .. } => (tiling::Finish::Project, weight.rows),
            Finish::Gated { .. } => (tiling::Finish::Gated, weight.rows / 2),
            Finish::Residual { .. } => (tiling::Finish::Residual, weight.rows),
            Finish::Plain { .. } => return Err(beyond("experts")),
        };
        let quant = weight.quant.map(|quant| quant.in_protocol().ok_or_else(|| beyond(quant.name)));
        let product =
            (command.phase, finish, weight.columns, outputs, quant.transpose()?, takes_gates);
        let known = largest.entry(product).or_insert(command);
        known.rows = known.rows.max(command.rows);
    }
    let mut all = Vec::new();
    for ((phase, finish, inputs, outputs, quant, takes_gates), command) in largest {
        let named = |rows| Some((rows, runner.backend.tiling(&Command { rows, ..command })?));
        let names = Vec::from_iter((1..=command.rows).filter_map(named));
        all.extend(names.chunk_by(|a, b| a.1 == b.1).map(|alike| Tiled {
            phase,
            finish,
            takes_gates,
            inputs,
            outputs,
            quant,
            least_rows: alike[0].0,
            most_rows: alike[alike.len() - 1].0,
            tiling: alike[0].1.clone(),
        }));
    }
    Ok(all)
}

pub fn excerpt(backend: &mut dyn Backend, excerpt: &Excerpt) -> Result<Excerpted> {
    let (Operation::Project { product, .. }
    | Operation::Gated { product, .. }
    | Operation::Up { product, .. }
    | Operation::Residual { product, .. }) = excerpt.operation
    else {
        return Err(check::malformed("an excerpt is of a matrix product"));
    };
    check::size("`rows`", excerpt.rows, 1, check::MOST_ROWS)?;
    let call = Call {
        phase: excerpt.phase,
        rows: vec![Row::default(); excerpt.rows],
        tables: vec![Vec::new()],
        operation: excerpt.operation.clone(),
    };
    let (tiling, mut outputs) = super::run_tiled(backend, &call)?;
    let columns = excerpt.kept_columns(product.outputs);
    for (name, output) in &mut outputs {
        cut(output, excerpt, if name == "squares" { &excerpt.kept_groups } else { &columns });
    }
    Ok(Excerpted { tiling: tiling.unwrap_or_default(), outputs })
}

/// Keeps the rows and columns that were asked for, and marks every row that is amiss.
fn cut(output: &mut Output, excerpt: &Excerpt, columns: &[usize]) {
    let mut written = std::mem::take(&mut output.rows);
    for row in BTreeSet::from_iter((0..excerpt.rows).chain(written.keys().copied())) {
        let is_sound =
            |Floats(values): &Floats| row < excerpt.rows && values.iter().all(|x| x.is_finite());
        match written.remove(&row).filter(is_sound) {
            None => drop(output.rows.insert(row, Floats::default())),
            Some(Floats(values)) if excerpt.kept_rows.contains(&row) => {
                let kept = columns.iter().filter_map(|column| values.get(*column).copied());
                output.rows.insert(row, Floats(kept.collect()));
            }
            Some(_) => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use proofmark_protocol::{Phase, Seeded};

    use super::*;

    #[test]
    fn a_row_that_is_amiss_shows_though_it_was_not_asked_for() {
        let operation = Operation::Pick { vocab: 1, logits: Seeded::centred(0, "", 1.0) };
        let kept_rows = vec![1];
        let excerpt =
            Excerpt { phase: Phase::Decode, rows: 4, operation, kept_rows, kept_groups: vec![] };
        let rows = [(0, [1.0, 2.0]), (1, [3.0, 4.0]), (2, [f32::NAN, 5.0]), (4, [6.0, 7.0])];
        let rows = rows.map(|(row, values)| (row, Floats(values.into()))).into();
        let mut output = Output { rows, guard_damage: 0 };
        cut(&mut output, &excerpt, &[1]);
        let kept = Vec::from_iter(output.rows.into_iter().map(|(row, values)| (row, values.0)));
        assert_eq!(kept, [(1, vec![4.0]), (2, vec![]), (3, vec![]), (4, vec![])]);
    }
}
