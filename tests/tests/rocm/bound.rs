//! The real HIP runtime, with no device visible.

use proofmark_tests::{engine, root, run};

#[test]
fn every_symbol_resolves_and_a_missing_device_is_reported() {
    let mut engine = engine();
    engine.args([
        "generate",
        "--backend=hip",
        "--prompt=x",
        "--model=specs/fixtures/models/qwen3-micro",
    ]);
    let ran =
        crate::needs_rocm(run(engine.env("HIP_VISIBLE_DEVICES", "-1").current_dir(root()), ""));
    let clean = ran.code == Some(3) && ran.stderr == "error: HIP finds no device on this machine\n";
    assert!(clean, "not a clean report: {ran:?}");
}
