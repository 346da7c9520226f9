//! The verifier that wrote a record.

use proofmark_protocol::Digest;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Verifier {
    pub version: String,
    /// The digest of the source that it was built from.
    pub build: Digest,
}

impl Verifier {
    /// Returns a sentence for a report. The first release did not name itself.
    pub fn credit(verifier: Option<&Self>) -> String {
        match verifier {
            Some(Self { version, build }) => {
                format!("Written by proofmark {version} (build {}).", build.short())
            }
            None => "Written by a verifier that did not record its version.".into(),
        }
    }
}
