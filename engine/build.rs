//! Embeds the digest of the build inputs, by which the verifier recognises a stale binary.

fn main() -> std::io::Result<()> {
    proofmark_protocol::Digest::embed_build(
        // The same list as `engine.inputs` in `proofmark.toml`.
        &["Cargo.toml", "Cargo.lock", "engine", "protocol"],
        &["Cargo.toml", "Cargo.lock", "build.rs", "kernels", "plans", "src"],
    )
}
