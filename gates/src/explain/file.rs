//! Explains a taps file, which any engine can write.

use std::path::Path;

use anyhow::{Error, Result, ensure};
use proofmark_oracles::{LayerOracle, TapsJob, TapsSource};

use super::{Compared, Explanation, Fault};
use crate::evidence::layers::{Layers, Span};
use crate::judge::layers::{Comparison, Part, Precision};
use crate::system::progress::Heartbeat;

pub struct TapsFile<'a> {
    pub path: &'a Path,
    /// A folder, a GGUF file or a hub id.
    pub model: &'a str,
    pub revision: Option<&'a str>,
    /// A file does not say how its engine computes, so without this the errors must show it.
    pub precision: Option<Precision>,
    pub kv_dtype: Option<&'a str>,
}

pub fn explain_file(file: &TapsFile, oracle: &mut LayerOracle) -> Result<Explanation> {
    let name = file.path.display().to_string();
    ensure!(file.path.is_file(), "there is no taps file at {name}");
    let is_local = Path::new(file.model).exists();
    ensure!(
        is_local || is_hub_id(file.model),
        "there is no model at {}: give a folder, a GGUF file or a hub id",
        file.model
    );
    let job = TapsJob {
        model: file.model,
        revision: (!is_local).then(|| file.revision.unwrap_or("main")),
        kv_dtype: file.kv_dtype.unwrap_or("f32"),
        taps: TapsSource::File(file.path),
    };
    let _heartbeat = Heartbeat::start("comparing each part with the oracle's".into());
    let distances = oracle.measure(&job)?;
    let span = |rows: &usize| Span { request: 0, prompt_length: None, rows: *rows };
    let layers = Layers { spans: distances.lengths.iter().map(span).collect(), distances };
    let comparison = Comparison::of(&layers, file.precision).map_err(Error::msg)?;
    let fault = Fault::first_in(&comparison);

    let mut notes = Vec::new();
    if file.precision.is_none() {
        notes.push(String::from(match comparison.precision {
            Precision::F32 => "Some part is as exact as F32, so all are held to that. If the engine computes others in 16 bits, give --precision bf16.",
            Precision::Bf16 => "No part is as exact as F32, so all are held to BF16's noise. If the engine computes in F32, give --precision f32.",
        }));
    }
    match &fault {
        Some(fault) if fault.place.part == Part::Mixer && file.kv_dtype.is_none() => {
            notes.push(
                "If the engine rounds its cache further than the rest, give --kv-dtype.".into(),
            );
        }
        Some(_) => {}
        None => notes.push("A taps file has no logits, so the head was not compared.".into()),
    }
    Ok(Explanation::new(fault, vec![Compared { name, comparison }], notes))
}

/// Whether it reads as `OWNER/NAME`, and not as a path that is missing.
fn is_hub_id(model: &str) -> bool {
    let is_name = |name: &str| {
        name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
    };
    let is_id = |(owner, name)| is_name(owner) && is_name(name) && !Path::new(owner).exists();
    !model.ends_with(".gguf") && model.split_once('/').is_some_and(is_id)
}
