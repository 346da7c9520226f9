//! Memory-mapped safetensors files, single or sharded.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Component, Path};

use safetensors::{Dtype, SafeTensors};
use serde::Deserialize;

use super::Folder;
use super::tensor::{Stored, Tensor};
use super::tensor_index::{Entry, TensorIndex};
use crate::Result;

pub const SINGLE: &str = "model.safetensors";
pub const INDEX: &str = "model.safetensors.index.json";
/// A model that also sees keeps its text model one level down, and Granite has names of its own.
const RENAMED: [(&str, &str); 6] = [
    ("model.language_model.", "model."),
    ("block_sparse_moe.", "mlp."),
    ("mlp.input_linear.weight", "mlp.experts.gate_up_proj"),
    ("mlp.output_linear.weight", "mlp.experts.down_proj"),
    ("mlp.router.layer.", "mlp.gate."),
    ("mlp.router.", "mlp.gate."),
];

#[derive(Deserialize)]
pub struct ShardIndex {
    weight_map: BTreeMap<String, String>,
}

impl ShardIndex {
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

pub(super) fn open(folder: &mut Folder) -> Result<TensorIndex> {
    let files = if !folder.has(SINGLE) && folder.has(INDEX) {
        folder.json::<ShardIndex>(INDEX)?.files().map_err(|why| folder.bad(INDEX, why))?
    } else if !folder.has(SINGLE) {
        let advice = "give a folder with safetensors weights, or a GGUF file itself";
        return Err(folder.bad(SINGLE, format!("there is no such file, and no {INDEX}: {advice}")));
    } else {
        BTreeSet::from([SINGLE.to_owned()])
    };
    let mut entries = HashMap::new();
    for file in files {
        let map = folder.map(&file)?;
        let (header_bytes, metadata) = SafeTensors::read_metadata(&map).map_err(|why| {
            folder.bad(&file, format!("not a whole safetensors file ({why}); download it again"))
        })?;
        for (name, info) in metadata.tensors() {
            let stored = match info.dtype {
                Dtype::BF16 => Ok(Stored::Bf16),
                Dtype::F16 => Ok(Stored::F16),
                Dtype::F32 => Ok(Stored::F32),
                other => Err(format!("has type {other:?}, not BF16, F16 or F32")),
            };
            let start = size_of::<u64>() + header_bytes + info.data_offsets.0;
            let tensor =
                stored.map(|stored| Tensor::mapped(map.clone(), start, stored, &info.shape));
            let key =
                RENAMED.iter().fold(name.clone(), |key, (old, new)| key.replacen(old, new, 1));
            let entry = Entry {
                file: folder.path.join(&file),
                name,
                shape: info.shape.clone(),
                tensor,
                wanted: false.into(),
            };
            if let Some(twin) = entries.insert(key, entry) {
                return Err(folder
                    .bad(&file, format!("`{}` is also in {}", twin.name, twin.file.display())));
            }
        }
    }
    Ok(TensorIndex { path: folder.path.clone(), entries })
}
