//! A model's files: its configuration, tensors and tokenizer.

mod architecture;
mod chat;
mod config;
mod family;
mod folder;
mod generation;
mod gguf;
mod hub;
mod mixture;
pub mod quant;
mod rotary;
mod seeded;
mod shards;
mod tensor;
mod tensor_index;
mod tokenizer_class;
mod tokenizer_config;
mod variants;

use std::path::Path;

use proofmark_protocol::{Digest, ModelInfo, Problem, input};
use serde_json::{Value, json};
use tokenizers::Tokenizer;

pub use self::chat::ChatFiles;
pub use self::config::{Config, MAX_DIMENSION, MAX_HEAD_SIZE, MAX_HEADS};
pub use self::family::Family;
use self::folder::Folder;
pub use self::generation::GenerationConfig;
pub use self::mixture::Mixture;
pub use self::rotary::Rotary;
pub use self::tensor::Tensor;
use self::tensor_index::TensorIndex;
use self::tokenizer_config::TokenizerConfig;
use crate::Result;

const CONFIG: &str = "config.json";
const GENERATION_CONFIG: &str = "generation_config.json";
const TOKENIZER: &str = "tokenizer.json";
pub const EMBEDDING: &str = "model.embed_tokens.weight";
pub const FINAL_NORM: &str = "model.norm.weight";
pub const HEAD: &str = "lm_head.weight";

pub struct Checkpoint {
    pub config: Config,
    pub info: ModelInfo,
    /// Of the files beside tokenizer.json. Stored specs do not list those, so a setting binds them.
    pub tokenizer_config: Option<Digest>,
    source: Source,
    /// Only a model that came from the hub has an id.
    hub_id: Option<String>,
}

enum Source {
    Seed(u64),
    Safetensors(TensorIndex),
    Gguf(TensorIndex, gguf::Metadata),
}

impl Checkpoint {
    /// `model` is a folder, a GGUF file or a hub id.
    pub fn open(model: &str, revision: &str) -> Result<Self> {
        let path = Path::new(model);
        if path.is_dir() {
            Self::open_folder(Folder::at(path), None)
        } else if !path.is_file() && hub::is_id(model) {
            let hub::Fetched { id, commit, snapshot, gguf } = hub::fetch(model, revision)?;
            let checkpoint = match gguf {
                Some(name) => Self::open_gguf(Folder::at(&snapshot), &name, Some(commit))?,
                None => Self::open_folder(Folder::at(&snapshot), Some(commit))?,
            };
            Ok(Self { hub_id: Some(id), ..checkpoint })
        } else if path.is_file() || model.ends_with(".gguf") {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            Self::open_gguf(Folder::at(path.parent().unwrap_or(path)), &name, None)
        } else {
            let hidden = model
                .split_once('/')
                .is_some_and(|(owner, name)| !name.contains('/') && Path::new(owner).is_dir());
            let note =
                if hidden { "; a folder here with the owner's name makes it a path" } else { "" };
            Err(Problem::bad_input(format!(
                "the model `{model}` is neither a folder nor a hub id of the form OWNER/NAME, nor a GGUF file{note}"
            )))
        }
    }

    fn new(config: Config, source: Source, folder: Folder, revision: Option<String>) -> Self {
        let info =
            ModelInfo { folder: folder.path, files: folder.read, revision, shape: config.shape };
        Self { config, info, tokenizer_config: None, source, hub_id: None }
    }

    /// A seeded model with the dimensions of Qwen3-4B.
    pub fn qwen3_4b_shape() -> Self {
        let config = Config::parse(json!({
            "model_type": "qwen3", "num_hidden_layers": 36, "hidden_size": 2560,
            "intermediate_size": 9728, "num_attention_heads": 32, "num_key_value_heads": 8,
            "vocab_size": 151_936, "max_position_embeddings": 40_960, "rms_norm_eps": 1e-6,
            "tie_word_embeddings": true,
        }));
        Self::new(config.expect("it is valid"), Source::Seed(0), Folder::at(Path::new("")), None)
    }

    fn open_gguf(mut folder: Folder, name: &str, revision: Option<String>) -> Result<Self> {
        let (config, tensors, metadata) = gguf::open(&mut folder, name)?;
        Ok(Self::new(config, Source::Gguf(tensors, metadata), folder, revision))
    }

    fn open_folder(mut folder: Folder, revision: Option<String>) -> Result<Self> {
        if !folder.has(CONFIG) {
            return Err(folder.bad(CONFIG, "No such file; for a GGUF model, give the file itself"));
        }
        let mut config =
            Config::parse(folder.json(CONFIG)?).map_err(|why| folder.bad(CONFIG, why))?;
        if folder.has(GENERATION_CONFIG) {
            let json = folder.json(GENERATION_CONFIG)?;
            config.add_stop_tokens(&json).map_err(|why| folder.bad(GENERATION_CONFIG, why))?;
        }
        let source = match config.seed {
            Some(seed) => Source::Seed(seed),
            None => {
                let mut tensors = shards::open(&mut folder)?;
                config.tied = config.tied && tensors.tie();
                Source::Safetensors(tensors)
            }
        };
        Ok(Self::new(config, source, folder, revision))
    }

    /// The `given` one, or else the model's own. Its file is added to those that were read.
    pub fn tokenizer(&mut self, given: Option<&Path>) -> Result<Option<Tokenizer>> {
        let mut folder = Folder::at(&self.info.folder);
        let name = match (given, &self.source) {
            (Some(path), _) => {
                let file = if path.is_dir() { path.join(TOKENIZER) } else { path.into() };
                std::path::absolute(&file).unwrap_or(file)
            }
            (None, Source::Gguf(tensors, metadata)) => {
                return gguf::tokenizer(metadata).map_err(|why| {
                    let advice = "give its tokenizer.json with --tokenizer";
                    Problem::bad_input(format!("{}: {why}; {advice}", tensors.path.display()))
                });
            }
            (None, _) if folder.has(TOKENIZER) => {
                self.fetch_also(&tokenizer_config::FILES);
                TOKENIZER.into()
            }
            (None, _) => return Ok(None),
        };
        let beside = name.ends_with(TOKENIZER).then(|| folder.path.join(&name).with_file_name(""));
        let name = name.to_string_lossy();
        let text = folder.text(&name, input::DATA_BYTES)?;
        self.info.files.append(&mut folder.read);
        let bad = |why| folder.bad(&name, why);
        let mut tokenizer: Tokenizer = text.parse().map_err(bad)?;
        // A tokenizer saved during training may still cut or pad what it encodes.
        tokenizer.with_padding(None).with_truncation(None).map_err(bad)?;
        if let Some(beside) = beside {
            let mut beside = Folder::at(&beside);
            // A tokenizer from elsewhere goes by the model in its own folder, if there is one.
            let config: Value = match given {
                None => json!({ "model_type": self.config.model_type }),
                Some(_) if beside.has(CONFIG) => beside.json(CONFIG).unwrap_or_default(),
                Some(_) => Value::Null,
            };
            let model_type = config["model_type"].as_str().unwrap_or_default();
            TokenizerConfig::read(&mut beside, model_type)?.apply(&mut tokenizer);
            self.tokenizer_config = beside.digest()?;
        }
        Ok(Some(tokenizer))
    }

    /// Gets those of these files that a model from the hub has. The cache may be all that there is.
    fn fetch_also(&self, names: &[&str]) {
        if let Some((id, commit)) = self.hub_id.as_ref().zip(self.info.revision.as_ref())
            && let Err(why) = hub::fetch_also(id, commit, names)
        {
            eprintln!("warning: {why}");
        }
    }

    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        match &self.source {
            Source::Safetensors(tensors) | Source::Gguf(tensors, _) => tensors.tensor(name, shape),
            Source::Seed(seed) => seeded::tensor(&self.config, *seed, name, shape),
        }
    }

    /// Warns, as transformers does, of weights that loading the model left unused.
    pub fn warn_of_unused(&self) {
        if let Source::Safetensors(tensors) | Source::Gguf(tensors, _) = &self.source
            && let Some(name) = tensors.unused()
        {
            eprintln!("warning: the config has no use for `{name}`: check that it is this model's");
        }
    }

    /// llama.cpp's converter has already done what `gains` and `rates` do.
    fn is_converted(&self) -> bool {
        matches!(self.source, Source::Gguf(..))
    }

    /// What a norm multiplies by.
    pub fn gains(&self, name: &str, width: usize) -> Result<Vec<f32>> {
        let stored = self.tensor(name, &[width])?.values();
        let from_one = self.config.family == Family::Qwen35 && !name.contains("linear_attn");
        let adds_one = from_one && !self.is_converted();
        Ok(if adds_one { stored.iter().map(|gain| 1.0 + gain).collect() } else { stored })
    }

    /// The logarithm of each delta head's decay over one unit of time.
    pub fn rates(&self, name: &str, heads: usize) -> Result<Vec<f32>> {
        let stored = self.tensor(name, &[heads])?.values();
        Ok(if self.is_converted() { stored } else { stored.iter().map(|log| -log.exp()).collect() })
    }
}
