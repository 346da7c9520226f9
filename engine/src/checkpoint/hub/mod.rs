//! Finds a model on the Hugging Face hub, and downloads the files that it needs.

mod choice;
mod client;

use std::path::{Path, PathBuf};

use proofmark_protocol::{Problem, list_files};

use self::client::Hub;
use super::gguf::parts;
use super::shards::{INDEX, SINGLE, ShardIndex};
use super::{CONFIG, Folder, GENERATION_CONFIG, TOKENIZER};
use crate::Result;

pub struct Fetched {
    /// This has no tag.
    pub id: String,
    pub commit: String,
    pub snapshot: PathBuf,
    /// Within the snapshot, if the model is a GGUF file.
    pub gguf: Option<String>,
}

fn is_word(part: &str) -> bool {
    part.starts_with(|c: char| c.is_ascii_alphanumeric())
        && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

fn without_tag(model: &str) -> (&str, Option<&str>) {
    model.split_once(':').map_or((model, None), |(id, tag)| (id, Some(tag)))
}

/// `OWNER/NAME` or `OWNER/NAME:TAG`, unless `OWNER` is a folder here: then it is a mistyped path.
pub fn is_id(model: &str) -> bool {
    let (id, tag) = without_tag(model);
    let is_repository =
        |(owner, name)| is_word(owner) && is_word(name) && !Path::new(owner).is_dir();
    id.split_once('/').is_some_and(is_repository) && (tag.is_some() || !id.ends_with(".gguf"))
}

/// Without a tag, safetensors come before GGUF files.
pub fn fetch(model: &str, revision: &str) -> Result<Fetched> {
    if !revision.split('/').all(is_word) {
        return Err(Problem::bad_input(format!("`{revision}` is not a branch, tag or commit")));
    }
    let (id, tag) = without_tag(model);
    let hub = Hub::new(id)?;
    let commit = hub.commit(revision, CONFIG)?;
    let snapshot = hub.cache.join("snapshots").join(&commit);
    let mut fetched = Fetched { id: id.into(), commit, snapshot, gguf: None };
    if tag.is_some() || !fetched.get_safetensors(&hub)? {
        fetched.gguf = Some(fetched.get_gguf(&hub, tag)?);
    }
    Ok(fetched)
}

impl Fetched {
    fn require(&self, hub: &Hub, name: &str) -> Result<()> {
        match hub.get(&self.commit, name)? {
            true => Ok(()),
            false => Err(Problem::absent(format!(
                "the hub has no {name} for {} at {}",
                self.id, self.commit
            ))),
        }
    }

    /// Returns whether the repository has any.
    fn get_safetensors(&self, hub: &Hub) -> Result<bool> {
        let get = |name| hub.get(&self.commit, name);
        if !get(CONFIG)? {
            return Ok(false);
        }
        get(TOKENIZER)?;
        get(GENERATION_CONFIG)?;
        if !self.snapshot.join(INDEX).exists() && get(SINGLE)? {
            return Ok(true);
        } else if !get(INDEX)? {
            return Ok(false);
        }
        let mut folder = Folder::at(&self.snapshot);
        let shards =
            folder.json::<ShardIndex>(INDEX)?.files().map_err(|why| folder.bad(INDEX, why))?;
        shards.iter().try_for_each(|shard| self.require(hub, shard)).map(|()| true)
    }

    /// Returns the name of the file, or of its first part. Without a network, the cache is the list.
    fn get_gguf(&self, hub: &Hub, tag: Option<&str>) -> Result<String> {
        let choose = |files: &[String]| {
            choice::choose(files, tag).map_err(|why| Problem::absent(format!("{} {why}", self.id)))
        };
        let name = match hub.list(&self.commit) {
            Ok(listing) => choose(&listing.map(client::Listing::files).unwrap_or_default())?,
            Err(unlisted) => {
                let cached = list_files(&self.snapshot, &["."]).unwrap_or_default();
                let cached =
                    Vec::from_iter(cached.iter().map(|name| name.trim_start_matches("./").into()));
                choose(&cached).map_err(|_| unlisted)?
            }
        };
        parts::names(&name).iter().try_for_each(|part| self.require(hub, part)).map(|()| name)
    }
}

/// Adds to the snapshot those of these files that the model has.
pub fn fetch_also(
    id: &str,
    commit: &str,
    names: impl IntoIterator<Item = impl AsRef<str>>,
) -> Result<()> {
    let hub = Hub::new(id)?;
    names.into_iter().try_for_each(|name| hub.get(commit, name.as_ref()).map(drop))
}
