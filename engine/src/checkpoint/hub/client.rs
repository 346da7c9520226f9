//! Downloads from the Hugging Face hub, into the cache that its own clients use.
//!
//! The `hf-hub` crate's small blocking client reads metadata from a ranged GET, which mirrors do
//! not answer with a commit. This asks with HEAD, as the hub's Python client does.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use proofmark_protocol::hub::{is_commit, model_cache};
use proofmark_protocol::{Digest, Problem};

use super::shards::{INDEX, SINGLE, ShardIndex};
use super::{CONFIG, Folder, GENERATION_CONFIG, TOKENIZER};
use crate::{Result, files, progress};

fn is_word(part: &str) -> bool {
    part.starts_with(|c: char| c.is_ascii_alphanumeric())
        && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

/// `OWNER/NAME`, unless `OWNER` is a folder here: then it is a mistyped path.
pub fn is_id(model: &str) -> bool {
    model
        .split_once('/')
        .is_some_and(|(owner, name)| is_word(owner) && is_word(name) && !Path::new(owner).is_dir())
}

/// The snapshot folder of `id` at `revision`. It is named after the commit.
pub fn fetch(id: &str, revision: &str) -> Result<PathBuf> {
    if !revision.split('/').all(is_word) {
        return Err(Problem::bad_input(format!("`{revision}` is not a branch, tag or commit")));
    }
    let hub = Hub::new(id)?;
    let commit = hub.commit(revision)?;
    let snapshot = hub.cache.join("snapshots").join(&commit);
    let require = |name: &str| match hub.get(&commit, name)? {
        true => Ok(()),
        false => Err(Problem::absent(format!("the hub has no {name} for {id} at {revision}"))),
    };
    require(CONFIG)?;
    hub.get(&commit, TOKENIZER)?;
    hub.get(&commit, GENERATION_CONFIG)?;
    if !snapshot.join(INDEX).exists() && hub.get(&commit, SINGLE)? {
        return Ok(snapshot);
    }
    require(INDEX)?;
    let mut folder = Folder::at(&snapshot);
    for shard in folder.json::<ShardIndex>(INDEX)?.files().map_err(|why| folder.bad(INDEX, why))? {
        require(&shard)?;
    }
    Ok(folder.path)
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

#[derive(Clone)]
struct Hub {
    id: String,
    endpoint: String,
    cache: PathBuf,
    /// The longest silence.
    patience: Duration,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

impl Hub {
    fn new(id: &str) -> Result<Self> {
        let cache = model_cache(id)
            .ok_or_else(|| Problem::absent("there is no home folder: set HF_HOME"))?;
        let endpoint = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        Ok(Self {
            id: id.into(),
            endpoint: endpoint.trim_end_matches('/').into(),
            cache,
            patience: Duration::from_secs(300),
        })
    }

    /// A GET `from` that byte on, or else a HEAD. `None` if the hub says that there is no such
    /// file.
    fn ask(&self, revision: &str, name: &str, from: Option<u64>) -> Result<Option<ureq::Response>> {
        if variable("HF_HUB_OFFLINE")
            .is_some_and(|it| !["0", "false", "no", "off"].contains(&&*it.to_lowercase()))
        {
            let why = format!("{name} of {} is not in the cache: unset HF_HUB_OFFLINE", self.id);
            return Err(Problem::absent(why));
        }
        let (method, redirects) = if from.is_some() { ("GET", 8) } else { ("HEAD", 0) };
        // The hub puts its headers on the redirect, so HEAD does not follow one.
        let agent = ureq::builder()
            .redirects(redirects)
            .redirect_auth_headers(ureq::RedirectAuthHeaders::SameHost)
            .timeout_connect(self.patience.min(Duration::from_secs(30)))
            .timeout_read(self.patience)
            .build();
        let id = &self.id;
        let revision = revision.replace('/', "%2F");
        let url = format!("{}/{id}/resolve/{revision}/{name}", self.endpoint);
        let mut request = agent.request(method, &url);
        if let Some(token) = variable("HF_TOKEN") {
            request = request.set("Authorization", &format!("Bearer {token}"));
        }
        if let Some(from) = from.filter(|from| *from > 0) {
            request = request.set("Range", &format!("bytes={from}-"));
        }
        match request.call() {
            Ok(response) => Ok(Some(response)),
            Err(ureq::Error::Status(404, _)) => Ok(None),
            Err(error) => Err(Problem::absent(format!(
                "`{id}` is no folder here, and the hub did not give its {name}: {error}. Check \
                 the id, the network and HF_TOKEN"
            ))),
        }
    }

    /// Without a network, a branch means what it meant last time.
    fn commit(&self, revision: &str) -> Result<String> {
        if is_commit(revision) {
            return Ok(revision.into());
        }
        let reference = self.cache.join("refs").join(revision);
        let known = fs::read_to_string(&reference).ok().filter(|commit| is_commit(commit));
        let patience = if known.is_some() { Duration::from_secs(10) } else { self.patience };
        let response = match (Self { patience, ..self.clone() }.ask(revision, CONFIG, None), &known)
        {
            (Err(_), Some(commit)) => return Ok(commit.clone()),
            (response, _) => response?,
        };
        let commit = response.as_ref().and_then(|response| response.header("x-repo-commit"));
        let commit = commit.filter(|commit| is_commit(commit)).ok_or_else(|| {
            Problem::absent(format!("the hub has no model {} at {revision}", self.id))
        })?;
        // A cache that is read-only and up to date still serves.
        if known.as_deref() != Some(commit) {
            store(&reference, commit)?;
        }
        Ok(commit.into())
    }

    /// Whether the file exists. If so, it is then in the snapshot.
    fn get(&self, commit: &str, name: &str) -> Result<bool> {
        let [path, tombstone] =
            ["snapshots", ".no_exist"].map(|kind| self.cache.join(kind).join(commit).join(name));
        if path.exists() || tombstone.exists() {
            return Ok(path.exists());
        }
        let Some(head) = self.ask(commit, name, None)? else {
            return store(&tombstone, "").map(|()| false);
        };
        // A large file's tag is its SHA-256.
        let tag = head.header("x-linked-etag").or(head.header("etag")).unwrap_or_default();
        let expected = Digest::try_from(tag.trim_matches('"').to_owned()).ok();
        let partial = self.cache.join(".partial").join(commit).join(name);
        let failed = |why| cannot_download(&path, why);
        let mut file = lock(&partial).map_err(failed)?;
        if path.exists() {
            return Ok(true);
        }
        // Only a file whose hash is known is resumed, and never from its very end.
        let held = file.metadata().map_err(failed)?.len().saturating_sub(1);
        let held = if expected.is_some() { held } else { 0 };
        let Some(response) = self.ask(commit, name, Some(held))? else { return Ok(false) };
        eprintln!("downloading {name} of {}", self.id);
        let kept = if response.status() == 206 { held } else { 0 };
        receive(response, &mut file, kept, name).map_err(failed)?;
        if expected.is_some_and(|expected| Digest::of_file(&partial).ok() != Some(expected)) {
            file.set_len(0).map_err(failed)?;
            return Err(failed(io::Error::other("its SHA-256 is not the one that the hub gave")));
        }
        make_parent(&path).and_then(|()| fs::rename(&partial, &path)).map_err(failed)?;
        Ok(true)
    }
}

fn make_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

/// Waits for any other process that is downloading the same file.
fn lock(partial: &Path) -> io::Result<File> {
    make_parent(partial)?;
    let file = File::options().create(true).append(true).open(partial)?;
    file.lock().map(|()| file)
}

fn receive(response: ureq::Response, file: &mut File, kept: u64, name: &str) -> io::Result<()> {
    let length = response.header("content-length").and_then(|text| text.parse().ok());
    let bar = progress::bytes(name, kept.saturating_add(length.unwrap_or(0))).with_position(kept);
    file.set_len(kept)?;
    io::copy(&mut bar.wrap_read(response.into_reader()), file).map(drop)
}

fn store(path: &Path, text: &str) -> Result<()> {
    files::write_whole(path, |file| file.write_all(text.as_bytes()))
        .map_err(|why| cannot_download(path, why))
}

fn cannot_download(path: &Path, why: io::Error) -> Problem {
    let advice = "run this again to go on, or set HF_HOME to a folder with room";
    Problem::absent(format!("cannot download to {}: {why}; {advice}", path.display()))
}
