//! Which verifier this is.

use crate::evidence::Verifier;

pub fn this_verifier() -> Verifier {
    Verifier {
        version: env!("CARGO_PKG_VERSION").into(),
        build: env!("PROOFMARK_BUILD").to_owned().try_into().expect("the build embeds a digest"),
    }
}
