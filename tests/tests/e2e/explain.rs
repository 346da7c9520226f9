//! What `explain` says before it needs an oracle. `specs/interface/explain.md` has the rest.

use proofmark_tests::{RELEASE, Ran, command, root, run};

const MODEL: &str = "--model=specs/fixtures/models/qwen3-micro";

fn explain(arguments: &[&str]) -> Ran {
    let mut verifier = command(RELEASE.join("proofmark"));
    run(verifier.args(["explain", "--python=absent"]).args(arguments).current_dir(root()), "")
}

#[test]
fn what_cannot_be_explained_is_refused_with_what_to_do() {
    for (arguments, words) in [
        (&[][..], "required arguments"),
        (&["--taps=Cargo.toml"], "--model"),
        (&["taps", MODEL], "cannot be used with"),
        (&["--taps=nothing", MODEL], "there is no taps file at nothing"),
        (&["--taps=Cargo.toml", "--model=specs/nothing"], "there is no model at specs/nothing"),
        (&["qwen3-seeded", "--claim=precis"], "did you mean `precise`?"),
        (&["qwen3-seeded", "--claim=ops"], "runs no requests"),
        (&["observing"], "runs no requests"),
        (&["taps", "--mutant=frozen-tokens"], "did you mean `frozen-token`?"),
        (&["taps", "--mutant=gpu-norm-epsilon"], "fires only on hip and cuda"),
    ] {
        explain(arguments).exits(2).says(words);
    }
}

#[test]
fn only_a_comparison_with_the_oracle_needs_python() {
    explain(&["taps", "--claim=taps-change-nothing"]).exits(0).says("holds, so nothing was tapped");
    explain(&["taps"]).exits(3).says("name one with --python");
    explain(&["--taps=Cargo.toml", MODEL]).exits(3).says("name one with --python");
}
