//! How a checkpoint says that it should be sampled.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::{CONFIG, Checkpoint, Folder, GENERATION_CONFIG, Source};
use crate::Result;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct GenerationConfig {
    pub do_sample: Option<bool>,
    pub temperature: Option<f32>,
    pub top_k: Option<i32>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
    pub no_repeat_ngram_size: usize,
    pub max_new_tokens: Option<usize>,
    /// This counts the prompt too.
    pub max_length: Option<usize>,
    pub min_new_tokens: Option<usize>,
    pub stop_strings: Vec<String>,
    pub suppress_tokens: Vec<u32>,
    pub begin_suppress_tokens: Vec<u32>,
    pub bad_words_ids: Vec<Vec<u32>>,
    pub sequence_bias: Vec<(Vec<u32>, f32)>,
}

impl Checkpoint {
    /// Warns of each setting that would change transformers' answer, and that is not implemented.
    pub fn generation_config(&self) -> Result<GenerationConfig> {
        let mut folder = Folder::at(&self.info.folder);
        let name = if folder.has(GENERATION_CONFIG) { GENERATION_CONFIG } else { CONFIG };
        let mut settings: Map<String, Value> = match &self.source {
            Source::Gguf(_, metadata) => {
                let keys = ["temp", "top_k", "top_p", "min_p", "penalty_repeat"];
                let names = ["temperature", "top_k", "top_p", "min_p", "repetition_penalty"];
                let setting = |(key, name): (&str, &str)| {
                    Some((name.into(), metadata.get(&format!("general.sampling.{key}"))?.clone()))
                };
                keys.into_iter().zip(names).filter_map(setting).collect()
            }
            _ => folder.json(name)?,
        };
        settings.retain(|_, value| !value.is_null());
        if name == CONFIG && settings.get("max_length") == Some(&json!(20)) {
            // Old versions of transformers wrote every one of their own defaults there.
            settings.clear();
        }
        if let Some(stop) = settings.get_mut("stop_strings").filter(|it| it.is_string()) {
            *stop = json!([stop]);
        }
        let neutral = json!({
            "num_beams": 1, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": null,
            "guidance_scale": 1, "penalty_alpha": 0, "min_length": 0, "forced_bos_token_id": null,
            "forced_eos_token_id": null, "exponential_decay_length_penalty": null,
            "watermarking_config": null,
        });
        for (setting, off) in neutral.as_object().into_iter().flatten() {
            if settings.get(setting).is_some_and(|it| off.is_null() || it.as_f64() != off.as_f64())
            {
                eprintln!("warning: `{setting}` of {name} is not implemented, and is ignored");
            }
        }
        serde_path_to_error::deserialize(Value::Object(settings))
            .map_err(|why| folder.bad(name, why))
    }
}
