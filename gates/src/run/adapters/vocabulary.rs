//! The pins' prompts and tokens, for a server that knows them only by their text.

use std::collections::BTreeMap;

use proofmark_protocol::Digest;
use serde::{Deserialize, Serialize};

use crate::evidence::{NAMELESS_TOKEN, Oracles};
use crate::plan::Plan;

/// No vocabulary reaches this far, so the ids from here on can stand for names that no pin has.
const UNPINNED: u32 = 1 << 31;

#[derive(Default, Serialize, Deserialize)]
pub struct Vocabulary {
    /// The oracle's tokens of each prompt.
    pub prompts: BTreeMap<String, Vec<u32>>,
    pub texts: BTreeMap<u32, String>,
    /// By every spelling.
    ids: BTreeMap<String, u32>,
}

impl Vocabulary {
    pub fn of(plan: &Plan, oracles: &Oracles) -> Self {
        let mut vocabulary = Self::default();
        for (name, pinned) in oracles {
            let requests = &plan.workloads[&plan.oracles[name].workload].requests;
            for (request, sequence) in requests.iter().zip(&pinned.pin.truth.sequences) {
                let prompt = request.prompt.clone();
                vocabulary.prompts.extend(prompt.map(|text| (text, sequence.prompt_ids.clone())));
            }
            for (id, spellings) in pinned.names.iter().flat_map(|it| &it.spellings) {
                vocabulary.texts.extend(spellings.first().map(|text| (*id, text.clone())));
                vocabulary.ids.extend(spellings.iter().map(|name| (name.clone(), *id)));
            }
        }
        // One token's text may be another's piece, and the text is the standard.
        vocabulary.ids.extend(vocabulary.texts.iter().map(|(id, text)| (text.clone(), *id)));
        vocabulary
    }

    /// Returns the text of the pinned token that has this name.
    pub fn text(&self, name: &str) -> Option<&str> {
        self.texts.get(self.ids.get(name)?).map(String::as_str)
    }

    /// A name that no pin has gets an id of its own, so that two runs can still be compared.
    pub fn id(&self, name: &str) -> u32 {
        let is_nameless = name.is_empty()
            || name.contains(char::REPLACEMENT_CHARACTER)
            || name.starts_with("bytes:");
        self.ids.get(name).copied().unwrap_or_else(|| match is_nameless {
            true => NAMELESS_TOKEN,
            false => {
                UNPINNED | u32::from_str_radix(&Digest::of(name).short()[..7], 16).unwrap_or(0)
            }
        })
    }
}
