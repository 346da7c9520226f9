//! Embeds the digest of the build inputs, for `--version`.

fn main() -> std::io::Result<()> {
    let workspace = "Cargo.toml Cargo.lock gates protocol mutations/Cargo.toml mutations/src \
        oracles/Cargo.toml oracles/src oracles/python";
    proofmark_protocol::Digest::embed_build(
        &Vec::from_iter(workspace.split(' ')),
        &["Cargo.toml", "Cargo.lock", "build.rs", "src", "starter"],
    )
}
