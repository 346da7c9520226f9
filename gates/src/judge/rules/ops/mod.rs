//! The ops rule: each fused operation against an FP64 reference, within a derived bound.

mod approx;
mod cases;
mod delta;
mod reference;

use proofmark_protocol::op::{Call, Output, Outputs};

pub use self::cases::op_cases;
use self::reference::{Expected, Rounding};
use super::{Cause, Checked, Finding, Judge, fail, guard};
use crate::evidence::{Answer, Observations};
use crate::plan::Assertion;
use crate::plan::TrialId;

pub fn check(judge: &Judge, name: &TrialId, observations: &Observations) -> Checked<String> {
    let answer = judge.answer(name, observations)?;
    let (Answer::Ops(results), Some(identity)) = (answer, &observations.trials[name].identity)
    else {
        return Err(Finding::Broken(Cause::Guard, format!("`{name}` ran no operations")));
    };
    let is = |setting, dtype| identity.hello.settings.get(setting).is_some_and(|it| it == dtype);
    let rounding = Rounding {
        operands: is("precision", "bf16"),
        cache: is("kv-dtype", "bf16"),
        fp8_cache: is("kv-dtype", "fp8"),
    };
    let mut worst: f64 = 0.0;
    for (call, outputs) in results {
        match compare(call, outputs, rounding) {
            Ok(share) => worst = worst.max(share),
            Err(what) => {
                let kind = cases::kind(call);
                let phase = call.phase;
                let rows = call.rows.len();
                return fail(
                    Assertion::OpWrong,
                    format!("{kind} ({phase:?}, {rows} rows): {what}"),
                );
            }
        }
    }
    // By kind, so that evidence stays valid when a later verifier adds cases.
    for wanted in op_cases(&identity.hello.model.shape) {
        let kind = cases::kind(&wanted);
        let phase = wanted.phase;
        let ran = results.iter().any(|(call, _)| (cases::kind(call), call.phase) == (kind, phase));
        guard(ran, || format!("`{name}` has no {kind} case for {phase:?}"))?;
    }
    Ok(format!("{} cases; worst error {:.0}% of its bound", results.len(), worst * 100.0))
}

/// The largest error, as a share of its bound.
fn compare(call: &Call, outputs: &Outputs, rounding: Rounding) -> Result<f64, String> {
    let mut worst: f64 = 0.0;
    for (name, expected) in reference::evaluate(call, rounding) {
        let output = outputs.get(name).ok_or(format!("there is no `{name}` output"))?;
        worst = worst
            .max(compare_output(&expected, output).map_err(|what| format!("`{name}` {what}"))?);
    }
    Ok(worst)
}

fn compare_output(expected: &Expected, output: &Output) -> Result<f64, String> {
    if output.guard_damage > 0 {
        return Err(format!("has {} bytes written outside it", output.guard_damage));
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
            if error.is_nan() || wanted.error.is_nan() || error > wanted.error {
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

#[cfg(test)]
mod tests {
    use proofmark_protocol::Floats;

    use super::approx::Approx;
    use super::*;

    fn judge(edit: impl Fn(&mut Output)) -> Result<f64, String> {
        let expected = [(2, vec![Approx { value: 1.0, error: 0.5 }; 2])].into();
        let mut output = Output { rows: [(2, Floats(vec![1.0, 1.25]))].into(), guard_damage: 0 };
        edit(&mut output);
        compare_output(&expected, &output)
    }

    #[test]
    fn an_output_must_be_whole_in_bound_and_in_place() {
        let set =
            |row, values: &[f32]| judge(|out| drop(out.rows.insert(row, Floats(values.into()))));
        assert_eq!(judge(|_| {}), Ok(0.5));
        assert!(set(2, &[1.0, 1.51]).unwrap_err().contains("[2][1]"));
        assert!(set(2, &[f32::NAN, 1.0]).unwrap_err().contains("NaN"));
        assert!(set(2, &[1.0]).unwrap_err().contains("no row 2"));
        assert!(set(3, &[1.0, 1.0]).unwrap_err().contains("stray"));
        assert!(judge(|out| out.rows.clear()).unwrap_err().contains("no row 2"));
        assert!(judge(|out| out.guard_damage = 1).unwrap_err().contains("outside"));
    }
}
