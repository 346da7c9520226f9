use std::collections::BTreeSet;
use std::path::Path;

use proofmark_protocol::list_files;

use super::case::{Case, Interface};
use super::choices::{AXES, Axis, Choices, Excluded, GGUF, HYBRID, SAFETENSORS, SEEDED, parse};
use super::covering::{open_pairs, simplest_with};
use super::draw::{Draw, Scale};
use super::shrink::shrink;

const ON_A_GPU: Interface = Interface::Full { with_ops: true, with_layers: false };

fn draw(seed: u64, excluded: &Excluded) -> Draw {
    Draw { choices: Choices::random(seed, excluded).unwrap(), seed, scale: Scale::Full }
}

fn excluding<const N: usize>(names: [&str; N]) -> Excluded {
    names.map(|name| (parse(name).unwrap(), String::new())).into()
}

#[test]
fn a_seed_decides_its_case_and_an_attempt_changes_only_the_weights() {
    let case = |seed, attempt| {
        let draw = draw(seed, &excluding(["storage=seeded"]));
        serde_json::json!(Case::of(&draw, attempt, ON_A_GPU))
    };
    assert_eq!(case(1, 0), case(1, 0));
    assert_ne!(case(1, 0)["model"]["config"], case(2, 0)["model"]["config"]);
    let mut second = case(1, 1);
    assert_ne!(second, case(1, 0));
    second["model"]["seed"] = case(1, 0)["model"]["seed"].clone();
    assert_eq!(second, case(1, 0));
}

#[test]
fn a_scaling_that_was_added_by_hand_reaches_the_engine_as_it_was_written() {
    let excluded = excluding(["storage=seeded", "storage=gguf"]);
    let model = |seed| {
        let case = Case::of(&draw(seed, &excluded), 0, ON_A_GPU);
        serde_json::json!(case.model)
    };
    let has_both = |model: &serde_json::Value| {
        ["rope_scaling", "rope_parameters"].iter().all(|name| model["config"][name].is_object())
    };
    let edited = Vec::from_iter((0..100).map(model).filter(has_both));
    assert!(!edited.is_empty());
    assert!(edited.iter().all(|model| model["keeps_spelling"] == true));
}

#[test]
fn every_choice_is_drawn_but_those_that_are_left_out() {
    let excluded = excluding(["storage=seeded", "group=odd"]);
    let mut undrawn = BTreeSet::from_iter(AXES.iter().flat_map(Axis::choices));
    for seed in 0..100 {
        draw(seed, &excluded).choices.made().for_each(|(_, choice)| _ = undrawn.remove(&choice));
    }
    assert_eq!(undrawn, excluded.into_keys().collect());
}

#[test]
fn an_axis_with_no_choice_left_is_an_error() {
    let why = Choices::random(0, &excluding(["head=tied", "head=own"])).unwrap_err();
    assert!(why.contains("`head`"), "{why}");
    assert!(parse("family=qwen").unwrap_err().contains("family=qwen3"));
}

#[test]
fn shrinking_keeps_only_the_choices_that_the_failure_needs() {
    let excluded = excluding(["storage=seeded"]);
    let needed = [HYBRID, ("delta-taps", "other"), ("vocabulary", "large")];
    let fails = |draw: &Draw| needed.iter().all(|choice| draw.has(*choice));
    for start in (0..200).map(|seed| draw(seed, &excluded)).filter(fails) {
        let shrunken = shrink(start.clone(), &excluded, 60, |draw| Ok(fails(draw))).unwrap();
        let left = Vec::from_iter(shrunken.choices.notable());
        let expected =
            ["delta-taps=other", "family=qwen3.5", "storage=safetensors", "vocabulary=large"];
        assert_eq!((left, shrunken.scale), (expected.map(String::from).into(), Scale::Smallest));
        assert_eq!(shrink(start.clone(), &excluded, 0, |_| Ok(true)).unwrap(), start);
    }
}

#[test]
fn every_pair_of_choices_meets_in_the_committed_covering_set() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../specs/covering");
    let mut specs = Vec::new();
    let mut bytes = 0;
    for name in list_files(&folder, &["."]).unwrap() {
        let content = std::fs::read(folder.join(&name)).unwrap();
        bytes += content.len();
        specs.extend(name.ends_with(".md").then(|| String::from_utf8(content).unwrap()));
    }
    assert_eq!(open_pairs(&specs), Ok(BTreeSet::new()), "add cases, as docs/sweep.md says");
    assert!(bytes < 3_000_000, "it takes {bytes} bytes");
}

#[test]
fn the_covering_set_leaves_out_only_what_cannot_meet_or_is_too_large_to_commit() {
    let paired = || AXES.iter().filter(|axis| axis.is_paired).enumerate();
    let mut left_out = Vec::new();
    for (index, axis) in paired() {
        for (_, other) in paired().skip(index + 1) {
            let all = axis.choices().flat_map(|a| other.choices().map(move |b| [a, b]));
            let is_meaningless = |[first, _]: &[_; 2]| {
                axis.name == "family" && *first != HYBRID && other.needs == [HYBRID]
            };
            left_out.extend(all.filter(|it| simplest_with(*it).is_none() && !is_meaningless(it)));
        }
    }
    let large = [("hidden", "wide"), ("mlp", "wide"), ("vocabulary", "large")];
    let expected = [SAFETENSORS, GGUF].map(|storage| large.map(|size| [storage, size]));
    let mut expected = BTreeSet::from_iter(expected.concat());
    // The least of the wide MLPs fits once it is quantised.
    expected.remove(&[GGUF, ("mlp", "wide")]);
    assert_eq!(BTreeSet::from_iter(left_out), expected);
    assert!(large.iter().all(|size| simplest_with([SEEDED, *size]).is_some()));
}
