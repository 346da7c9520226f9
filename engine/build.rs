//! Embeds the digest of the build inputs, by which the verifier recognises a stale binary.

use std::path::Path;

use proofmark_protocol::Digest;

/// The same list as `engine.inputs` in `proofmark.toml`.
const WORKSPACE_INPUTS: &[&str] = &["Cargo.toml", "Cargo.lock", "engine", "protocol"];
/// A packaged crate has no workspace around it.
const PACKAGE_INPUTS: &[&str] = &["Cargo.toml", "build.rs", "kernels", "plans", "src"];

fn main() -> std::io::Result<()> {
    let (root, inputs) = if Path::new("../protocol/Cargo.toml").exists() {
        (Path::new(".."), WORKSPACE_INPUTS)
    } else {
        (Path::new("."), PACKAGE_INPUTS)
    };
    for input in inputs {
        println!("cargo::rerun-if-changed={}", root.join(input).display());
    }
    println!("cargo::rustc-env=PROOFMARK_BUILD={}", Digest::of_tree(root, inputs)?);
    Ok(())
}
