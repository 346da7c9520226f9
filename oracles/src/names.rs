//! The text of a pin's tokens, for a server that knows them by nothing else.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result};
use proofmark_protocol::input;
use serde::{Deserialize, Serialize};

use crate::pin::{MANIFEST, Manifest};

/// All of a pin's manifest file.
#[derive(Serialize, Deserialize)]
pub(crate) struct NamedManifest {
    #[serde(flatten)]
    pub manifest: Manifest,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub names: Option<Names>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Names {
    /// By id: its text, and then its piece in the vocabulary. Servers disagree on how to spell a
    /// special token, or part of a character, so those have none.
    pub spellings: BTreeMap<u32, Vec<String>>,
    /// For each request: how many output tokens are tokenized as themselves behind its prompt.
    pub round_trips: Vec<usize>,
}

impl Names {
    /// Returns those of the pin in `folder`, if it was captured with them.
    pub fn load(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(MANIFEST);
        let text = input::bytes(&path, input::DOCUMENT_BYTES)?;
        let file = serde_json::from_slice::<NamedManifest>(&text);
        Ok(file.with_context(|| path.display().to_string())?.names)
    }

    pub fn nameless(&self) -> BTreeSet<u32> {
        self.spellings.iter().filter(|(_, names)| names.is_empty()).map(|(id, _)| *id).collect()
    }
}
