//! A GGUF file, or the parts that `llama-gguf-split` has made of one.

use std::path::PathBuf;
use std::sync::Arc;

use memmap2::Mmap;
use serde_json::Value;

use super::header::Header;
use crate::Result;
use crate::checkpoint::Folder;

pub struct Part {
    pub path: PathBuf,
    pub map: Arc<Mmap>,
    pub header: Header,
}

/// Returns what a part's name starts with, and how many parts there are. It ends as in
/// `-00002-of-00003.gguf`.
pub fn stem_and_count(name: &str) -> Option<(&str, u16)> {
    let (numbered, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
    let (stem, number) = numbered.rsplit_once('-')?;
    let parse = |digits: &str| digits.parse::<u16>().ok().filter(|_| digits.len() == 5);
    parse(number).and(parse(count)).map(|count| (stem, count))
}

/// Returns the names of all the parts, given any of them.
pub fn names(name: &str) -> Vec<String> {
    let Some((stem, count)) = stem_and_count(name) else { return vec![name.into()] };
    (1..=count).map(|number| format!("{stem}-{number:05}-of-{count:05}.gguf")).collect()
}

/// The first part has the metadata.
pub fn open(folder: &mut Folder, name: &str) -> Result<Vec<Part>> {
    let given = read(folder, name)?;
    let number = |part: &Part, key| part.header.metadata.get(key).and_then(Value::as_u64);
    let count = number(&given, "split.count").unwrap_or(1);
    if count <= 1 {
        return Ok(vec![given]);
    }
    let names = names(name);
    if names.len() as u64 != count {
        let why = format!(
            "it is one of {count} parts, whose names must end as in `-00001-of-{count:05}.gguf`"
        );
        return Err(folder.bad(name, why));
    }
    let mut parts = Vec::new();
    for (index, name) in (0..).zip(&names) {
        if !folder.has(name) {
            return Err(folder.bad(name, "this part is missing; put all of them in one folder"));
        }
        let part = read(folder, name)?;
        let total = "split.tensors.count";
        if number(&part, "split.no") != Some(index) || number(&part, total) != number(&given, total)
        {
            return Err(folder.bad(name, format!("it is not part {} of this model", index + 1)));
        }
        parts.push(part);
    }
    Ok(parts)
}

fn read(folder: &mut Folder, name: &str) -> Result<Part> {
    let map = folder.map(name)?;
    let header = Header::read(&map).map_err(|why| folder.bad(name, why))?;
    Ok(Part { path: folder.path.join(name), map, header })
}
