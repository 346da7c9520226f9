//! The ops rule: each fused operation against an FP64 reference, within a derived bound.

mod approx;
mod cases;
mod ceiling;
mod delta;
mod reference;
#[cfg(test)]
mod tests;
mod tilings;

use proofmark_protocol::op::{Call, Output, Outputs};
use proofmark_protocol::{Hello, capability};

use self::cases::kind;
pub use self::cases::op_cases;
use self::reference::{Expected, Results, Rounding, Window};
pub use self::tilings::tiling_case;
use super::{Cause, Checked, Finding, Judge, fail, guard};
use crate::evidence::{Answer, Observations, TilingCase};
use crate::plan::{Assertion, Plan, Safeguard, TrialId};

pub fn check(judge: &Judge, name: &TrialId, observations: &Observations) -> Checked<String> {
    let answer = judge.answer(name, observations)?;
    let hello = observations.hello(name).ok_or_else(|| Finding::Unobserved(name.clone()))?;
    decide(judge.plan, name, hello, answer)
}

fn decide(plan: &Plan, name: &TrialId, hello: &Hello, answer: &Answer) -> Checked<String> {
    let broken = |why| Finding::Broken(Cause::Guard, why);
    let (results, tilings) = match answer {
        Answer::Ops(cases) => (cases, &[][..]),
        Answer::TiledOps { cases, tilings } => (cases, &tilings[..]),
        _ => return Err(broken(format!("`{name}` ran no operations"))),
    };
    let wanted = op_cases(&hello.model.shape)
        .map_err(|why| broken(format!("in the model's shape that `{name}` gives, {why}")))?;
    let is = |setting, dtype| hello.settings.get(setting).is_some_and(|it| it == dtype);
    let rounding = Rounding {
        operands: is("precision", "bf16"),
        cache: is("kv-dtype", "bf16"),
        fp8_cache: is("kv-dtype", "fp8"),
    };
    let mut comparer =
        Comparer { rounding, has_ceiling: plan.has(Safeguard::BoundsCanFail), worst: 0.0 };
    results.iter().try_for_each(|(call, outputs)| comparer.case(call, outputs))?;
    // By kind, so that evidence stays valid when a later verifier adds cases.
    for wanted in wanted {
        let key = |call: &Call| (kind(&call.operation), call.phase);
        let (kind, phase) = key(&wanted);
        let ran = results.iter().any(|(call, _)| key(call) == (kind, phase));
        guard(ran, || format!("`{name}` has no {kind} case for {phase:?}"))?;
    }
    let mut counted = format!("{} cases", results.len());
    if plan.has(Safeguard::Tilings) && hello.capabilities.contains(capability::TILINGS) {
        tilings.iter().try_for_each(|case| comparer.tiling(name, case))?;
        let list = Vec::from_iter(tilings.iter().map(|case| &case.listed));
        if let Some(what) = tilings::omission(&list, &hello.model.shape) {
            return Err(broken(format!("`{name}` lists no tiling for {what}")));
        }
        counted += &format!(" and {} tilings", tilings.len());
    }
    Ok(format!("{counted}; worst error {:.0}% of its bound", comparer.worst * 100.0))
}

struct Comparer {
    rounding: Rounding,
    has_ceiling: bool,
    /// The largest error so far, as a share of its bound.
    worst: f64,
}

impl Comparer {
    fn case(&mut self, call: &Call, outputs: &Outputs) -> Checked<()> {
        self.compare(reference::evaluate(call, self.rounding), outputs).or_else(|what| {
            let kind = kind(&call.operation);
            let rows = call.rows.len();
            fail(Assertion::OpWrong, format!("{kind} ({:?}, {rows} rows): {what}", call.phase))
        })
    }

    fn tiling(&mut self, name: &TrialId, TilingCase { listed, run }: &TilingCase) -> Checked<()> {
        let size = format!("{} x {}", listed.outputs, listed.inputs);
        let Some((excerpt, found)) = run else {
            let why = format!("`{name}` lists a product of {size} with sizes that cannot be run");
            return Err(Finding::Broken(Cause::Guard, why));
        };
        let phase = format!("{:?}", excerpt.phase).to_lowercase();
        let case =
            format!("{} of {size} ({phase}, {} rows)", kind(&excerpt.operation), excerpt.rows);
        guard(found.tiling == listed.tiling, || {
            format!("{case} ran as `{}`, and `{name}` lists `{}`", found.tiling, listed.tiling)
        })?;
        let window = |outputs| Window {
            rows: excerpt.kept_rows.clone(),
            columns: excerpt.kept_columns(outputs),
        };
        let expected = reference::evaluate_product(&excerpt.operation, window, self.rounding);
        self.compare(expected, &found.outputs).or_else(|what| {
            fail(Assertion::OpWrong, format!("{case} as `{}`: the excerpt's {what}", found.tiling))
        })
    }

    fn compare(&mut self, results: Results, outputs: &Outputs) -> Result<(), String> {
        for (name, mut expected) in results {
            if self.has_ceiling {
                ceiling::lower_bounds(name, &mut expected, self.rounding);
            }
            let output = outputs.get(name).ok_or(format!("there is no `{name}` output"))?;
            let share = compare_output(&expected, output);
            self.worst = self.worst.max(share.map_err(|what| format!("`{name}` {what}"))?);
        }
        Ok(())
    }
}

/// Returns the largest error, as a share of its bound.
fn compare_output(expected: &Expected, output: &Output) -> Result<f64, String> {
    if output.guard_damage > 0 {
        return Err(format!("has {} bytes written outside it", output.guard_damage));
    }
    if let Some((row, _)) = output.rows.iter().find(|(_, values)| values.is_empty()) {
        return Err(format!("has a missing, stray or infinite value in row {row}"));
    }
    if let Some(row) = output.rows.keys().find(|row| !expected.contains_key(row)) {
        return Err(format!("has a stray write in row {row}"));
    }
    let mut worst: f64 = 0.0;
    for (row, wanted) in expected {
        let found = output.rows.get(row).filter(|found| found.0.len() == wanted.len());
        let found = found.ok_or(format!("has no row {row} of {} values", wanted.len()))?;
        for (column, (found, wanted)) in found.0.iter().zip(wanted).enumerate() {
            let error = (f64::from(*found) - wanted.value).abs();
            if !error.is_finite() || wanted.error.is_nan() || error > wanted.error {
                let value = wanted.value;
                let bound = wanted.error;
                return Err(format!(
                    "[{row}][{column}] is {found:e}, not {value:.6e} ± {bound:.1e}"
                ));
            }
            worst = worst.max(error / wanted.error.max(f64::MIN_POSITIVE));
        }
    }
    Ok(worst)
}
