//! Memory-mapped safetensors files, single or sharded.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use memmap2::Mmap;
use proofmark_protocol::Problem;
use safetensors::tensor::TensorInfo;
use safetensors::{Dtype, SafeTensors};
use serde::Deserialize;

use super::Folder;
use super::tensor::{Stored, Tensor};
use crate::Result;

pub const SINGLE: &str = "model.safetensors";
pub const INDEX: &str = "model.safetensors.index.json";

#[derive(Deserialize)]
pub struct Index {
    weight_map: BTreeMap<String, String>,
}

impl Index {
    pub fn files(self) -> std::result::Result<BTreeSet<String>, String> {
        let files: BTreeSet<String> = self.weight_map.into_values().collect();
        let inside =
            |name: &str| Path::new(name).components().all(|c| matches!(c, Component::Normal(_)));
        match files.iter().find(|name| !inside(name)) {
            Some(name) => Err(format!("the shard `{name}` lies outside the model's folder")),
            None => Ok(files),
        }
    }
}

pub struct Shards {
    folder: PathBuf,
    entries: HashMap<String, Entry>,
}

struct Entry {
    file: String,
    map: Arc<Mmap>,
    data_start: usize,
    info: TensorInfo,
}

impl Shards {
    pub(super) fn open(folder: &mut Folder) -> Result<Self> {
        let files = if !folder.has(SINGLE) && folder.has(INDEX) {
            folder.json::<Index>(INDEX)?.files().map_err(|why| folder.bad(INDEX, why))?
        } else {
            BTreeSet::from([SINGLE.to_owned()])
        };
        let mut entries = HashMap::new();
        for file in files {
            let handle = folder.open(&file)?;
            // SAFETY: the map is read-only. As with any mapped checkpoint, the file must not be
            // rewritten while the engine runs.
            let map =
                Arc::new(unsafe { Mmap::map(&handle) }.map_err(|why| folder.bad(&file, why))?);
            let (header_bytes, metadata) = SafeTensors::read_metadata(&map).map_err(|why| {
                folder
                    .bad(&file, format!("not a whole safetensors file ({why}); download it again"))
            })?;
            for (name, info) in metadata.tensors() {
                let (map, data_start) = (map.clone(), size_of::<u64>() + header_bytes);
                let entry = Entry { file: file.clone(), map, data_start, info: info.clone() };
                if let Some(twin) = entries.insert(name.clone(), entry) {
                    return Err(folder.bad(&file, format!("`{name}` is also in {}", twin.file)));
                }
            }
        }
        Ok(Self { folder: folder.path.clone(), entries })
    }

    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let entry = self.entries.get(name).ok_or_else(|| {
            Problem::bad_input(format!("{}: the tensor `{name}` is missing", self.folder.display()))
        })?;
        let bad = |why: String| {
            let path = self.folder.join(&entry.file);
            Problem::bad_input(format!("{}: the tensor `{name}` {why}", path.display()))
        };
        if entry.info.shape != shape {
            let found = &entry.info.shape;
            return Err(bad(format!("has shape {found:?}, but config.json implies {shape:?}")));
        }
        let stored = match entry.info.dtype {
            Dtype::BF16 => Stored::Bf16,
            Dtype::F16 => Stored::F16,
            Dtype::F32 => Stored::F32,
            other => return Err(bad(format!("has type {other:?}, not BF16, F16 or F32"))),
        };
        let start = entry.data_start + entry.info.data_offsets.0;
        Ok(Tensor::mapped(entry.map.clone(), start, stored, shape))
    }
}
