use std::collections::BTreeSet;

use proofmark_protocol::op::{DeltaHeads, Operation, Row};
use proofmark_protocol::quant::Quant;
use proofmark_protocol::tiling::{Excerpted, Finish, Tiled};
use proofmark_protocol::{Digest, Floats, Phase, Seeded, Shape};
use serde_json::json;

use super::approx::Approx;
use super::cases::SMALL;
use super::*;
use crate::judge::verdict::tests::evidence;

const SHAPE: Shape = Shape { hidden: 16, mlp: 16, vocab: 3, ..SMALL };

fn compared(edit: impl Fn(&mut Output)) -> Result<f64, String> {
    let expected = [(2, vec![Approx { value: 1.0, error: 0.5 }; 2])].into();
    let mut output = Output { rows: [(2, Floats(vec![1.0, 1.25]))].into(), guard_damage: 0 };
    edit(&mut output);
    compare_output(&expected, &output)
}

#[test]
fn an_output_must_be_whole_in_bound_and_in_place() {
    let set = |row, values: &[f32]| compared(|it| drop(it.rows.insert(row, Floats(values.into()))));
    assert_eq!(compared(|_| {}), Ok(0.5));
    assert_eq!(set(2, &[0.5, 1.0]), Ok(1.0));
    assert!(set(2, &[1.0, 1.51]).unwrap_err().contains("[2][1]"));
    assert!(set(2, &[f32::NAN, 1.0]).unwrap_err().contains("NaN"));
    assert!(set(2, &[1.0]).unwrap_err().contains("no row 2"));
    assert!(set(3, &[1.0, 1.0]).unwrap_err().contains("stray write"));
    assert!(set(3, &[]).unwrap_err().contains("infinite value in row 3"));
    assert!(compared(|out| out.rows.clear()).unwrap_err().contains("no row 2"));
    assert!(compared(|out| out.guard_damage = 1).unwrap_err().contains("outside"));
}

/// Returns what an engine gives that is out by this factor.
fn outputs(results: Results, factor: f64) -> Outputs {
    let row = |row: Vec<Approx>| Floats(row.iter().map(|it| (it.value * factor) as f32).collect());
    let output = |rows: Expected| Output {
        rows: rows.into_iter().map(|(at, values)| (at, row(values))).collect(),
        guard_damage: 0,
    };
    results.into_iter().map(|(name, rows)| (name.into(), output(rows))).collect()
}

#[test]
fn zeros_and_garbage_fail_however_wide_the_derived_bound_is() {
    for error in [1e3, f64::INFINITY, f64::NAN] {
        let row = [1.0, -7.0].map(|value| Approx { value, error });
        let results = || vec![("out", [(0, row.to_vec())].into())];
        let passes = |has_ceiling, factor| {
            let mut comparer = Comparer { rounding: Rounding::default(), has_ceiling, worst: 0.0 };
            comparer.compare(results(), &outputs(results(), factor)).is_ok()
        };
        assert_eq!([1.06, 1.07, 0.0, -1.0].map(|it| passes(true, it)), [true, false, false, false]);
        assert_eq!(passes(false, 0.0), !error.is_nan());
        assert!(!passes(false, f64::INFINITY));
    }
}

#[test]
fn the_ceiling_is_a_sixteenth_of_the_value_or_its_row_and_spares_tighter_bounds() {
    let bounds = |name, fp8_cache| {
        let row = [(1.0, 9.0), (-7.0, 9.0), (5.0, 0.125)];
        let row = row.map(|(value, error)| Approx { value, error });
        let mut expected = [(0, row.to_vec())].into();
        ceiling::lower_bounds(name, &mut expected, Rounding { fp8_cache, ..Rounding::default() });
        Vec::from_iter(expected[&0].iter().map(|it| it.error * 16.0))
    };
    assert_eq!(bounds("keys", false), [5.0, 7.0, 2.0]);
    assert_eq!(bounds("queries", true), [5.0, 7.0, 2.0]);
    assert_eq!(bounds("keys", true), [6.0, 11.0, 2.0]);
    assert_eq!(bounds("picks", false), [1.0, 7.0, 2.0]);
}

fn listed(phase: Phase, finish: Finish, outputs: usize, [least, most]: [usize; 2]) -> Tiled {
    let tiling = "wide".into();
    let quant = None;
    Tiled {
        phase,
        finish,
        takes_gates: false,
        inputs: 16,
        outputs,
        quant,
        least_rows: least,
        most_rows: most,
        tiling,
    }
}

fn tiling_run(listed: Tiled, factor: f64) -> TilingCase {
    let excerpt = tiling_case(&listed, 0).unwrap();
    let window =
        |all| Window { rows: excerpt.kept_rows.clone(), columns: excerpt.kept_columns(all) };
    let results = reference::evaluate_product(&excerpt.operation, window, Rounding::default());
    let found = Excerpted { tiling: "wide".into(), outputs: outputs(results, factor) };
    TilingCase { listed, run: Some((excerpt, found)) }
}

/// A sound engine's trial. Its cases have no rows, which keeps them quick.
struct Trial {
    hello: Hello,
    safeguards: Vec<Safeguard>,
    cases: Vec<(Call, Outputs)>,
    tilings: Vec<TilingCase>,
}

static EMPTY_CASES: std::sync::LazyLock<Vec<(Call, Outputs)>> = std::sync::LazyLock::new(|| {
    let mut kinds = BTreeSet::new();
    let mut calls = op_cases(&SHAPE).unwrap();
    calls.retain(|call| kinds.insert((kind(&call.operation), call.phase)));
    let emptied = |mut call: Call| {
        call.rows.clear();
        if let Operation::Project { product, .. }
        | Operation::Gated { product, .. }
        | Operation::Residual { product, .. } = &mut call.operation
        {
            product.outputs = 0;
        }
        let found = outputs(reference::evaluate(&call, Rounding::default()), 1.0);
        (call, found)
    };
    calls.into_iter().map(emptied).collect()
});

impl Trial {
    fn sound() -> Self {
        let hello = json!({
            "protocol": 1, "engine": "", "build": Digest::of(""), "capabilities": ["tilings"],
            "settings": {}, "device": {"site": "cpu", "name": "", "architecture": ""},
            "model": {"folder": "", "files": [], "shape": SHAPE},
        });
        let list = [
            listed(Phase::Prefill, Finish::Gated, 16, [1, 1]),
            listed(Phase::Decode, Finish::Project, 3, [1, 1]),
            listed(Phase::Decode, Finish::Project, 3, [2, 2]),
        ];
        Self {
            hello: serde_json::from_value(hello).unwrap(),
            safeguards: vec![Safeguard::BoundsCanFail, Safeguard::Tilings],
            cases: EMPTY_CASES.clone(),
            tilings: list.map(|listed| tiling_run(listed, 1.0)).into(),
        }
    }

    fn add(&mut self, operation: Operation, rows: Vec<Row>, factor: f64) {
        let call = Call { phase: Phase::Decode, rows, tables: Vec::new(), operation };
        let found = outputs(reference::evaluate(&call, Rounding::default()), factor);
        self.cases.push((call, found));
    }
}

fn finding(edit: impl FnOnce(&mut Trial)) -> Finding {
    let mut trial = Trial::sound();
    edit(&mut trial);
    let plan = evidence([("/plan/safeguards", json!(trial.safeguards))]).plan;
    let answer = Answer::TiledOps { cases: trial.cases, tilings: trial.tilings };
    let decided = decide(&plan, &"ops".to_owned().into(), &trial.hello, &answer);
    decided.map_or_else(|finding| finding, Finding::Holds)
}

#[track_caller]
fn assert_broken(cause: Cause, words: &str, edit: impl FnOnce(&mut Trial)) {
    let found = finding(edit);
    assert!(
        matches!(&found, Finding::Broken(it, why) if *it == cause && why.contains(words)),
        "{found:?}"
    );
}

const WRONG: Cause = Cause::Assertion(Assertion::OpWrong);

#[test]
fn a_trial_needs_a_shape_and_every_kind_of_case_with_every_output() {
    assert_broken(Cause::Guard, "`hidden` is 0", |it| it.hello.model.shape = Shape::default());
    assert_broken(Cause::Guard, "no attend case for Prefill", |it| drop(it.cases.pop()));
    assert_broken(WRONG, "pick (Decode, 0 rows): there is no", |it| it.cases[0].1.clear());
}

#[test]
fn the_settings_say_what_an_engine_may_round() {
    let tensor = Seeded::centred(0, "", 1.0);
    let heads = proofmark_protocol::op::Heads { query: 1, kv: 1, size: 2 };
    let embed = Operation::Embed { vocab: 1, width: 16, table: tensor, gain: tensor, quant: None };
    let rope =
        Operation::Rope { heads, qkv: tensor, gains: None, theta: 2.0, epsilon: 0.0, hybrid: None };
    let judged = |operation: &Operation, output: &str, factor, [setting, value]: [&str; 2]| {
        finding(|trial| {
            let rows = vec![Row { slot: Some(0), ..Row::default() }];
            trial.hello.capabilities.clear();
            trial.hello.settings.insert(setting.into(), value.into());
            trial.add(operation.clone(), rows.clone(), 1.0);
            trial.add(operation.clone(), rows, factor);
            let rounded = trial.cases.pop().unwrap().1.remove(output).unwrap();
            trial.cases.last_mut().unwrap().1.insert(output.into(), rounded);
        })
    };
    let half = Finding::Holds("15 cases; worst error 50% of its bound".into());
    let slightly = 1.0 + 1.0 / 512.0;
    assert_eq!(judged(&embed, "operand", slightly, ["precision", "bf16"]), half);
    assert_eq!(judged(&rope, "values", slightly, ["kv-dtype", "bf16"]), half);
    assert!(matches!(judged(&rope, "values", 1.02, ["kv-dtype", "fp8"]), Finding::Holds(_)));
    assert!(matches!(judged(&rope, "values", 1.02, ["kv-dtype", "bf16"]), Finding::Broken(..)));
    let precise = judged(&embed, "operand", slightly, ["precision", "f32"]);
    assert!(matches!(precise, Finding::Broken(..)));
}

#[test]
fn a_recurrence_whose_bound_has_blown_up_passes_garbage_only_in_old_evidence() {
    let garbled = |trial: &mut Trial| {
        let heads =
            DeltaHeads { key: 1, value: 1, key_size: 4, value_size: 1, taps: 1, tiled: false };
        let tensor = Seeded::centred(0, "", 1.0);
        let constants = [Seeded::positive(0, "", 1.0), Seeded::centred(0, "", 0.0), tensor, tensor];
        let delta =
            Operation::Delta { heads, inputs: tensor, constants, states: tensor, epsilon: 1.0 };
        trial.add(delta, vec![Row { state: Some(0), ..Row::default() }; 64], 1.0);
        let last = trial.cases.last_mut().unwrap().1.get_mut("operand").unwrap();
        last.rows.insert(63, Floats(vec![0.0]));
    };
    assert_broken(WRONG, "`operand` [63][0] is 0", garbled);
    let old = finding(|trial| {
        garbled(trial);
        trial.safeguards.clear();
    });
    assert!(matches!(old, Finding::Holds(_)), "{old:?}");
}

#[test]
fn each_listed_tiling_must_run_and_be_right() {
    assert!(finding(|_| {}).detail().starts_with("14 cases and 3 tilings; worst"));
    let spoil = |it: &mut Trial| it.tilings[2] = tiling_run(it.tilings[2].listed.clone(), 1.01);
    assert_broken(WRONG, "project of 3 x 16 (decode, 2 rows) as `wide`", spoil);
    assert_broken(Cause::Guard, "ran as `wide`", |it| it.tilings[0].listed.tiling = "tall".into());
    assert_broken(Cause::Guard, "cannot be run", |it| it.tilings[0].run = None);
    let without = |edit: fn(&mut Trial)| {
        let found = finding(|trial| {
            trial.tilings.clear();
            edit(trial);
        });
        found.detail().starts_with("14 cases; worst")
    };
    assert!(without(|it| it.safeguards.clear()) && without(|it| it.hello.capabilities.clear()));
}

#[test]
fn a_list_of_tilings_may_skip_no_row_count_and_no_product_that_every_model_has() {
    assert_broken(Cause::Guard, "3 x 16 at 1 rows", |it| drop(it.tilings.remove(1)));
    assert_broken(Cause::Guard, "the MLP in prefill", |it| drop(it.tilings.remove(0)));
    assert_broken(Cause::Guard, "the MLP in decode", |it| it.tilings.truncate(1));
    assert_broken(Cause::Guard, "the logits", |it| it.hello.model.shape.vocab = 4);
}

#[test]
fn a_tiling_runs_at_a_row_count_that_picks_it_with_a_ragged_last_tile() {
    let rows = |range| tiling_case(&listed(Phase::Prefill, Finish::Project, 16, range), 0);
    let counts = [[1, 8], [9, 16], [16, 16], [33, 512], [1025, 2048]];
    assert_eq!(counts.map(|range| rows(range).unwrap().rows), [8, 15, 16, 163, 1155]);
    let sound = listed(Phase::Decode, Finish::Project, 16, [1, 2]);
    for unsound in [
        Tiled { inputs: 8, ..sound.clone() },
        Tiled { quant: Some(Quant::Q4K), ..sound.clone() },
        Tiled { outputs: 0, ..sound.clone() },
        Tiled { least_rows: 3, ..sound.clone() },
        Tiled { most_rows: usize::MAX, ..sound },
    ] {
        assert_eq!(tiling_case(&unsound, 0), None);
    }
}

#[test]
fn an_excerpt_is_small_and_has_every_place_of_a_tile_and_every_tile_of_a_block() {
    let mut text = String::new();
    for (index, finish) in [(0, Finish::Project), (7, Finish::Gated), (40, Finish::Residual)] {
        let excerpt = tiling_case(&listed(Phase::Prefill, finish, 9728, [1025, 2048]), index);
        let excerpt = excerpt.unwrap();
        let rows = &excerpt.kept_rows;
        let groups = &excerpt.kept_groups;
        assert!(rows.len() <= 18 && groups.len() <= 18);
        assert!(rows.ends_with(&[1154]) && groups.ends_with(&[607]) && rows[0] + groups[0] == 0);
        assert_eq!(BTreeSet::from_iter(rows.iter().map(|row| row % 16)).len(), 16);
        for block in 1..=16 {
            assert_eq!(BTreeSet::from_iter(rows.iter().map(|row| row / 16 % block)).len(), block);
            assert_eq!(BTreeSet::from_iter(groups.iter().map(|group| group % block)).len(), block);
        }
        let mut fields = json!(excerpt);
        fields.sort_all_objects();
        text += &fields.to_string();
    }
    let small = tiling_case(&listed(Phase::Decode, Finish::Project, 20, [1, 18]), 1).unwrap();
    assert_eq!(small.kept_rows, Vec::from_iter(0..=17));
    assert_eq!(small.kept_columns(20), Vec::from_iter(0..20));
    assert_eq!(Digest::of(text).short(), "cd67b9fb66e1");
}
