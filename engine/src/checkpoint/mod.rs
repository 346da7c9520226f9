//! A model's files: its configuration, tensors and tokenizer.

mod config;
mod hub;
mod shards;
mod tensor;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use proofmark_protocol::{ModelInfo, Problem, Seeded, Shape};
use serde::de::DeserializeOwned;
use tokenizers::Tokenizer;

pub use self::config::{Config, Family, MAX_HEAD_SIZE};
use self::shards::Shards;
pub use self::tensor::Tensor;
use crate::Result;

const CONFIG: &str = "config.json";
const GENERATION_CONFIG: &str = "generation_config.json";
const TOKENIZER: &str = "tokenizer.json";
pub const EMBEDDING: &str = "model.embed_tokens.weight";
pub const FINAL_NORM: &str = "model.norm.weight";
pub const HEAD: &str = "lm_head.weight";

/// A seeded model's embedding deviation, and the logit deviation that its final norm aims for.
/// With these it neither repeats itself nor hides a fault.
const EMBEDDING_DEVIATION: f64 = 0.02;
const LOGIT_DEVIATION: f64 = 2.5;

pub struct Checkpoint {
    pub config: Config,
    pub info: ModelInfo,
    source: Source,
}

enum Source {
    Seed(u64),
    Files(Shards),
}

impl Checkpoint {
    /// `model` is a folder or a hub id.
    pub fn open(model: &str, revision: &str) -> Result<Self> {
        let path = Path::new(model);
        if path.is_dir() {
            Self::open_folder(path, None)
        } else if model.ends_with(".gguf") {
            Err(Problem::lacks("gguf", "give a folder of safetensors files"))
        } else if hub::is_id(model) {
            let folder = hub::fetch(model, revision)?;
            let commit = folder.file_name().map(|name| name.to_string_lossy().into_owned());
            Self::open_folder(&folder, commit)
        } else {
            Err(Problem::bad_input(format!(
                "the model `{model}` is neither a folder nor a hub id of the form OWNER/NAME"
            )))
        }
    }

    /// A seeded model with the dimensions of Qwen3-4B.
    pub fn qwen3_4b_shape() -> Self {
        let shape = Shape {
            layers: 36,
            hidden: 2560,
            mlp: 9728,
            heads: 32,
            kv_heads: 8,
            head_size: 128,
            vocab: 151_936,
        };
        let config = Config {
            family: Family::Qwen3,
            shape,
            context: 40_960,
            epsilon: 1e-6,
            theta: 1e6,
            tied: true,
            stop_tokens: Vec::new(),
            seed: Some(0),
        };
        let info =
            ModelInfo { folder: PathBuf::new(), files: BTreeSet::new(), revision: None, shape };
        Self { config, info, source: Source::Seed(0) }
    }

    fn open_folder(path: &Path, revision: Option<String>) -> Result<Self> {
        let mut folder = Folder { path: path.to_owned(), read: BTreeSet::new() };
        let json: serde_json::Value = folder.json(CONFIG)?;
        if json["model_type"].as_str().is_some_and(|name| name.starts_with("qwen3_5")) {
            return Err(Problem::lacks("qwen3.5", "give a Llama or Qwen3 model"));
        }
        let mut config = Config::parse(json).map_err(|why| folder.bad(CONFIG, why))?;
        if folder.has(GENERATION_CONFIG) {
            config.add_stop_tokens(folder.json(GENERATION_CONFIG)?);
        }
        let source = match config.seed {
            Some(seed) => Source::Seed(seed),
            None => Source::Files(Shards::open(&mut folder)?),
        };
        if folder.has(TOKENIZER) {
            folder.read.insert(TOKENIZER.into());
        }
        let info =
            ModelInfo { folder: folder.path, files: folder.read, revision, shape: config.shape };
        Ok(Self { config, info, source })
    }

    pub fn tokenizer(&self) -> Result<Option<Tokenizer>> {
        if !self.info.files.contains(TOKENIZER) {
            return Ok(None);
        }
        let path = self.info.folder.join(TOKENIZER);
        let bad = |error| Problem::bad_input(format!("{}: {error}", path.display()));
        let mut tokenizer = Tokenizer::from_file(&path).map_err(bad)?;
        // A tokenizer saved during training may still cut or pad what it encodes.
        tokenizer.with_padding(None).with_truncation(None).map_err(bad)?;
        Ok(Some(tokenizer))
    }

    pub fn matrix(&self, name: &str, rows: usize, columns: usize) -> Result<Tensor> {
        match &self.source {
            Source::Files(shards) => shards.tensor(name, &[rows, columns]),
            Source::Seed(seed) => {
                let deviation = match name {
                    EMBEDDING | HEAD => EMBEDDING_DEVIATION,
                    _ => 1.0 / (columns as f64).sqrt(),
                };
                Ok(Tensor::seeded(Seeded::centred(*seed, name, deviation), rows, columns))
            }
        }
    }

    /// The weights of a norm.
    pub fn gains(&self, name: &str, width: usize) -> Result<Vec<f32>> {
        let tensor = match &self.source {
            Source::Files(shards) => shards.tensor(name, &[width])?,
            Source::Seed(seed) => {
                let mean = match name {
                    FINAL_NORM => LOGIT_DEVIATION / (EMBEDDING_DEVIATION * (width as f64).sqrt()),
                    _ => 1.0,
                };
                Tensor::seeded(Seeded::positive(*seed, name, mean), 1, width)
            }
        };
        Ok((0..width).map(|index| tensor.value(index)).collect())
    }
}

/// Remembers which files were read, since a receipt must bind all of them.
struct Folder {
    path: PathBuf,
    read: BTreeSet<String>,
}

impl Folder {
    fn has(&self, name: &str) -> bool {
        self.path.join(name).exists()
    }

    fn bad(&self, name: &str, why: impl std::fmt::Display) -> Problem {
        Problem::bad_input(format!("{}: {why}", self.path.join(name).display()))
    }

    fn open(&mut self, name: &str) -> Result<std::fs::File> {
        self.read.insert(name.into());
        std::fs::File::open(self.path.join(name)).map_err(|error| self.bad(name, error))
    }

    fn json<T: DeserializeOwned>(&mut self, name: &str) -> Result<T> {
        let text = std::io::read_to_string(self.open(name)?).map_err(|why| self.bad(name, why))?;
        serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|why| self.bad(name, why))
    }
}
