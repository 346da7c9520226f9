//! Downloads from the Hugging Face hub, into the cache that its own clients use.
//!
//! The `hf-hub` crate's small blocking client reads metadata from a ranged GET, which mirrors do
//! not answer with a commit. This asks with HEAD, as the hub's Python client does.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use proofmark_protocol::hub::{is_commit, model_cache};
use proofmark_protocol::{Digest, Problem};

use super::shards::{INDEX, Index, SINGLE};
use super::{CONFIG, Folder, GENERATION_CONFIG, TOKENIZER};
use crate::Result;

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
    for shard in folder.json::<Index>(INDEX)?.files().map_err(|why| folder.bad(INDEX, why))? {
        require(&shard)?;
    }
    Ok(folder.path)
}

struct Hub {
    id: String,
    endpoint: String,
    cache: PathBuf,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

impl Hub {
    fn new(id: &str) -> Result<Self> {
        let cache = model_cache(id)
            .ok_or_else(|| Problem::absent("there is no home folder: set HF_HOME"))?;
        let endpoint = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        Ok(Self { id: id.into(), endpoint: endpoint.trim_end_matches('/').into(), cache })
    }

    /// `None` if the hub says that there is no such file.
    fn ask(&self, method: &str, revision: &str, name: &str) -> Result<Option<ureq::Response>> {
        // The hub puts its headers on the redirect, so HEAD does not follow one.
        let agent = ureq::builder()
            .redirects(if method == "HEAD" { 0 } else { 8 })
            .redirect_auth_headers(ureq::RedirectAuthHeaders::SameHost)
            .timeout_read(Duration::from_secs(300))
            .build();
        let (id, revision) = (&self.id, revision.replace('/', "%2F"));
        let url = format!("{}/{id}/resolve/{revision}/{name}", self.endpoint);
        let mut request = agent.request(method, &url);
        if let Some(token) = variable("HF_TOKEN") {
            request = request.set("Authorization", &format!("Bearer {token}"));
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
        let response = match (self.ask("HEAD", revision, CONFIG), fs::read_to_string(&reference)) {
            (Err(_), Ok(commit)) if is_commit(&commit) => return Ok(commit),
            (response, _) => response?,
        };
        let commit = response.as_ref().and_then(|response| response.header("x-repo-commit"));
        let commit = commit.filter(|commit| is_commit(commit)).ok_or_else(|| {
            Problem::absent(format!("the hub has no model {} at {revision}", self.id))
        })?;
        store(&reference, |file| std::io::Write::write_all(file, commit.as_bytes()))?;
        Ok(commit.into())
    }

    /// Whether the file exists. If so, it is then in the snapshot.
    fn get(&self, commit: &str, name: &str) -> Result<bool> {
        let [path, tombstone] =
            ["snapshots", ".no_exist"].map(|kind| self.cache.join(kind).join(commit).join(name));
        if path.exists() || tombstone.exists() {
            return Ok(path.exists());
        }
        let Some(head) = self.ask("HEAD", commit, name)? else {
            return store(&tombstone, |_| Ok(())).map(|()| false);
        };
        // A large file's tag is its SHA-256.
        let tag = head.header("x-linked-etag").or(head.header("etag")).unwrap_or_default();
        let expected = Digest::try_from(tag.trim_matches('"').to_owned()).ok();
        let Some(response) = self.ask("GET", commit, name)? else { return Ok(false) };
        let length = response.header("content-length").and_then(|text| text.parse().ok());
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {eta}");
        let bar = ProgressBar::new(length.unwrap_or(0))
            .with_style(style.expect("the template is valid"))
            .with_message(name.to_owned());
        bar.suspend(|| eprintln!("downloading {name} of {}", self.id));
        store(&path, |file| {
            std::io::copy(&mut bar.wrap_read(response.into_reader()), file)?;
            match expected {
                Some(expected) if Digest::of_file(file.path())? != expected => {
                    Err(std::io::Error::other("its SHA-256 is not the one that the hub gave"))
                }
                _ => Ok(()),
            }
        })?;
        bar.finish_and_clear();
        Ok(true)
    }
}

fn store(
    path: &Path,
    write: impl FnOnce(&mut tempfile::NamedTempFile) -> std::io::Result<()>,
) -> Result<()> {
    crate::files::write_whole(path, write)
        .map_err(|error| Problem::absent(format!("cannot download to {}: {error}", path.display())))
}
