//! The hub's HTTP interface, and the cache that its own clients use.
//!
//! The `hf-hub` crate cannot be built without its Xet and async HTTP clients, which would add minutes
//! to a first build. This asks as the hub's Python client does.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use proofmark_protocol::hub::{home, is_commit, model_cache};
use proofmark_protocol::{Digest, Problem, input};
use serde::Deserialize;

use crate::{Result, files, progress};

const MOST_REDIRECTS: u32 = 8;
/// A hub that is busy is asked again so many times.
const MOST_RETRIES: u32 = 5;
const BUSY: [u16; 5] = [429, 500, 502, 503, 504];
/// The hub counts requests in windows of this length.
const LONGEST_WAIT_S: u64 = 300;

/// A repository at one commit.
#[derive(Deserialize)]
pub struct Listing {
    pub sha: String,
    siblings: Vec<Sibling>,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
}

impl Listing {
    pub fn files(self) -> Vec<String> {
        self.siblings.into_iter().map(|file| file.rfilename).collect()
    }
}

#[derive(Clone)]
pub struct Hub {
    id: String,
    endpoint: String,
    pub cache: PathBuf,
    /// The longest silence.
    patience: Duration,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_set(name: &str) -> bool {
    variable(name).is_some_and(|it| !["0", "false", "no", "off"].contains(&&*it.to_lowercase()))
}

/// Returns the token that is given, or else the one that `hf auth login` has stored.
fn token() -> Option<String> {
    let stored = || {
        let path =
            variable("HF_TOKEN_PATH").map(PathBuf::from).or_else(|| Some(home()?.join("token")))?;
        input::text(&path, input::DOCUMENT_BYTES)
            .ok()
            .filter(|_| !is_set("HF_HUB_DISABLE_IMPLICIT_TOKEN"))
    };
    variable("HF_TOKEN")
        .or_else(stored)
        .map(|token| token.trim().into())
        .filter(|it: &String| !it.is_empty())
}

/// Returns how long a busy hub asks to be left alone, in either of its headers.
fn asked_wait_s(response: &ureq::Response) -> Option<u64> {
    let window =
        || response.header("ratelimit")?.split(';').find_map(|it| it.trim().strip_prefix("t="));
    response.header("retry-after").or_else(window)?.parse().ok()
}

impl Hub {
    pub fn new(id: &str) -> Result<Self> {
        let cache = model_cache(id)
            .ok_or_else(|| Problem::absent("there is no home folder: set HF_HOME"))?;
        let endpoint = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        Ok(Self {
            id: id.into(),
            endpoint: endpoint.trim_end_matches('/').into(),
            cache,
            patience: Duration::from_secs(LONGEST_WAIT_S),
        })
    }

    /// A GET `from` that byte on, or else a HEAD. `None` if the hub says that there is no such
    /// file.
    fn ask(&self, revision: &str, name: &str, from: Option<u64>) -> Result<Option<ureq::Response>> {
        let revision = revision.replace('/', "%2F");
        self.request(&format!("/{}/resolve/{revision}/{name}", self.id), name, from)
    }

    /// As `ask`, for any route. `what` is for messages.
    fn request(
        &self,
        route: &str,
        what: &str,
        from: Option<u64>,
    ) -> Result<Option<ureq::Response>> {
        let id = &self.id;
        if is_set("HF_HUB_OFFLINE") {
            return Err(Problem::absent(format!(
                "{what} of {id} is not in the cache: unset HF_HUB_OFFLINE"
            )));
        }
        let (method, redirects) =
            if from.is_some() { ("GET", MOST_REDIRECTS) } else { ("HEAD", 0) };
        // The hub puts a file's headers on the redirect to its store, so HEAD does not follow that.
        let agent = ureq::builder()
            .redirects(redirects)
            .redirect_auth_headers(ureq::RedirectAuthHeaders::SameHost)
            .timeout_connect(self.patience.min(Duration::from_secs(30)))
            .timeout_read(self.patience)
            .build();
        let mut url = format!("{}{route}", self.endpoint);
        let mut retries = 0..MOST_RETRIES;
        let mut moves = 0..MOST_REDIRECTS;
        loop {
            let mut request = agent.request(method, &url);
            if let Some(token) = token() {
                request = request.set("Authorization", &format!("Bearer {token}"));
            }
            if let Some(from) = from.filter(|from| *from > 0) {
                request = request.set("Range", &format!("bytes={from}-"));
            }
            let error = match request.call() {
                Ok(response) => match self.new_name(&response).filter(|_| moves.next().is_some()) {
                    Some(moved) => {
                        url = moved;
                        continue;
                    }
                    None => return Ok(Some(response)),
                },
                Err(ureq::Error::Status(404, _)) => return Ok(None),
                Err(error) => error,
            };
            let wait_s = match &error {
                ureq::Error::Status(status, response) if BUSY.contains(status) => {
                    retries.next().map(|retry| asked_wait_s(response).unwrap_or(1 << retry))
                }
                _ => None,
            };
            let Some(wait_s) = wait_s.filter(|it| *it <= self.patience.as_secs()) else {
                return Err(Problem::absent(format!(
                    "`{id}` is no folder here, and the hub did not give its {what}: {error}. Check \
                     the id, the network and HF_TOKEN"
                )));
            };
            eprintln!("the hub is busy: asking again in {wait_s} s");
            std::thread::sleep(Duration::from_secs(wait_s));
        }
    }

    /// Returns where a renamed repository has gone, which is on the same hub.
    fn new_name(&self, response: &ureq::Response) -> Option<String> {
        let location =
            response.header("location").filter(|_| response.header("x-repo-commit").is_none())?;
        let route = location.strip_prefix(&self.endpoint).unwrap_or(location);
        (route.starts_with('/') && !route.starts_with("//"))
            .then(|| format!("{}{route}", self.endpoint))
    }

    pub fn list(&self, revision: &str) -> Result<Option<Listing>> {
        let route = format!("/api/models/{}/revision/{}", self.id, revision.replace('/', "%2F"));
        let response = self.request(&route, "list of files", Some(0))?;
        let unreadable =
            |why| Problem::absent(format!("the hub's list of {} is unreadable: {why}", self.id));
        response.map(|it| serde_json::from_reader(it.into_reader()).map_err(unreadable)).transpose()
    }

    /// Without a network, a branch means what it meant last time. A repository that has the `usual`
    /// file is not listed, which not every mirror allows.
    pub fn commit(&self, revision: &str, usual: &str) -> Result<String> {
        if is_commit(revision) {
            return Ok(revision.into());
        }
        let reference = self.cache.join("refs").join(revision);
        let known = fs::read_to_string(&reference).ok().filter(|commit| is_commit(commit));
        let patience = if known.is_some() { Duration::from_secs(10) } else { self.patience };
        let hub = Self { patience, ..self.clone() };
        let found = hub.ask(revision, usual, None).and_then(|response| match response {
            Some(response) => Ok(response.header("x-repo-commit").map(String::from)),
            None => Ok(hub.list(revision)?.map(|listing| listing.sha)),
        });
        let commit = match (found, &known) {
            (Err(_), Some(commit)) => return Ok(commit.clone()),
            (found, _) => found?,
        };
        let commit = commit.filter(|commit| is_commit(commit)).ok_or_else(|| {
            Problem::absent(format!("the hub has no model {} at {revision}", self.id))
        })?;
        // A cache that is read-only and up to date still serves.
        if known.as_ref() != Some(&commit) {
            store(&reference, &commit)?;
        }
        Ok(commit)
    }

    /// Whether the file exists. If so, it is then in the snapshot.
    pub fn get(&self, commit: &str, name: &str) -> Result<bool> {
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
