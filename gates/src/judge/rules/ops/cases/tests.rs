use std::collections::BTreeSet;

use proofmark_protocol::Digest;

use super::*;

const MODEL: Shape =
    Shape { hidden: 320, mlp: 544, heads: 8, kv_heads: 4, head_size: 48, vocab: 700, ..SMALL };
const DELTA: DeltaHeads =
    DeltaHeads { key: 16, value: 32, key_size: 24, value_size: 40, taps: 4, tiled: false };
const EVERYTHING: Shape =
    Shape { hybrid: Some(Hybrid { delta: DELTA, rotated: 12 }), quantized: true, ..MODEL };

fn products(calls: &[Call]) -> impl Iterator<Item = (&Call, Product)> {
    calls.iter().filter_map(|call| match call.operation {
        Operation::Project { product, .. }
        | Operation::Gated { product, .. }
        | Operation::Residual { product, .. } => Some((call, product)),
        _ => None,
    })
}

#[test]
fn a_model_gets_its_own_sizes_and_only_the_kinds_that_it_has() {
    let kinds = |calls: &[Call]| BTreeSet::from_iter(calls.iter().map(|it| kind(&it.operation)));
    let plain = op_cases(&MODEL).unwrap();
    let all = "attend embed gated gather pick project residual rope";
    assert_eq!(kinds(&plain), all.split(' ').collect());
    for phase in [Phase::Prefill, Phase::Decode] {
        let own = products(&plain).filter(|(call, _)| call.phase == phase);
        let inputs = BTreeSet::from_iter(own.map(|(_, product)| product.inputs));
        assert!(inputs.is_superset(&[320, 384, 544].into()));
    }
    assert!(products(&plain).all(|(_, product)| product.quant.is_none()));

    let every = op_cases(&EVERYTHING).unwrap();
    assert!(kinds(&every).contains("delta"));
    for quant in Quant::ALL {
        let own = Vec::from_iter(products(&every).filter(|(_, it)| it.quant == Some(quant)));
        assert!(own.len() >= 5 && own.iter().all(|(_, it)| it.inputs % quant.block() == 0));
    }
}

#[test]
fn drawn_cases_follow_the_shape_and_reach_from_the_least_sizes_to_those_of_large_models() {
    assert_eq!(drawn::cases(&MODEL), drawn::cases(&MODEL));
    let calls = Vec::from_iter((1..=40).flat_map(|vocab| drawn::cases(&Shape { vocab, ..MODEL })));
    let inputs = BTreeSet::from_iter(products(&calls).map(|(_, product)| product.inputs));
    assert!(inputs.len() > 100 && inputs.contains(&32) && inputs.last() > Some(&12_000));
    let mut groups = BTreeSet::new();
    let mut longest = 0;
    for call in &calls {
        if let Operation::Attend { heads, .. } = call.operation {
            groups.insert(heads.query / heads.kv);
            longest = call.rows.iter().map(|row| row.length).fold(longest, u32::max);
        }
    }
    assert!(groups.into_iter().eq(1..=16) && longest > 2500);
}

#[test]
fn sequences_get_interleaved_blocks_and_each_row_its_own_slot() {
    let (rows, tables) = place(&[(65, 2), (0, 1), (3, 1)]);
    assert_eq!(tables, [vec![3, 1, 0], vec![], vec![2]]);
    let places = Vec::from_iter(rows.iter().map(|row| (row.position, row.length, row.slot)));
    assert_eq!(places, [(63, 64, Some(63)), (64, 65, Some(0)), (0, 0, None), (2, 3, Some(66))]);
    for (phase, count) in [(Phase::Decode, 37), (Phase::Prefill, 139)] {
        let rows = batch(phase, count).0;
        let slots = BTreeSet::from_iter(rows.iter().map(|row| row.slot));
        assert_eq!([rows.len(), slots.len()], [count as usize; 2]);
    }
}

#[test]
fn a_shape_that_no_model_has_gets_no_cases() {
    let hybrid = |delta, rotated| Shape { hybrid: Some(Hybrid { delta, rotated }), ..MODEL };
    for (shape, name) in [
        (Shape::default(), "`hidden` is 0"),
        (Shape { hidden: 8, ..MODEL }, "`hidden` is 8"),
        (Shape { mlp: 1 << 25, ..MODEL }, "`mlp`"),
        (Shape { kv_heads: 0, ..MODEL }, "`kv_heads`"),
        (Shape { heads: 6, ..MODEL }, "`heads` is 6, and must be a multiple of 4"),
        (Shape { head_size: 7, ..MODEL }, "`head_size`"),
        (Shape { vocab: 0, ..MODEL }, "`vocab`"),
        (hybrid(DELTA, 50), "`rotated`"),
        (hybrid(DeltaHeads { key_size: 0, ..DELTA }, 2), "`key_size`"),
        (hybrid(DeltaHeads { value_size: 0, ..DELTA }, 2), "`value_size`"),
        (hybrid(DeltaHeads { taps: 0, ..DELTA }, 2), "`taps`"),
    ] {
        assert!(op_cases(&shape).unwrap_err().starts_with(name), "{name}");
    }
    assert_eq!(check_shape(&Shape { vocab: 1 << 24, ..hybrid(DELTA, 48) }), Ok(()));
}

/// Each mutant of a kernel is caught by some case, so a changed list needs the suites run again.
#[test]
fn the_cases_are_those_that_the_mutants_were_caught_by() {
    let text = serde_json::to_string(&op_cases(&EVERYTHING).unwrap()).unwrap();
    assert_eq!(Digest::of(text).short(), "43f1e908252b");
}
