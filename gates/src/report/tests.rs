use proofmark_oracles::TOP;
use serde_json::json;

use super::*;
use crate::evidence::MutantSource;
use crate::judge::fixtures::claimed;
use crate::plan::{Model, Rule};

const FORCED: &str = "a (forced by o)";

fn page_of(evidence: Evidence) -> String {
    unpassed(&Unpassed { verdicts: evidence.verdicts(), evidence })
}

#[track_caller]
fn assert_has(page: &str, parts: &[&str]) {
    parts.iter().for_each(|part| assert!(page.contains(part), "no {part} in {page}"));
}

#[test]
fn a_failed_gates_page_marks_each_position_beyond_the_bound_and_is_no_receipt() {
    let mut evidence = claimed(Rule::Precise, &[FORCED]);
    evidence.started = Some("2026-03-04T07:06:00+02:00".into());
    evidence.plan.claims[0].says = "It is <b>right</b>.".into();
    evidence.completion_mut(FORCED, 0).probes.0[2 * TOP + 1] -= 0.5;
    evidence.completion_mut(FORCED, 1).probes.0[3 * TOP + 1] = f32::NAN;
    let page = page_of(evidence);
    assert_has(&page, &["<title>FAIL: ", "earned no receipt", "2026-03-04 at 05:06 UTC"]);
    assert_has(&page, &["It is &lt;b&gt;right", "position 2 of request 0", "proofmark gate s.md"]);
    assert_eq!(page.matches("class=\"beyond\"").count(), 2);
    assert!(["PASS", "Bound to", "NaN", "<b>"].iter().all(|part| !page.contains(part)), "{page}");
}

#[test]
fn a_mutant_has_its_fault_its_diff_and_the_assertion_that_killed_it() {
    let mut mutated = claimed(Rule::Precise, &[FORCED]);
    mutated.completion_mut(FORCED, 0).probes.0[1] -= 0.5;
    mutated.observation_mut(FORCED).fired = true;
    let evidence = || {
        let mut evidence = claimed(Rule::Precise, &[FORCED]);
        let kill = json!({"mutant": "m", "symptom": "assertion", "runnable": true});
        evidence.plan.claims[0].kills.push(serde_json::from_value(kill).unwrap());
        evidence.mutants.insert("m".into(), Ok(mutated.shipped.clone()));
        evidence
    };
    assert_has(&page_of(evidence()), &["does not record its fault", "does not record when"]);

    let mut evidence = evidence();
    let diff = "--- a/x\n+++ b/x\n@@ -1 +1 @@\n-a < b\n+a > b\n".into();
    evidence.mutant_sources.insert("m".into(), MutantSource { fault: "It flips.".into(), diff });
    let parts = ["It flips.", "removed\">-a &lt; b", "assertion `imprecise`", "off by 0.50000"];
    assert_has(&page_of(evidence), &parts);
}

#[test]
fn weights_are_called_seeded_or_not_only_where_the_evidence_can_tell() {
    for (files, seeded, words) in [
        (&[][..], None, "names no model"),
        (&["config.json"], None, "has seeded weights"),
        (&["config.json", "tokenizer.json"], None, "does not record"),
        (&["config.json", "tokenizer.json"], Some(true), "has seeded weights"),
        (&["config.json", "model.safetensors"], Some(false), "not seeded"),
    ] {
        let files = files.iter().map(|name| (name.to_string(), proofmark_protocol::Digest::of("")));
        let model = Model { files: files.collect(), ..Model::default() };
        assert_has(&provenance::weights(&model, seeded), &[words]);
    }
}

#[test]
fn the_plot_by_layer_marks_and_names_the_part_at_fault() {
    use crate::judge::layers::{Comparison, Excess, Place, Precision, Row, Standing};
    let first = Row { request: 0, position: 0, phase: None };
    let excess = Excess { first, phases: [].into(), rows: 4, ratio: 30.0, limit: 4.0 };
    let standing = |index| Standing {
        place: Place::at(index, 2),
        median_ratio: index as f64 / 4.0,
        worst_ratio: 2.0,
        excess: (index == 4).then(|| excess.clone()),
    };
    let places = (0..6).map(standing).collect();
    let comparison = Comparison { precision: Precision::Bf16, rows: 4, places };
    let plot = charts::layers(&"a".to_owned().into(), &comparison).unwrap().into_string();
    assert_has(&plot, &["at fault: the MLP of layer 1", ">embedding<", ">head<", ">100<"]);
    assert_eq!(plot.matches("class=\"beyond\"").count(), 1);
}
